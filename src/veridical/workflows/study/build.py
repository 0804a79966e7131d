"""`study build`: write a static site of ordinal depth trials, without their ground truth."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from veridical.core.arrays import Image
from veridical.core.errors import InputError, Skip
from veridical.core.hashing import hash_array, hash_json
from veridical.core.options import check_option_groups, group_options
from veridical.core.paths import require_new_directory
from veridical.data.builtin import get_builtin_room
from veridical.data.io.files import read_text
from veridical.data.pairs import Pair
from veridical.data.registry import open_dataset_with_settings
from veridical.data.sample import Sample
from veridical.data.selection import select_units
from veridical.stimuli.ordinal import TRANSFORMS, apply_transform, transform_point
from veridical.workflows.inference.writers import encode_jpeg

PAGE_DIRECTORY = Path(__file__).with_name("page")
MAX_STIMULUS_PIXELS = 1_000_000
FLASH_MILLISECONDS, GAME_TRIAL_COUNT = 200, 12
PRACTICE_POINTS = [((0.2, 0.85), (0.7, 0.3)), ((0.35, 0.25), (0.8, 0.8))]
"""Point pairs in the built-in room, as fractions of its width and height."""
BUILTIN_CREDIT = "Every image is a scene that Veridical rendered."


def build_study(
    out: str | PathLike[str],
    pairs: str | PathLike[str] = "sample",
    *,
    trials: int = 80,
    credits: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> int:
    """Write a static, anonymous study page for any web host or local disk. Return its pair count.

    Args:
        out: A new or empty directory.
        pairs: A file of pairs, or a dataset with pairs. By default, the built-in illusions.
        trials: The maximum number of pairs per participant, who gets a random subset.
        credits: A text file with one image credit per line. The paper's JSON includes its own.
        options: `data.` options, as for `--set`.
    """
    settings, output_directory = group_options(options or {}), require_new_directory(out)
    check_option_groups(settings, [], allow_models=False)
    if trials < 1:
        raise InputError(f"trials = {trials}: it must be 1 or more")
    dataset, data_options = open_dataset_with_settings(pairs, settings)
    units = [unit for _, unit in select_units(dataset, data_options, None) if unit.has("pairs")]
    if not units:
        raise InputError(
            f"{pairs} has no pairs: pass a file of pairs, or scenes from veridical render"
        )

    credit_lines = [*_read_embedded_credits(units[0].layers["pairs"].file)]
    if credits:
        credit_lines += read_text(Path(credits).expanduser()).splitlines()
    if all(unit.reserved_for for unit in units):
        credit_lines.append(BUILTIN_CREDIT)
    files = {file.name: file.read_bytes() for file in PAGE_DIRECTORY.iterdir()}
    stimuli: dict[str, dict[str, Any]] = {}
    for unit in units:
        try:
            sample = unit.load({"pairs"})
        except Skip as reason:
            raise InputError(f"{unit.image.file}: {reason}") from None
        sample = sample.limit_area(MAX_STIMULUS_PIXELS)
        stimuli |= {stimulus["id"]: stimulus for stimulus in _make_stimuli(sample, files)}

    room = get_builtin_room().load()
    height, width = room.size
    points = [[(x * width, y * height) for x, y in pair] for pair in PRACTICE_POINTS]
    practice_pairs = [Pair(image="", a=a, b=b, closer="a") for a, b in points]
    pair_ids = sorted(stimuli)  # The input order could reveal the ground truth.
    study = {
        "id": hash_json(pair_ids)[:12],
        "flash_ms": FLASH_MILLISECONDS,
        "lengths": {
            "study": min(trials, len(stimuli)),
            "game": min(GAME_TRIAL_COUNT, len(stimuli)),
        },
        "transforms": TRANSFORMS,
        "pairs": [stimuli[pair_id] for pair_id in pair_ids],
        "practice": [*_make_stimuli(Sample(room.image, pairs=practice_pairs), files)],
        "credits": [line.strip() for line in credit_lines if line.strip()],
    }
    # A file: URL can load a script but cannot fetch JSON.
    # trials.js is written first, because it marks the directory as output for the data readers.
    files = {"trials.js": f"const STUDY = {json.dumps(study)};\n".encode()} | files
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (output_directory / name).write_bytes(content)
    return len(stimuli)


def _make_stimuli(sample: Sample, files: dict[str, bytes]) -> Iterator[dict[str, Any]]:
    """Yield the page's record of each pair of `sample`, and add its images to `files`."""
    image_paths = {
        name: _add_image(apply_transform(sample.image, name), files) for name in TRANSFORMS
    }
    height, width = sample.size
    for pair in sample.pairs:
        views = {}
        for transform, image_path in image_paths.items():
            # Sort left to right, because some datasets always list the closer point first.
            points = (
                transform_point(point, transform, sample.size) for point in sorted([pair.a, pair.b])
            )
            normalized_points = [
                [round((x + 0.5) / width, 4), round((y + 0.5) / height, 4)] for x, y in points
            ]
            views[transform] = {"image": image_path, "points": normalized_points}
        yield {"id": pair.id, "aspect": width / height, "views": views}


def _add_image(image: Image, files: dict[str, bytes]) -> str:
    """Add `image` to `files` without EXIF and under an anonymous name. Return its path."""
    path = f"images/{hash_array(image)[:16]}.jpg"
    files[path] = encode_jpeg(image, quality=92)
    return path


def _read_embedded_credits(file: Any) -> Iterator[str]:
    """Yield the image credits in `file`, if it has the paper's JSON format."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        credits = json.loads(read_text(file))["credits"]
        for credit in credits.values() if isinstance(credits, dict) else credits:
            yield ", ".join(str(value) for key, value in credit.items() if key != "img")
