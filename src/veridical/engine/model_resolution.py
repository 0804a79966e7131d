"""Opens the requested models, applies their options, and lists their backends."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from veridical.core.errors import InputError
from veridical.core.model_options import ModelOptions
from veridical.core.model_types import Backend, OutputKind, Precision
from veridical.core.options import Settings, suggest_name
from veridical.engine.predictor import ResolvedModel
from veridical.models.adapters.external import wrap_external_model
from veridical.models.base import Model, UndeclaredOutputError
from veridical.models.registry import open_model
from veridical.results.findings import ALL_MODELS

WEAKER_OUTPUTS: dict[OutputKind, tuple[OutputKind, ...]] = {
    "metres": ("scaled-depth", "depth"),
    "scaled-depth": ("depth",),
}
"""The less specific output kinds that each kind also satisfies."""

BackendResolver = Callable[[Model], list[Backend]]
"""Lists the backends of a model on the remote machine that will run it."""


def resolve_models(
    models: object,
    settings: Settings,
    *,
    precision: Precision,
    device: str,
    list_backends: BackendResolver | None = None,
) -> list[ResolvedModel]:
    """Resolve `models`, as `audit` takes them. This may download weights, but loads none."""
    adapters = _configure_models(_open_models(models, settings), settings)
    for adapter in adapters:
        if precision == "int8" and not adapter.supports_int8:
            raise InputError(
                f"{adapter.name} cannot be made int8: only transformers depth and language "
                "models and torch modules can. Audit a quantised export without precision=int8"
            )
    resolved = []
    for adapter in adapters:
        info = adapter.get_info()
        if adapter.options.guard and info.kind == "vlm":
            raise InputError(f"model.guard would inpaint the visual prompts of {adapter.name}")
        if adapter.options.flip and not (info.cacheable and info.kind == "depth"):
            raise InputError(
                f"model.flip needs a depth model that runs here, which {adapter.name} is not: "
                "set model.LABEL.flip for the others"
            )
        backends = (
            list_backends(adapter) if list_backends else adapter.list_backends(device, precision)
        )
        resolved.append(ResolvedModel(adapter, info, backends))
    return resolved


def find_load_error(model: object, label: str, settings: Settings) -> str | None:
    """Return the reason why `model` cannot run on this machine, if any. This downloads it."""
    try:
        _apply_options(open_model(model, label), settings, settings.get("model", {})).get_info()
    except InputError as error:
        return str(error)
    return None


def _open_models(models: object, settings: Settings) -> list[Model]:
    def is_external(label: str) -> bool:
        options = {**settings.get("model", {}), **settings.get(f"model.{label}", {})}
        return bool(options.get("python"))

    if isinstance(models, Mapping):
        adapters = [open_model(model, str(label), is_external) for label, model in models.items()]
    else:
        sources = models if isinstance(models, list | tuple) else [models]
        adapters = [open_model(source, None, is_external) for source in sources]
    if not adapters:
        raise InputError("name at least one model")
    # a.py:predict and b.py:predict have the same name, so their sources become their labels.
    name_counts = Counter(model.name for model in adapters)
    adapters = [
        replace(model, name=model.source) if name_counts[model.name] > 1 and model.source else model
        for model in adapters
    ]
    if any(model.name == ALL_MODELS for model in adapters):
        raise InputError(f"the label {ALL_MODELS!r} is reserved for findings about all models")
    label, label_count = Counter(model.name for model in adapters).most_common(1)[0]
    if label_count > 1:
        raise InputError(f"two models are called {label}: label them, as in first={label}")
    return adapters


def _configure_models(models: Sequence[Model], settings: Settings) -> list[Model]:
    """Apply `model.LABEL.*`, and each `model.*` option to the models that define it."""
    groups = [f"model.{model.name}" for model in models]
    for group in settings:
        if group.startswith("model.") and group not in groups:
            raise InputError(f"options are set for {group}; {suggest_name(group, groups)}")
    option_names = {name for model in models for name in type(model.options).model_fields}
    configured = [_apply_options(model, settings, option_names) for model in models]
    shared_output = _parse_output(settings.get("model", {}))
    if shared_output and all(model.get_info().output != shared_output for model in configured):
        name, output = configured[0].name, configured[0].get_info().output
        raise InputError(
            f"model.output={shared_output} is for models that declare no output, and {name} "
            f"declares {output}: remove the option, or set model.{name}.output"
        )
    return configured


def _apply_options(model: Model, settings: Settings, valid_names: Iterable[str]) -> Model:
    """Apply `settings`, ignoring the shared options in `valid_names` that `model` lacks."""
    ignored = set(valid_names) - type(model.options).model_fields.keys()
    shared = {key: value for key, value in settings.get("model", {}).items() if key not in ignored}
    labeled = settings.get(f"model.{model.name}", {})
    options = {**shared, **labeled}
    options.pop("output", None)
    model = model.with_options(options)
    if output := _select_output(model, _parse_output(shared), _parse_output(labeled)):
        model = model.with_options({"output": output})
    return wrap_external_model(model.resolve_defaults())


def _parse_output(options: Mapping[str, Any]) -> OutputKind | None:
    return ModelOptions.parse({"output": options.get("output")}, prefix="model.").output


def _select_output(
    model: Model, shared_output: OutputKind | None, labeled_output: OutputKind | None
) -> OutputKind | None:
    """Return the output kind to set on `model`, if any.

    `model.output` only fills in a missing declaration. `model.LABEL.output` may also weaken one,
    or replace one that was only inferred from the architecture.
    """
    if not (shared_output or labeled_output):
        return None
    try:
        declared = wrap_external_model(model).get_info().output
    except UndeclaredOutputError:
        return labeled_output or shared_output
    accepted = {None, declared, *WEAKER_OUTPUTS.get(declared, ())}
    if model.output_is_inferred and declared not in ("text", "segments"):
        accepted |= {"disparity", "depth", "scaled-depth", "metres"}
    if labeled_output not in accepted:
        raise InputError(
            f"model.{model.name}.output={labeled_output} contradicts {model.name}, which "
            f"declares {declared}: remove the option, or change the model's declaration"
        )
    return labeled_output
