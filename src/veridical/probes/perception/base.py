"""The base class of the probes of "Human vs Machine 3D Vision"."""

from dataclasses import dataclass

from veridical.core.model_types import DepthRequest
from veridical.data.sample import Dataset, Sample, Unit
from veridical.probes.common.ground_truth import GroundTruthProbe
from veridical.probes.selection import Selection
from veridical.stimuli.edges import REFERENCE_PIXELS


@dataclass(frozen=True, kw_only=True)
class PerceptionSelection(Selection):
    """Works at the area of 640x480, for which the paper's sizes in pixels are given."""

    pixel_count: int | None = REFERENCE_PIXELS

    def select_units(self, dataset: Dataset) -> list[Unit]:
        # One real image of `sample` has depth. On its own it would be a headline with no interval.
        rendered_only = any(unit.reserved_for == "depth" for unit in dataset.units)
        return [
            unit for unit in super().select_units(dataset) if unit.rendered or not rendered_only
        ]


class PerceptionProbe(GroundTruthProbe):
    """A probe that scores within the crop and range of an accuracy protocol."""

    protocol: str | None = None
    """The accuracy protocol whose crop and range select the pixels. By default, the dataset's."""


def make_clean_request(sample: Sample) -> DepthRequest:
    """Build the request for the unmodified image, with its camera."""
    return DepthRequest.from_image(sample.image, sample.camera, name=sample.name)
