"""The adapter for precomputed predictions, `saved:DIRECTORY`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Self

from veridical.core.arrays import Image
from veridical.core.errors import InputError, ModelFailure, Skip
from veridical.core.hashing import hash_array, hash_json
from veridical.core.model_options import SavedOptions
from veridical.core.model_types import Backend, DepthOutput, Frame, ModelInfo, Request
from veridical.data.io.annotations import MAP_SUFFIXES, read_measurements
from veridical.data.io.files import ArchiveMember, File, FileTree
from veridical.models.base import Model, Runner
from veridical.models.source import ModelSource

PREFIX = "saved:"


def get_stimulus_name(image: Image) -> str:
    """Return the content-based file stem that `veridical stimuli` uses for `image`."""
    return hash_array(image)[:20]


@dataclass(frozen=True, kw_only=True)
class SavedModel(Model):
    """A directory of maps, each named after its stimulus or, for an unmodified image, its unit."""

    options: SavedOptions = field(default_factory=SavedOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if not source.text.startswith(PREFIX):
            return None
        return cls(name=Path(source.text.removeprefix(PREFIX)).resolve().name, source=source.text)

    @cached_property
    def _files(self) -> dict[str, File]:
        """The files by relative path, without the suffix."""
        tree = FileTree(Path(self.source.removeprefix(PREFIX)).expanduser(), "saved")
        files = {}
        # A PNG preview may lie beside a numeric file. PNG is processed first, so it is overridden.
        for suffix in reversed(MAP_SUFFIXES):
            for path, file in tree.items():
                if path.lower().endswith(suffix):
                    files[path.partition("/")[2][: -len(suffix)]] = file
        if not files:
            raise InputError(f"{tree.root} holds no predictions ({', '.join(MAP_SUFFIXES)})")
        return files

    def needs_worker(self) -> bool:
        return False

    def get_info(self) -> ModelInfo:
        output, file_stats = self.get_declared_output(), {}
        for name, file in self._files.items():
            stat = (file.archive if isinstance(file, ArchiveMember) else file).stat()
            file_stats[name] = stat.st_size, stat.st_mtime_ns
        revision, inputs = hash_json(file_stats), frozenset({"name"})
        # Rereading a file costs no more than reading a cached copy.
        return ModelInfo(output, {}, revision, self.options.licence, inputs, cacheable=False)

    def load(self, backend: Backend) -> Runner[Request, DepthOutput]:
        return _SavedRunner(self._files, self.options)


class _SavedRunner(Runner[Request, DepthOutput]):
    def __init__(self, files: dict[str, File], options: SavedOptions) -> None:
        self._files, self._options = files, options
        # Reversed, so that the first of several files with one stem is used.
        self._files_by_stem = {PurePosixPath(name).name: files[name] for name in reversed(files)}
        self._has_stimuli = any(re.fullmatch("[0-9a-f]{20}", stem) for stem in self._files_by_stem)

    def preprocess(self, request: Request) -> DepthOutput:
        file = self._find_file(request.frame)
        try:
            values = read_measurements(file)
        except Skip as reason:
            raise ModelFailure(f"has a saved prediction that is unreadable ({reason})") from None
        if self._options.unit:
            return DepthOutput(values * self._options.unit)
        if self._options.output == "metres" and values.dtype.kind != "f":
            raise InputError(f"{file} holds integers: set model.unit to the depth scale in metres")
        return DepthOutput(values)

    def forward(self, batch: Sequence[Any]) -> Sequence[Any]:
        return batch

    def _find_file(self, frame: Frame) -> File:
        if name := frame.name:
            for candidate in (name, name.rpartition(".")[0], name.replace("/", "_")):
                if candidate in self._files:
                    return self._files[candidate]
        if (stem := get_stimulus_name(frame.image)) in self._files_by_stem:
            return self._files_by_stem[stem]
        if name:
            raise ModelFailure("has no saved prediction named after this unit")
        if self._has_stimuli:
            raise ModelFailure("has no saved prediction for one of this unit's stimuli")
        raise Skip("needs saved predictions for modified images: see veridical stimuli")
