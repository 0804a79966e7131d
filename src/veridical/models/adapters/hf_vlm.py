"""The adapter for a transformers image-text checkpoint, on the hub or in a directory."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from veridical.core.errors import InputError
from veridical.core.model_options import ChatOptions
from veridical.core.model_types import (
    Backend,
    ModelInfo,
    OutputKind,
    Precision,
    TextOutput,
    VlmRequest,
)
from veridical.models.adapters.hf_depth import TransformersModel
from veridical.models.base import Runner, VisionLanguageModel
from veridical.models.source import ModelSource

TORCHVISION_FAMILIES = ("qwen", "internvl", "smolvlm", "llava_onevision")
"""Their processors include a video processor, which requires torchvision."""


@dataclass(frozen=True, kw_only=True)
class ChatModel(TransformersModel, VisionLanguageModel):
    """Any checkpoint that `AutoModelForImageTextToText` loads without remote code."""

    config_patterns: ClassVar = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "tokenizer.model"]

    options: ChatOptions = field(default_factory=ChatOptions)

    @classmethod
    def _matches_source(cls, source: ModelSource) -> bool:
        return source.alias.output == "text" if source.alias else _is_vlm_config(source.config)

    @property
    def supports_int8(self) -> bool:
        return True

    def get_info(self) -> ModelInfo:
        marks = self.options.marks or ("arrow" if "depthlm" in self.source.lower() else "drawn")
        return replace(super().get_info(), marks=marks)

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        from veridical.models.runtime.devices import select_native_backend

        return [select_native_backend(device, precision)]

    def load(self, backend: Backend) -> Runner[VlmRequest, TextOutput]:
        from veridical.models.adapters.hf_vlm_runner import HfVlmRunner

        return HfVlmRunner(self.directory, backend, self.options)

    def _check_config(self, config: dict[str, Any]) -> OutputKind:
        if not _is_vlm_config(config):
            raise InputError(f"{self.source} is not an image-text model that transformers runs")
        if str(config.get("model_type")).startswith(TORCHVISION_FAMILIES):
            self._require_torchvision()
        return "text"


def _is_vlm_config(config: dict[str, Any]) -> bool:
    classes = config.get("architectures") or []
    return "vision_config" in config and any("ForConditionalGeneration" in name for name in classes)
