"""Which data and which models a probe runs on."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from veridical.core.model_types import ModelInfo, ModelKind
from veridical.data.io.files import File
from veridical.data.sample import Dataset, Requirement, Unit
from veridical.results.schema import SkippedInput

KIND_NAMES: dict[ModelKind, str] = {
    "depth": "depth",
    "vlm": "vision-language",
    "segmenter": "segmentation",
}


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The inputs of a probe. Subclass it for rules that these fields cannot express.

    Attributes:
        required: What the data must provide. A unit that lacks any of it is skipped.
        optional: What is also read from the units that have it.
        pixel_count: The area to which samples are resized. None keeps their size.
        model_kinds: The kinds of model that the probe accepts.
        metric_models_only: A depth model must predict metres.
        in_default_suite: The probe runs when none is named, for the models that it accepts.
        stimulus_files: Files outside the dataset that the rows depend on, for the fingerprint.
    """

    required: Set[Requirement] = frozenset()
    optional: Set[Requirement] = frozenset()
    pixel_count: int | None = None
    model_kinds: Sequence[ModelKind] = ("depth",)
    metric_models_only: bool = False
    in_default_suite: bool = False
    stimulus_files: Sequence[File] = ()

    @property
    def layers(self) -> frozenset[Requirement]:
        """Everything that is read from a unit."""
        return frozenset({*self.required, *self.optional})

    def list_missing(self, dataset: Dataset) -> list[str]:
        """Describe each requirement that `dataset` does not provide."""
        return dataset.list_missing(self.required)

    def select_units(self, dataset: Dataset) -> list[Unit]:
        """Return the units to measure: all but those reserved for probes with other needs."""
        needs = self.required or self.optional
        return [
            unit
            for unit in dataset.units
            if not unit.reserved_for or (unit.reserved_for in needs and unit.has(unit.reserved_for))
        ]

    def derive_units(
        self, dataset: Dataset, source_name: str, limit: int | None
    ) -> Sequence[Unit | SkippedInput]:
        """Build up to `limit` further units, such as tracks, from `dataset`, or raise `Skip`.

        Each input that was unreadable meanwhile is returned as a `SkippedInput`.
        """
        return ()

    def find_model_error(self, model_info: ModelInfo) -> str | None:
        """Return the reason why the probe cannot run on a model, or None if it can."""
        if self.metric_models_only and model_info.output != "metres":
            return (
                "it needs a model that predicts metres: the scale of a relative model is unknown "
                "in every image, and aligning it would remove the error that is to be measured"
            )
        if model_info.kind not in self.model_kinds:
            return f"it is for {' and '.join(KIND_NAMES[kind] for kind in self.model_kinds)} models"
        return None

    def is_default(self, model_info: ModelInfo, dataset: Dataset) -> bool:
        """Return whether the probe runs for a model when no probe is named."""
        return self.in_default_suite and not self.find_model_error(model_info)
