"""Recovers the arguments of a stored run, for the commands that open its data or models again.

Relative paths are resolved against the run's origin. A `run.json` may come from anyone, so the code
that it names is run only if `trust_models` has left a marker for it in this user's cache.
"""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from veridical.core import plugins
from veridical.core.errors import InputError
from veridical.core.options import normalize_option_name, suggest_name
from veridical.core.progress import Progress
from veridical.data.registry import transform_source_path
from veridical.engine.cache import get_cache_directory
from veridical.models.registry import open_model
from veridical.results.run import Run
from veridical.results.schema import ModelRecord

CODE_OPTIONS = {"python", "code", "allow_remote_code", "allow_pickle"}
"""The model options that start a program, import code or unpickle a file."""
PATH_OPTIONS = {"points", "pairs", "weights", "code", "pictures_from", "published_figures"}
"""The data, model and probe options whose value is always a path."""


def resolve_data_source(run: Run) -> str:
    """Return the run's data source, with its path valid from the current directory."""
    return transform_source_path(run.record.data.source, partial(_resolve_path, run))


def resolve_options(run: Run, group: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored `options` as `{"GROUP.NAME": value}`, with their paths resolved."""
    resolved = {}
    for name, value in options.items():
        is_path = isinstance(value, str) and (
            name in PATH_OPTIONS
            or (name == "protocol" and ".toml" in value.lower())
            or (name == "python" and _exists(run, value))  # Otherwise it is on the PATH.
        )
        resolved[f"{group}.{name}"] = _resolve_path(run, value) if is_path else value
    return resolved


def trust_models(run: Run, models: Sequence[ModelRecord]) -> None:
    """Record that this user has run the code of `models` from the current directory.

    Pass the models that the user requested. `run.record` may have been read from the directory.
    """
    for model in models:
        if _is_code_source(model.source) or _list_code_options(model):
            marker = _get_marker_path(run, Path.cwd(), model)
            with suppress(OSError):  # Without the marker, the user has to pass the model again.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()


def restore_models(
    run: Run, records: Sequence[ModelRecord], models: object, progress: Progress
) -> tuple[dict[str, object], dict[str, Any]]:
    """Return the models of `records` by label, and their options, as `audit` takes them.

    `models` are passed by the user, and replace the stored ones with the same label or source.
    That does not authorise an untrusted run's `CODE_OPTIONS`, which are dropped.

    Raises:
        InputError: A model is not in `models`, and has no source or names untrusted code.
    """
    replacements = label_models(models, run.record.models)
    labels = [model.label for model in run.record.models]
    for label in replacements:
        if label not in labels:
            raise InputError(f"{run.path} has no model {label}; {suggest_name(label, labels)}")
    restored, options = {}, dict[str, Any]()
    for record in records:
        source, is_trusted = _resolve_model_source(run, record.source), _is_trusted(run, record)
        untrusted_options = [] if is_trusted else _list_code_options(record)
        set_flags = "".join(
            f" --set {shlex.quote(f'model.{record.label}.{name}={record.options[name]}')}"
            for name in untrusted_options
        )
        if record.label in replacements:
            if set_flags:
                progress.log(f"Ignoring stored options that run code, unless you pass{set_flags}")
        elif not record.source:
            raise InputError(
                f"{record.label} was made in Python: use veridical.explain(run, models=...)"
            )
        elif untrusted_options or (_is_code_source(source) and not is_trusted):
            raise InputError(
                f"{run.path} was not made by you on this machine, and its model {record.label} "
                f"runs code. If you trust that code, pass --model {shlex.quote(source)}{set_flags}"
            )
        restored[record.label] = replacements.get(record.label, source)
        allowed = {k: v for k, v in record.options.items() if k not in untrusted_options}
        options |= resolve_options(run, f"model.{record.label}", allowed)
    return restored, options


def label_models(models: object, records: Sequence[ModelRecord] = ()) -> dict[str, object]:
    """Convert `audit`'s `models` argument, or None, to a dictionary without importing any code.

    A model that is the source of some of `records` gets their labels.
    """
    if models is None or isinstance(models, Mapping):
        return dict(models or {})
    labeled: dict[str, object] = {}
    for model in models if isinstance(models, list | tuple) else [models]:
        if labels := [record.label for record in records if record.source == model]:
            labeled |= dict.fromkeys(labels, model)
        else:
            label = open_model(model, is_external=lambda _: True).name
            labeled[label] = model.removeprefix(f"{label}=") if isinstance(model, str) else model
    return labeled


@contextmanager
def extend_import_path(run: Run) -> Iterator[None]:
    """Make a trusted run's `module:name` models importable from its origin, within the block."""
    origin = str(run.origin_directory)
    is_needed = origin not in sys.path and any(_is_trusted(run, m) for m in run.record.models)
    if is_needed:
        sys.path.append(origin)
    try:
        yield
    finally:
        if is_needed and origin in sys.path:
            sys.path.remove(origin)


def _resolve_path(run: Run, path: str) -> str:
    if not path or run.origin_directory == Path.cwd():
        return path
    return str(run.origin_directory / Path(path).expanduser())


def _exists(run: Run, path: str) -> bool:
    return os.path.exists(run.origin_directory / path)  # noqa: PTH110 (never raises)


def _resolve_model_source(run: Run, source: str) -> str:
    if source.startswith("saved:"):
        return f"saved:{_resolve_path(run, source.removeprefix('saved:'))}"
    if match := re.fullmatch(r"(.+\.py):([\w.]+)", source):
        return f"{_resolve_path(run, match[1])}:{match[2]}"
    is_path = source not in plugins.list_entry_points("models") and _exists(run, source)
    return _resolve_path(run, source) if is_path else source


def _is_code_source(source: str) -> bool:
    """Return whether `source` has the form `file.py:name` or `module:name`."""
    return bool(re.fullmatch(r"(?!saved:.|openai:.).+:[\w.]+", source))


def _list_code_options(model: ModelRecord) -> list[str]:
    # Names are parsed as in `group_options`, so that no other spelling gets through.
    return [
        name
        for name, value in model.options.items()
        if value and normalize_option_name(name.rpartition(".")[2]) in CODE_OPTIONS
    ]


def _get_marker_path(run: Run, origin: Path, model: ModelRecord) -> Path:
    # SHA-256, because `hash_json` is not collision-resistant.
    identity = [str(origin.resolve()), run.record.started, model.source, model.options]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return get_cache_directory() / "trusted-models" / digest


def _is_trusted(run: Run, model: ModelRecord) -> bool:
    try:
        owner = _get_marker_path(run, run.origin_directory, model).stat().st_uid
    except OSError:
        return False
    return sys.platform == "win32" or owner == os.getuid()  # Users can share a cache directory.
