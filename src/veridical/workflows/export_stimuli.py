"""Exports the images that an audit would pass to a model, for inference elsewhere."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

import numpy as np
import PIL.Image

from veridical.core.model_options import ModelOptions
from veridical.core.model_types import ModelInfo, ModelKind, OutputKind, Request
from veridical.core.paths import require_new_directory
from veridical.core.progress import Progress
from veridical.data.selection import SelectedUnit
from veridical.engine.executor import apply_guard, measure_unit
from veridical.engine.plan import make_plan
from veridical.engine.request import resolve_request
from veridical.engine.scheduler import run_in_threads
from veridical.engine.stub_model import StubModel
from veridical.models.adapters.saved import get_stimulus_name
from veridical.probes.base import Probe
from veridical.results.run import Run
from veridical.workflows.stored_runs import resolve_data_source, resolve_options

INDEX_FILE = "stimuli.json"
STUB_OUTPUTS: dict[ModelKind, OutputKind] = {
    "depth": "metres",
    "segmenter": "segments",
    "vlm": "text",
}
"""The output of the stub for each model kind. A probe uses the first kind that it supports."""


def write_stimuli(
    out: str | PathLike[str],
    data: str | PathLike[str] = "sample",
    *,
    probes: str | Sequence[str | Probe] | None = None,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> int:
    """Write each image as a PNG named by its hash, and their cameras to `stimuli.json`.

    Save each prediction under its image's name, and audit that directory as `saved:DIR` with the
    same arguments, which are `audit`'s. The probes run on a stub model, so a stimulus that is
    computed from a prediction will differ from the real model's.

    Returns:
        The number of images written.
    """
    request, directory = (
        resolve_request(data, probes, options or {}, limit),
        require_new_directory(out),
    )
    guard_option = request.settings.get("model", {}).get("guard", False)
    is_guarded = ModelOptions.parse({"guard": guard_option}, prefix="model.").guard
    index: dict[str, dict[str, Any]] = {}
    lock = threading.Lock()

    def write_images(model_request: Request) -> None:
        for frame in model_request.frames:
            name = f"{get_stimulus_name(frame.image)}.png"
            with lock:
                if name in index:
                    continue
                index[name] = {"camera": asdict(frame.camera) if frame.camera else None}
            PIL.Image.fromarray(np.asarray(frame.image)).save(directory / name, compress_level=1)

    kinds = {_select_kind(probe) for probe in request.named_probes}
    if request.candidate_probes:
        kinds.add("depth")
    stubs = {
        kind: StubModel(
            name=f"a saved {kind} model",
            info=ModelInfo(output, {}, inputs=frozenset({"camera"})),
            on_request=write_images,
        )
        for kind, output in STUB_OUTPUTS.items()
        if kind in kinds
    }
    # The other model options describe the model that will run elsewhere, not the stubs.
    settings = {key: group for key, group in request.settings.items() if not _is_model_group(key)}
    plan = make_plan([*stubs.values()], replace(request, settings=settings), seed=seed)

    def export_unit(unit: SelectedUnit) -> None:
        for kind, stub in stubs.items():
            stub_probes = [probe for probe in plan.probes if _select_kind(probe) == kind]
            predict = apply_guard(is_guarded, stub.make_predict())
            measure_unit(unit, stub_probes, stub.name, predict, seed, render=True)

    directory.mkdir(parents=True, exist_ok=True)
    (directory / INDEX_FILE).write_text("{}")  # Marks even an interrupted directory as output.
    with Progress(enabled=progress).show_bar(
        "Stimuli", total=len(plan.units), completed=0
    ) as advance:
        run_in_threads(plan.units, export_unit, lambda _: advance(), on_error=lambda: None)
    (directory / INDEX_FILE).write_text(json.dumps(dict(sorted(index.items())), indent=2))
    return len(index)


def _select_kind(probe: Probe) -> ModelKind:
    return next(kind for kind in STUB_OUTPUTS if kind in probe.selection.model_kinds)


def _is_model_group(name: str) -> bool:
    return name.partition(".")[0] == "model"


def get_stimulus_arguments(run: Run) -> dict[str, Any]:
    """Return the arguments of `write_stimuli` that reproduce the stimuli of `run`."""
    record = run.record
    options = resolve_options(run, "data", record.data.options)
    if all(model.options.get("guard") for model in record.models):
        options["model.guard"] = True
    for probe in record.probes:
        options |= resolve_options(run, probe.name, probe.options)
    return {
        "data": resolve_data_source(run),
        "probes": [probe.name for probe in record.probes],
        "options": options,
        "limit": record.limit,
        "seed": record.seed,
    }
