"""Reads a sample's ground truth for scoring, and the base class of the probes that do so."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PrivateAttr

from veridical.core.arrays import Map, Mask
from veridical.core.errors import NotApplicable
from veridical.data.io.tables import normalize_label
from veridical.data.sample import Dataset, Sample
from veridical.probes.accuracy.protocol import ProtocolOptions, find_protocol
from veridical.probes.accuracy.scoring import (
    NOMINAL_MEDIAN_METRES,
    ScoringView,
    get_crop_window,
    make_scoring_view,
)
from veridical.probes.base import Probe

MIN_DENSITY = 0.5
SURFACE_LABELS = {
    "other": set(),
    "mirror": {"mirror"},
    "glass": {"glass", "window", "transparent", "transparent or mirror"},
    "screen": {"screen", "television", "tv", "monitor", "computer"},
}
"""The class names that make up each surface type."""
SURFACES = tuple(SURFACE_LABELS)
OTHER, MIRROR, GLASS, SCREEN = range(len(SURFACES))


@dataclass(frozen=True)
class GroundTruthReader:
    """Extracts depth and labels from the samples of one dataset. All maps are (H, W).

    Attributes:
        is_metric: Depth is in metres. Otherwise it is scaled to `NOMINAL_MEDIAN_METRES`.
        has_depth: At least one unit has depth.
        protocol: Its crop and range select the scored pixels.
        label_names: The normalised name of each label value.
    """

    is_metric: bool = True
    has_depth: bool = True
    protocol: ProtocolOptions = field(default_factory=ProtocolOptions)
    label_names: tuple[str, ...] = ()

    @classmethod
    def from_dataset(cls, dataset: Dataset, protocol_name: str | None = None) -> Self:
        """Create a reader with the named protocol, or by default the dataset's own."""
        protocol = find_protocol(protocol_name or dataset.protocol, dataset.family).options
        label_names = tuple(map(normalize_label, dataset.label_names))
        return cls(dataset.metric, dataset.provides("depth"), protocol, label_names)

    def make_view(self, sample: Sample) -> ScoringView:
        """Return the sample under the `plain` protocol, without the crop or range."""
        return make_scoring_view(sample, ProtocolOptions(), scale_free=not self.is_metric)

    def require_dense_depth(self, sample: Sample) -> Map:
        """Return the depth of `make_view`, or skip a sample too sparse to have gradients."""
        if not is_dense(depth := self.make_view(sample).ground_truth):
            raise NotApplicable("has ground truth at too few pixels to show its edges")
        return depth

    def get_scored_mask(self, sample: Sample) -> Mask:
        """Return the pixels that are inside the protocol's crop and not ignored."""
        mask = np.full(sample.size, self.protocol.crop == "none")
        if self.protocol.crop != "none":
            mask[get_crop_window(self.protocol.crop, sample.size)] = True
        return mask if sample.ignore is None else mask & ~sample.ignore

    def get_scored_depth(self, sample: Sample) -> Map:
        """Return depth in metres, with NaN outside the protocol's crop and range."""
        depth = self.make_view(replace(sample, ignore=~self.get_scored_mask(sample))).ground_truth
        if self.protocol.range_applies != "both":
            return depth
        in_range = (depth > self.protocol.min_depth) & (depth < (self.protocol.max_depth or np.inf))
        return np.where(in_range, depth, np.float32("nan"))

    def get_label_mask(self, sample: Sample, names: Set[str]) -> Mask:
        """Return the pixels whose class has one of `names`."""
        if sample.labels is None:
            return np.zeros(sample.size, bool)
        is_named = [name in names for name in self.label_names]
        return np.take([*is_named, False], sample.labels, mode="clip")

    def classify_surfaces(self, sample: Sample) -> NDArray[np.uint8]:
        """Return each pixel's index in `SURFACES`. Unscored pixels are `OTHER`."""
        surfaces = np.zeros(sample.size, np.uint8)
        for index in (MIRROR, GLASS, SCREEN):
            surfaces[self.get_label_mask(sample, SURFACE_LABELS[SURFACES[index]])] = index
        return surfaces * self.get_scored_mask(sample)


class GroundTruthProbe(Probe):
    """A probe that reads ground truth through `_reader`, which `configure` sets."""

    _reader: GroundTruthReader = PrivateAttr(default_factory=GroundTruthReader)

    def configure(self, dataset: Dataset) -> Self:
        configured = self.model_copy()
        # A subclass lets the user choose the protocol by declaring an option of that name.
        configured._reader = GroundTruthReader.from_dataset(dataset, dict(self).get("protocol"))
        return configured

    def describe_setting(self) -> str:
        if self._reader.is_metric or not self._reader.has_depth:
            return ""
        return f"The ground truth has no unit, so its median is set to {NOMINAL_MEDIAN_METRES:g} m."


def is_dense(depth: Map) -> bool:
    """Return whether most pixels between the first and the last valid row are valid."""
    valid = ~np.isnan(depth)
    rows = np.flatnonzero(valid.any(axis=1))
    return bool(len(rows) > 1 and valid[rows[0] : rows[-1] + 1].mean() >= MIN_DENSITY)


def is_reflective(surfaces: NDArray[np.uint8]) -> Mask:
    """Return the mirror and glass pixels, where a depth sensor measures something else."""
    return np.asarray((surfaces == MIRROR) | (surfaces == GLASS))
