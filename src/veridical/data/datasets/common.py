"""Utilities shared by the dataset readers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Floats, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.data.io.annotations import read_depth
from veridical.data.io.files import File, FileTree, read_text
from veridical.data.io.images import read_image
from veridical.data.sample import Dataset, Layer, Source, Unit

Sources = dict[Layer, Source]


@dataclass
class DatasetBuilder:
    """Collects a reader's units, and the reason why each incomplete frame was skipped."""

    tree: FileTree
    units: list[Unit] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)

    def add(
        self,
        name: str,
        image: File | Source,
        scene: str | None,
        layers: Sources,
        camera: Camera | Callable[[Size], Camera] | None,
        subset: str | None = None,
    ) -> None:
        """Append a unit. An `image` that is a file is read as an ordinary image."""
        source = image if isinstance(image, Source) else Source(image, read_image)
        self.units.append(Unit(name, source, scene, layers, camera, subset=subset))

    def find_files(self, name: str, *paths: str) -> list[File]:
        """Return the files at `paths`. If one is absent, record frame `name` and return `[]`."""
        if absent := [path for path in paths if path not in self.tree]:
            self.missing[name] = f"{absent[0].rpartition('/')[2]} is missing"
            return []
        return [self.tree[path] for path in paths]

    def build(self, *, metric: bool = True, **fields: Any) -> Dataset:
        """Return the dataset. `fields` are passed to `Dataset`."""
        if len({unit.name for unit in self.units}) < len(self.units):
            raise InputError(f"{self.tree.root} has duplicate frames: pass one copy's directory")
        return Dataset(tuple(self.units), missing=self.missing, metric=metric, **fields)


class CalibrationFile(dict[str, Floats]):
    """The numeric entries of a file with lines such as `P2: 1 0 0` or `cam0=[1 0; 0 1]`."""

    def __init__(self, file: File) -> None:
        self._file = file
        for name, text in re.findall(r"^[ \t]*(\w+)[ \t]*[:=](.*)", read_text(file), re.MULTILINE):
            self[name] = np.array(re.findall(r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?", text), float)

    def get_matrix(self, name: str, *shape: int) -> Floats:
        """Return entry `name` in `shape`. Raise `InputError` if it is missing or malformed."""
        values = self.get(name, np.empty(0))
        if values.size != np.prod(shape) or not np.isfinite(values).all():
            raise InputError(f"{self._file} needs {np.prod(shape)} numbers for {name}")
        return values.reshape(shape)


def make_depth_source(file: File, depth_scale: float) -> Source:
    """Return a source for a z-depth map, with `depth_scale` metres per stored unit."""
    return Source(file, read_depth, {"metres_per_count": depth_scale})


def make_pose_source(file: File, camera_to_world: NDArray[np.floating]) -> Source:
    """Return a source for one (4, 4) pose, already parsed from the trajectory `file`."""
    return Source(file, _read_pose, {"matrix": camera_to_world.tolist()})


def _read_pose(file: File, matrix: list[list[float]]) -> Floats:
    return np.array(matrix)
