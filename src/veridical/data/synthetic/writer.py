"""Writes one scene's frames as a `dataset.toml` directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.random import Generator
from numpy.typing import NDArray

from veridical.data import counterparts as twins
from veridical.data import manifest, pairs
from veridical.data.synthetic.ordinal_pairs import sample_illusion_pairs
from veridical.data.synthetic.postprocessing import compute_exposure, tone_map_radiance
from veridical.data.synthetic.rendered_view import SyntheticFrame
from veridical.data.synthetic.scene import LABELS

DEPTH_SCALES = (0.0001, 0.0002, 0.0005, 0.001, 0.002)
"""Metres per stored unit. A scene uses the smallest for which its maximum depth fits 16 bits."""
COMPACT_DEPTH_SCALE = 0.001


def write_scene(
    directory: Path,
    frames: Sequence[SyntheticFrame],
    rng: Generator,
    *,
    heading: str,
    compact: bool,
) -> None:
    """Write `frames` into a new `directory`, all with the first frame's exposure.

    `rng` samples the ordinal pairs of each illusion. `heading` is the manifest's first line.
    `compact` selects JPEG and a depth scale of at least 1 mm.
    """
    depths = [frame.view.depth for frame in frames]
    depths += [frame.depicted for frame in frames if frame.depicted is not None]
    max_depth, min_scale = max(map(np.nanmax, depths)), COMPACT_DEPTH_SCALE if compact else 0
    depth_scale = next(
        scale for scale in DEPTH_SCALES if max_depth < 65535 * scale and scale >= min_scale
    )
    exposure, suffix = compute_exposure(frames[0].view.radiance), "jpg" if compact else "png"

    def make_path(layer: str, frame: SyntheticFrame, suffix: str = "png") -> Path:
        (directory / layer).mkdir(parents=True, exist_ok=True)
        return directory / layer / f"{frame.name}.{suffix}"

    ordinal_pairs = []
    for frame in frames:
        view, image_path = frame.view, make_path("rgb", frame, suffix)
        PIL.Image.fromarray(tone_map_radiance(view.radiance, exposure)).save(image_path, quality=88)
        layers: dict[str, NDArray[Any]] = {
            "labels": view.gbuffer.labels,
            "instances": view.gbuffer.instances,
        }
        for layer, depth in {"depth": view.depth, "depicted": frame.depicted}.items():
            if depth is not None:
                layers[layer] = np.nan_to_num(depth / depth_scale).round().astype(np.uint16)
        for layer, values in layers.items():
            PIL.Image.fromarray(values).save(make_path(layer, frame), optimize=compact)
        np.savetxt(make_path("poses", frame, "txt"), view.viewpoint.pose, "%.9g")
        np.savetxt(
            make_path("cameras", frame, "txt"), view.viewpoint.get_camera(view.size).matrix, "%.9g"
        )
        if frame.kinship and frame.kinship.role == "illusion" and frame.depicted is not None:
            image, category = f"rgb/{image_path.name}", frame.kinship.illusion
            ordinal_pairs += sample_illusion_pairs(
                rng, view.depth, frame.depicted, image=image, category=category
            )

    entries = {
        "images": f"rgb/*.{suffix}",
        "depth": "depth/*.png",
        "labels": "labels/*.png",
        "label_names": "label_names.txt",
        "instances": "instances/*.png",
        "poses": "poses/*.txt",
        "camera": "cameras/*.txt",
    }
    (directory / entries["label_names"]).write_text("\n".join(LABELS) + "\n")
    if any(frame.depicted is not None for frame in frames):
        entries["depicted_depth"] = "depicted/*.png"
    if counterparts := {frame.name: frame.kinship for frame in frames if frame.kinship}:
        entries |= {"twins": "twins.csv", "pairs": "pairs.jsonl"}
        twins.write_counterparts(directory / entries["twins"], counterparts)
        pairs.write_pairs(directory / entries["pairs"], ordinal_pairs)
    lines = [heading, "rendered = true", f"depth_unit = {depth_scale}"]
    lines += [f'{key} = "{value}"' for key, value in entries.items()]
    (directory / manifest.FILE_NAME).write_text("\n".join(lines) + "\n")
