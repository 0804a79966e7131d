"""Entry point discovery and optional dependencies."""

import shlex
from importlib import import_module
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, requires, version
from types import ModuleType
from typing import Literal

from veridical.core.errors import InputError


def list_entry_points(
    kind: Literal["probes", "models", "adapters", "datasets"],
) -> dict[str, EntryPoint]:
    """Return the entry points of the group `veridical.<kind>` by name, without importing them."""
    entries = entry_points(group=f"veridical.{kind}")
    return {name: entries[name] for name in sorted(entries.names)}


def get_package_version(package: str) -> str | None:
    """Return a package's version without importing it, or None if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def get_install_command(extra: str) -> str:
    """Return the pip command for an extra. It names the packages, since Veridical is not on PyPI.

    >>> get_install_command("render")  # doctest: +ELLIPSIS
    "pip install 'mitsuba>=...'"
    """
    requirements = (line.partition(";") for line in requires("veridical") or ())
    packages = [package for package, _, marker in requirements if extra in marker]
    return shlex.join(["pip", "install", *packages])


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Import a module that an extra provides, or raise `InputError` with the install command."""
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise InputError(
            f"the {extra} extra is not installed: {get_install_command(extra)}"
        ) from None
