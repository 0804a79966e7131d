"""The views probe: ViewDiag's protocol, plus interventions that test whether the image is used."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.errors import Skip
from veridical.core.model_types import (
    ModelInfo,
    PredictDepth,
    PredictText,
)
from veridical.data.sample import Dataset, Sample, Unit
from veridical.data.selection import select_evenly
from veridical.data.tracks.builder import TRACK_REQUIREMENTS, build_tracks
from veridical.data.tracks.filters import TrackFilters
from veridical.data.tracks.schema import Track
from veridical.data.tracks.units import make_track_units
from veridical.probes.analysis import Analysis
from veridical.probes.base import ImageGrid, Measurement, Probe, Row
from veridical.probes.common.spatial_queries import (
    DISTANCE_PROMPT,
    MIN_PARSE_RATE,
    DistanceEstimate,
    estimate_distances,
)
from veridical.probes.section import ReportSection
from veridical.probes.selection import Selection
from veridical.probes.views import hidden_states
from veridical.probes.views.interventions import ViewTrial, build_trials
from veridical.probes.views.metric_specs import CHARTS, METRICS, UNMODIFIED
from veridical.results.findings import Finding, Verdict, format_value
from veridical.results.schema import SkippedInput
from veridical.results.visualizations import CaptionedImage, Example
from veridical.stats.response_statistics import assign_bins
from veridical.stimuli.visual_prompts import draw_boxes

RANGE_EDGES_METRES = (1, 3, 10)
RANGES = ("under 1 m", "1 to 3 m", "3 to 10 m", "over 10 m")
MIN_GROUND_TRUTH_SUPPORT, COLLAPSED_SUPPORT_RATIO = 5, 0.5
MAX_PANEL_COUNT, MAX_CAPTION_LENGTH = 5, 60


@dataclass(frozen=True, kw_only=True)
class _TrackSelection(Selection):
    """Selects the dataset's tracks, or builds them from posed RGB-D frames with `filters`."""

    filters: TrackFilters

    def list_missing(self, dataset: Dataset) -> list[str]:
        return [] if dataset.provides("track") else dataset.list_missing(TRACK_REQUIREMENTS)

    def select_units(self, dataset: Dataset) -> list[Unit]:
        return [unit for unit in dataset.units if unit.has("track")]

    def derive_units(
        self, dataset: Dataset, source_name: str, limit: int | None
    ) -> Sequence[Unit | SkippedInput]:
        if dataset.provides("track"):
            return ()
        built = build_tracks(dataset, self.filters, source_name, limit)
        if not built.tracks:
            raise Skip(built.describe_rejections())
        units = {unit.name: unit for unit in dataset.units}
        frames = [[units[view.frame] for view in track.views] for track in built.tracks]
        unreadable = [
            SkippedInput(unit=name, probe="views", reason=reason)
            for name, reason in sorted(built.unreadable.items())
        ]
        return [*make_track_units(built.tracks, frames), *unreadable]

    def is_default(self, model_info: ModelInfo, dataset: Dataset) -> bool:
        return model_info.kind == "vlm" or dataset.provides("track")


def _finalize_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Mark the longest track for the evidence trace, note parse rates, and sort by range."""
    unmodified = rows[rows["change"] == UNMODIFIED["change"]]
    longest = unmodified.groupby("unit", sort=False)["view"].max().idxmax()
    rows = rows.assign(traced=rows.index.isin(unmodified.index[unmodified["unit"] == longest]))
    parse_rates = unmodified["parsed"].astype(float).groupby(unmodified["model"]).mean()
    notes = parse_rates.map(lambda r: f" Only {r:.1%} of its replies give one." if r < 1 else "")
    rows["unparsed_note"] = rows["model"].map(notes)
    rank = rows["range"].map({name: index for index, name in enumerate(RANGES)})
    ordered = rows.loc[rank.sort_values(kind="stable").index]
    return hidden_states.classify_collapse(ordered).reset_index(drop=True)


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    errors = rows.groupby("unit")["error"].mean()
    roles = {rows.loc[rows["traced"], "unit"].iloc[0]: "evidence trace"}
    roles.setdefault(errors.fillna(-1).idxmax(), "worst")
    for unit, role in roles.items():
        error = errors[unit]
        score = "no answer" if np.isnan(error) else f"MAE {format_value(error, 'number')} m"
        yield Example(str(unit), role, score)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    unclear = partial(Verdict, outcome="unclear")
    if (findings["truth_effective_support"].value or 0) < MIN_GROUND_TRUTH_SUPPORT:
        return unclear(text="No verdict: the true distances are too alike to show a collapse")
    if (findings["parse_rate"].value or 0) < MIN_PARSE_RATE:
        return unclear(text="No verdict: too many replies give no distance")
    low, high = findings["mae_over_constant"].interval
    if high < 1:
        if (findings["mae"].value or 0) >= (findings["constant_mae"].value or 0):
            return unclear(text="Its distances follow the ground truth, at the wrong scale")
        return Verdict(outcome="passes", text="Its distances follow the ground truth")
    if findings["support_ratio"].interval[1] < COLLAPSED_SUPPORT_RATIO:
        text = "Consistent yet wrong: its answers have collapsed"
    elif low > 1:
        text = "Worse than a constant guess, at any scale"
    else:
        return unclear(text="No clear gain on a constant guess")
    return Verdict(outcome="fails", text=text, evidence="mae_over_constant")


class Views(Probe, TrackFilters):
    """Does a model's distance between two objects come from the image, or from a prior?

    Its remaining options are the filters with which tracks are built.
    """

    name = "views"
    seeded = False
    # A blank image has no true distance, so a refusal is a correct response to it.
    analysis = Analysis(METRICS, _judge, _finalize_rows, may_be_unparsed={"change": "blank"})
    section = ReportSection(
        "Distances across views",
        CHARTS,
        notes=(
            "A track is one pair of objects in several views. Agreement across views proves "
            "nothing, because a constant agrees too. Some views are therefore queried again: "
            "blanked, replaced by another scene under the same boxes, and with one box moved to "
            "another object.",
            "A depth model's answer unprojects each region's centre at its median depth. A "
            "relative model is first aligned to the ground truth, which no other model receives.",
        ),
        select_examples=_select_examples,
    )

    prompt: str = Field(DISTANCE_PROMPT, min_length=1)
    """The question. If the boxes are drawn, a sentence that identifies them precedes it."""
    bin_width: float = Field(0.1, gt=0)
    """Answers count as equal if they round to the same multiple of this many metres."""
    changed_views: int = Field(2, ge=0, le=100)
    """The number of views of each track that are queried again under the three interventions."""

    @property
    def selection(self) -> Selection:
        return _TrackSelection(required={"track"}, model_kinds=("depth", "vlm"), filters=self)

    def configure(self, dataset: Dataset) -> Self:
        return self.apply_preset(dataset.family)

    def measure(self, sample: Sample, predict: PredictDepth | PredictText) -> Measurement:
        track: Track = sample.related["track"].record
        *frames, other_scene = sample.related["track"].frames
        trials = list(build_trials(track, frames, other_scene, self.changed_views, self.depth_band))
        is_aligned = isinstance(predict, PredictDepth) and predict.model_info.output != "metres"
        if is_aligned:  # A blank image has no ground truth to align to.
            trials = [trial for trial in trials if trial.intervention != "blank"]
        estimates = estimate_distances(predict, [trial.query for trial in trials], self.prompt)

        estimated_metres = np.array([estimate.metres for estimate in estimates[: len(frames)]])
        true_metres = np.array([trial.true_metres for trial in trials[: len(frames)]])
        track_columns: Row = {
            "source": track.source,
            # By the median, so that no track is split between two ranges.
            "range": RANGES[np.digitize(np.median(true_metres), RANGE_EDGES_METRES)],
            "bin_width": self.bin_width,
            "alignment": "to the truth" if is_aligned else "none",
            "aligned": ", from depth that is aligned to the ground truth," if is_aligned else "",
        }
        rows: list[Row] = []
        for trial, estimate in zip(trials, estimates, strict=True):
            baseline = estimates[trial.view_index]
            row = {
                **track_columns,
                "view": trial.view_index,
                "frame": track.views[trial.view_index].frame,
                "change": trial.intervention,
                "changed": estimate is not baseline,
                "truth": trial.true_metres,
                "answer": estimate.metres,
                "parsed": estimate.failure_reason is None,
                "unparsed": estimate.failure_reason,
                "reply": estimate.response,
            }
            if estimate is baseline:
                residual = estimate.metres - trial.true_metres
                row |= {"residual": residual, "error": abs(residual)}
            else:
                bins = assign_bins(np.array([estimate.metres, baseline.metres]), self.bin_width)
                row |= {
                    "truth_change": trial.true_metres - true_metres[trial.view_index],
                    "answer_change": estimate.metres - baseline.metres,
                    "unchanged": math.nan if np.isnan(bins).any() else float(bins[0] == bins[1]),
                    "l2": hidden_states.compute_state_distance(estimate, baseline),
                }
            if not rows:
                row["track_spread"] = _compute_spread(estimated_metres)
                row["truth_track_spread"] = _compute_spread(true_metres)
            rows.append(row)
        rows += hidden_states.compare_hidden_states(estimates[: len(frames)], self.bin_width)
        return Measurement(rows, partial(_render_trials, trials, estimates))


def _render_trials(trials: Sequence[ViewTrial], estimates: Sequence[DistanceEstimate]) -> ImageGrid:
    """Draw a row of unmodified views, and a row with one example of each intervention."""
    panels = defaultdict(list)
    for trial, estimate in zip(trials, estimates, strict=True):
        caption = f"View {trial.view_index}"
        if trial.intervention != "none":
            caption += f", {trial.intervention}"
        if estimate.failure_reason:
            response = (estimate.response or "")[:MAX_CAPTION_LENGTH]
            caption += f": {estimate.failure_reason}, “{response}”"
        else:
            caption += f": {format_value(estimate.metres, 'number')} m"
        if trial.true_metres > 0:
            caption += f", truly {trial.true_metres:.3g} m"
        image = draw_boxes(trial.query.image, trial.query.boxes)
        panels[trial.intervention].append(CaptionedImage(caption, image))
    unmodified = panels.pop("none")
    first_row = [unmodified[index] for index in select_evenly(len(unmodified), MAX_PANEL_COUNT)]
    return [row for row in (first_row, [images[0] for images in panels.values()]) if row]


def _compute_spread(metres: np.ndarray) -> float:
    valid = metres[~np.isnan(metres)]
    return float(valid.std(ddof=1)) if len(valid) > 1 else math.nan
