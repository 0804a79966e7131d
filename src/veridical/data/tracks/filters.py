"""Filters on regions, views and tracks (ViewDiag's validity checks)."""

from typing import Literal, Self

from pydantic import Field, model_validator

from veridical.core.options import Options

Preset = Literal["hypersim", "scannet", "kitti-360"]
PRESETS: dict[Preset, dict[str, float]] = {
    "hypersim": {"min_views": 4},
    "scannet": {},
    "kitti-360": {
        "min_area": 128,
        "min_depth_pixels": 10,
        "max_overlap": 0.5,
        "max_centre_drift": 0.22,
        "max_area_ratio": 4.5,
        "min_views": 2,
        "min_motion": 0.5,
    },
}
"""Overrides of the defaults for each dataset in the paper."""


class TrackFilters(Options):
    """Track filter thresholds. Lengths are in metres. The defaults are the `scannet` preset."""

    preset: Preset | None = None
    """Supplies the thresholds that are not set. Default: the dataset's preset, or scannet."""
    min_area: int = Field(1024, ge=1)
    """Minimum area of a region, in pixels."""
    min_depth_pixels: int = Field(60, ge=1)
    """Minimum number of a region's pixels with valid ground-truth depth."""
    depth_band: float = Field(0.1, gt=0)
    """A region's 3D centre uses the pixels within this distance of its median depth."""
    max_depth_variation: float = Field(0.4, gt=0)
    """Maximum standard deviation of a region's depth, divided by its mean."""
    max_overlap: float = Field(0.2, ge=0, le=1)
    """Maximum intersection over union of the two boxes."""
    min_distance: float = Field(0.05, gt=0)
    """Minimum distance between the two regions."""
    max_distance_change: float = Field(0.25, gt=0)
    """Maximum relative deviation of a view's distance from the track's median."""
    max_centre_drift: float = Field(0.2, gt=0)
    """Maximum standard deviation of a box's centre across views, as a fraction of the image."""
    max_area_ratio: float = Field(4.0, ge=1)
    """Maximum ratio of a region's areas across views."""
    min_motion: float = Field(0.05, ge=0)
    """A frame whose camera is within this distance and min_turn of another is a near-duplicate."""
    min_turn: float = Field(5.0, ge=0)
    """The camera rotation threshold for near-duplicates, in degrees."""
    min_views: int = Field(3, ge=2)
    """Minimum number of views per track."""
    max_views: int = Field(10, ge=2, le=100)
    """Maximum number of views per track."""
    per_scene: int = Field(8, ge=1)
    """Maximum number of tracks per scene, sampled evenly over their distances."""

    @model_validator(mode="after")
    def _validate_view_range(self) -> Self:
        if self.min_views > self.max_views:
            raise ValueError(f"min_views ({self.min_views}) exceeds max_views ({self.max_views})")
        return self

    def apply_preset(self, family: str | None) -> Self:
        """Fill unset thresholds from `preset`, or from the preset of the dataset `family`."""
        preset = self.preset or next((name for name in PRESETS if name == family), "scannet")
        overrides = self.model_dump(exclude_unset=True) | {"preset": preset}
        return self.parse(PRESETS[preset] | overrides, prefix="")
