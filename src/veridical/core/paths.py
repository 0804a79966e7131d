"""Checks on output directories."""

import os
from pathlib import Path

from veridical.core.errors import InputError

WORK_DIRECTORY = ".veridical-work"
"""The subdirectory of an output directory that holds locks, journals and temporary files."""
_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def is_empty_directory(path: Path) -> bool:
    """Return whether `path` is a directory with only hidden entries."""
    return path.is_dir() and all(is_hidden(entry.name) for entry in path.iterdir())


def require_new_directory(out: str | os.PathLike[str]) -> Path:
    """Return `out` as a path, or raise `InputError` if it exists and is not an empty directory."""
    if (directory := Path(out).expanduser()).exists() and not is_empty_directory(directory):
        raise InputError(f"{directory} is not empty: choose a new directory for --out")
    return directory


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile or operating system metadata."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES
