"""Finds the weights files that user code names, so that its identity changes when they do.

The search is static, so it covers lazy loading and libraries that open files natively. A path
that is computed at run time and never stored is not found.
"""

# ruff: noqa: PTH111, PTH112, PTH113 (pathlib raises on some strings that are not paths)

import inspect
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType

from veridical.core.hashing import hash_file, hash_json

WEIGHTS_SUFFIXES = {
    ".bin", ".ckpt", ".engine", ".gguf", ".h5", ".joblib", ".keras", ".msgpack", ".npy", ".npz",
    ".onnx", ".pb", ".pickle", ".pkl", ".pt", ".pt2", ".pth", ".safetensors", ".tflite", ".xml",
}  # fmt: skip
CHECKPOINT_MARKERS = ("config.json", "model_index.json", "saved_model.pb")
"""A named directory counts as a checkpoint only if it holds one of these."""
MAX_PATH_LENGTH, MAX_COLLECTION_LENGTH = 1024, 100


def hash_referenced_weights(target: object, source_file: Path | None = None) -> list[str]:
    """Return a hash of each weights file or checkpoint directory that the code refers to.

    Args:
        target: A callable, whose constants, defaults, closure, attributes and globals are searched,
            with those of the functions that it refers to in its own module.
        source_file: A Python file whose string literals are searched too. Relative paths are tried
            against its directory as well as the working directory.
    """
    roots, directories = [target], {Path.cwd()}
    if source_file:
        directories.add(source_file.resolve().parent)
        with suppress(SyntaxError, ValueError):  # A compiled module, or another Python's syntax.
            roots.append(compile(source_file.read_bytes(), source_file, "exec"))
    names = set(_iterate_strings(roots, getattr(target, "__module__", None)))
    # A path may be joined from a directory and a file name, as in HERE / "weights" / "best.pt".
    directories |= {path for path in _join_paths(directories, names) if os.path.isdir(path)}
    hashes = set()
    for path in _join_paths(directories, names):
        if path.suffix.lower() in WEIGHTS_SUFFIXES and os.path.isfile(path):
            weights = path.with_suffix(".bin") if path.suffix == ".xml" else path
            hashes |= {_hash_named_file(file) for file in {path, weights} if file.is_file()}
        elif path != Path.cwd() and any(os.path.isfile(path / name) for name in CHECKPOINT_MARKERS):
            hashes.add(hash_model_directory(path))
    return sorted(hashes)


def hash_model_directory(directory: Path) -> str:
    """Hash the weights, code and configuration under `directory`, excluding hidden entries."""
    suffixes = WEIGHTS_SUFFIXES | {".py", ".json", ".yaml", ".yml", ".txt", ".model", ".jinja"}
    hashes = {}
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for file in (parent / name for name in names if not name.startswith(".")):
            if file.suffix.lower() in suffixes and file.is_file():
                hashes[file.relative_to(directory).as_posix()] = hash_file(file)
    return hash_json(hashes)


def _hash_named_file(file: Path) -> str:
    return hash_json([file.name, hash_file(file)])


def _join_paths(directories: Iterable[Path], names: Iterable[str]) -> set[Path]:
    return {base / os.path.expanduser(name) for name in names for base in directories}


def _iterate_strings(roots: list[object], module_name: str | None) -> Iterator[str]:
    """Yield the strings and paths that are reachable without leaving the user's own module."""
    pending, visited = list(roots), dict[int, object]()
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited[id(value)] = value  # The reference keeps the id from being reused.
        if isinstance(value, str | Path):
            if 0 < len(text := str(value)) <= MAX_PATH_LENGTH and text.isprintable():
                yield text
        elif isinstance(value, list | tuple | dict) and len(value) <= MAX_COLLECTION_LENGTH:
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, CodeType):
            pending += value.co_consts
        elif isinstance(value, partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, FunctionType):
            if value.__module__ == module_name or not module_name:
                pending += _list_references(value)
            pending.append(getattr(value, "__wrapped__", None))
        elif (owner := value if isinstance(value, type) else type(value)).__module__ == module_name:
            pending += [owner, *getattr(value, "__dict__", {}).values()]
        elif callable(value):  # Such as a loader under functools.cache.
            pending.append(inspect.getattr_static(value, "__wrapped__", None))


def _list_references(function: FunctionType) -> list[object]:
    references: list[object] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    references += [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            references.append(cell.cell_contents)
    return references
