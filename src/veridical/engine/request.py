"""Parses and validates the arguments of an audit that do not depend on the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any

from veridical.core import plugins
from veridical.core.errors import InputError
from veridical.core.options import Settings, check_option_groups, group_options, suggest_name
from veridical.data.io.files import sanitize_filename
from veridical.data.next_frame import attach_next_frames
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset_with_settings
from veridical.data.sample import Dataset, Unit
from veridical.data.selection import select_units
from veridical.probes.base import Probe


@dataclass(frozen=True)
class AuditRequest:
    """The requested data, probes and options. `make_plan` adds the models.

    Attributes:
        indexed_units: The units that `data_options` and `limit` select, with their indices.
        named_probes: The probes requested by name or instance, with their options applied.
        candidate_probes: The other installed probes, if "all" or no probe was requested.
        all_probes: "all" was requested.
        settings: Every option, by group.
    """

    source: str
    dataset: Dataset
    data_options: DataOptions
    limit: int | None
    indexed_units: Sequence[tuple[int, Unit]]
    named_probes: Sequence[Probe]
    candidate_probes: Sequence[Probe]
    all_probes: bool
    settings: Settings

    @property
    def subset(self) -> Dataset:
        """`dataset`, restricted to the selected units."""
        return replace(self.dataset, units=tuple(unit for _, unit in self.indexed_units))

    def find_data_error(self, probe: Probe) -> str | None:
        """Return the reason why the selected units do not support `probe`, if any."""
        missing = " and ".join(probe.selection.list_missing(self.subset))
        return f"it needs {missing}, which the selected data does not have" if missing else None


def resolve_request(
    data: str | PathLike[str],
    probes: str | Sequence[str | Probe] | None,
    options: Mapping[str, Any],
    limit: int | None,
) -> AuditRequest:
    """Open the data, and validate the probes' names and options. The arguments are `audit`'s."""
    settings = group_options(options)
    dataset, data_options = open_dataset_with_settings(data, settings)
    units = select_units(dataset, data_options, limit)
    units = attach_next_frames(units, dataset, data_options.frame_gap)

    requested = [probes] if isinstance(probes, str | Probe) else list(probes or ())
    installed = plugins.list_entry_points("probes")
    named: dict[str, Probe] = {}
    for probe in requested:
        if isinstance(probe, Probe):
            named[probe.name] = probe
        elif probe in installed:
            named[probe] = installed[probe].load()()
        elif probe != "all":
            raise InputError(f"{probe} is not a probe; {suggest_name(probe, [*installed, 'all'])}")
    suite = installed if "all" in requested or not requested else {}
    candidates = [entry.load()() for name, entry in suite.items() if name not in named]
    check_option_groups(settings, [*named, *(probe.name for probe in candidates)])

    def apply_options(probe: Probe) -> Probe:
        return probe.with_overrides(settings.get(probe.name, {}), prefix=f"{probe.name}.")

    request = AuditRequest(
        source=sanitize_filename(fspath(data)),
        dataset=dataset,
        data_options=data_options,
        limit=limit,
        indexed_units=units,
        named_probes=[*map(apply_options, named.values())],
        candidate_probes=[*map(apply_options, candidates)],
        all_probes="all" in requested,
        settings=settings,
    )
    for probe in request.named_probes:
        if reason := request.find_data_error(probe):
            raise InputError(f"{probe.name} cannot run: {reason}")
    return request
