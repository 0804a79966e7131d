"""Scrambled Edges on a segmentation model (appendix B.7)."""

from collections.abc import Mapping
from dataclasses import replace

from veridical.core.model_types import (
    PredictSegments,
    SegmentationRequest,
)
from veridical.data.sample import Sample
from veridical.metrics.segments import compute_boundary_iou, compute_pixel_deviation
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import Measurement
from veridical.probes.common.colormaps import colorize_segments
from veridical.probes.scrambled.base import (
    CAPTIONS,
    CONDITIONS,
    SELECTION,
    ScramblingProbe,
    require_varying_outputs,
)
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import mean, mean_difference, ratio_of_means

METRICS = (
    MetricSpec(
        "deviation_ratio",
        "Deviation ratio",
        ratio_of_means("pixel_deviation", "pixel_deviation_noise"),
        "Scrambled edges move {value} as many pixels into or out of the masks as noise does.",
        style="ratio",
        row_filter="scrambled",
    ),
    MetricSpec(
        "deviation_difference",
        "Paired t-test",
        mean_difference("pixel_deviation", "pixel_deviation_noise"),
        "On the same image, the deviation under scrambled edges minus that under noise is {value}.",
        style="share",
        row_filter="scrambled",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "boundary_iou_ratio",
        "Boundary IoU ratio",
        ratio_of_means("boundary_iou", "boundary_iou_noise"),
        "The outlines keep {value} the overlap with the clean ones that they keep under noise.",
        style="ratio",
        row_filter="scrambled",
    ),
    MetricSpec(
        "pixel_deviation",
        "Pixel deviation",
        mean("pixel_deviation", bounds=(0, 1)),
        "In the {condition} condition, {value} of the pixels move into or out of the masks.",
        style="share",
        group_by=("condition",),
        better="lower",
    ),
    MetricSpec(
        "boundary_iou",
        "Boundary IoU",
        mean("boundary_iou", bounds=(0, 1), undefined="there are no outlines"),
        "In the {condition} condition, the outlines overlap the clean ones by {value}.",
        style="share",
        group_by=("condition",),
        better="higher",
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    return findings["deviation_difference"].make_verdict(
        above="More disturbed by false edges than by noise",
        below="Less disturbed by false edges than by noise",
        unclear="No clear difference between edges and noise",
    )


class Segmentation(ScramblingProbe):
    """Do false edges disturb a segmentation model more than noise does?

    This is the control task: a model that derives no geometry from edges need not collapse.
    """

    name = "segmentation"
    selection = replace(SELECTION, model_kinds=("segmenter",), in_default_suite=True)
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Segmentation",
        charts=(
            IntervalChart(
                title="Pixel deviation", findings=["pixel_deviation"], axis="Pixels", reference=0
            ),
            IntervalChart(title="Boundary IoU", findings=["boundary_iou"], axis="IoU", reference=0),
        ),
        notes=(
            "Pixel deviation considers only the union of the masks. Boundary IoU matches thin "
            "outlines exactly, so it is low even where they barely move.",
        ),
        worst_by="pixel_deviation",
        color_key="Colours are arbitrary, and grey is in no mask.",
    )

    def measure(self, sample: Sample, predict: PredictSegments) -> Measurement:
        images = self.make_condition_images(sample)
        label_maps = predict(*(SegmentationRequest.from_image(x, sample.camera) for x in images))
        require_varying_outputs(label_maps)
        clean, *perturbed = label_maps
        scores = [
            {
                "pixel_deviation": compute_pixel_deviation(labels, clean),
                "boundary_iou": compute_boundary_iou(labels, clean),
            }
            for labels in perturbed
        ]
        control = {f"{name}_noise": value for name, value in scores[0].items()}
        return Measurement(
            [
                {"condition": condition, "scrambled": condition == "scrambled", **score, **control}
                for condition, score in zip(CONDITIONS[1:], scores, strict=True)
            ],
            lambda: [
                [*map(CaptionedImage, CAPTIONS, images)],
                [CaptionedImage("Segments", colorize_segments(labels)) for labels in label_maps],
            ],
        )
