"""`predict`: write a model's depth for a set of images in standard file formats."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import Field

from veridical.core.errors import InputError, ModelFailure, Skip
from veridical.core.hashing import hash_json
from veridical.core.model_types import DEFAULT_DEPTH_RANGE, Precision
from veridical.core.options import Options, check_option_groups, group_options
from veridical.core.plugins import import_extra
from veridical.core.progress import Progress
from veridical.core.version import __version__
from veridical.data.io.annotations import read_mask
from veridical.data.io.images import SUFFIXES
from veridical.data.registry import open_dataset_with_settings
from veridical.data.sample import Unit
from veridical.data.selection import fingerprint_units, hash_file_if_readable, select_units
from veridical.engine.journal import Journal, UnitResult
from veridical.engine.predictor import ResolvedModel
from veridical.engine.scheduler import run_in_threads
from veridical.geometry.novel_view import render_orbit_view
from veridical.geometry.resampling import resize
from veridical.probes.common.augmentation_uncertainty import (
    COMBINED,
    UNCERTAINTY_FULL_SCALE,
    estimate_uncertainty,
)
from veridical.probes.common.colormaps import colorize_depth, colorize_error
from veridical.results.run_directory import RunDirectory, lock_directory
from veridical.workflows.inference import writers
from veridical.workflows.inference.masks import match_mask_files
from veridical.workflows.inference.record import FILE_NAME, PredictionRecord
from veridical.workflows.inference.session import InferenceSession, open_session

INDEX_FILE_NAME = "predictions.json"
RELATIVE_OUTPUTS = ("disparity", "depth")

IndexEntry = dict[str, Any]


class PredictOptions(Options):
    """Set as `predict.OPTION`."""

    depth_range: float = Field(DEFAULT_DEPTH_RANGE, gt=1, le=10_000)
    """The assumed ratio of maximum to minimum depth, for a relative model."""
    uncertainty: bool = True
    """Write the uncertainty map, which costs seven more forward passes per image."""
    orbit_degrees: float = Field(30, ge=-90, le=90)
    """The angle by which the camera orbits to the right for the novel view."""
    cloud_points: int = Field(500_000, ge=1000)
    """The maximum number of points in a point cloud."""


def predict(
    model: object,
    photos: str | PathLike[str],
    out: str | PathLike[str],
    *,
    mask: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    precision: Precision = "auto",
    device: str = "auto",
    resume: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Write each image's depth, preview, normals, uncertainty, point cloud and novel view.

    Args:
        model: One depth model, as for `audit`.
        photos: Any data that `audit` accepts.
        out: A directory that is new, is empty, or contains the same prediction, which is resumed.
        mask: Mirrors and glass to replace by the planes of their frames: one mask for all images,
            or a directory of masks named like the images.
        options: As for `--set`: `{"predict.depth_range": 10, "data.fov_degrees": 70}`.
        limit: Select this many evenly spaced images.
        precision: As for `audit`.
        device: As for `audit`.
        resume: Resume with a model that has no revision, asserting that its code is unchanged.
        progress: Show progress on standard error.

    Returns:
        The content of `predictions.json`: each image's depth unit and camera, and skipped images.
    """
    import_extra("trimesh", extra="predict")  # Fail before the model loads.
    settings, output_path = group_options(options or {}), Path(out).expanduser()
    check_option_groups(settings, ["predict"])
    predict_options = PredictOptions.parse(settings.get("predict", {}), prefix="predict.")
    dataset, data_options = open_dataset_with_settings(photos, settings)
    selection = fingerprint_units(select_units(dataset, data_options, limit), ())
    units = [selected.unit for selected in selection]
    names = [unit.name for unit in units]
    masks = {} if mask is None else match_mask_files(mask, dataset.units)
    reporter = Progress(enabled=progress)
    with open_session(model, settings, precision, str(device), reporter) as session:
        record = PredictionRecord(
            inputs_fingerprint=hash_json(
                [selected.compute_fingerprint(()) for selected in selection]
            ),
            masks_fingerprint=hash_json(
                {name: hash_file_if_readable(masks[name]) for name in names if name in masks}
            ),
            model_fingerprint=session.model.fingerprint,
            options=predict_options.model_dump(mode="json"),
            version=__version__,
        )
        resume_error = _find_resume_error(session.model, output_path, resume=resume)
        with lock_directory(output_path, FILE_NAME, record, resume_error) as (directory, _):
            try:
                entries, errors = _predict_pending(
                    units, masks, session, predict_options, directory, reporter
                )
                errors = {name: errors[name] for name in names if name in errors}
                if not entries:
                    name, reason = next(iter(errors.items()))
                    raise InputError(f"nothing could be predicted: {name}: {reason}")
            except BaseException:
                if not (directory.path / "depth").exists():
                    directory.abandon()
                raise
            model_info = session.model.info
            is_relative = model_info.output in RELATIVE_OUTPUTS
            index = {
                "format": 1,
                "model": {
                    "name": session.model.adapter.name,
                    "output": model_info.output,
                    "revision": model_info.revision,
                },
                "assumed_depth_range": predict_options.depth_range if is_relative else None,
                "photos": {name: entries[name] for name in names if name in entries},
                "left_out": errors,
            }
            directory.write(INDEX_FILE_NAME, (json.dumps(index, indent=2) + "\n").encode())
            directory.keep_work_directory = False
    return index


def _read_index(output_path: Path) -> dict[str, Any]:
    """Read `predictions.json`, or return an empty dictionary if it is missing or corrupt."""
    try:
        return dict(json.loads((output_path / INDEX_FILE_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _find_resume_error(model: ResolvedModel, output_path: Path, *, resume: bool) -> str | None:
    """Return the reason why existing predictions in `output_path` must not be reused, if any."""
    if model.info.revision is not None:
        return None
    predictions = f"predictions of {model.adapter.name}, whose code may have changed since"
    if _read_index(output_path).get("left_out") == {}:
        return f"{output_path} contains complete {predictions}: choose another --out"
    remedy = "pass --resume if it has not, or choose another --out"
    return None if resume else f"{output_path} contains {predictions}: {remedy}"


def _predict_pending(
    units: Sequence[Unit],
    masks: Mapping[str, Path],
    session: InferenceSession,
    options: PredictOptions,
    directory: RunDirectory,
    progress: Progress,
) -> tuple[dict[str, IndexEntry], dict[str, str]]:
    """Write the files of incomplete units. Return all index entries and errors, by unit name."""
    stems, errors = _assign_stems(units), dict[str, str]()

    def predict_unit(unit: Unit) -> tuple[str, IndexEntry, dict[str, bytes]] | None:
        try:
            mask = masks.get(unit.name)
            return unit.name, *_encode_outputs(unit, mask, session, options, stems[unit.name])
        except Skip as reason:
            errors[unit.name] = str(reason)
        except ModelFailure as failure:
            errors[unit.name] = f"the model {failure}"
        return None

    with closing(Journal(directory.work_directory / "journal.jsonl")) as journal:
        entries = _read_complete_entries(units, directory.path, journal)
        pending = [unit for unit in units if unit.name not in entries]
        with progress.show_bar(
            session.model.adapter.name, total=len(units), completed=len(entries)
        ) as advance:

            def write_unit(result: tuple[str, IndexEntry, dict[str, bytes]] | None) -> None:
                if result:
                    name, entry, files = result
                    for relative_path, content in files.items():
                        (directory.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
                        directory.write(relative_path, content)
                    journal.add(UnitResult("", "predict", name, rows=[entry]))
                    entries[name] = entry
                advance()

            run_in_threads(pending, predict_unit, write_unit, session.predictor.stop)
    return entries, errors


def _read_complete_entries(
    units: Sequence[Unit], output_path: Path, journal: Journal
) -> dict[str, IndexEntry]:
    """Read the index entries of earlier invocations whose depth file still exists."""
    entries = _read_index(output_path).get("photos", {})
    for unit in units:
        if result := journal.read(("", "predict", unit.name)):
            entries[unit.name] = result.rows[0]
    return {
        name: entry
        for name, entry in entries.items()
        if (output_path / f"depth/{entry['stem']}.npy").exists()
    }


def _assign_stems(units: Sequence[Unit]) -> dict[str, str]:
    """Map unit names to output stems that are unique on a case-insensitive file system.

    A stem is the unit's path without its extension. On a collision the extension is kept, and then
    "~N" is appended.
    """
    candidates = {}
    for unit in units:
        parts = PurePosixPath(unit.name).parts
        path = PurePosixPath(*(part for part in parts if part not in ("..", "/")))
        short_path = path.with_suffix("") if path.suffix.lower() in SUFFIXES else path
        candidates[unit.name] = str(short_path), str(path)
    short_counts = Counter(short_stem.lower() for short_stem, _ in candidates.values())
    use_counts, stems = Counter[str](), {}
    for name, (short_stem, full_stem) in candidates.items():
        stem = short_stem if short_counts[short_stem.lower()] == 1 else full_stem
        use_counts[key := stem.lower()] += 1
        stems[name] = stem if use_counts[key] == 1 else f"{stem}~{use_counts[key]}"
    return stems


def _encode_outputs(
    unit: Unit, mask: Path | None, session: InferenceSession, options: PredictOptions, stem: str
) -> tuple[IndexEntry, dict[str, bytes]]:
    """Predict `unit`. Return its index entry, and its file contents by relative path."""
    sample = unit.load()
    result, size = session.infer_depth(sample, unit.image.file), sample.size
    del sample  # Release the full-resolution image.
    raw_values = result.prediction.values
    if mask:
        try:
            result = result.apply_mask(read_mask(mask), str(mask), options.depth_range)
        except InputError as error:
            raise Skip(str(error)) from None
    depth, output = (
        result.prediction.to_relative_depth(options.depth_range),
        result.prediction.output,
    )
    depth_unit = "metres" if output == "metres" else "relative"
    full_size_depth = resize(depth, size)
    quantized, depth_scale = writers.quantize_depth(full_size_depth)
    preview = colorize_depth(depth, float(depth.min()), float(depth.max()))
    rgbd = writers.downsample_rgbd(result.sample.image, depth, result.camera, options.cloud_points)
    files = {
        "depth/{}.npy": writers.encode_npy(full_size_depth),
        "depth/{}.png": writers.encode_png(quantized, unit=depth_unit, per_count=repr(depth_scale)),
        "preview/{}.png": writers.encode_png(preview),
        "normals/{}.png": writers.encode_png(writers.render_normal_map(depth, result.camera)),
        "view/{}.png": writers.encode_png(render_orbit_view(*rgbd, degrees=options.orbit_degrees)),
    }
    points, colors = writers.make_point_cloud(*rgbd)
    if len(points):
        for extension, content in writers.encode_point_cloud(points, colors).items():
            files["cloud/{}." + extension] = content
    if output in RELATIVE_OUTPUTS:
        files["raw/{}.npy"] = writers.encode_npy(resize(raw_values, size))
    if options.uncertainty:
        uncertainty = estimate_uncertainty(result.sample, session.predict).maps[COMBINED]
        heatmap = colorize_error(uncertainty, full_scale=UNCERTAINTY_FULL_SCALE)
        files["uncertainty/{}.npy"] = writers.encode_npy(resize(uncertainty, size))
        files["uncertainty/{}.png"] = writers.encode_png(heatmap)

    entry = {
        "stem": stem,
        "width": size[1],
        "height": size[0],
        "unit": depth_unit,
        "per_count": depth_scale,
        "camera": asdict(result.camera.rescale(result.sample.size, size)),
        "focal_from": result.focal_source,
        **({"mask": mask.name, "mask_note": result.mask_warning} if mask else {}),
    }
    return entry, {template.format(stem): content for template, content in files.items()}
