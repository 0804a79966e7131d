"""Adapters between models and the engine, and the stable interface for writing one.

An adapter is a frozen dataclass that subclasses `DepthModel`, `VisionLanguageModel` or `Segmenter`.
It describes the model in `get_info`, and returns a `Runner` from `load`. The engine batches,
caches, validates and resizes.

Register an instance in the entry-point group `veridical.models`, under the name that users pass as
MODEL. To handle a family of MODEL arguments, implement `Model.from_source`, and register the class
in the group `veridical.adapters`.

Example:
    >>> class BrightnessRunner(Runner[DepthRequest, DepthOutput]):
    ...     def forward(self, batch):
    ...         return [DepthOutput(request.frame.image.mean(axis=2)) for request in batch]
    >>> class BrightnessModel(DepthModel):
    ...     def get_info(self):
    ...         return ModelInfo("disparity", identity={"name": self.name}, revision="1")
    ...
    ...     def load(self, backend):
    ...         return BrightnessRunner()
    >>> BrightnessModel(name="brightness").get_info().kind
    'depth'
"""

from veridical.core.model_options import ModelOptions, OptionRole
from veridical.core.model_types import (
    Backend,
    DepthOutput,
    DepthRequest,
    Frame,
    ModelInfo,
    OutputKind,
    Precision,
    Request,
    SegmentationOutput,
    SegmentationRequest,
    TextOutput,
    VlmRequest,
)
from veridical.models.base import DepthModel, Model, Runner, Segmenter, VisionLanguageModel
from veridical.models.replica_pool import ReplicaPool
from veridical.models.source import ModelSource

__all__ = [
    "Backend", "DepthModel", "DepthOutput", "DepthRequest", "Frame", "Model", "ModelInfo",
    "ModelOptions", "ModelSource", "OptionRole", "OutputKind", "Precision", "ReplicaPool",
    "Request", "Runner", "SegmentationOutput", "SegmentationRequest", "Segmenter", "TextOutput",
    "VisionLanguageModel", "VlmRequest",
]  # fmt: skip
