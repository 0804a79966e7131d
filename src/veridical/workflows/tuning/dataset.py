"""Loads the training frames, and checks that they do not overlap the test data."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from veridical.core.arrays import Image, Map, Mask
from veridical.core.errors import InputError, Skip
from veridical.core.progress import Progress
from veridical.data.io.tables import normalize_label
from veridical.data.sample import Requirement, Sample, Unit
from veridical.engine.request import AuditRequest
from veridical.engine.scheduler import count_usable_cores
from veridical.geometry.planes import MIN_REGION_PIXELS, fit_frame_planes
from veridical.geometry.resampling import resize
from veridical.probes.common.ground_truth import SURFACE_LABELS, GroundTruthReader
from veridical.stimuli.edges import REFERENCE_PIXELS
from veridical.workflows.tuning.options import Objective, TuneOptions

THUMBNAIL_SIZE, MAX_DUPLICATE_RMS = (16, 16), 1.0
"""Two frames are duplicates if their thumbnails differ by a lower RMS, in grey levels."""
REQUIREMENTS: dict[Objective, frozenset[Requirement]] = {
    "mirrors": frozenset({"depth", "depicted_depth", "labels"}),
    "edges": frozenset(),
}


@dataclass(frozen=True, eq=False)
class TrainingFrame:
    """A unit of training data. `reader` applies its dataset's crop and classes, as a probe does."""

    unit: Unit
    reader: GroundTruthReader
    objective: Objective

    def load(self) -> Sample:
        """Load it with at most the area of 640x480, or exactly that area for false edges."""
        sample = self.unit.load(REQUIREMENTS[self.objective])
        if self.objective == "mirrors":
            return sample.limit_area(REFERENCE_PIXELS)
        return sample.resize_to_area(REFERENCE_PIXELS)

    def get_mirror_mask(self, sample: Sample) -> Mask:
        """Return the pixels that are labelled as a mirror, (H, W)."""
        return self.reader.get_label_mask(sample, SURFACE_LABELS["mirror"])

    def make_target(self, sample: Sample, options: TuneOptions) -> Map | None:
        """Return the target depth, (H, W), with NaN on the pixels that the loss excludes."""
        if sample.depth is None:
            return None
        depth, mirror_mask = self.reader.get_scored_depth(sample), self.get_mirror_mask(sample)
        target = np.where(mirror_mask, np.float32("nan"), depth)
        if options.mirrors == "ignore":
            return target
        if sample.depicted_depth is not None:  # Then `depth` is the exact depth of the surface.
            if options.mirrors == "plane":
                return depth
            return np.where(mirror_mask, depth * sample.depicted_depth / sample.depth, depth)
        if options.mirrors == "sensor":
            return depth
        scored_mask = mirror_mask & self.reader.get_scored_mask(sample)
        for region, plane in fit_frame_planes(scored_mask, target.copy(), sample.camera_or_default):
            target[region] = plane[region]
        return target


@dataclass(frozen=True)
class TrainingSet:
    """The usable frames, split by whether a mirror is labelled, and why others were skipped."""

    plain_frames: Sequence[TrainingFrame]
    mirror_frames: Sequence[TrainingFrame]
    skip_reasons: dict[str, str]


def build_training_set(
    training_requests: Sequence[AuditRequest],
    test_request: AuditRequest,
    objective: Objective,
    options: TuneOptions,
    progress: Progress,
) -> TrainingSet:
    """Load every frame once, so that an invalid one is detected before training starts.

    Raises:
        InputError: A frame or a scene is also in the test data, or no frame is usable.
    """
    jobs: list[tuple[str, TrainingFrame]] = []
    for request in training_requests:
        _check_disjoint_scenes(request, test_request)
        reader = GroundTruthReader.from_dataset(request.subset)
        jobs += [
            (request.source, TrainingFrame(unit, reader, objective))
            for _, unit in request.indexed_units
        ]
    plain_frames, mirror_frames = list[TrainingFrame](), list[TrainingFrame]()
    skip_reasons: dict[str, str] = {}
    with (
        ThreadPoolExecutor(count_usable_cores()) as pool,
        progress.show_bar("Reading the data", total=len(jobs), completed=0) as advance,
    ):
        test_index = _ThumbnailIndex(test_request, pool)

        def detect_mirror(job: tuple[str, TrainingFrame]) -> bool | Skip:
            source, frame = job
            try:
                sample = frame.load()
                test_index.reject_duplicate(sample.image, f"{sample.name} of {source}")
                if objective == "mirrors" and not options.distillation and sample.depth is None:
                    raise Skip("has no depth, and tune.distillation is 0")
                frame.make_target(sample, options)
            except Skip as reason:
                return reason
            mirror_fraction = float(frame.get_mirror_mask(sample).mean())
            return mirror_fraction >= MIN_REGION_PIXELS / REFERENCE_PIXELS

        for (source, frame), result in zip(jobs, pool.map(detect_mirror, jobs), strict=True):
            advance()
            if isinstance(result, Skip):
                skip_reasons[f"{source}: {frame.unit.name}"] = str(result)
            else:
                (mirror_frames if result else plain_frames).append(frame)
    if not (plain_frames or mirror_frames):
        name, reason = next(iter(skip_reasons.items()))
        raise InputError(f"no training frame is usable: {name}: {reason}")
    if objective == "mirrors" and not any(frame.unit.has("depth") for frame in mirror_frames):
        raise InputError(
            "no training frame has both depth and a class called mirror: generate some with "
            "veridical render OUT --kind mirror"
        )
    return TrainingSet(plain_frames, mirror_frames, skip_reasons)


class _ThumbnailIndex:
    """Thumbnails of the test frames, which also match a renamed, resized or flipped copy."""

    def __init__(self, request: AuditRequest, pool: ThreadPoolExecutor) -> None:
        def load_thumbnail(unit: Unit) -> NDArray[np.float32]:
            with suppress(Skip):  # The test run reports an unreadable frame.
                return _make_thumbnail(unit.load().image).ravel()
            return np.full((*THUMBNAIL_SIZE, 3), np.nan, np.float32).ravel()

        self._source, self._units = request.source, request.subset.units
        self._vectors = np.array([*pool.map(load_thumbnail, self._units)])
        self._squared_norms = np.square(self._vectors).sum(axis=1, dtype=np.float64)

    def reject_duplicate(self, image: Image, name: str) -> None:
        thumbnail = _make_thumbnail(image)
        for vector in (thumbnail.ravel(), thumbnail[:, ::-1].ravel()):
            squared_distances = self._squared_norms + vector @ vector - 2 * (self._vectors @ vector)
            for index in np.flatnonzero(squared_distances < MAX_DUPLICATE_RMS**2 * vector.size):
                raise InputError(
                    f"training and test data share a frame: {name} is a duplicate of "
                    f"{self._units[index].name} of {self._source}"
                )


def _make_thumbnail(image: Image) -> NDArray[np.float32]:
    # Centred on 0, to limit the rounding error of float32 dot products.
    return resize(image, THUMBNAIL_SIZE) - np.float32(128)


def _index_scenes(request: AuditRequest) -> dict[str, str]:
    """Map each scene's normalised name to its name."""
    scenes = dict.fromkeys(unit.scene for _, unit in request.indexed_units if unit.scene)
    source = os.path.realpath(request.source)
    # A name that a reader generated is unique only within its source.
    names = [
        f"{scene} of {source}" if re.fullmatch(r"scene|stretch \d+", scene) else scene
        for scene in scenes
    ]
    return {normalize_label(name): name for name in names}


def _check_disjoint_scenes(training: AuditRequest, test: AuditRequest) -> None:
    training_scenes, test_scenes = _index_scenes(training), _index_scenes(test)
    for scenes, other_scenes in [(training_scenes, test_scenes), (test_scenes, training_scenes)]:
        for key, name in scenes.items():
            # In a directory of datasets, a scene is named DIRECTORY/SCENE.
            if key in other_scenes or normalize_label(name.rpartition("/")[2]) in other_scenes:
                raise InputError(
                    f"training and test data share a scene: {name} is in both {training.source} "
                    f"and {test.source}"
                )
