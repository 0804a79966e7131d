"""Stereo benchmarks with ground-truth disparity: Middlebury and Booster."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Map
from veridical.core.camera import Camera
from veridical.data.datasets.common import CalibrationFile, DatasetBuilder, Sources
from veridical.data.io import annotations
from veridical.data.io.files import File, FileTree
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source


def read_middlebury(path: Path | None, options: DataOptions) -> Dataset:
    """Middlebury 2014 and its evaluation packs: the left image of each scene with ground truth."""
    options.resolve_split("train")
    builder = DatasetBuilder(tree := FileTree(path, "middlebury"))
    for match in tree.match_paths(r"([^/]+)/disp0(?:GT)?\.pfm"):
        directory, scene = match[1] + match[2], match[2]
        if files := builder.find_files(scene, f"{directory}/im0.png", f"{directory}/calib.txt"):
            calibration = CalibrationFile(files[1])
            camera = Camera.from_matrix(calibration.get_matrix("cam0", 3, 3))
            baseline, offset = (
                calibration.get_matrix(key, 1).item() for key in ("baseline", "doffs")
            )
            depth = _make_disparity_source(tree[match[0]], camera, baseline, offset)
            # Motorcycle and MotorcycleE differ only in lighting; Playtable has a variant too.
            base_scene = scene.partition("-")[0].rstrip("ELP")
            builder.add(scene, files[0], base_scene, {"depth": depth}, camera)
    return builder.build(family="middlebury")


def read_booster(path: Path | None, options: DataOptions) -> Dataset:
    """Booster: the 228 balanced training images of specular and transparent surfaces."""
    options.resolve_split("train")
    builder = DatasetBuilder(tree := FileTree(path, "booster"))
    for match in tree.match_paths(r"([^/]+)/camera_00/(im\d+)\.png"):
        prefix, scene, lighting = match.groups()
        if "unbalanced/" in prefix or "/test/" in prefix:
            continue
        directory, name = prefix + scene, f"{scene}/{lighting}"
        paths = f"{directory}/disp_00.npy", f"{directory}/calib_00-02.xml"
        if files := builder.find_files(name, *paths):
            with annotations.wrap_read_errors(files[1]):
                xml_root = ElementTree.fromstring(files[1].read_bytes())
                numbers = np.array(xml_root.findtext("proj_matL/data", "").split(), float)
                camera = Camera.from_matrix(numbers.reshape(3, 4))
                baseline = float(xml_root.findtext("baselineLR", ""))
            sources: Sources = {"depth": _make_disparity_source(files[0], camera, baseline, 0)}
            if material_file := tree.get(f"{directory}/mask_cat.png"):
                sources["labels"] = Source(material_file, _read_materials)
            builder.add(name, tree[match[0]], scene, sources, camera)
    names = ("unlabelled", "opaque", "transparent or mirror")
    return builder.build(
        family="booster", protocol="booster", expected_count=228, label_names=names
    )


def _make_disparity_source(file: File, camera: Camera, baseline_mm: float, offset: float) -> Source:
    settings = {"product": camera.fx * baseline_mm / 1000, "offset": offset}
    return Source(file, _read_disparity, settings)


def _read_disparity(file: File, product: float, offset: float) -> Map:
    return annotations.convert_to_depth(
        product / (annotations.convert_to_depth(annotations.read_measurements(file)) + offset)
    )


def _read_materials(file: File) -> NDArray[np.int32]:
    return np.where(annotations.read_ids(file) >= 2, np.int32(2), np.int32(1))
