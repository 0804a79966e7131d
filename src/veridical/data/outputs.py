"""Detect Veridical's output files, so that data readers do not treat them as input.

Names such as `predictions.json` are common in third-party data, so a marker file counts only if
its content also has the expected prefix.
"""

import re
from collections.abc import Collection, Mapping

from veridical.core.hashing import Readable

HEADER_BYTES = 4096
DIRECTORY_MARKERS = {
    "predict.json": rb'\{\s*"format": \d+,\s*"inputs_fingerprint":',
    "predictions.json": rb'\{\s*"format": \d+,\s*"model": \{\s*"name":',
    "stimuli.json": rb'\{\s*(\}|"[0-9a-f]{20}\.png":)',
    "trials.js": rb"const STUDY = ",
    "tuning.json": rb'\{\s*"format": \d+,\s*"complete":',
    "dataset.toml": rb"# Made by veridical render ",
}
"""For each marker's file name, a regular expression that matches the start of its content."""
PREDICTION_SUBDIRECTORIES = frozenset({"depth", "normals", "preview", "view"})
OPTIONAL_PREDICTION_SUBDIRECTORIES = frozenset({"cloud", "raw", "uncertainty"})
GENERATED_TRACK_PREFIX = rb'\{"format":\d+,"track":.*"data":'


def is_run_directory(file_names: Collection[str], subdirectories: Collection[str]) -> bool:
    """Return whether a directory is a run directory with an `exhibits` subdirectory."""
    return "run.json" in file_names and "exhibits" in subdirectories


def is_output_directory(files: Mapping[str, Readable], subdirectories: Collection[str]) -> bool:
    """Return whether Veridical wrote a directory, given its visible files and subdirectories."""
    if is_run_directory(files, subdirectories):
        return True
    # In the first release, an interrupted `predict` left no marker.
    required = set(subdirectories) - OPTIONAL_PREDICTION_SUBDIRECTORIES
    return (not files and required == PREDICTION_SUBDIRECTORIES) or any(
        name in files and _has_prefix(files[name], pattern)
        for name, pattern in DIRECTORY_MARKERS.items()
    )


def is_contact_sheet(name: str, files: Mapping[str, Readable]) -> bool:
    """Return whether `name`, among one directory's `files`, is the PNG that `tracks` writes."""
    stem, _, suffix = name.rpartition(".")
    candidates = (files.get(f"{stem}.{extension}") for extension in ("jsonl", "json"))
    return suffix == "png" and any(
        _has_prefix(file, GENERATED_TRACK_PREFIX) for file in candidates if file
    )


def _has_prefix(file: Readable, pattern: bytes) -> bool:
    try:
        with file.open("rb") as stream:
            return bool(re.match(pattern, stream.read(HEADER_BYTES)))
    except OSError:
        return False
