"""`reproduce`: runs the recipe of a paper's table, and compares the results with it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from veridical.core.arrays import Image
from veridical.core.errors import InputError
from veridical.core.model_options import OptionRole, list_option_names
from veridical.core.model_types import Precision
from veridical.core.options import group_options, suggest_name
from veridical.core.progress import Progress
from veridical.data.registry import get_dataset_name
from veridical.data.selection import check_limit
from veridical.engine.model_resolution import find_load_error
from veridical.models.adapters.function import depth_model
from veridical.models.adapters.hf_depth import CheckpointModel
from veridical.models.registry import open_model
from veridical.probes.common.published_results import NO_MODEL, PaperTable, load_paper_tables
from veridical.report import formatting
from veridical.results.findings import NumberStyle
from veridical.results.run import Run
from veridical.workflows.audit import audit
from veridical.workflows.stored_runs import label_models
from veridical.workflows.tuning.tune import tune


class _TableRow(NamedTuple):
    """One row of `Reproduction.table`. The field names are its documented columns."""

    model: str
    figure: str
    ours: float | None = None
    low: float | None = None
    high: float | None = None
    theirs: float | None = None
    theirs_up_to: float | None = None
    style: NumberStyle = "number"


@dataclass(frozen=True, eq=False)
class Reproduction:
    """The measured and published values of a paper's table.

    Attributes:
        table: One row per model and metric. `ours` is the measured value, with the interval `low`
            to `high`. `theirs` is the published value, or the start of a range to `theirs_up_to`.
        substituted: The deviations from the paper's recipe.
        left_out: The load error of each of the paper's models that could not run.
        runs: The audit, or the test run of each fine-tuning variant.
    """

    study: PaperTable
    table: pd.DataFrame
    substituted: Sequence[str]
    left_out: Mapping[str, str]
    runs: Sequence[Run]


def reproduce(
    study: str,
    data: str | PathLike[str] | None = None,
    *,
    models: object = None,
    test_data: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    precision: Precision = "auto",
    device: str = "auto",
    out: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Reproduction:
    """Reproduce a paper's table, following its recipe as far as the data and models are available.

    Args:
        study: A name from `veridical list studies`.
        data: The paper's dataset as NAME:PATH, or any other data. By default, that dataset in
            `fetch`'s default directory if it exists, or else the built-in sample.
        models: Some of the paper's models, or others, as `audit` takes them. By default, all of
            the paper's that can run here. For fine-tuning, one model to replace the paper's.
        test_data: The test set, when fine-tuning on other data than the paper's.
        options: As `--set` takes them. They override the recipe's.
        limit: The maximum number of units, selected evenly over the data.
        precision: As for `audit`.
        device: As for `audit`.
        out: As for `audit`. Fine-tuning writes one subdirectory per variant.
        progress: Show progress on standard error.
    """
    if not (recipe := load_paper_tables().get(study)):
        raise InputError(f"{study} is not a study; {suggest_name(study, load_paper_tables())}")
    check_limit(limit)
    source, overrides = _select_data_source(recipe, data), dict(options or {})
    is_paper_data = get_dataset_name(source) == recipe.data
    settings = recipe.options | (recipe.data_options if is_paper_data else {}) | overrides
    requested = label_models(models)
    kwargs: dict[str, Any] = {"precision": precision, "device": str(device), "progress": progress}
    if not recipe.tuned_model:
        if test_data:
            raise InputError(f"{study} does not fine-tune a model, so it takes no --test-data")
        kwargs |= {"limit": limit or (recipe.unit_count if is_paper_data else None), "out": out}
        result = _reproduce_audit(recipe, source, requested, settings, **kwargs)
    elif limit or len(requested) > 1 or not (is_paper_data or test_data):
        raise InputError(
            f"{study} takes at most one model and no --limit. It needs --data nyu:PATH, or else "
            "--data and --test-data"
        )
    else:
        kwargs |= {"test_data": test_data or source, "out": Path(out or Path("runs", study))}
        result = _reproduce_tuning(recipe, source, requested, settings, **kwargs)

    substituted, unit_count = [], result.runs[0].record.data.chosen
    if test_data or not is_paper_data or unit_count != recipe.unit_count:
        substituted.append(
            f"{unit_count:,} of {fspath(test_data or source)}, "
            f"in place of {recipe.unit_count:,} of {recipe.data_name}"
        )
    neutral_names = list_option_names(OptionRole.EXECUTION, OptionRole.INERT)
    for key, value in overrides.items():
        if not (key.startswith("model.") and key.rpartition(".")[2] in neutral_names):
            substituted.append(f"{key}={value}")
    if precision == "int8":
        substituted.append("precision int8")
    return replace(result, substituted=[*substituted, *result.substituted])


def _reproduce_audit(
    recipe: PaperTable,
    source: str,
    requested: Mapping[str, object],
    settings: Mapping[str, Any],
    **kwargs: Any,
) -> Reproduction:
    models = dict(requested) or {n: _unused_model if n == NO_MODEL else n for n in recipe.models}
    options = _get_model_options(recipe, models, settings) | dict(settings)
    load_errors = {} if requested else _find_load_errors(models, options, kwargs["progress"])
    models = {label: model for label, model in models.items() if label not in load_errors}
    unused_groups = {f"model.{label}" for label in load_errors}
    options = {k: v for k, v in options.items() if k.rpartition(".")[0] not in unused_groups}
    run = audit(models, source, probes=recipe.probe, options=options, **kwargs)
    rows = [row for label in models for row in _make_audit_rows(recipe, label, run)]
    substituted = []
    for label, model in requested.items():
        if label not in recipe.models:
            substituted.append(f"{label} is not in the paper, so the range of its models is shown")
        elif model != label:
            description = model if isinstance(model, str) else "your own code"
            substituted.append(f"{description}, in place of {label}")
    return Reproduction(recipe, _build_table(rows), substituted, load_errors, [run])


def _reproduce_tuning(
    recipe: PaperTable,
    source: str,
    requested: Mapping[str, object],
    settings: Mapping[str, Any],
    out: Path,
    **kwargs: Any,
) -> Reproduction:
    label, model = next(iter(requested.items()), (recipe.tuned_model, recipe.tuned_model))
    runs, rows, substituted = [], [], []
    for variant, paper_row in recipe.models.items():
        options = {**paper_row.options, "model.preprocessing": recipe.preprocessing, **settings}
        result = tune(model, source, out=out / variant, options=options, **kwargs)
        runs.append(result.test)
        changes = result.table[["figure", "change", "low", "high"]].to_numpy()
        for metric, change, low, high in changes:
            published = paper_row.get_point_values().get(metric.partition(":")[0])
            rows.append(_TableRow(variant, metric, change, low, high, published, style="change"))
    if model != recipe.tuned_model:
        substituted.append(f"{label}, in place of {recipe.tuned_model}")
    if get_dataset_name(source) != recipe.data:
        substituted.append(f"trained on {source}")
    return Reproduction(recipe, _build_table(rows), substituted, {}, runs)


def _build_table(rows: Sequence[_TableRow]) -> pd.DataFrame:
    dtypes = dict.fromkeys(_TableRow._fields[2:-1], float)
    return pd.DataFrame(rows, columns=_TableRow._fields).astype(dtypes)


def _select_data_source(recipe: PaperTable, data: str | PathLike[str] | None) -> str:
    if data is not None:
        return data if isinstance(data, str) else str(Path(data).absolute())
    is_fetched = recipe.data and Path("datasets", recipe.data).is_dir()
    return f"{recipe.data}:datasets/{recipe.data}" if is_fetched else "sample"


def _get_model_options(
    recipe: PaperTable, models: Mapping[str, object], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the recipe's options as `model.LABEL.NAME`, except those that `settings` override."""
    options = {}
    for label, model in models.items():
        defaults: dict[str, Any] = {}
        if recipe.preprocessing and _is_checkpoint(model):
            defaults["model.preprocessing"] = recipe.preprocessing
        if model == label and label in recipe.models:
            defaults |= recipe.models[label].options
        for key, value in defaults.items():
            if key not in settings:
                options[key.replace("model.", f"model.{label}.", 1)] = value
    return options


def _find_load_errors(
    models: Mapping[str, object], options: Mapping[str, Any], progress: bool
) -> dict[str, str]:
    """Download each model, and return the errors by label. Raise `InputError` if all fail."""
    errors = {}
    for label, model in models.items():
        Progress(enabled=progress).log(f"Fetching {label}")
        if error := find_load_error(model, label, group_options(options)):
            errors[label] = error
    if len(errors) == len(models):
        label, error = next(iter(errors.items()))
        raise InputError(
            "none of the paper's models can be run here, so name another with --model. "
            f"{label}: {error}"
        )
    return errors


def _is_checkpoint(model: object) -> bool:
    return isinstance(open_model(model, is_external=lambda _: True), CheckpointModel)


@depth_model(output="disparity", revision="1")
def _unused_model(image: Image) -> None:
    raise AssertionError("this table measures only the stimuli")


def _make_audit_rows(recipe: PaperTable, label: str, run: Run) -> Iterator[_TableRow]:
    findings = {f.key: f for f in run.finding_list if f.model == label and not f.versus}
    all_published = [row.published for row in recipe.models.values()]
    published = [recipe.models[label].published] if label in recipe.models else all_published
    # A paper's model without published values gets the metrics of the others.
    for key in dict.fromkeys(chain(*(published if any(published) else all_published))):
        ends = sorted({float(end) for values in published for end in np.ravel(values.get(key, ()))})
        row = _TableRow(
            label, key, theirs=min(ends, default=None), theirs_up_to=max(ends[1:], default=None)
        )
        if finding := findings.get(key):
            fields = finding.model_dump(include={"low", "high", "style"})
            title = formatting.format_title(finding)
            yield row._replace(figure=title, ours=finding.value, **fields)
        elif label in recipe.models and ends:
            yield row
