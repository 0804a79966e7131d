"""A check that the false edges violate physical priors (sections 3.3 and D.1)."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from veridical.core.model_types import (
    PredictDepth,
)
from veridical.data.sample import Sample
from veridical.metrics import edge_support
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.common.colormaps import overlay_mask
from veridical.probes.common.ground_truth import GroundTruthProbe
from veridical.probes.scrambled.base import (
    SELECTION,
    ScramblingProbe,
)
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import Statistic, mean, ratio_of_means
from veridical.stimuli.edges import thicken_lines


def _make_score_metric(
    name: str, title: str, sentence: str, statistic: Statistic | None = None
) -> MetricSpec:
    statistic = statistic or mean(name, bounds=(0, 1))
    return MetricSpec(name, title, statistic, sentence, "share", ("edges",), compared="never")


METRICS = (
    MetricSpec(
        "g_score_gap",
        "Geometry gap",
        mean("g_score_gap", bounds=(-1, 1)),
        "The G-score of the real edges minus that of the false ones is {value}.",
        style="share",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "g_score_by_chance",
        "G-score by chance",
        mean("g_score_by_chance", bounds=(0, 1)),
        "Of all pixels, edge or not, {value} are on a steep depth gradient.",
        style="share",
        compared="never",
    ),
    _make_score_metric(
        "g_score",
        "G-score",
        "Of {edges} edge pixels, {value} are on a steep ground-truth depth gradient.",
    ),
    _make_score_metric(
        "false_edge_ratio", "False edge ratio", "Of {edges} edge pixels, {value} are not."
    ),
    _make_score_metric(
        "p_score",
        "P-score",
        "Under {value} of {edges} edge pixels, the clean image shows a shadow or a material.",
    ),
    _make_score_metric(
        "p_score_as_shown",
        "P-score as shown",
        "In the image that the model sees, {value} of {edges} edge pixels look like one.",
    ),
    _make_score_metric(
        "o_score",
        "O-score",
        "At {value} of the T-junctions of {edges} edges, the stem's side is the farther.",
        replace(ratio_of_means("ordered_junctions", "junctions"), bounds=(0, 1)),
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    if findings["g_score_gap"].direction > 0:
        return Verdict(outcome="passes", text="The false edges lack geometric support")
    return Verdict(outcome="unclear", text="The false edges do not clearly lack support")


class Priors(GroundTruthProbe, ScramblingProbe):
    """Do geometry, light and occlusion support the false edges less than the real ones?

    This validates the stimulus against the ground truth, and does not run the model.
    """

    name = "priors"
    selection = replace(SELECTION, required={"depth"})
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Physical priors",
        charts=(
            IntervalChart(
                title="Support for real and false edges",
                findings=["g_score", "p_score", "p_score_as_shown", "o_score"],
                axis="Supported fraction",
            ),
        ),
        notes=(
            "These metrics describe the stimulus, and are the same for every model. Many real "
            "edges are texture or shadow, so even their scores are well under 100%.",
        ),
        worst_by="false_edge_ratio",
        color_key="White marks the pixels that each caption names.",
    )

    def describe_setting(self) -> str:
        return ""  # No metric depends on the unit of the ground truth.

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        depth, stimuli = self._reader.require_dense_depth(sample), self.get_stimuli(sample)
        visible_edges = self.detect_edges(replace(sample, image=stimuli.scrambled))
        edge_masks = {
            "clean": self.detect_edges(sample),
            "scrambled": visible_edges & thicken_lines(stimuli.strokes),
        }
        steep, valid = edge_support.find_geometric_support(depth)
        photometric = {
            "clean": edge_support.find_photometric_support(sample.image),
            "scrambled": edge_support.find_photometric_support(stimuli.scrambled),
        }
        g_scores = {
            name: edge_support.compute_fraction(steep, mask & valid)
            for name, mask in edge_masks.items()
        }
        image_scores = {
            "g_score_gap": g_scores["clean"] - g_scores["scrambled"],
            "g_score_by_chance": edge_support.compute_fraction(steep, valid),
        }
        rows: list[Row] = [
            {
                "edges": name,
                "g_score": g_scores[name],
                "false_edge_ratio": 1 - g_scores[name],
                "p_score": edge_support.compute_fraction(photometric["clean"], mask),
                "p_score_as_shown": edge_support.compute_fraction(photometric[name], mask),
                "junctions": len(is_ordered := edge_support.check_junction_order(mask, depth)),
                "ordered_junctions": int(np.count_nonzero(is_ordered)),
                **(image_scores if name == "clean" else {}),
            }
            for name, mask in edge_masks.items()
        ]

        def render() -> ImageGrid:
            captions = ["Steep ground truth", "Clean edges", "Scrambled edges"]
            overlays = [overlay_mask(sample.image, mask) for mask in (steep, *edge_masks.values())]
            return [[*map(CaptionedImage, captions, overlays)]]

        return Measurement(rows, render)
