"""Finds the adapter for a MODEL argument."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from veridical.core import plugins
from veridical.core.errors import InputError, describe_error
from veridical.core.options import suggest_name
from veridical.models.adapters.exported import ExportedModel
from veridical.models.adapters.external import ExternalCodeModel
from veridical.models.adapters.function import CodeModel, wrap_callable
from veridical.models.adapters.hf_depth import CheckpointModel
from veridical.models.adapters.hf_vlm import ChatModel
from veridical.models.adapters.openai_api import ServedModel
from veridical.models.adapters.research import ResearchModel
from veridical.models.adapters.sam import SegmentAnythingModel
from veridical.models.adapters.saved import SavedModel
from veridical.models.aliases import ALIASES, find_alias
from veridical.models.base import Model
from veridical.models.source import ModelSource
from veridical.models.standalone.worker import import_code

BUILTIN_ADAPTERS: tuple[type[Model], ...] = (
    ServedModel,
    SavedModel,
    ExportedModel,
    ResearchModel,
    SegmentAnythingModel,
    ChatModel,
    CheckpointModel,
)
"""Tried in order, after the plug-ins. The last accepts any directory or hub id.

They are not entry points, because a worker process imports Veridical without its package metadata.
"""


def open_model(
    model: object, label: str | None = None, is_external: Callable[[str], bool] = lambda _: False
) -> Model:
    """Return the adapter for `model`. This loads no weights, but it imports `file.py:name`.

    Args:
        model: An adapter, a function, a module, a path, or a string that may start with `LABEL=`.
        label: Overrides the model's name.
        is_external: Returns, for a label, whether only another environment may import its code.
    """
    if isinstance(model, os.PathLike):
        if not (path := Path(model).expanduser().resolve()).exists():
            raise InputError(f"{os.fspath(model)} does not exist")
        adapter = _find_adapter(ModelSource(os.fspath(model), path.name, path))
        if adapter is None:
            raise InputError(f"{os.fspath(model)} is not a directory or an exported model")
    elif isinstance(model, str):
        if (match := re.fullmatch(r"([^=/\\:]+)=(.+)", model)) and not Path(model).exists():
            label, model = label or match[1], match[2]
        adapter = _open_string(model, lambda name: is_external(label or name))
    else:
        adapter = wrap_callable(model)
    return replace(adapter, name=label) if label else adapter


def _open_string(text: str, is_external: Callable[[str], bool]) -> Model:
    entry_points = plugins.list_entry_points("models")
    if text in entry_points and text not in ALIASES:
        return replace(wrap_callable(entry_points[text].load()), name=text, source=text)
    if adapter := _find_adapter(_parse_source(text)):
        return adapter
    if match := re.fullmatch(r"(.+):([\w.]+)", text):
        location, name = match.groups()
        if location.endswith(".py") and not Path(location).expanduser().is_file():
            raise InputError(f"{location} does not exist")
        if is_external(name):
            return ExternalCodeModel(name=name, source=text)
        return _import_model(location, name)
    if text.endswith(".py"):
        raise InputError(f"name the model in the file: {text}:NAME")
    hint = suggest_name(text, [*ALIASES, *entry_points], fallback="see veridical list models")
    raise InputError(f"{text} is not an alias, a hub id, a directory or file.py:name; {hint}")


def _parse_source(text: str) -> ModelSource:
    if alias := ALIASES.get(text):
        return ModelSource(alias.source, text, is_hub_id=True, alias=alias)
    if text and os.path.isdir(directory := os.path.expanduser(text)):  # noqa: PTH111, PTH112
        path = Path(directory).resolve()
        return ModelSource(text, path.name, path)
    is_hub_id = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", text))
    return ModelSource(text, text.rpartition("/")[2], None, is_hub_id, find_alias(text))


def _find_adapter(source: ModelSource) -> Model | None:
    plugin_adapters = [entry.load() for entry in plugins.list_entry_points("adapters").values()]
    models = (adapter.from_source(source) for adapter in (*plugin_adapters, *BUILTIN_ADAPTERS))
    return next(filter(None, models), None)


def _import_model(location: str, name: str) -> Model:
    try:
        module = import_code(location)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{location} cannot be imported ({describe_error(error)})") from error
    try:
        model = wrap_callable(attrgetter(name)(module))
    except AttributeError:
        names = (key for key, value in vars(module).items() if isinstance(value, Model))
        raise InputError(f"{location} has no {name}; {suggest_name(name, names)}") from None
    if isinstance(model, CodeModel) and module.__file__:
        model = model.with_source_file(Path(module.__file__), name)
    return replace(model, name=name, source=f"{location}:{name}")
