"""User-supplied mirror and glass masks for `predict` and `measure`."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path, PurePosixPath

from veridical.core.arrays import Mask, Size
from veridical.core.errors import InputError
from veridical.data.io.files import FileTree
from veridical.data.io.images import SUFFIXES
from veridical.data.io.tables import make_name_matcher
from veridical.data.sample import Unit
from veridical.geometry.resampling import get_size, resize_nearest

ASPECT_RATIO_TOLERANCE = 0.02


def match_mask_files(path: str | PathLike[str], units: Sequence[Unit]) -> dict[str, Path]:
    """Map unit names to masks. `path` is one file for all units, or a directory matched by name."""
    path = Path(path).expanduser()
    if path.is_file():
        return dict.fromkeys((unit.name for unit in units), path)
    match_name = make_name_matcher((unit.name, unit.image.file.name) for unit in units)
    masks: dict[str, Path] = {}
    for key, file in FileTree(path, "masks").items():
        if isinstance(file, Path) and file.suffix.lower() in {*SUFFIXES, ".npy"}:
            stem = str(PurePosixPath(key.partition("/")[2]).with_suffix(""))
            if (name := match_name(stem)) is None:
                raise InputError(f"the name of the mask {file} must match exactly one image")
            if masks.setdefault(name, file) != file:
                raise InputError(f"{masks[name]} and {file} are both masks of {name}: remove one")
    if not masks:
        raise InputError(f"{path} contains no masks, such as .png files")
    return masks


def resize_mask(mask: Mask, size: Size, mask_name: str) -> Mask:
    """Resize `mask` to `size`. Raise `InputError` if their aspect ratios differ."""
    (height, width), aspect_ratio = get_size(mask), size[1] / size[0]
    if not math.isclose(width / height, aspect_ratio, rel_tol=ASPECT_RATIO_TOLERANCE):
        raise InputError(
            f"{mask_name} is {width}x{height}, but must have the aspect ratio of the upright "
            f"image ({aspect_ratio:.2f}:1)"
        )
    return resize_nearest(mask, size)
