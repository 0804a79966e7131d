"""Assigns probes to models and units before any work starts, so that input errors surface early."""

import platform
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psutil
from pydantic import Field

from veridical.core.errors import InputError, Skip
from veridical.core.hashing import hash_file, hash_json
from veridical.core.model_types import Precision
from veridical.core.options import Options, check_option_groups
from veridical.core.plugins import get_package_version
from veridical.core.redaction import redact_options
from veridical.core.version import __version__
from veridical.data.registry import get_source_name
from veridical.data.sample import Dataset, Requirement, Unit
from veridical.data.selection import SelectedUnit, fingerprint_units, select_units
from veridical.engine.early_stopping import StoppingRule
from veridical.engine.model_resolution import BackendResolver, resolve_models
from veridical.engine.predictor import ResolvedModel
from veridical.engine.request import AuditRequest
from veridical.engine.scheduler import count_usable_cores
from veridical.probes.base import Probe
from veridical.results.schema import DataRecord, ModelRecord, ProbeRecord, RunRecord, SkippedInput

RECORDED_LIBRARIES = (
    "diffusers", "numpy", "onnxruntime", "opencv-python-headless", "openvino", "pillow",
    "torch", "torchvision", "transformers",
)  # fmt: skip
MAX_LISTED_IGNORED_FILES = 50


@dataclass(frozen=True)
class Plan:
    """The models, units and probes of a run.

    Attributes:
        units: The units to measure, each with the names of its probes.
        record: The initial contents of `run.json`.
        stopping_rule: The value of `--until`, if set.
    """

    models: Sequence[ResolvedModel]
    units: Sequence[SelectedUnit]
    probes: Sequence[Probe]
    record: RunRecord
    stopping_rule: StoppingRule | None = None

    def list_probes(self, model: ResolvedModel) -> list[Probe]:
        """Return the probes that support `model`."""
        return [probe for probe in self.probes if not probe.selection.find_model_error(model.info)]

    def list_model_labels(self, probe: Probe) -> list[str]:
        """Return the labels of the models that `probe` supports."""
        find_error = probe.selection.find_model_error
        return [model.adapter.name for model in self.models if not find_error(model.info)]


class _Arguments(Options):
    limit: int | None
    seed: int = Field(ge=0)
    precision: Precision
    device: str


def make_plan(
    models: object,
    request: AuditRequest,
    *,
    seed: int = 0,
    precision: Precision = "auto",
    device: str = "auto",
    stopping_rule: StoppingRule | None = None,
    list_backends: BackendResolver | None = None,
) -> Plan:
    """Resolve `models`, select the probes that they and the data support, and hash the units."""
    arguments = _Arguments.parse(
        {"limit": request.limit, "seed": seed, "precision": precision, "device": device}, prefix=""
    )
    resolved = resolve_models(
        models, request.settings, precision=precision, device=device, list_backends=list_backends
    )
    assignment = _ProbeAssignment(request, resolved)
    probes, dataset = assignment.probes, request.dataset
    layers = {layer for probe in probes for layer in probe.selection.layers}
    units = assignment.hash_units(layers)

    def fingerprint_inputs(probe: Probe) -> str:
        probe_units = [unit for unit in units if probe.name in unit.probe_names]
        return _fingerprint_data(dataset, probe_units, probe.selection.layers)

    missing_inputs = [
        SkippedInput(unit=name, probe=None, reason=reason)
        for name, reason in dataset.missing.items()
    ]
    record = RunRecord.model_validate(
        {
            **dict(arguments),
            **describe_environment(),
            "until": stopping_rule.model_dump() if stopping_rule else None,
            "data": describe_data(request.source, request.data_options, dataset, units, layers),
            "models": [*map(_describe_model, resolved)],
            "probes": [describe_probe(probe, fingerprint_inputs(probe)) for probe in probes],
            "not_run": assignment.not_run,
            "skipped": missing_inputs + assignment.skipped,
        }
    )
    return Plan(resolved, units, probes, record, stopping_rule)


class _ProbeAssignment:
    """Selects the probes of a plan, and the units of each.

    Attributes:
        probes: The selected probes, configured for the data.
        not_run: The reason why each other candidate does not apply.
        skipped: The inputs that were unreadable while a probe derived its units.
    """

    def __init__(self, request: AuditRequest, models: Sequence[ResolvedModel]) -> None:
        self._request, self._models = request, models
        self._units = list(request.indexed_units)
        self._probe_names = defaultdict[str, list[str]](list)
        self.probes: list[Probe] = []
        self.not_run: dict[str, str] = {}
        self.skipped: list[SkippedInput] = []

        candidates, subset = request.candidate_probes, request.subset
        if not request.all_probes:
            candidates = [
                probe
                for probe in candidates
                if any(probe.selection.is_default(model.info, subset) for model in models)
            ]
            names = [probe.name for probe in [*request.named_probes, *candidates]]
            check_option_groups(request.settings, names)
        for probe in request.named_probes:
            if reason := self._add_probe(probe):
                raise InputError(f"{probe.name} cannot run: {reason}")
        for probe in candidates:
            if reason := self._add_probe(probe):
                self.not_run[probe.name] = reason
        if not self.probes:
            reasons = [f"{name} cannot run: {reason}" for name, reason in self.not_run.items()]
            raise InputError("; ".join(reasons[:2]))
        for model in models:
            errors = [probe.selection.find_model_error(model.info) for probe in self.probes]
            if all(errors):
                label = model.adapter.name
                raise InputError(f"{label} cannot take {self.probes[0].name}: {errors[0]}")

    def hash_units(self, layers: Collection[Requirement]) -> list[SelectedUnit]:
        """Return the units that have a probe, with the content hashes of `layers`."""
        assigned = [(index, unit) for index, unit in self._units if unit.name in self._probe_names]
        # Equal tuples are shared, so that memory per unit does not grow with the probe count.
        interned: dict[tuple[str, ...], tuple[str, ...]] = {}
        units = []
        for selected in fingerprint_units(assigned, layers):
            names = tuple(self._probe_names[selected.unit.name])
            units.append(replace(selected, probe_names=interned.setdefault(names, names)))
        return units

    def _add_probe(self, probe: Probe) -> str | None:
        """Add `probe` and assign its units, or return the reason why it cannot run."""
        request = self._request
        model_errors = [probe.selection.find_model_error(model.info) for model in self._models]
        if reason := request.find_data_error(probe):
            return reason
        if all(model_errors):
            return model_errors[0]
        probe = probe.configure(request.subset)
        # Units are derived without the limit on frames: it applies to the derived units instead.
        frames = tuple(
            unit for _, unit in select_units(request.dataset, request.data_options, None)
        )
        source_name = get_source_name(request.source, request.dataset)
        try:
            derived = probe.selection.derive_units(
                replace(request.dataset, units=frames), source_name, request.limit
            )
        except Skip as skip:
            return str(skip)
        self.skipped += [item for item in derived if isinstance(item, SkippedInput)]
        derived_units = (item for item in derived if isinstance(item, Unit))
        self._units += enumerate(derived_units, len(request.dataset.units))
        candidates = replace(request.dataset, units=tuple(unit for _, unit in self._units))
        if not (units := probe.selection.select_units(candidates)):
            return "it applies to none of the selected inputs"
        for unit in units:
            self._probe_names[unit.name].append(probe.name)
        self.probes.append(probe)
        return None


def _fingerprint_data(
    dataset: Dataset, units: Sequence[SelectedUnit], layers: Collection[Requirement]
) -> str:
    """Hash all of the data that a probe reads if it needs `layers`."""
    metadata = _get_metadata(dataset, units) if layers else None
    return hash_json([metadata, [unit.compute_fingerprint(layers) for unit in units]])


def _get_metadata(dataset: Dataset, units: Sequence[SelectedUnit]) -> list[object]:
    has_labels = any(selected.unit.has("labels") for selected in units)
    return [dataset.metric, dataset.depth_filled, dataset.label_names if has_labels else ()]


def describe_data(
    source: str,
    options: Options,
    dataset: Dataset,
    units: Sequence[SelectedUnit],
    layers: Collection[Requirement],
) -> DataRecord:
    """Build the record of the selected data for `run.json`."""
    unit_names = [selected.unit.name for selected in units]
    return DataRecord(
        source=source,
        options=options.model_dump(mode="json", exclude_defaults=True),
        fingerprint=_fingerprint_data(dataset, units, layers),
        metadata_fingerprint=hash_json([_get_metadata(dataset, units), unit_names]),
        family=dataset.family,
        expected=dataset.expected_count,
        found=len(dataset.units),
        chosen=len(units),
        rendered=sum(selected.unit.rendered for selected in units),
        tracks=sum(selected.unit.has("track") for selected in units),
        ignored=list(dataset.ignored[:MAX_LISTED_IGNORED_FILES]),
        ignored_count=len(dataset.ignored),
    )


def describe_probe(probe: Probe, data_fingerprint: str) -> ProbeRecord:
    """Build the record of `probe` for `run.json`. `data_fingerprint` covers the data it reads."""
    if files := probe.selection.stimulus_files:
        data_fingerprint = hash_json([data_fingerprint, [*map(hash_file, files)]])
    return ProbeRecord(
        name=probe.name,
        version=probe.version,
        title=probe.section.title,
        question=probe.get_question(),
        seeded=probe.seeded,
        setting=probe.describe_setting(),
        data_fingerprint=data_fingerprint,
        notes=list(probe.section.notes),
        picture_key=probe.section.color_key,
        options=probe.model_dump(mode="json"),
    )


def _describe_model(model: ResolvedModel) -> ModelRecord:
    return ModelRecord(
        label=model.adapter.name,
        source=model.adapter.source,
        output=model.info.output,
        revision=model.info.revision,
        licence=model.info.licence,
        options=redact_options(model.adapter.options.model_dump(mode="json", exclude_unset=True)),
        fingerprint=model.fingerprint,
    )


def describe_environment() -> Mapping[str, object]:
    """Return the start time, versions and hardware for `run.json`, with no host or user name."""
    libraries = {
        name: version for name in RECORDED_LIBRARIES if (version := get_package_version(name))
    }
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"veridical": __version__, "python": platform.python_version(), **libraries},
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": count_usable_cores(),
            "memory_bytes": psutil.virtual_memory().total,
        },
    }
