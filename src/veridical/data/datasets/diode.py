"""DIODE: laser-scanned indoor and outdoor scenes."""

from pathlib import Path

from veridical.core.camera import Camera
from veridical.data.datasets.common import DatasetBuilder, Sources, make_depth_source
from veridical.data.io import annotations
from veridical.data.io.files import FileTree
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source

CAMERA = Camera(fx=886.81, fy=927.06, cx=512, cy=384)
FRAME_COUNTS = {"val": 771, "indoors": 325, "outdoor": 446, "train": None}


def read_diode(path: Path | None, options: DataOptions) -> Dataset:
    """DIODE: the 771 validation frames, their indoors or outdoor subset, or the training split."""
    builder = DatasetBuilder(tree := FileTree(path, "diode"))
    matches = tree.match_paths(r"(indoors|outdoor)/scene_\d+/(scan_\d+)/([^/]+)\.png")
    is_train_only = all(match[1].endswith("train/") for match in matches)
    split = options.resolve_split(*(["train"] if is_train_only else []), *FRAME_COUNTS)
    for match in matches:
        prefix, subset, scan, name = match.groups()
        if prefix.endswith("train/") != (split == "train") or split not in {subset, "val", "train"}:
            continue
        stem = match[0].removesuffix(".png")
        paths = match[0], f"{stem}_depth.npy", f"{stem}_depth_mask.npy"
        if files := builder.find_files(name, *paths):
            sources: Sources = {
                "depth": make_depth_source(files[1], 1.0),
                "ignore": Source(files[2], annotations.read_ignore_mask),
            }
            # Validation has only six scenes, so the independent unit is the scan.
            builder.add(name, files[0], scan, sources, CAMERA, subset=subset)
    return builder.build(family="diode", protocol="paper-diode", expected_count=FRAME_COUNTS[split])
