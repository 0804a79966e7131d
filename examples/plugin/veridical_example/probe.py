"""A probe: its docstring is its question, and its fields are its options."""

from typing import Literal

import numpy as np

from veridical.probes import (
    Analysis,
    CaptionedImage,
    DepthRequest,
    ImageGrid,
    IntervalChart,
    Measurement,
    MetricSpec,
    PredictDepth,
    Probe,
    ReportSection,
    Sample,
    Selection,
    colorize_prediction,
    mean,
)


class Mirroring(Probe):
    """Does a flipped image give the flipped depth?"""

    name = "mirroring"
    selection = Selection(pixel_count=640 * 480)
    analysis = Analysis(
        [MetricSpec("rmse", "RMSE", mean("rmse"), "Flipping changes the depth by {value}.")]
    )
    section = ReportSection(
        "Mirroring",
        charts=[IntervalChart(title="RMSE", findings=["rmse"], axis="Fraction of the range")],
        worst_by="rmse",
    )

    flip: Literal["sideways", "upside-down"] = "sideways"
    """The direction in which to flip the image."""

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        axis = 1 if self.flip == "sideways" else 0
        images = {"Image": sample.image, "Flipped": np.flip(sample.image, axis).copy()}
        clean, flipped = predict(*map(DepthRequest.from_image, images.values()))
        error = np.flip(flipped.normalized, axis) - clean.normalized

        def render() -> ImageGrid:
            depths = map(colorize_prediction, (clean, flipped))
            return [
                [*map(CaptionedImage, images, images.values())],
                [*map(CaptionedImage, images, depths)],
            ]

        return Measurement([{"rmse": np.sqrt(np.mean(error**2))}], render)
