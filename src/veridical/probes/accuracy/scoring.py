"""Applies a protocol: crops the image, selects the valid pixels, and aligns the prediction."""

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd

from veridical.core.arrays import Image, Map, Mask, Size, Values
from veridical.core.camera import Camera
from veridical.core.errors import InputError, ModelFailure, NotApplicable, Skip
from veridical.core.model_types import DepthRequest, OutputKind, Prediction
from veridical.data.sample import Sample
from veridical.geometry.resampling import get_size
from veridical.geometry.warping import CenteredView
from veridical.metrics.alignment import AffineFit, fit_alignment, fit_median_scale
from veridical.probes.accuracy.protocol import MIN_POSITIVE_DEPTH, Alignment, ProtocolOptions
from veridical.results.alignments import PARAMETER_COUNTS
from veridical.results.columns import NEGATIVE_SCALE_FAILURE

KITTI_INPUT_SIZE = (352, 1216)
NYU_SIZE, NYU_CROP = (480, 640), (slice(45, 471), slice(41, 601))
CROP_FRACTIONS = {
    # Top, bottom, left and right.
    "garg": (0.40810811, 0.99189189, 0.03594771, 0.96405229),
    "eigen": (0.3324324, 0.91351351, 0.0359477, 0.96405229),
}
NOMINAL_MEDIAN_METRES = 3.0
"""Ground truth of unknown scale is rescaled to this median, which makes thresholds relative."""
FIXED_DISPARITY_FLOOR = 1e-3
MIN_VALID_PIXELS = 10
MAX_LEAVE_ONE_OUT_POINTS = 1000
CORRELATION_SAMPLE_COUNT = 1024


@dataclass(frozen=True, eq=False)
class ScoringView:
    """A model's input under a protocol, and its ground truth.

    Attributes:
        ground_truth: Depth in metres, NaN outside the crop, (H, W).
        name: The unit's name, only if `image` is unmodified.
    """

    image: Image
    camera: Camera | None
    ground_truth: Map
    name: str | None

    def make_request(self, *, with_camera: bool) -> DepthRequest:
        """Build the request for this view, with or without its intrinsics."""
        camera = self.camera if with_camera else None
        return DepthRequest.from_image(self.image, camera, name=self.name)


@dataclass(frozen=True, eq=False)
class AlignedDepth:
    """A prediction on the scored pixels, in the unit of the ground truth.

    Attributes:
        depth: Positive, (N,).
        ground_truth: (N,).
        valid_mask: The scored pixels of the strided view.
        fit: The applied scale and shift.
        floored_fraction: The fraction of pixels whose aligned disparity was raised to the floor.
        is_clipped: Clipping to the range changed at least one pixel.
    """

    depth: Values
    ground_truth: Values
    valid_mask: Mask
    fit: AffineFit
    floored_fraction: float
    is_clipped: bool

    def to_map(self, values: Values) -> Map:
        """Scatter `values`, (N,), onto their pixels, with NaN elsewhere."""
        result = np.full(self.valid_mask.shape, np.nan, np.float32)
        result[self.valid_mask] = values
        return result


def make_scoring_view(sample: Sample, options: ProtocolOptions, *, scale_free: bool) -> ScoringView:
    """Shrink, warp and crop `sample`, in that order, and set unscored ground truth to NaN."""
    original_image = sample.image
    if options.shrink > 1:
        sample = sample.resize((sample.size[0] // options.shrink, sample.size[1] // options.shrink))
    filled_depth = sample.filled_depth if options.depth == "filled" else None
    image, camera = sample.image, sample.camera
    depth = cast("Map", sample.depth if filled_depth is None else filled_depth)
    if sample.ignore is not None:
        depth = np.where(sample.ignore, np.float32("nan"), depth)
    if options.warp:
        if camera is None:
            raise InputError("accuracy.warp needs the camera: set data.fov_degrees")
        centered = CenteredView.from_camera(camera, sample.size, options.warp)
        image, depth, camera = (
            centered.warp_image(image),
            centered.warp_depth(depth),
            centered.camera,
        )

    if options.crop_of == "photo":
        depth = _mask_outside_crop(depth, options.crop)
    if options.input_crop == "kitti":
        top, left = _get_kitti_crop_origin(get_size(image))
        window = slice(top, None), slice(left, left + KITTI_INPUT_SIZE[1])
        image, depth = np.ascontiguousarray(image[window]), depth[window]
        camera = replace(camera, cx=camera.cx - left, cy=camera.cy - top) if camera else None
    if options.crop_of == "input":
        depth = _mask_outside_crop(depth, options.crop)

    if scale_free and (valid_depth := depth[~np.isnan(depth)]).size:
        depth = depth * np.float32(NOMINAL_MEDIAN_METRES / np.median(valid_depth))
    return ScoringView(image, camera, depth, sample.name if image is original_image else None)


def select_alignment(
    output: OutputKind, options: ProtocolOptions, *, scale_free: bool
) -> Alignment:
    """Resolve `options.alignment` for an output kind, and reject an unsound combination."""
    if options.alignment == "auto":
        if output in ("disparity", "depth"):
            return output
        return "none" if output == "metres" and not scale_free else options.scaling
    if options.alignment == "none" and (output != "metres" or scale_free):
        reason = "the ground truth has no unit" if output == "metres" else f"it predicts {output}"
        raise InputError(f"accuracy.alignment=none would score a model in metres, but {reason}")
    return options.alignment


def compute_truth_correlation(prediction: Prediction, ground_truth: Map) -> float:
    """Return Spearman's correlation of predicted and true depth, or NaN if either is constant.

    It uses evenly spaced pixels among those where `ground_truth`, (H, W), is not NaN.
    """
    indices = np.flatnonzero(~np.isnan(ground_truth))
    indices = indices[:: max(1, len(indices) // CORRELATION_SAMPLE_COUNT)]
    samples = [values.flat[indices] for values in (prediction.values, ground_truth)]
    if len(indices) < 2 or not all(map(np.ptp, samples)):
        return math.nan
    correlation = float(np.corrcoef([pd.Series(values).rank() for values in samples])[0, 1])
    return -correlation if prediction.output == "disparity" else correlation


def align_prediction(
    prediction: Prediction,
    ground_truth: Map,
    options: ProtocolOptions,
    alignment: Alignment,
    *,
    sparse: bool = False,
    allow_constant: bool = False,
) -> AlignedDepth:
    """Fit `prediction` to `ground_truth`, (H, W), and then clip it.

    Args:
        prediction: The prediction.
        ground_truth: Depth in metres, NaN where it is not scored.
        options: The protocol.
        alignment: What to fit.
        sparse: Score each point leave-one-out, since a fit to a few points would overfit.
        allow_constant: If the fitted scale is not positive, score the best constant instead of
            raising `ModelFailure`.
    """
    stride = np.s_[:: options.stride, :: options.stride]
    valid_mask = _select_valid_pixels(ground_truth[stride], options)
    true_depth, values = ground_truth[stride][valid_mask], prediction.values[stride][valid_mask]
    min_count = PARAMETER_COUNTS[alignment] + 1 if sparse else MIN_VALID_PIXELS
    if len(true_depth) < min_count:
        # A depth range may exclude a valid map. A dense map with almost no valid pixel is corrupt.
        is_valid = sparse or np.count_nonzero(ground_truth > 0) >= min_count
        raise (NotApplicable if is_valid else Skip)(
            f"has ground truth at fewer than {min_count} scored points"
        )

    in_disparity = alignment == "disparity"
    if in_disparity != (prediction.output == "disparity"):
        values = _invert(values, MIN_POSITIVE_DEPTH)
    target = np.reciprocal(true_depth) if in_disparity else true_depth

    def fit_subset(subset: Mask | slice) -> AffineFit:
        x, y = values[subset], target[subset]
        if alignment in ("none", "median"):
            return fit_median_scale(x, y) if alignment == "median" else AffineFit()
        solver = options.disparity_solver if in_disparity else options.solver
        return fit_alignment(x, y, solver, shift=alignment != "scale")

    full_fit = fit_subset(_select_fit_pixels(values, valid_mask, options, in_disparity))
    if allow_constant and not full_fit.scale > 0:
        full_fit, sparse = AffineFit(0.0, float(target.mean(dtype=np.float64))), False
    elif full_fit.scale < 0:
        raise ModelFailure(NEGATIVE_SCALE_FAILURE)
    elif not full_fit.scale > 0:
        if true_depth.min() == true_depth.max():
            raise Skip("has constant ground truth, which determines no scale")
        raise ModelFailure("returned a constant on the scored pixels")
    aligned = full_fit(values)
    if sparse and alignment != "none" and len(true_depth) <= MAX_LEAVE_ONE_OUT_POINTS:
        folds = ~np.eye(len(true_depth), dtype=bool)
        held_out = np.array([fit_subset(fold)(values[~fold])[0] for fold in folds])
        aligned = np.where(np.isnan(held_out), aligned, held_out)

    floored_fraction = 0.0
    if in_disparity:
        floor = _compute_disparity_floor(true_depth, ground_truth[stride], options)
        # The tolerance keeps rounding from flooring a perfect model's farthest pixels.
        floored_fraction = int(np.count_nonzero(aligned < 0.9999 * floor)) / len(true_depth)
        aligned = _invert(aligned, floor)
    clipped = aligned.clip(*options.get_clip_range())
    is_clipped = not np.array_equal(clipped, aligned)
    return AlignedDepth(clipped, true_depth, valid_mask, full_fit, floored_fraction, is_clipped)


def get_crop_window(crop: str, size: Size) -> tuple[slice, slice]:
    """Return the rows and columns of a named crop.

    >>> get_crop_window("garg", (375, 1242))
    (slice(153, 371, None), slice(44, 1197, None))
    """
    height, width = size
    if crop == "nyu":
        if size != NYU_SIZE:
            raise InputError(f"accuracy.crop=nyu is for 640x480 images, not {width}x{height}")
        return NYU_CROP
    top, bottom, left, right = CROP_FRACTIONS[crop]
    rows = slice(int(top * height), int(bottom * height))
    return rows, slice(int(left * width), int(right * width))


def _invert(values: Values, floor: float) -> Values:
    return np.asarray(np.reciprocal(np.maximum(values, np.float32(floor))))


def _select_valid_pixels(depth: Map, options: ProtocolOptions) -> Mask:
    mask = depth > (options.min_depth if options.range_applies == "both" else 0)
    if options.max_depth and options.range_applies == "both":
        mask &= depth < options.max_depth
    if options.far_ratio and mask.any():
        mask &= depth <= options.far_ratio * np.percentile(depth[mask], 1)
    return np.asarray(mask)


def _select_fit_pixels(
    values: Values, valid_mask: Mask, options: ProtocolOptions, in_disparity: bool
) -> Mask | slice:
    subset = values > 0 if options.fit_positive and in_disparity else None
    if options.fit_columns and (width := valid_mask.shape[1]) > options.fit_columns:
        columns = np.zeros(width, bool)
        columns[np.arange(options.fit_columns) * width // options.fit_columns] = True
        in_columns = np.broadcast_to(columns, valid_mask.shape)[valid_mask]
        subset = in_columns if subset is None else subset & in_columns
    return subset if subset is not None and subset.any() else slice(None)


def _compute_disparity_floor(depth: Values, depth_map: Map, options: ProtocolOptions) -> float:
    far = options.clip_range[1] if options.clip_range else None
    if options.floor.endswith("farthest"):
        if options.clip_range:  # A floor from the selected pixels would clip to their range.
            unrestricted = options.model_copy(update={"max_depth": far})
            depth = depth_map[_select_valid_pixels(depth_map, unrestricted)]
        # A factor of two bounds gross outliers without helping pixels that are slightly too far.
        return (1 if options.floor == "farthest" else 0.5) / float(depth.max())
    cap = far or options.max_depth
    return 1 / cap if options.floor == "cap" and cap else FIXED_DISPARITY_FLOOR


def _get_kitti_crop_origin(size: Size) -> tuple[int, int]:
    top, margin = size[0] - KITTI_INPUT_SIZE[0], size[1] - KITTI_INPUT_SIZE[1]
    if min(top, margin) < 0:
        raise InputError(f"accuracy.input_crop=kitti needs 1216x352, not {size[1]}x{size[0]}")
    return top, margin // 2


def _mask_outside_crop(depth: Map, crop: str) -> Map:
    if crop == "none":
        return depth
    window, cropped = get_crop_window(crop, get_size(depth)), np.full_like(depth, np.nan)
    cropped[window] = depth[window]
    return cropped
