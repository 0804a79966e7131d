"""The adapter for a transformers depth checkpoint, on the hub or in a directory."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from veridical.core.errors import InputError
from veridical.core.model_options import CheckpointOptions, WeightsOptions
from veridical.core.model_types import (
    Backend,
    DepthOutput,
    DepthRequest,
    ModelInfo,
    OutputKind,
    Precision,
    Preprocessing,
)
from veridical.core.plugins import get_install_command, get_package_version
from veridical.models import hub
from veridical.models.aliases import find_alias
from veridical.models.base import DepthModel, Model, Runner, UndeclaredOutputError
from veridical.models.source import ModelSource

CONFIG_PATTERNS = ["config.json", "preprocessor_config.json", "processor_config.json"]
SAFETENSORS_PATTERNS = ["model*.safetensors", "model.safetensors.index.json"]
PICKLE_PATTERNS = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
OUTPUT_KINDS: dict[str, OutputKind] = {
    "dpt": "disparity",
    "depth_anything": "disparity",
    "depth_pro": "metres",
    "glpn": "metres",
    "zoedepth": "metres",
}
"""The output kind of each `model_type`, after its postprocessing."""
TUNED_PREPROCESSING_KEY = "veridical_preprocessing"
"""The entry of config.json in which `tune` records the preprocessing that it trained with."""
REMOTE_CODE_HINTS = {
    "internvl_chat": "use the id that ends in -hf",
    "minicpmv": "use the alias minicpm-v-2.6 or minicpm-v-4.5",
    "llava_llama": "use the alias vila-1.5-3b or spatial-rgpt",
}


@dataclass(frozen=True, kw_only=True)
class TransformersModel(Model):
    """A transformers checkpoint of any kind.

    Attributes:
        config_patterns: The files besides the weights that determine its outputs.
        is_local: `source` is a directory, not a hub id.
    """

    config_patterns: ClassVar = CONFIG_PATTERNS

    is_local: bool = False
    options: WeightsOptions = field(default_factory=WeightsOptions)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if not ((source.path or source.is_hub_id) and cls._matches_source(source)):
            return None
        return cls(name=source.name, source=source.text, is_local=bool(source.path))

    @classmethod
    @abstractmethod
    def _matches_source(cls, source: ModelSource) -> bool:
        """Return whether a directory or hub id holds this kind of checkpoint."""

    @abstractmethod
    def _check_config(self, config: dict[str, Any]) -> OutputKind:
        """Return the output kind for config.json, or raise `InputError` if it is unsupported."""

    @cached_property
    def directory(self) -> Path:
        """The checkpoint's directory. The first access downloads it."""
        directory = Path(self.source).expanduser()
        if not self.is_local:
            revision = self.options.revision
            directory = hub.download_metadata(self.source, revision, self.config_patterns)
        # Check before downloading the weights, so that a wrong id does not cost gigabytes.
        self._check_config(hub.read_config(directory / "config.json"))
        formats = [SAFETENSORS_PATTERNS, *([PICKLE_PATTERNS] if self.options.allow_pickle else [])]
        for patterns in formats:
            if not self.is_local:
                hub.download_weights(self.source, directory, patterns)
            if any(directory.glob(patterns[0])):
                return directory
        raise InputError(
            f"{self.source} has no model.safetensors; pickled weights are loaded only with "
            "model.allow_pickle=true"
        )

    def get_info(self) -> ModelInfo:
        directory, config, alias = self.directory, self._read_config(), find_alias(self.source)
        has_safetensors = any(directory.glob(SAFETENSORS_PATTERNS[0]))
        weights_patterns = SAFETENSORS_PATTERNS if has_safetensors else PICKLE_PATTERNS
        patterns = self.config_patterns + weights_patterns
        # transformers resizes with torchvision if that is installed, and otherwise with Pillow.
        libraries = ["transformers", "torch", "torchvision", "pillow"]
        licence = self.options.licence or hub.read_licence(directory)
        return ModelInfo(
            self._check_config(config),
            {"adapter": 1} | {name: get_package_version(name) for name in libraries},
            hub.hash_files(directory, patterns) if self.is_local else directory.name,
            licence or (alias.licence if alias else None),
            scales_with_focal=config.get("model_type") == "depth_pro",
        )

    def get_worker_loader(self, backend: Backend) -> dict[str, Any]:
        return super().get_worker_loader(backend) | {"source": str(self.directory)}

    def _read_config(self) -> dict[str, Any]:
        return hub.read_config(self.directory / "config.json")

    def _with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        model = self.with_options({"preprocessing": preprocessing})
        vars(model)["directory"] = self.directory  # Avoids a second request to the hub.
        return model

    def _require_torchvision(self) -> None:
        if not (self.options.python or get_package_version("torchvision")):
            command = get_install_command("torchvision")
            raise InputError(f"{self.source} needs torchvision: {command}")


@dataclass(frozen=True, kw_only=True)
class CheckpointModel(TransformersModel, DepthModel):
    """Any checkpoint that `AutoModelForDepthEstimation` loads without remote code."""

    options: CheckpointOptions = field(default_factory=CheckpointOptions)

    @classmethod
    def _matches_source(cls, source: ModelSource) -> bool:
        return True  # `_check_config` explains why any other checkpoint is unsupported.

    @property
    def supports_int8(self) -> bool:
        return True

    @property
    def output_is_inferred(self) -> bool:
        return find_alias(self.source) is None

    def get_info(self) -> ModelInfo:
        info = super().get_info()
        identity = {**info.identity, "adapter": 2, "preprocessing": self.get_preprocessing()}
        return replace(info, identity=identity)

    def list_preprocessings(self) -> list[Preprocessing]:
        """List which of `authors` and `transformers` differ for this checkpoint, default first."""
        config = self._read_config()
        family = config.get("model_type")
        if family in {"zoedepth", "depth_anything"}:
            names: list[Preprocessing] = ["authors", "transformers"]
        elif family == "dpt" and (config.get("is_hybrid") or not config.get("backbone_config")):
            names = ["transformers", "authors"]
        else:
            names = ["transformers"]
        return sorted(names, key=lambda name: name != config.get(TUNED_PREPROCESSING_KEY))

    def get_preprocessing(self) -> Preprocessing:
        """Return the preprocessing that runs: `model.preprocessing`, or else the default."""
        available, requested = self.list_preprocessings(), self.options.preprocessing
        if requested != "authors" or requested in available:
            return requested or available[0]
        if self._read_config().get("model_type") == "depth_pro":
            return "transformers"  # Its processor already matches its authors' code.
        raise InputError(
            f"model.preprocessing=authors is not defined for the architecture of {self.source}: "
            f"set model.{self.name}.preprocessing=transformers"
        )

    def resolve_defaults(self) -> Self:
        return self._with_preprocessing(self.get_preprocessing())

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        from veridical.models.runtime.devices import list_torch_backends

        return list_torch_backends(
            device, precision, allow_openvino=not self.options.compile, multi_gpu=True
        )

    def load(self, backend: Backend) -> Runner[DepthRequest, DepthOutput]:
        # Importing transformers takes seconds, which a fully cached run avoids.
        from veridical.models.adapters.hf_depth_runner import load_depth_runner

        return load_depth_runner(self.directory, backend, self.options, self.get_preprocessing())

    def _check_config(self, config: dict[str, Any]) -> OutputKind:
        family, classes = config.get("model_type", "unknown"), config.get("architectures") or []
        if family in REMOTE_CODE_HINTS:
            raise InputError(f"{self.source} needs its authors' code: {REMOTE_CODE_HINTS[family]}")
        if classes and not any(name.endswith("ForDepthEstimation") for name in classes):
            raise InputError(f"{self.source} is a {classes[0]}, not a depth model")
        if self.options.preprocessing == "paper" and family not in {"dpt", "depth_anything"}:
            raise InputError("model.preprocessing=paper is defined for DPT and Depth Anything only")
        if family in {"depth_pro", "zoedepth"}:
            self._require_torchvision()
        if family == "depth_pro" and not config.get("use_fov_model"):
            raise InputError(
                f"{self.source} has no field-of-view head, so it cannot predict metres"
            )
        is_metric = config.get("depth_estimation_type") == "metric"
        output = self.options.output or ("metres" if is_metric else OUTPUT_KINDS.get(family))
        if output is None:
            raise UndeclaredOutputError(
                f"set model.output to the output kind of {self.source} ({family})"
            )
        return output
