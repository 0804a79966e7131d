"""Options that select units from a dataset and supply its metadata."""

import re
from collections.abc import Callable
from functools import partial
from typing import Self

from pydantic import Field, field_validator, model_validator

from veridical.core.arrays import Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError
from veridical.core.options import Options, suggest_name


class DataOptions(Options):
    """Dataset options, set as `data.OPTION`."""

    split: str | None = None
    """A registered dataset's split, such as test or train."""
    points: str | None = None
    """A CSV of measured distances to use as ground truth: image, x, y, distance_m."""
    pairs: str | None = None
    """A file of ordinal depth pairs ("which point is closer?") for these images."""
    sequences: tuple[str, ...] | None = None
    """Keep only these scenes, separated by commas."""
    frames: str | None = None
    """Keep only these units, as START:STOP or START:STOP:STEP, counted from 0."""
    frame_gap: int = Field(1, ge=1)
    """The number of frames between the two views of a posed pair."""
    fov_degrees: float | None = Field(None, gt=0, lt=140)
    """The horizontal field of view of the upright images."""
    focal_pixels: float | None = Field(None, gt=0)
    """The focal length, in pixels of the stored image."""
    interval_seconds: float = Field(1.0, gt=0)
    """The time between the frames sampled from a video."""
    scene_seconds: float = Field(10.0, gt=0)
    """The duration of a video segment that counts as one independent unit."""

    @field_validator("sequences", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value

    @field_validator("frames")
    @classmethod
    def _check_frame_range(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"\d*:\d*(:[1-9]\d*)?", value):
            raise ValueError("expected START:STOP, such as 0:60")
        return value

    @model_validator(mode="after")
    def _check_camera_options(self) -> Self:
        if self.fov_degrees and self.focal_pixels:
            raise ValueError("set fov_degrees or focal_pixels, not both")
        return self

    def get_camera_factory(self) -> Callable[[Size], Camera] | None:
        """Return a function from image size to camera, or None if no camera option is set."""
        if self.focal_pixels:
            return partial(Camera.from_focal, self.focal_pixels)
        return partial(Camera.from_field_of_view, self.fov_degrees) if self.fov_degrees else None

    def resolve_split(self, *splits: str) -> str:
        """Return `split`, which must be in `splits`, or `splits[0]` if it is unset."""
        if self.split and self.split not in splits:
            raise InputError(
                f"data.split={self.split} is unknown; {suggest_name(self.split, splits)}"
            )
        return self.split or splits[0]

    @property
    def frame_slice(self) -> slice:
        """`frames` as a slice."""
        return slice(*(int(part) if part else None for part in (self.frames or ":").split(":")))
