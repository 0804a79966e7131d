"""Samples and augments training batches. A batch depends only on the seed and the step index."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from veridical.core.arrays import Image, Map, Mask
from veridical.data.sample import Sample
from veridical.engine.scheduler import count_usable_cores
from veridical.probes.scrambled.stimulus import ScramblingOptions
from veridical.stimuli import edges
from veridical.stimuli.augmentation import apply_photometric_jitter, sample_crop_window
from veridical.workflows.tuning.dataset import TrainingFrame, TrainingSet
from veridical.workflows.tuning.options import TuneOptions


@dataclass(frozen=True, eq=False)
class TrainingExample:
    """One augmented view of a frame and its targets, all of the same height and width.

    Attributes:
        clean_image: The teacher's input.
        input_image: The student's input: the same array, or a copy with false edges.
        depth: The ground truth, with NaN on the pixels that the loss excludes.
        mirror_mask: The pixels that are excluded from distillation.
    """

    clean_image: Image
    input_image: Image
    depth: Map | None
    mirror_mask: Mask


@dataclass(frozen=True)
class ExampleSampler:
    """The ordered examples of one tuning."""

    training_set: TrainingSet
    options: TuneOptions
    seed: int

    @property
    def step_count(self) -> int:
        """The total number of batches."""
        return math.ceil(self.options.epochs * len(self._epoch_frames) / self.options.batch_size)

    def iterate_batches(self, start_step: int) -> Iterator[list[TrainingExample]]:
        """Yield the batches from `start_step` on, prefetching on worker threads."""
        batch_size, worker_count = self.options.batch_size, min(count_usable_cores(), 16)
        draws = islice(self._draw_frames(), start_step * batch_size, self.step_count * batch_size)
        with ThreadPoolExecutor(worker_count) as pool:
            futures = (pool.submit(self._make_example, *draw) for draw in draws)
            pending = deque(islice(futures, batch_size + worker_count))
            while pending:
                pending.extend(islice(futures, batch_size))
                yield [pending.popleft().result() for _ in range(batch_size)]

    @property
    def _epoch_frames(self) -> list[TrainingFrame]:
        oversampled = list(self.training_set.mirror_frames) * self.options.oversample
        return [*self.training_set.plain_frames, *oversampled]

    def _draw_frames(self) -> Iterator[tuple[TrainingFrame, int]]:
        """Yield frames indefinitely, each with the number of times it was drawn before."""
        frames, counters = self._epoch_frames, dict[TrainingFrame, Iterator[int]]()
        for epoch in count():
            for index in np.random.default_rng([self.seed, epoch]).permutation(len(frames)):
                yield frames[index], next(counters.setdefault(frames[index], count()))

    def _make_example(self, frame: TrainingFrame, draw_index: int) -> TrainingExample:
        sample, options = replace(frame.load(), seed=self.seed), self.options
        # Without a random offset, all frames would be flipped in one epoch and none in the next.
        view_offset = sample.make_rng("first view").integers(2)
        view_index = (view_offset + draw_index) % options.views
        rng = sample.make_rng(f"view {view_index}")
        window = sample_crop_window(sample.size, options.crop, rng)
        flip = np.s_[:, ::-1] if view_index % 2 else np.s_[:]
        image = np.ascontiguousarray(sample.image[window][flip])
        clean_image = input_image = apply_photometric_jitter(image, options.jitter, rng)
        if frame.objective == "edges":
            input_image = self._add_false_edges(clean_image, sample.make_rng(f"visit {draw_index}"))
        depth = frame.make_target(sample, options)
        return TrainingExample(
            clean_image,
            input_image,
            None if depth is None else depth[window][flip].copy(),
            frame.get_mirror_mask(sample)[window][flip].copy(),
        )

    def _add_false_edges(self, image: Image, rng: np.random.Generator) -> Image:
        if rng.random() < self.options.clean_share:
            return image
        sample, defaults = Sample(image, seed=int(rng.integers(2**32))), ScramblingOptions()
        segments = edges.extract_contour_segments(defaults.detect_edges(sample), defaults.segments)
        strokes = defaults.make_strokes(sample, segments)
        return edges.darken_pixels(image, strokes, defaults.darkness)
