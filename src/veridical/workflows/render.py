"""`render`: generates a dataset of synthetic scenes with exact ground truth."""

import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from pydantic import Field, field_validator

from veridical.core.arrays import Size
from veridical.core.errors import InputError
from veridical.core.options import ImageSize, Options, suggest_name
from veridical.core.paths import WORK_DIRECTORY
from veridical.core.plugins import import_extra
from veridical.core.progress import Progress
from veridical.data.io.files import read_text
from veridical.data.manifest import FILE_NAME
from veridical.data.synthetic import basic_scenes, forced_perspective, mirrors, paintings, panels
from veridical.data.synthetic.rendered_view import SyntheticFrame
from veridical.data.synthetic.writer import write_scene

KINDS: dict[str, Callable[[np.random.Generator, Size], list[SyntheticFrame]]] = {
    "room": basic_scenes.generate_room,
    "street": basic_scenes.generate_street,
    "zoom": basic_scenes.generate_zoom,
    "views": basic_scenes.generate_views,
    "mirror": mirrors.generate_mirror,
    "panel": panels.generate_panel,
    "alcove": paintings.generate_alcove,
    "anamorphic": paintings.generate_anamorphic,
    "mask": forced_perspective.generate_hollow_mask,
    "ames": forced_perspective.generate_ames_room,
    "forced": forced_perspective.generate_forced_perspective,
}
GROUPS = {"all": list(KINDS), "illusions": list(KINDS)[5:]}
GENERATOR_VERSION = 1
"""Increment this when a seed's scene changes, so that no dataset mixes two versions."""
VALID_SIDES = range(48, 2049, 4)


class _RenderOptions(Options):
    scenes: int = Field(ge=1, le=100_000)
    seed: int = Field(ge=0)
    size: ImageSize
    compact: bool

    @field_validator("size")
    @classmethod
    def _check_size(cls, size: Size) -> Size:
        if not all(side in VALID_SIDES for side in size):
            raise ValueError(
                f"each side must be a multiple of 4, from {VALID_SIDES[0]} to {VALID_SIDES[-1]}"
            )
        if not 1 <= size[1] / size[0] <= 2:
            raise ValueError("the width must be from 1 to 2 times the height")
        return size

    @property
    def header(self) -> str:
        """The first line of a scene's manifest: the parameters that its directory's name omits."""
        flags = f"--size {self.size[1]}x{self.size[0]}" + (" --compact" if self.compact else "")
        return f"# Made by veridical render {flags}, edition {GENERATOR_VERSION}"


def render(
    out: str | PathLike[str],
    kind: str | Sequence[str] = "room",
    *,
    scenes: int = 8,
    seed: int = 0,
    size: str | int | Size = "640x480",
    compact: bool = False,
    progress: bool = True,
) -> list[Path]:
    """Render scenes into a directory that `audit` accepts as data. Existing scenes are kept.

    Args:
        out: The output directory. Each scene is a subdirectory named KIND-SEED-NUMBER.
        kind: One or more of room, street, zoom, views, mirror, panel, alcove, anamorphic, mask,
            ames and forced. "illusions" is the last six, and "all" is every kind.
        scenes: The number of scenes of each kind.
        seed: Determines each scene, together with its kind and number.
        size: The image size, as WIDTHxHEIGHT or (rows, columns).
        compact: Write JPEG, and depth in millimetres.
        progress: Show progress on standard error.

    Returns:
        The scene directories.
    """
    values = {"scenes": scenes, "seed": seed, "size": size, "compact": compact}
    options, root = _RenderOptions.parse(values, prefix=""), Path(out).expanduser()
    kinds = _expand_kinds(kind)
    if root.is_file() or (root / FILE_NAME).exists():
        raise InputError(f"{root} is a file or an existing dataset: choose another directory")
    jobs = {
        root / f"{name}-{options.seed}-{index:04}": (name, index)
        for index in range(options.scenes)
        for name in kinds
    }
    pending = [directory for directory in jobs if not _is_rendered(directory, options.header)]
    if pending:
        import_extra("mitsuba", extra="render")
    with Progress(enabled=progress).show_bar(
        "Scenes", total=len(jobs), completed=len(jobs) - len(pending)
    ) as advance:
        # Several processes can share the jobs. Locked scenes are awaited only in the second pass.
        for blocking in (False, True):
            for directory in list(pending):
                with suppress(Timeout):
                    _render_scene(directory, *jobs[directory], options, blocking=blocking)
                    pending.remove(directory)
                    advance()
    return list(jobs)


def _expand_kinds(requested: str | Sequence[str]) -> list[str]:
    names = [name.lower() for name in ([requested] if isinstance(requested, str) else requested)]
    for name in names:
        if name not in KINDS | GROUPS:
            hint = suggest_name(name, [*KINDS, *GROUPS])
            raise InputError(f"{name} is not a kind of scene; {hint}")
    return list(dict.fromkeys(kind for name in names for kind in GROUPS.get(name, [name])))


def _is_rendered(directory: Path, header: str) -> bool:
    if not directory.exists():
        return False
    manifest = directory / FILE_NAME
    if not (manifest.is_file() and read_text(manifest).splitlines()[:1] == [header]):
        raise InputError(
            f"{directory} was not rendered with these settings: choose another directory"
        )
    return True


def _render_scene(
    directory: Path, kind: str, index: int, options: _RenderOptions, *, blocking: bool
) -> None:
    """Render into a temporary directory and rename it, so that a scene appears atomically."""
    temp_directory = directory.parent / WORK_DIRECTORY / directory.name
    # The lock file is not deleted, since another process may be about to open it.
    with FileLock(temp_directory.with_suffix(".lock"), blocking=blocking):
        if not _is_rendered(directory, options.header):
            shutil.rmtree(temp_directory, ignore_errors=True)
            rng = np.random.default_rng([options.seed, zlib.crc32(kind.encode()), index])
            frames = KINDS[kind](rng, options.size)
            write_scene(
                temp_directory, frames, rng, heading=options.header, compact=options.compact
            )
            temp_directory.rename(directory)
