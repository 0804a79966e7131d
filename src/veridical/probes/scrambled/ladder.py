"""The violation ladder (section 4.2, tables 2 and 6), with two added control conditions."""

from collections.abc import Mapping

from veridical.core.arrays import Image
from veridical.core.model_types import PredictDepth
from veridical.data.sample import Sample
from veridical.probes.analysis import Analysis, MetricSpec
from veridical.probes.base import ImageGrid, Measurement, Row
from veridical.probes.scrambled.base import (
    PREDICTION_COLOR_KEY,
    ScramblingProbe,
    compute_normalized_rmse,
    predict_variants,
    render_predictions,
)
from veridical.probes.scrambled.perturbations import make_perturbation_mask
from veridical.probes.section import ReportSection
from veridical.results.findings import Finding, Verdict
from veridical.results.visualizations import CaptionedImage, IntervalChart
from veridical.stats.mean_statistics import mean, mean_difference, ratio_of_means
from veridical.stimuli import edges, noise

JUNCTION_CONTRAST = 150 / 255
BY_CONDITION = ("condition",)

METRICS = (
    MetricSpec(
        "occluder_ratio",
        "Edges over occlusion",
        ratio_of_means("rmse_scrambled", "rmse_occluder"),
        "Scrambled edges move the prediction {value} as far as equally large and dark blobs do.",
        style="ratio",
    ),
    MetricSpec(
        "occluder_difference",
        "Edges minus occlusion",
        mean_difference("rmse_scrambled", "rmse_occluder"),
        "On the same image, the RMSE under scrambled edges minus that under the blobs is {value}.",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "additivity",
        "Additivity",
        ratio_of_means("rmse_scrambled", "rmse_if_additive"),
        "All three violations together cause {value} the sum of their separate RMSEs.",
        style="ratio",
        compared="never",
    ),
    MetricSpec(
        "interaction",
        "Interaction",
        mean_difference("rmse_scrambled", "rmse_if_additive"),
        "Their joint RMSE minus that sum is {value}.",
        tested=True,
        compared="never",
    ),
    MetricSpec(
        "collapse_ratio",
        "Collapse ratio",
        ratio_of_means("rmse", "rmse_noise"),
        "The {condition} condition moves the prediction {value} as far as high-pass noise does.",
        style="ratio",
        group_by=BY_CONDITION,
    ),
    MetricSpec(
        "energy_ratio",
        "Energy",
        ratio_of_means("energy", "energy_noise"),
        "The {condition} condition changes the image {value} as much as high-pass noise does.",
        style="ratio",
        group_by=BY_CONDITION,
        compared="never",
    ),
    MetricSpec(
        "rmse",
        "RMSE",
        mean("rmse", bounds=(0, 1)),
        "Under the {condition} condition the prediction moves by {value} of its own range.",
        group_by=BY_CONDITION,
        better="lower",
        compared="same-space",
    ),
)

CHARTS = (
    IntervalChart(
        title="Collapse ratio",
        findings=["collapse_ratio"],
        axis="RMSE ÷ RMSE under high-pass noise",
        reference=1,
    ),
    IntervalChart(
        title="Energy",
        findings=["energy_ratio"],
        axis="RMS change to the image ÷ that of high-pass noise",
        reference=1,
        caption="A condition that changes the image less may do less harm for that reason alone.",
    ),
)


def _judge(findings: Mapping[str, Finding]) -> Verdict:
    additivity = {
        1: "the violations do more together than apart",
        0: "the violations may add up",
        -1: "the violations do not add up",
    }[findings["interaction"].direction]
    return findings["occluder_difference"].make_verdict(
        above=f"False edges do more harm than occlusion; {additivity}",
        below=f"False edges do less harm than occlusion; {additivity}",
        unclear=f"No clear difference between false edges and occlusion; {additivity}",
    )


class Ladder(ScramblingProbe):
    """Which property of a false edge causes the error: its contrast, position or orientation?

    Each condition applies part of Scrambled Edges. All use the same segments and random draws.
    """

    name = "ladder"
    analysis = Analysis(METRICS, _judge)
    section = ReportSection(
        "Violation ladder",
        CHARTS,
        notes=(
            "Edge-shaped is noise on the real edges, and mask-matched is noise where the false "
            "edges would lie. Darkening and t-junctions change the contrast of the real edges. "
            "Position translates them, direction rotates them, and scrambled does both. Occluder "
            "covers the same area with smooth blobs, and prolonged draws the same area beyond the "
            "ends of real straight edges.",
            "If the violations were additive, scrambled would equal position plus direction minus "
            "darkening, which both include. Independent errors also fall short of that sum, "
            "because RMSEs add in quadrature.",
        ),
        worst_by="rmse",
        color_key=PREDICTION_COLOR_KEY,
    )

    def make_ladder_images(self, sample: Sample) -> dict[str, Image]:
        """Return the image under each condition."""
        image, stimuli, rng = sample.image, self.get_stimuli(sample), sample.make_rng("ladder")
        real_edges = self.make_strokes(sample, stimuli.segments, rotate=False, translate=False)
        noisy = noise.add_noise(
            image, noise.generate_high_pass_noise(sample.size, rng), self.darkness
        )
        inverted_segments = [segment for segment in stimuli.segments if rng.random() < 0.5]
        brightened = self.make_strokes(sample, inverted_segments, rotate=False, translate=False)
        contrast = self.alpha * JUNCTION_CONTRAST
        dark_masks = {
            "position": self.make_strokes(sample, stimuli.segments, rotate=False),
            "direction": self.make_strokes(sample, stimuli.segments, translate=False),
            "scrambled": stimuli.strokes,
            "occluder": make_perturbation_mask(sample, self, "occluder"),
            "prolonged": make_perturbation_mask(sample, self, "prolonged"),
        }
        return {
            "high-pass-noise": stimuli.noisy,
            "edge-shaped": edges.composite_images(image, noisy, real_edges),
            "mask-matched": edges.composite_images(image, stimuli.noisy, stimuli.mask),
            "darkening": edges.darken_pixels(image, real_edges, self.darkness),
            "t-junctions": edges.darken_pixels(
                edges.darken_pixels(image, real_edges & ~brightened, contrast),
                brightened,
                -contrast,
            ),
            **{
                name: edges.darken_pixels(image, mask, self.darkness)
                for name, mask in dark_masks.items()
            },
        }

    def measure(self, sample: Sample, predict: PredictDepth) -> Measurement:
        images = self.make_ladder_images(sample)
        clean, *perturbed = predict_variants(sample, [sample.image, *images.values()], predict)
        rmse = {
            name: compute_normalized_rmse(prediction, clean)
            for name, prediction in zip(images, perturbed, strict=True)
        }
        energy = {name: noise.compute_energy(image, sample.image) for name, image in images.items()}
        contrasts = {
            "rmse_scrambled": rmse["scrambled"],
            "rmse_occluder": rmse["occluder"],
            "rmse_if_additive": rmse["position"] + rmse["direction"] - rmse["darkening"],
        }
        rows: list[Row] = [
            {
                "condition": name,
                "rmse": rmse[name],
                "rmse_noise": rmse["high-pass-noise"],
                "energy": energy[name],
                "energy_noise": energy["high-pass-noise"],
                **(contrasts if name == "scrambled" else {}),
            }
            for name in images
            if energy[name]  # An image without straight edges has none to prolong.
        ]

        def render() -> ImageGrid:
            inputs = [CaptionedImage("Image", sample.image)]
            inputs += [CaptionedImage(name.capitalize(), image) for name, image in images.items()]
            outputs = render_predictions([clean, *perturbed])
            return [[row[0], *row[i : i + 5]] for i in (1, 6) for row in (inputs, outputs)]

        return Measurement(rows, render)
