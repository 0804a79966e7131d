"""Whether images with misleading real edges collapse more (appendix G)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.arrays import Floats
from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.metrics import long_tail
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import Measurement
from veridical.probes.common.ground_truth import GroundTruthProbe
from veridical.probes.scrambled.base import (
    SELECTION,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
    render_predictions,
)
from veridical.probes.scrambled.collapse import COLLAPSE_RATIO
from veridical.probes.section import ReportSection
from veridical.results.columns import RENDERED_COLUMN
from veridical.results.findings import Finding, Verdict, format_value
from veridical.results.visualizations import CaptionedImage, Example, IntervalChart
from veridical.stats.inference import MIN_CLUSTERS
from veridical.stats.mean_statistics import Columns, Statistic, mean

SUBSETS = ("reflection", "shadow", "glass", "motion-blur")
GALLERY_SIZE = 4
COLUMNS = {subset: subset.replace("-", "_") for subset in SUBSETS}


def _make_excess_metric(subset: str) -> MetricSpec:
    """Define the fraction by which the collapse ratio of `subset` exceeds that of the rest."""

    def compute_terms(table: Columns) -> list[Floats]:
        inside = table[f"in_{COLUMNS[subset]}"]
        # The bootstrap counts all units, so a tiny subset would get too narrow an interval.
        if min(np.nansum(inside), np.nansum(1 - inside)) < MIN_CLUSTERS:
            inside = np.full_like(inside, np.nan)
        rmses = table["rmse_scrambled"], table["rmse_noise"]
        return [weight * rmse for weight in (inside, 1 - inside) for rmse in rmses]

    return MetricSpec(
        f"{COLUMNS[subset]}_excess",
        f"{subset.capitalize()} against the rest",
        Statistic(
            compute_terms,
            lambda edges, noise, other_edges, other_noise: (
                edges / noise * other_noise / other_edges - 1
            ),
            bounds=(-1, math.inf),
            undefined=f"the subset or the rest has fewer than {MIN_CLUSTERS} images",
            log_scale=True,
        ),
        f"The collapse ratio of the {subset} subset differs from that of the rest by {{value}}.",
        style="change",
        tested=True,
        compared="never",
    )


BY_SUBSET = ("subset", "part")
METRICS = (
    *map(_make_excess_metric, SUBSETS),
    replace(
        COLLAPSE_RATIO,
        sentence="In the {part} by {subset} score, the collapse ratio is {value}.",
        group_by=BY_SUBSET,
    ),
    MetricSpec(
        "rmse_scrambled",
        "RMSE, scrambled edges",
        mean("rmse_scrambled", bounds=(0, 1)),
        "In the {part} by {subset} score, scrambled edges move the prediction by {value}.",
        group_by=BY_SUBSET,
        compared="never",
    ),
    MetricSpec(
        "score",
        "Score",
        mean("score", bounds=(0, math.inf)),
        "In the {part}, the {subset} score is {value}.",
        group_by=BY_SUBSET,
        compared="never",
    ),
    *(
        MetricSpec(
            f"{column}_score",
            f"{subset.capitalize()} score",
            mean(f"{column}_score", bounds=(0, math.inf)),
            f"Over all the images, the {subset} score is {{value}}.",
            compared="never",
        )
        for subset, column in COLUMNS.items()
    ),
)


def _assign_subsets(rows: pd.DataFrame, top_fraction: float) -> pd.DataFrame:
    """Mark the highest-scoring `top_fraction` of each subset's rows, and sort them first."""
    keys = [key for key in ("model", RENDERED_COLUMN, "subset") if key in rows]
    threshold = rows.groupby(keys)["score"].transform("quantile", 1 - top_fraction)
    is_top = (rows["score"] > threshold).astype(float)
    rows = rows.assign(
        part=is_top.map({1.0: "top", 0.0: "rest"}),
        **{f"in_{name}": is_top.where(rows["subset"] == s) for s, name in COLUMNS.items()},
    )
    rank = rows["subset"].map({subset: 2 * i for i, subset in enumerate(SUBSETS)}) - is_top
    return rows.loc[rank.sort_values(kind="stable").index].reset_index(drop=True)


def _select_examples(rows: pd.DataFrame) -> Iterator[Example]:
    for subset in SUBSETS:
        highest = rows[(rows["subset"] == subset) & (rows["score"] > 0)].nlargest(
            GALLERY_SIZE, "score"
        )
        for unit, score in highest[["unit", "score"]].to_numpy():
            caption = f"Score: {format_value(score, 'number')}"
            yield Example(unit, f"highest {subset} scores", caption)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    worse = [s for s, name in COLUMNS.items() if findings[f"{name}_excess"].direction > 0]
    if worse:
        text = f"Collapses more with {', '.join(worse)}"
        return Verdict(outcome="fails", text=text, evidence=f"{COLUMNS[worse[0]]}_excess")
    return Verdict(outcome="unclear", text="No subset clearly collapses more than the rest")


class LongTail(GroundTruthProbe, ScramblingProbe):
    """Do images with reflections, shadows, glass or motion blur collapse more than the others?

    Each image gets a score for each of the four. A subset is the images with the highest scores.
    """

    name = "long-tail"
    selection = replace(SELECTION, required={"depth"})
    section = ReportSection(
        "Long-tail edges",
        charts=(
            IntervalChart(
                title="Collapse ratio",
                findings=["collapse_ratio"],
                axis="Scrambled RMSE ÷ noise RMSE",
                reference=1,
            ),
        ),
        notes=(
            "The scores are the paper's heuristics on edges and ground-truth depth. They do not "
            "detect mirrors or windows, so check the gallery before trusting a subset's name.",
        ),
        select_examples=_select_examples,
        color_key="Each image, its prediction, and that under scrambled edges. Bright is near.",
    )

    share: float = Field(0.25, gt=0, lt=1)
    """The fraction of the images in each subset."""

    @property
    def analysis(self) -> Analysis:
        return Analysis(METRICS, _judge, partial(_assign_subsets, top_fraction=self.share))

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        image, depth = sample.image, self._reader.require_dense_depth(sample)
        edge_mask, images = self.detect_edges(sample), self.make_condition_images(sample)
        clean, noisy, scrambled = predict_variants(sample, images, predict)
        rmses = {
            "rmse_scrambled": compute_normalized_rmse(scrambled, clean),
            "rmse_noise": compute_normalized_rmse(noisy, clean),
        }
        scores = (
            long_tail.compute_reflection_score(image, edge_mask, depth),
            long_tail.compute_shadow_score(image, depth),
            long_tail.compute_glass_score(image, depth),
            long_tail.compute_motion_blur_score(image, edge_mask),
        )
        return Measurement(
            [
                {"subset": subset, "score": score, f"{COLUMNS[subset]}_score": score, **rmses}
                for subset, score in zip(SUBSETS, scores, strict=True)
            ],
            lambda: [[CaptionedImage("Image", image), *render_predictions([clean, scrambled])]],
        )
