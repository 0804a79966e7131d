"""The adapter for Segment Anything's automatic masks, on the hub or in a directory."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from veridical.core.errors import InputError
from veridical.core.model_options import SegmenterOptions
from veridical.core.model_types import (
    Backend,
    ModelInfo,
    OutputKind,
    Precision,
    SegmentationOutput,
    SegmentationRequest,
)
from veridical.models.adapters.hf_depth import TransformersModel
from veridical.models.base import Runner, Segmenter
from veridical.models.source import ModelSource


@dataclass(frozen=True, kw_only=True)
class SegmentAnythingModel(TransformersModel, Segmenter):
    """A checkpoint of transformers' `SamModel`."""

    options: SegmenterOptions = field(default_factory=SegmenterOptions)

    @classmethod
    def _matches_source(cls, source: ModelSource) -> bool:
        if source.alias:
            return source.alias.output == "segments"
        return source.config.get("model_type") == "sam"

    def get_info(self) -> ModelInfo:
        info = super().get_info()
        identity = {**info.identity, "adapter": 2, "preprocessing": "transformers"}
        return replace(info, identity=identity)

    def resolve_defaults(self) -> Self:
        return self._with_preprocessing("transformers")  # It already matches the authors' code.

    def list_backends(self, device: str, precision: Precision) -> list[Backend]:
        from veridical.models.runtime.devices import list_torch_backends

        # A mask is kept or dropped whole, so no small tolerance could validate half precision.
        precision = "fp32" if precision == "auto" else precision
        return list_torch_backends(
            device, precision, allow_openvino=not self.options.compile, multi_gpu=True
        )

    def load(self, backend: Backend) -> Runner[SegmentationRequest, SegmentationOutput]:
        from veridical.models.adapters.sam_runner import SamRunner

        return SamRunner(self.directory, backend, self.options)

    def _check_config(self, config: dict[str, Any]) -> OutputKind:
        if config.get("model_type") != "sam":
            raise InputError(f"{self.source} is not a checkpoint of Segment Anything")
        if self.options.output not in {None, "segments"}:
            raise InputError(f"{self.name} predicts segments, not {self.options.output}")
        if self.options.preprocessing == "paper":
            raise InputError("model.preprocessing=paper is defined for DPT and Depth Anything only")
        return "segments"
