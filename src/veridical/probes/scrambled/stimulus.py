"""The Scrambled Edges stimulus and its noise control (sections 3.1 and 3.2, B.1 and B.8)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from veridical.core.arrays import Image, Mask
from veridical.core.errors import NotApplicable
from veridical.core.options import Options
from veridical.data.sample import Sample
from veridical.stimuli import edges, noise

PAPER_SEED = 42
MAX_ENERGY_MISMATCH = 0.02


@dataclass(frozen=True, eq=False)
class Stimuli:
    """The two perturbed copies of an image.

    Attributes:
        scrambled: The image with false edges, (H, W, 3).
        noisy: The image with noise of the same energy, (H, W, 3).
        strokes: The darkened pixels, (H, W).
        mask: `strokes` with a margin, (H, W).
        segments: The real edge segments that were moved.
    """

    scrambled: Image
    noisy: Image
    strokes: Mask
    mask: Mask
    segments: Sequence[edges.EdgeSegment]


class ScramblingOptions(Options):
    """The parameters of the false edges. Samples must have the reference area."""

    segments: int = Field(15, ge=1, le=1000, validation_alias="k")
    """K, the number of edge segments to move. Its alias is k."""
    alpha: float = Field(0.8, gt=0, le=1)
    """The opacity of the false edges."""
    rotation_degrees: float = Field(60, ge=0, le=180, validation_alias="rotation")
    """The maximum rotation of a segment, in either direction."""
    translation: float = Field(0.25, ge=0, le=1)
    """The maximum translation of a segment, as a fraction of the width and of the height."""
    canny_low: float = Field(edges.CANNY_LOW, ge=0)
    """Canny's lower threshold."""
    canny_high: float = Field(edges.CANNY_HIGH, ge=0)
    """Canny's upper threshold."""
    algorithm: Literal["strokes", "literal"] = "strokes"
    """strokes matches the paper's figures; literal follows its Algorithm 1 exactly."""
    noise: Literal["matched", "one-shot"] = "matched"
    """Match the energy after clipping and rounding, or before them as the paper does."""
    seeds: Literal["pixels", "paper"] = "pixels"
    """Seed from the run's seed and the pixels, or from 42 + the image's index as the paper does."""

    @model_validator(mode="after")
    def _check_threshold_order(self) -> Self:
        if self.canny_low > self.canny_high:
            raise ValueError("canny_low is above canny_high")
        return self

    @property
    def darkness(self) -> float:
        """The fraction of the intensity range that a stroke subtracts."""
        return self.alpha * (1 if self.algorithm == "literal" else edges.STROKE_DARKNESS)

    def get_stimuli(self, sample: Sample) -> Stimuli:
        """Return the stimuli of `sample`, which all probes with the same options share."""
        key = "stimuli " + self.model_dump_json(include=set(ScramblingOptions.model_fields))
        return sample.memoize(key, lambda: self._make_stimuli(sample))

    def detect_edges(self, sample: Sample) -> Mask:
        """Return the Canny edges of the sample's image, (H, W)."""
        # Upscaling softens edges. Lowering the thresholds by this factor keeps about as many.
        factor = math.sqrt(max(1, sample.resize_factor))
        return edges.detect_edges(
            sample.image, low=self.canny_low / factor, high=self.canny_high / factor
        )

    def make_strokes(
        self,
        sample: Sample,
        segments: Sequence[edges.EdgeSegment],
        *,
        rotate: bool = True,
        translate: bool = True,
        rng: np.random.Generator | None = None,
    ) -> Mask:
        """Return the pixels to darken, (H, W). By default `rng` repeats the stimulus's draws."""
        lines = edges.scatter_segments(
            segments,
            sample.size,
            rng or self._make_rng(sample),
            rotation_degrees=self.rotation_degrees if rotate else 0,
            translation=self.translation if translate else 0,
        )
        return (
            edges.dilate_strokes(edges.thicken_lines(lines))
            if self.algorithm == "literal"
            else lines
        )

    def _make_rng(self, sample: Sample) -> np.random.Generator:
        if self.seeds == "paper":
            return np.random.default_rng(PAPER_SEED + sample.index)
        return sample.make_rng("scrambled edges")

    def _make_stimuli(self, sample: Sample) -> Stimuli:
        image, rng, edge_mask = sample.image, self._make_rng(sample), self.detect_edges(sample)
        if not edge_mask.any():
            raise NotApplicable("has no edges to scramble")
        is_literal = self.algorithm == "literal"
        select_segments = (
            edges.extract_component_segments if is_literal else edges.extract_contour_segments
        )
        segments = select_segments(edge_mask, self.segments)
        strokes = self.make_strokes(sample, segments, rng=rng)
        scrambled = edges.darken_pixels(image, strokes, self.darkness)

        target_energy = noise.compute_energy(scrambled, image)
        if not target_energy:
            raise NotApplicable(
                "was not changed: its edges all landed outside it, or on black pixels"
            )
        field = noise.generate_high_pass_noise(sample.size, rng)
        if self.noise == "one-shot":
            noisy = noise.add_noise(image, field, target_energy)
        else:
            noisy = noise.add_matched_noise(image, field, target_energy)
            if abs(noise.compute_energy(noisy, image) / target_energy - 1) > MAX_ENERGY_MISMATCH:
                raise NotApplicable("was changed by more energy than noise can match")
        mask = strokes if is_literal else edges.dilate_strokes(strokes)
        return Stimuli(scrambled, noisy, strokes, mask, segments)
