"""The accuracy probe (section 1 of "Human vs Machine 3D Vision")."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from pydantic import field_validator

from veridical.core.errors import InputError, Skip
from veridical.core.model_types import ModelInfo, PredictDepth
from veridical.data.sample import Dataset, Sample
from veridical.metrics.accuracy import compute_depth_metrics
from veridical.metrics.boundaries import compute_boundary_f1
from veridical.probes.accuracy import published
from veridical.probes.accuracy.metric_specs import CHARTS, IN_METRES, METRICS
from veridical.probes.accuracy.protocol import (
    Alignment,
    NamedProtocol,
    ProtocolOptions,
    find_protocol,
)
from veridical.probes.accuracy.scoring import (
    AlignedDepth,
    ScoringView,
    align_prediction,
    compute_truth_correlation,
    make_scoring_view,
    select_alignment,
)
from veridical.probes.analysis import Analysis
from veridical.probes.base import ImageGrid, Measurement, Probe, Row
from veridical.probes.common.colormaps import colorize_depth, colorize_error
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.results.alignments import PARAMETER_COUNTS, VARIANT, select_alignments, split_rows
from veridical.results.columns import CORRELATION_COLUMN
from veridical.results.findings import Finding, PublishedValue, Verdict
from veridical.results.schema import DataRecord, ModelRecord
from veridical.results.visualizations import CaptionedImage

MIN_BOUNDARY_COVERAGE = 0.5
ERROR_FULL_SCALE = 0.5
MAX_RENDERED_SIDE = 1600
COLOR_KEY = (
    "Ground truth and prediction share one scale: bright is near, and grey is not scored. The "
    f"error runs from dark blue for none to yellow for {ERROR_FULL_SCALE:.0%} or more."
)
ALIGNMENT_CLAUSES = {
    "none": "in its own metres",
    "median": "after scaling to the true median",
    "scale": "after fitting a scale",
    "depth": "after fitting a scale and shift in depth",
    "disparity": "after fitting a scale and shift in disparity",
}


def _mark_common_alignment(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `common`, which marks the rows under the alignment that all the models need."""
    candidates = [
        split_rows(table[table["headline"].eq(True)], table, "alignment")
        for _, table in rows[rows["failure"].isna()].groupby("model", sort=False)
    ]
    selection = select_alignments([list(tables) for tables in candidates]) or []
    common = pd.Series(False, rows.index)
    for tables, alignment in zip(candidates, selection, strict=False):
        common.loc[tables[alignment].index] = True
    return rows.assign(common=common)


def _judge(findings: Mapping[str, Finding]) -> Verdict | None:
    gap, reference = findings["abs_rel"].published_gap, findings["abs_rel"].published
    if gap is None or reference is None:
        return None
    if abs(gap) <= published.TOLERANCE:
        return Verdict(outcome="passes", text=f"Reproduces the published AbsRel, {reference.value}")
    text = f"Misses the published AbsRel, {reference.value}, by {gap:+.4f}"
    return Verdict(outcome="fails", text=text)


class Accuracy(Probe, ProtocolOptions):
    """How far is the predicted depth from the ground truth?

    The protocol supplies every scoring option that is not set explicitly.
    """

    name = "accuracy"
    seeded = False
    section = ReportSection(
        "Accuracy",
        CHARTS,
        notes=(
            "Each metric is computed per image and then averaged. Values are comparable only "
            "within one protocol and one alignment, so models are compared under the least "
            "alignment that they all need. veridical explain shows the effect of each choice.",
        ),
        worst_by="abs_rel",
        color_key=COLOR_KEY,
    )

    protocol: str | None = None
    """A name from `veridical list protocols`, or a TOML file. By default, the dataset's own."""
    scale_free: bool = False
    """Treat the scale of the ground truth as unknown. Always true if it is."""
    sparse: bool = False
    """Score each measured point by the fit to the others. Always true with data.points."""
    published_figures: str | None = None
    """A TOML file of published values to reproduce, instead of the built-in table."""

    _named_protocol: NamedProtocol
    _family: str | None = None
    _has_both_depths: bool = False

    @field_validator("published_figures")
    @classmethod
    def _check_published_file(cls, file: str | None) -> str | None:
        if file:  # Read now, so that an error is reported before the run.
            published.read_published_file(Path(file).expanduser())
        return file

    @property
    def selection(self) -> Selection:
        uses_filled = self._has_both_depths and self.depth == "filled"
        return Selection(
            required={"filled_depth" if uses_filled else "depth"}, in_default_suite=True
        )

    @property
    def analysis(self) -> Analysis:
        metrics = [m for m in METRICS if not (self.scale_free and m.name in IN_METRES)]
        return Analysis(metrics, _judge, _mark_common_alignment)

    def configure(self, dataset: Dataset) -> Self:
        protocol = find_protocol(self.protocol or dataset.protocol, dataset.family)
        overrides = self.model_dump(exclude_unset=True)
        if dataset.depth_filled:
            if overrides.get("depth") == "raw":
                raise InputError(f"{self.name}.depth=raw, but this data has only filled depth")
            overrides["depth"] = "filled"
        overrides |= {
            "protocol": protocol.name,
            "scale_free": self.scale_free or not dataset.metric,
            "sparse": self.sparse or dataset.sparse,
        }
        probe = self.model_validate(protocol.options.apply_overrides(overrides))
        probe._named_protocol, probe._family = protocol, dataset.family
        probe._has_both_depths = dataset.provides("filled_depth")
        if probe.depth == "filled" and not (dataset.depth_filled or probe._has_both_depths):
            raise InputError(f"{self.name}.depth=filled, but this data has no filled depth")
        if probe.max_depth and probe.max_depth <= probe.min_depth:
            raise InputError(f"{self.name}.max_depth is not above {self.name}.min_depth")
        return probe

    def describe_setting(self) -> str:
        overrides = self.diff_options(self._named_protocol.options)
        text = ", ".join(f"{k}={v}" for k, v in overrides.items() if k != "clip_range")
        parts = [f"Protocol {self.protocol}" + (f", but with {text}." if text else ".")]
        if self.clip_range:
            far = self.clip_range[1]
            clipping = f"; predictions are clipped at {far:g} m." if far else "."
            parts.append(f"The range selects ground truth only{clipping}")
        if self.scale_free:
            parts.append("The ground truth has no unit, so only scale-free metrics appear.")
        if self.sparse:
            parts.append("Each measured point is scored by the fit to the others.")
        return " ".join(parts)

    def find_published(self, model: ModelRecord, data: DataRecord) -> Mapping[str, PublishedValue]:
        is_whole = data.expected == data.found == data.chosen and data.options.keys() <= {"split"}
        protocol = self._named_protocol
        is_modified = self.diff_options(protocol.options) or self.scale_free or self.sparse
        if not is_whole or is_modified or protocol.family != self._family:
            return {}
        file = Path(self.published_figures).expanduser() if self.published_figures else None
        return published.find_protocol_values(file, model, str(self.protocol))

    def list_variants(self, view: ScoringView, info: ModelInfo) -> list[tuple[Alignment, bool]]:
        """List each alignment to score, with whether the model receives the intrinsics.

        The headline is first. Last come the affine fits under which other output kinds compare.
        """
        alignments = [select_alignment(info.output, self, scale_free=self.scale_free)]
        camera_modes = [info.uses_camera and view.camera is not None]
        if info.output == "metres":
            if alignments == ["none"]:
                alignments.append(self.scaling)
            if camera_modes[0] and not info.requires_camera:
                camera_modes.insert(0, False)
        variants = [(alignment, mode) for mode in camera_modes for alignment in alignments]
        if self.alignment == "auto" and info.output in ("metres", "scaled-depth"):
            variants += [("depth", camera_modes[0]), ("disparity", camera_modes[0])]
        return variants

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        view = make_scoring_view(sample, self, scale_free=self.scale_free)
        variants = self.list_variants(view, predict.model_info)
        requests = {mode: view.make_request(with_camera=mode) for _, mode in variants}
        predictions = dict(zip(requests, predict(*requests.values()), strict=True))
        correlation = compute_truth_correlation(predictions[variants[0][1]], view.ground_truth)
        rows: list[Row] = []
        unshifted_f1: dict[bool, float] = {}
        for alignment, with_camera in variants:
            try:
                aligned = align_prediction(
                    predictions[with_camera],
                    view.ground_truth,
                    self,
                    alignment,
                    sparse=self.sparse,
                    allow_constant=bool(rows),
                )
            except Skip:
                if not rows:
                    raise
                continue  # There are too few points for this fit's parameters.
            if not rows:
                headline = aligned
            # Boundary F1 is scale-invariant, so only a shift or clipping changes it.
            if PARAMETER_COUNTS[alignment] == 2 or aligned.is_clipped:
                f1 = self._compute_boundary_f1(aligned)
            elif with_camera in unshifted_f1:
                f1 = unshifted_f1[with_camera]
            else:
                f1 = unshifted_f1[with_camera] = self._compute_boundary_f1(aligned)
            errors = compute_depth_metrics(aligned.depth, aligned.ground_truth)
            camera_clause = ", given the true camera" if with_camera else ""
            rows.append(
                {
                    "headline": not rows,
                    VARIANT: len(variants) > 1,
                    "alignment": alignment,
                    "aligned": ALIGNMENT_CLAUSES[alignment] + camera_clause,
                    "intrinsics": "true" if with_camera else "none",
                    "subset": sample.subset,
                    **{k: v for k, v in errors.items() if not (self.scale_free and k in IN_METRES)},
                    "boundary_f1": f1,
                    "floored_share": aligned.floored_fraction,
                    "pixels": len(aligned.ground_truth),
                    "scale": aligned.fit.scale,
                    "shift": aligned.fit.shift,
                    CORRELATION_COLUMN: correlation,
                }
            )
        return Measurement(rows, partial(self._render, view, headline))

    def _compute_boundary_f1(self, aligned: AlignedDepth) -> float:
        height, width = (np.count_nonzero(aligned.valid_mask.any(axis)) for axis in (1, 0))
        if self.sparse or len(aligned.depth) < MIN_BOUNDARY_COVERAGE * height * width:
            return math.nan
        return compute_boundary_f1(
            aligned.to_map(aligned.depth), aligned.to_map(aligned.ground_truth)
        )

    def _render(self, view: ScoringView, aligned: AlignedDepth) -> ImageGrid:
        near, far = map(float, np.percentile(aligned.ground_truth, [1, 99]))
        # The report's images are small, and colouring 24 megapixels takes seconds.
        step = 1 if self.sparse else math.ceil(max(aligned.valid_mask.shape) / MAX_RENDERED_SIDE)
        target, depth = (
            aligned.to_map(values)[::step, ::step]
            for values in (aligned.ground_truth, aligned.depth)
        )
        error = colorize_error(abs(depth - target) / target, full_scale=ERROR_FULL_SCALE)
        return [
            [
                CaptionedImage("Image", view.image),
                CaptionedImage("Ground truth", colorize_depth(target, near, far)),
            ],
            [
                CaptionedImage("Relative error", error),
                CaptionedImage("Prediction", colorize_depth(depth, near, far)),
            ],
        ]
