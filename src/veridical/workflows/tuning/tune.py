"""The `tune` workflow: validates its inputs, trains the model, and audits the result."""

import gc
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
from huggingface_hub import metadata_save
from pydantic import Field

from veridical.core.errors import InputError
from veridical.core.model_types import Backend, Precision
from veridical.core.options import Options, Settings, check_option_groups, group_options
from veridical.core.progress import Progress
from veridical.data.selection import fingerprint_units
from veridical.engine import plan
from veridical.engine.cache import DiskCache
from veridical.engine.model_resolution import resolve_models
from veridical.engine.plan import make_plan
from veridical.engine.request import AuditRequest, resolve_request
from veridical.engine.runner import execute_plan
from veridical.models.adapters.hf_depth import CheckpointModel
from veridical.probes.common.ground_truth import SURFACE_LABELS
from veridical.report.html import write_report
from veridical.results.run import Run
from veridical.results.run_directory import RunDirectory, get_default_directory, lock_directory
from veridical.results.schema import DataRecord
from veridical.workflows.tuning.comparison import TUNED, UNTUNED, build_comparison_table
from veridical.workflows.tuning.dataset import REQUIREMENTS, build_training_set
from veridical.workflows.tuning.options import Objective, TuneOptions
from veridical.workflows.tuning.perturbations import Perturbations
from veridical.workflows.tuning.record import TUNING_FILE, TuningRecord
from veridical.workflows.tuning.sampler import ExampleSampler

DataSource = str | PathLike[str]
TESTS_DIRECTORY, TABLE_FILE = "tests", "table.csv"
TEST_PROBES: dict[Objective, list[str]] = {
    "mirrors": ["surfaces"],
    "edges": ["perturbations", "accuracy"],
}


@dataclass(frozen=True, eq=False)
class TuningResult:
    """A tuned model and its test results.

    Attributes:
        path: The model's directory, which `audit` accepts as a model.
        record: The contents of `tuning.json`.
        test: The audit of the tuned and the untuned model on the test data.
        table: Each metric before and after tuning, with the relative change and its interval.
    """

    path: Path
    record: TuningRecord
    test: Run
    table: pd.DataFrame


class _Arguments(Options):
    objective: Objective
    seed: int = Field(ge=0)
    precision: Precision


def tune(
    model: object,
    data: DataSource | Sequence[DataSource],
    *,
    test_data: DataSource,
    out: str | PathLike[str],
    objective: Objective = "mirrors",
    options: Mapping[str, Any] | None = None,
    seed: int = 0,
    precision: Precision = "auto",
    device: str = "auto",
    progress: bool = True,
) -> TuningResult:
    """Fine-tune a depth model, and audit it against the untuned model on held-out data.

    Args:
        model: A transformers depth model: an alias, a hub id or a directory.
        data: The training data, as for `audit`, or a list of sources.
        test_data: The test data. It must share no frame and no scene with `data`.
        out: A directory that is new, is empty, or contains the same tuning, which is then resumed.
            If that tuning is complete, the model is only tested.
        objective: "mirrors" trains it to predict a mirror's surface, "edges" to ignore false edges.
        options: As for `--set`: `{"tune.method": "full", "test.frames": "0:50"}`.
        seed: Determines the adapters' initial values, the frame order and the augmentation.
        precision: For training, "auto" is bf16 if the hardware supports it, and otherwise fp32.
        device: As for `audit`.
        progress: Show progress on standard error.

    Raises:
        InputError: An argument, an option or the data is invalid. The message names the cause.
    """
    arguments = _Arguments.parse(
        {"objective": objective, "seed": seed, "precision": precision}, prefix=""
    )
    objective, seed, precision = arguments.objective, arguments.seed, arguments.precision
    path, device, reporter = Path(out).expanduser(), str(device), Progress(enabled=progress)
    settings = group_options(options or {})
    check_option_groups(settings, ["tune", "test", *TEST_PROBES[objective]])
    tune_options = TuneOptions.parse(settings.get("tune", {}), prefix="tune.")
    test_request = _resolve_test_request(test_data, objective, settings)
    requests = [
        resolve_request(source, [], _flatten_groups(settings, data="data"), None)
        for source in ([data] if isinstance(data, str | PathLike) else data)
    ]
    if not requests:
        raise InputError("data is empty: pass at least one source of training data")
    training_set = build_training_set(requests, test_request, objective, tune_options, reporter)
    untuned = _resolve_checkpoint(model, settings, arguments, tune_options, device)
    sampler = ExampleSampler(training_set, tune_options, seed)

    record = _make_record(untuned, requests, sampler, arguments, device)
    with lock_directory(path, TUNING_FILE, record) as (directory, previous):
        if previous and previous.complete:
            reporter.log(f"{path} already contains this tuning, so the model is only tested")
            record = previous
        else:
            losses = train_model(untuned, sampler, record.backend, directory, reporter)
            _write_model_card(path, record)
            update = {"losses": tuple(losses), "complete": True}
            record = (previous or record).model_copy(update=update)
            directory.write(TUNING_FILE, record)
        directory.keep_work_directory = False
    gc.collect()  # The trained network has reference cycles, and would stay in memory in the test.

    tuned_options = untuned.options.model_copy(update={"revision": None})
    tuned = replace(untuned, source=str(path), is_local=True, options=tuned_options)
    models = {TUNED: tuned, UNTUNED: untuned}
    test_plan = make_plan(models, test_request, seed=seed, precision=precision, device=device)
    run_path = path / TESTS_DIRECTORY / get_default_directory(test_plan.record, resume=False).name
    run = execute_plan(test_plan, run_path, resume=False, progress=reporter)
    write_report(run)
    table = build_comparison_table(run, objective)
    table.to_csv(run_path / TABLE_FILE, index=False)
    return TuningResult(path, record, run, table)


def train_model(
    model: CheckpointModel,
    sampler: ExampleSampler,
    backend: Backend,
    directory: RunDirectory,
    progress: Progress,
) -> list[float]:
    """Train `model`, write the tuned checkpoint to `directory`, and return each step's loss."""
    # Imported late, because transformers takes seconds and invalid arguments should fail fast.
    from veridical.workflows.tuning.trainable_model import TrainableModel
    from veridical.workflows.tuning.training import CHECKPOINT_FILE, Trainer

    options = sampler.options
    use_cache = backend.device == "cpu" if options.cache is None else options.cache
    with closing(DiskCache.open_predictions()) if use_cache else nullcontext() as cache:
        try:
            student = TrainableModel(model, backend, options, sampler.seed, cache)
            trainer = Trainer(student, sampler, model.get_info().output, backend)
            trainer.run_steps(directory, progress)
        except BaseException:
            if not (directory.path / CHECKPOINT_FILE).exists():
                directory.abandon()
            raise
    temp_directory = directory.work_directory / "model"
    shutil.rmtree(temp_directory, ignore_errors=True)
    student.export_checkpoint(temp_directory)
    # config.json is moved last, because it marks the directory as a loadable model.
    for file in sorted(temp_directory.iterdir(), key=lambda file: file.name == "config.json"):
        file.replace(directory.path / file.name)
    return trainer.losses


def _flatten_groups(settings: Settings, **new_names: str) -> dict[str, Any]:
    """Return the option groups in `new_names` as `--set` keys, with each group renamed."""
    return {
        f"{new_name}.{key}": value
        for group, new_name in new_names.items()
        for key, value in settings.get(group, {}).items()
    }


def _resolve_test_request(
    data: DataSource, objective: Objective, settings: Settings
) -> AuditRequest:
    def resolve_probes(*probes: Any) -> AuditRequest:
        groups = {name: name for name in (getattr(probe, "name", probe) for probe in probes)}
        return resolve_request(data, probes, _flatten_groups(settings, test="data", **groups), None)

    if objective == "edges":
        request = resolve_probes(Perturbations())
        has_depth = request.subset.provides("depth")
        return resolve_probes(Perturbations(), "accuracy") if has_depth else request
    request = resolve_probes("surfaces")
    if not SURFACE_LABELS["mirror"] & {name.casefold() for name in request.dataset.label_names}:
        raise InputError(f"the test data, {request.source}, has no class called mirror")
    return request


def _resolve_checkpoint(
    model: object, settings: Settings, arguments: _Arguments, options: TuneOptions, device: str
) -> CheckpointModel:
    (resolved,) = resolve_models([model], settings, precision=arguments.precision, device=device)
    adapter, output = resolved.adapter, resolved.info.output
    if not isinstance(adapter, CheckpointModel) or output == "segments":
        raise InputError(f"{adapter.name} is not a transformers depth model, so it cannot be tuned")
    if adapter.options.guard or adapter.options.preprocessing == "paper":
        raise InputError("tune does not support model.guard or model.preprocessing=paper")
    if arguments.precision == "int8":
        raise InputError("a model cannot be tuned in int8: tune it, and then audit it in int8")
    if not options.distillation and arguments.objective == "edges":
        raise InputError("the edges objective requires tune.distillation > 0, its only loss")
    if not options.distillation and output in ("metres", "scaled-depth"):
        raise InputError(
            f"with tune.distillation = 0, {adapter.name} would no longer predict {output}"
        )
    return adapter


def _make_record(
    model: CheckpointModel,
    requests: Sequence[AuditRequest],
    sampler: ExampleSampler,
    arguments: _Arguments,
    device: str,
) -> TuningRecord:
    from veridical.models.runtime.devices import select_native_backend

    info, layers, frames = model.get_info(), REQUIREMENTS[arguments.objective], sampler.training_set

    def describe_request(request: AuditRequest) -> DataRecord:
        units = fingerprint_units(request.indexed_units, layers)
        return plan.describe_data(
            request.source, request.data_options, request.dataset, units, layers
        )

    return TuningRecord.model_validate(
        {
            **plan.describe_environment(),
            "model": model.source,
            "revision": info.revision,
            "licence": info.licence,
            "output": info.output,
            "preprocessing": model.get_preprocessing(),
            "objective": arguments.objective,
            "options": sampler.options.model_dump(mode="json", exclude=TuneOptions.of_the_machine),
            "seed": arguments.seed,
            "backend": select_native_backend(device, arguments.precision),
            "data": [describe_request(request) for request in requests],
            "frames": len(frames.plain_frames) + len(frames.mirror_frames),
            "mirrored": len(frames.mirror_frames),
            "left_out": frames.skip_reasons,
        }
    )


def _write_model_card(path: Path, record: TuningRecord) -> None:
    """Write README.md with the original model's licence, where the hub and `audit` read it."""
    card = path / "README.md"
    card.write_text(f"Tuned with Veridical for {record.objective}. See {TUNING_FILE}.\n")
    metadata = {"pipeline_tag": "depth-estimation", "license": record.licence}
    metadata_save(card, {key: value for key, value in metadata.items() if value})
