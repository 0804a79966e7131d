"""The base class and helpers of the Scrambled Edges probes."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from veridical.core.arrays import Image, Map, normalize_min_max
from veridical.core.errors import ModelFailure
from veridical.core.model_types import DepthRequest, PredictDepth, Prediction
from veridical.data.sample import Sample
from veridical.metrics.stability import compute_deviation, compute_rms, compute_rmse
from veridical.probes.base import Probe
from veridical.probes.common.colormaps import colorize_error, colorize_prediction
from veridical.probes.scrambled.stimulus import ScramblingOptions
from veridical.probes.selection import Selection
from veridical.results.findings import PublishedValue
from veridical.results.schema import DataRecord, ModelRecord
from veridical.results.visualizations import CaptionedImage
from veridical.stimuli.edges import REFERENCE_PIXELS

CONDITIONS = ("clean", "noise", "scrambled")
CAPTIONS = ("Image", "Noise", "Scrambled edges")
SELECTION = Selection(pixel_count=REFERENCE_PIXELS)
CHANGE_FULL_SCALE = 0.4
PREDICTION_COLOR_KEY = "In a prediction, bright is near."
CHANGE_COLOR_KEY = (
    f"{PREDICTION_COLOR_KEY} A change runs from dark blue for none to yellow for "
    f"{CHANGE_FULL_SCALE} of the prediction's range or more."
)


class ScramblingProbe(Probe, ScramblingOptions):
    """A probe whose options include those of the Scrambled Edges stimulus.

    Attributes:
        comparable_options: Options that may change without invalidating the published values.
    """

    comparable_options: ClassVar[frozenset[str]] = frozenset({"algorithm", "noise", "seeds"})

    @property
    def selection(self) -> Selection:
        return SELECTION

    def make_condition_images(self, sample: Sample) -> tuple[Image, Image, Image]:
        """Return the image in each of `CONDITIONS`."""
        stimuli = self.get_stimuli(sample)
        return sample.image, stimuli.noisy, stimuli.scrambled

    def find_published(self, model: ModelRecord, data: DataRecord) -> Mapping[str, PublishedValue]:
        overridden = self.model_dump(exclude_defaults=True).keys() - self.comparable_options
        if overridden or model.options.get("guard"):
            return {}
        return super().find_published(model, data)


def predict_variants(
    sample: Sample, images: Sequence[Image], predict: PredictDepth, *extra_requests: DepthRequest
) -> list[Prediction]:
    """Predict `images`, of which the first is the clean one, followed by `extra_requests`."""
    requests = [DepthRequest.from_image(image, sample.camera) for image in images]
    predictions = predict(*requests, *extra_requests)
    require_varying_outputs([prediction.values for prediction in predictions])
    return predictions


def require_varying_outputs(outputs: Sequence[Map]) -> None:
    """Raise `ModelFailure` if a model ignores its input, which would otherwise score perfectly."""
    if all(np.array_equal(output, outputs[0]) for output in outputs[1:]):
        raise ModelFailure("returned the same map for different images")


def compute_normalized_rmse(perturbed: Prediction, clean: Prediction) -> float:
    """Return the RMSE between two predictions that are each scaled to [0, 1]."""
    return compute_rmse(normalize_min_max(perturbed.values), clean.normalized)


def render_predictions(predictions: Sequence[Prediction]) -> list[CaptionedImage]:
    """Draw a clean prediction, followed by perturbed ones with their RMSE."""
    clean, *perturbed = predictions
    scores = [f"RMSE {compute_normalized_rmse(prediction, clean):.3f}" for prediction in perturbed]
    return [*map(CaptionedImage, ["Prediction", *scores], map(colorize_prediction, predictions))]


def render_change(perturbed: Prediction, clean: Prediction) -> CaptionedImage:
    """Draw the absolute difference between two predictions."""
    error = compute_deviation(perturbed.values, clean.values)
    caption = f"Change, RMSE {compute_rms(error):.3f}"
    return CaptionedImage(caption, colorize_error(error, full_scale=CHANGE_FULL_SCALE))
