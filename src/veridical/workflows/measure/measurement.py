"""`measure`: the 3D distance between two pixels, from predicted depth and reference lengths."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from veridical.core.arrays import Floats, Size
from veridical.core.camera import Camera
from veridical.core.errors import InputError, ModelFailure, Skip
from veridical.core.hashing import Readable
from veridical.core.model_types import DEFAULT_DEPTH_RANGE, Precision
from veridical.core.options import Settings, check_option_groups, group_options, suggest_name
from veridical.core.progress import Progress
from veridical.data.io.annotations import read_mask
from veridical.data.io.images import read_image
from veridical.data.options import DataOptions
from veridical.data.sample import MAX_FOV_DEGREES, Sample
from veridical.geometry.scale_calibration import LineSegments
from veridical.results.run import Run
from veridical.stimuli.ordinal import Point
from veridical.workflows.inference.session import (
    FOCAL_SOURCES,
    FocalSource,
    InferenceResult,
    InferenceSession,
    open_session,
)
from veridical.workflows.measure.calibration import ErrorCalibration, load_calibration

Reference = tuple[Point, Point, float | str]
"""Two endpoints, and their distance in metres or the name of a preset."""

PRESET_METRES = {
    "A4 sheet, long side": 0.297,
    "A4 sheet, short side": 0.210,
    "Credit card, long side": 0.0856,
    "Credit card, short side": 0.05398,
    "Door, height": 2.03,  # The most common in North America. Others are 1.98 to 2.1 m.
}
PRESET_ALIASES = {
    "a4": "A4 sheet, long side",
    "card": "Credit card, long side",
    "door": "Door, height",
}
REQUIRED_REFERENCE_COUNTS = {"metres": 0, "scaled-depth": 1, "disparity": 2, "depth": 2}
MAX_REFERENCES, MIN_REFERENCE_PIXELS, REFERENCE_PERTURBATION = 12, 5, 0.02


@dataclass(frozen=True)
class Measurement:
    """A measured distance and its uncertainty.

    Attributes:
        metres: The distance, or None if the references do not determine it.
        low: Lower bound of the 90% interval, if a `measuring` run provides one.
        high: Upper bound of that interval.
        note: The basis of the interval, or the reason why a value is missing.
        focal_pixels: Focal length at the image file's resolution.
        focal_from: "given", "exif", "model" or "assumed".
        depth_range: For a relative model, the fitted ratio of maximum to minimum depth.
    """

    metres: float | None
    low: float | None
    high: float | None
    note: str
    focal_pixels: float
    focal_from: FocalSource
    depth_range: float | None = None


class _ReferenceFitError(Exception):
    """The references do not determine a unique scale and shift. The message names the remedy."""


@dataclass(frozen=True, eq=False)
class ImageMeasurer:
    """Measures distances in one image. Points are (x, y) pixels of the upright image of `size`."""

    result: InferenceResult
    size: Size
    calibration: ErrorCalibration | None

    @classmethod
    def from_file(
        cls,
        session: InferenceSession,
        file: Readable,
        camera_options: DataOptions,
        calibration: ErrorCalibration | None,
    ) -> Self:
        """Read an image from `file` and predict its depth."""
        try:
            sample = Sample(read_image(file))
            if make_camera := camera_options.get_camera_factory():
                sample = replace(sample, camera=make_camera(sample.size))
                if sample.camera_or_default.get_field_of_view(sample.size) > MAX_FOV_DEGREES:
                    raise InputError("specify the focal length in pixels, not millimetres")
            result = session.infer_depth(sample, file)
            result.prediction.to_relative_depth()  # Fail early if no depth is positive.
            return cls(result, sample.size, calibration)
        except Skip as reason:
            raise InputError(f"the image cannot be used: {reason}") from None
        except ModelFailure as failure:
            raise InputError(f"the model {failure}") from None

    @property
    def camera(self) -> Camera:
        """The intrinsics at the image file's resolution."""
        return self.result.camera.rescale(self.result.sample.size, self.size)

    def describe_camera(self) -> str:
        """Describe the focal length and its source."""
        text, focal_source = f"Focal length {self.camera.fx:,.0f} px", self.result.focal_source
        if focal_source != "assumed":
            text += f" ({self.camera.get_field_of_view(self.size):.0f}° field of view)"
        return f"{text}, {FOCAL_SOURCES[focal_source]}."

    def measure(
        self, points: tuple[Point, Point] | None, references: Sequence[Reference] = ()
    ) -> Measurement:
        """Measure the distance between `points`. If they are None, only fit `references`."""
        base = Measurement(None, None, None, "", self.camera.fx, self.result.focal_source)
        query = self.make_segments([points] if points else [])
        lengths = np.array([_resolve_length(length) for _, _, length in references])
        if len(lengths) > MAX_REFERENCES:
            raise InputError(f"{len(lengths)} reference lengths: the maximum is {MAX_REFERENCES}")
        if any(math.dist(a, b) < MIN_REFERENCE_PIXELS for a, b, _ in references):
            raise InputError(f"a reference length must span {MIN_REFERENCE_PIXELS} pixels or more")
        segments = self.make_segments([(a, b) for a, b, _ in references])
        try:
            scale, depth_range = self._fit_references(segments, lengths)
        except _ReferenceFitError as error:
            return replace(base, note=str(error))
        is_relative = REQUIRED_REFERENCE_COUNTS[self.result.prediction.output] == 2
        base = replace(base, depth_range=depth_range if is_relative else None)
        if not points:
            return base
        metres = scale * float(query.compute_lengths(depth_range)[0])
        interval = None
        if is_relative:  # No run can calibrate a relative model.
            note = self._describe_sensitivity(query, segments, lengths, metres)
        elif self.calibration:
            interval, note = self.calibration.compute_interval(
                metres, has_reference=bool(references)
            )
        else:
            note = "Uncalibrated: audit this model with --probe measuring to get an interval."
        if interval and self.result.focal_source in ("model", "assumed"):
            # The calibration used ground-truth cameras, so it excludes focal length error.
            interval, note = None, "Uncalibrated: specify the focal length to get an interval."
        low, high = interval or (None, None)
        return replace(base, metres=metres, low=low, high=high, note=note)

    def make_segments(self, point_pairs: Sequence[tuple[Point, Point]]) -> LineSegments:
        """Back-project `point_pairs` to 3D segments, in the prediction's units."""
        points, (height, width) = np.array(point_pairs, np.float64).reshape(-1, 2), self.size
        if not ((points >= -0.5) & (points <= (width, height))).all():
            raise InputError(f"a point is outside the image, which is {width}x{height}")
        prediction, map_size = self.result.prediction, np.array(self.result.sample.size[::-1])
        x, y = ((points + 0.5) * map_size / (width, height)).astype(int).clip(0, map_size - 1).T
        # Append the extremes so that the sampled values are normalised like the full map.
        extremes = prediction.values.min(), prediction.values.max()
        sampled = replace(prediction, values=np.r_[prediction.values[y, x], extremes])
        return LineSegments(
            self.camera.backproject_pixels(points).reshape(-1, 2, 3),
            lambda depth_range: (
                sampled.to_relative_depth(depth_range)[:-2].reshape(-1, 2).astype(np.float64)
            ),
        )

    def _fit_references(self, segments: LineSegments, lengths: Floats) -> tuple[float, float]:
        """Return the scale and depth range at which `segments` measure `lengths` metres."""
        required_count = REQUIRED_REFERENCE_COUNTS[self.result.prediction.output]
        if len(lengths) < required_count == 1:
            raise _ReferenceFitError("This model's scale is unknown. Mark one reference length.")
        if len(lengths) < required_count:
            raise _ReferenceFitError(
                "This model's scale and shift are unknown. Mark two reference lengths that face "
                f"the camera, one near and one far: {required_count - len(lengths)} remaining."
            )
        depth_range: float = DEFAULT_DEPTH_RANGE
        if required_count == 2:
            depth_ranges = segments.fit_depth_ranges(lengths)
            if depth_ranges is None:
                raise _ReferenceFitError(
                    "The references are at nearly the same depth. Mark a nearer or farther one."
                )
            if not depth_ranges:
                raise _ReferenceFitError(
                    "No scale and shift fit the references. Check their endpoints."
                )
            if len(depth_ranges) > 1:
                raise _ReferenceFitError("Several shifts fit the references. Mark one more.")
            depth_range = depth_ranges[0]
        return segments.fit_scale(lengths, depth_range) if len(lengths) else 1.0, depth_range

    def _describe_sensitivity(
        self, query: LineSegments, segments: LineSegments, lengths: Floats, metres: float
    ) -> str:
        """Describe how much `metres` changes when each of `lengths` is perturbed in turn."""
        changes = []
        for perturbed_lengths in lengths * (1 + REFERENCE_PERTURBATION * np.eye(len(lengths))):
            try:
                scale, depth_range = self._fit_references(segments, perturbed_lengths)
            except _ReferenceFitError:
                return "Uncalibrated and unstable: a small error in a reference leaves no fit."
            changes.append(
                abs(scale * query.compute_lengths(depth_range)[0] - metres) / (metres or 1)
            )
        return (
            f"Uncalibrated: the model's error is unknown. An error of {REFERENCE_PERTURBATION:.0%} "
            f"in one reference length alone would change this by {max(changes):.0%}."
        )


def _resolve_length(length: float | str) -> float:
    """Return a reference length in metres, given a number or a preset's name."""
    if isinstance(length, str):
        names = {name.lower(): name for name in PRESET_METRES} | PRESET_ALIASES
        if length.lower() not in names:
            raise InputError(f"{length} is not a preset; {suggest_name(length, PRESET_ALIASES)}")
        return PRESET_METRES[names[length.lower()]]
    if not 0 < length < math.inf:
        raise InputError(f"a reference length is {length} m: it must be positive and finite")
    return length


def parse_measure_options(options: Mapping[str, Any] | None) -> tuple[Settings, DataOptions]:
    """Return `options` by group, and the parsed `data.` group, which specifies the camera."""
    settings = group_options(options or {})
    check_option_groups(settings, [])
    return settings, DataOptions.parse(settings.get("data", {}), prefix="data.")


def measure(
    model: object,
    photo: str | PathLike[str],
    a: Point,
    b: Point,
    *,
    references: Sequence[Reference] = (),
    mask: str | PathLike[str] | None = None,
    run: Run | str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    precision: Precision = "auto",
    device: str = "auto",
) -> Measurement:
    """Measure the distance between two points in an image, as the measuring page does.

    Args:
        model: One depth model, as for `audit`.
        photo: The image file.
        a: The first point, as (x, y) in pixels of the upright image.
        b: The second point.
        references: Reference lengths, each `(point, point, metres)`, where `metres` may be "a4",
            "card" or "door". A relative model needs two, at different depths.
        mask: A mask file of mirrors and glass to replace by the planes of their frames.
        run: This model's `measuring` run, for the interval. By default, its latest under `runs/`.
        options: `model.` options, and `data.focal_pixels` or `data.fov_degrees`.
        precision: As for `audit`.
        device: As for `audit`.

    Raises:
        InputError: An argument is invalid, or `references` do not determine the distance.
    """
    settings, camera_options = parse_measure_options(options)
    with open_session(model, settings, precision, str(device), Progress(enabled=False)) as session:
        calibration = load_calibration(session.model, run)
        measurer = ImageMeasurer.from_file(
            session, Path(photo).expanduser(), camera_options, calibration
        )
    if mask is not None:
        result = measurer.result.apply_mask(read_mask(Path(mask).expanduser()), str(mask))
        measurer = replace(measurer, result=result)
    measurement = measurer.measure((a, b), references)
    if measurement.metres is None:
        raise InputError(measurement.note)
    warning = measurer.result.mask_warning
    return replace(measurement, note=f"{measurement.note} {warning}.") if warning else measurement
