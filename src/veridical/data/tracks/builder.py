"""Track extraction from posed RGB-D frames with instance ids, with per-filter statistics."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from typing import cast

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from veridical.core.arrays import Box, Floats, Map
from veridical.core.camera import Camera
from veridical.core.errors import NotApplicable, Skip
from veridical.data.io.tables import normalize_label
from veridical.data.sample import Dataset, Requirement, Sample, Unit
from veridical.data.selection import select_evenly
from veridical.data.tracks.filters import TrackFilters
from veridical.data.tracks.schema import ThirdObject, Track, TrackView
from veridical.geometry.regions import compute_box_iou, compute_robust_center

TRACK_REQUIREMENTS: frozenset[Requirement] = frozenset(
    {"depth", "metres", "instances", "pose", "camera"}
)
BACKGROUND_LABELS = {"wall", "floor", "ceiling", "road", "pavement", "sidewalk", "sky", "terrain"}
MAX_REGIONS, MAX_CANDIDATE_VIEWS, THREAD_COUNT = 24, 40, 4
MIN_THIRD_DISTANCE_RATIO = 1.25
"""Minimum ratio between the third and second objects' distances from the first."""

FILTER_STAGES = {
    "frames": ("unreadable", "near-duplicate"),
    "regions": ("wall or floor", "min_area", "min_depth_pixels", "max_depth_variation", "crowded"),
    "views of a pair": (
        "max_overlap",
        "min_distance",
        "max_distance_change",
        "max_area_ratio",
        "max_centre_drift",
        "max_views",
    ),
    "tracks": ("min_views", "per_scene", "limit"),
}
"""The kind of candidate at each stage, and its filters in the order applied."""


@dataclass(frozen=True, eq=False)
class _Region:
    instance: int
    box: Box
    area: int
    box_center: tuple[float, float]
    """The box centre, as fractions of the image width and height."""
    center: Floats


@dataclass(frozen=True, eq=False)
class _Observation:
    frame: str
    regions: tuple[_Region, _Region]
    others: Sequence[_Region]
    metres: float


@dataclass(frozen=True)
class TrackBuildResult:
    """Extracted tracks and filter statistics.

    Attributes:
        counts: Candidates at each of `FILTER_STAGES`, and the number that each filter removed.
        unreadable: The reason for each frame that has an unreadable file, by frame name.
    """

    tracks: Sequence[Track]
    counts: Mapping[str, int]
    unreadable: Mapping[str, str]

    def describe_rejections(self) -> str:
        """Explain an empty result by the filter that removed the most at each stage."""
        reasons = []
        for stage, names in FILTER_STAGES.items():
            name = max(names, key=self.counts.__getitem__)
            if count := self.counts[name]:
                reasons.append(f"{name} removed {count:,} of {self.counts[stage]:,} {stage}")
        return f"no track passes the filters: {'; '.join(reasons) or 'no frame shows two objects'}"


def _is_trackable(unit: Unit) -> bool:
    """Return whether `unit` has the required layers. Counterparts differ in their objects."""
    return all(map(unit.has, TRACK_REQUIREMENTS)) and not unit.has("twin")


def build_tracks(
    dataset: Dataset, filters: TrackFilters, source: str, limit: int | None
) -> TrackBuildResult:
    """Extract the tracks of each scene. With `limit`, read only as many scenes as needed."""
    scenes = defaultdict(list)
    for unit in filter(_is_trackable, dataset.units):
        scenes[unit.scene or "scene"].append(unit)
    names = list(scenes)
    preferred = [names[index] for index in select_evenly(len(names), limit or len(names))]
    builder = _TrackBuilder(filters, dataset.label_names, source)
    scene_tracks: dict[str, list[Track]] = {}
    for name in dict.fromkeys(preferred + names):
        if name not in preferred and sum(map(len, scene_tracks.values())) >= (limit or math.inf):
            break
        scene_tracks[name] = builder.build_scene_tracks(name, scenes[name])
    tracks = [track for name in names for track in scene_tracks.get(name, ())]
    selected = builder.subsample(tracks, limit or len(tracks), "limit")
    return TrackBuildResult(selected, builder.counts, builder.unreadable)


class _TrackBuilder:
    def __init__(self, filters: TrackFilters, label_names: Sequence[str], source: str) -> None:
        self._filters, self._source = filters, source
        self._background_labels = [
            index
            for index, name in enumerate(label_names)
            if normalize_label(name) in BACKGROUND_LABELS
        ]
        self.counts: Counter[str] = Counter()
        self.unreadable: dict[str, str] = {}

    def build_scene_tracks(self, scene: str, units: Sequence[Unit]) -> list[Track]:
        self.counts["frames"] += len(units)
        observations, frames = defaultdict(list), list(self._select_keyframes(units))
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            results = pool.map(self._load_regions, frames)
            for unit, (regions, counts) in zip(frames, results, strict=True):
                self.counts += counts
                for view in self._observe_pairs(unit.name, regions):
                    first, second = view.regions
                    observations[first.instance, second.instance].append(view)

        self.counts["tracks"] += len(observations)
        passed = {pair: self._remove_outlier_views(views) for pair, views in observations.items()}
        pairs = [pair for pair in passed if len(passed[pair]) >= self._filters.min_views]
        self.counts["min_views"] += len(passed) - len(pairs)
        pairs.sort(key=lambda pair: float(np.median([view.metres for view in passed[pair]])))
        return [
            Track(
                track=f"{scene}/{pair[0]}-{pair[1]}",
                scene=scene,
                source=self._source,
                instances=pair,
                views=tuple(map(self._make_view, passed[pair])),
            )
            for pair in sorted(self.subsample(pairs, self._filters.per_scene, "per_scene"))
        ]

    def subsample[Item](self, items: Sequence[Item], limit: int, filter_name: str) -> list[Item]:
        self.counts[filter_name] += max(0, len(items) - limit)
        return [items[index] for index in select_evenly(len(items), limit)]

    def _select_keyframes(self, units: Sequence[Unit]) -> Iterator[Unit]:
        """Yield the units whose pose is not a near-duplicate of an earlier keyframe's."""
        poses, count = np.empty((len(units), 4, 4)), 0
        for unit in units:
            try:
                pose = unit.layers["pose"].read()
            except Skip as reason:
                if not isinstance(reason, NotApplicable):
                    self.unreadable[unit.name] = str(reason)
                self.counts["unreadable"] += 1
                continue
            distances = np.linalg.norm(poses[:count, :3, 3] - pose[:3, 3], axis=1)
            nearby = poses[:count][distances <= self._filters.min_motion]
            cosines = ((nearby[:, :3, :3] * pose[:3, :3]).sum(axis=(1, 2)) - 1) / 2
            if (cosines >= math.cos(math.radians(self._filters.min_turn))).any():
                self.counts["near-duplicate"] += 1
            else:
                poses[count], count = pose, count + 1
                yield unit

    def _load_regions(self, unit: Unit) -> tuple[list[_Region], Counter[str]]:
        try:
            results = list(self._extract_regions(unit.load({"depth", "instances", "labels"})))
        except Skip as reason:
            self.unreadable[unit.name] = str(reason)
            return [], Counter(unreadable=1)
        counts = Counter(result for result in results if isinstance(result, str))
        regions = [region for region in results if isinstance(region, _Region)]
        largest = sorted(regions, key=lambda region: -region.area)[:MAX_REGIONS]
        counts.update(regions=len(results), crowded=len(regions) - len(largest))
        return sorted(largest, key=lambda region: region.instance), counts

    def _extract_regions(self, sample: Sample) -> Iterator[_Region | str]:
        """Yield each instance's region, or the name of the filter that rejects it."""
        depth, camera = cast("Map", sample.depth), cast("Camera", sample.camera)
        ids = cast("NDArray[np.int32]", sample.instances)
        filters, (height, width) = self._filters, sample.size
        for instance, indices in ndimage.value_indices(ids, ignore_value=0).items():
            rows, columns = indices
            depths = depth[indices].astype(np.float64)
            valid = ~np.isnan(depths) & (True if sample.ignore is None else ~sample.ignore[indices])
            label = None if sample.labels is None else np.median(sample.labels[indices])
            if label in self._background_labels:
                yield "wall or floor"
            elif len(rows) < filters.min_area:
                yield "min_area"
            elif valid.sum() < filters.min_depth_pixels:
                yield "min_depth_pixels"
            elif depths[valid].std() > filters.max_depth_variation * depths[valid].mean():
                yield "max_depth_variation"
            else:
                left, top, right, bottom = columns.min(), rows.min(), columns.max(), rows.max()
                box = int(left), int(top), int(right) + 1, int(bottom) + 1
                box_center = (box[0] + box[2]) / 2 / width, (box[1] + box[3]) / 2 / height
                pixels = np.column_stack([columns, rows])[valid].astype(np.float64)
                center = compute_robust_center(pixels, depths[valid], camera, filters.depth_band)
                yield _Region(int(instance), box, len(rows), box_center, center)

    def _observe_pairs(self, frame: str, regions: Sequence[_Region]) -> Iterator[_Observation]:
        for first, second in combinations(regions, 2):
            self.counts["views of a pair"] += 1
            if filter_name := self._find_failed_filter(first, second):
                self.counts[filter_name] += 1
            else:
                yield _Observation(frame, (first, second), regions, _get_distance(first, second))

    def _find_failed_filter(self, first: _Region, second: _Region) -> str | None:
        if compute_box_iou(first.box, second.box) > self._filters.max_overlap:
            return "max_overlap"
        return "min_distance" if _get_distance(first, second) < self._filters.min_distance else None

    def _remove_outlier_views(self, views: Sequence[_Observation]) -> list[_Observation]:
        """Remove the worst outlier among `views` until the remainder pass every filter."""
        filters = self._filters
        views = self.subsample(views, max(MAX_CANDIDATE_VIEWS, filters.max_views), "max_views")
        median = np.median([view.metres for view in views])
        inliers = [v for v in views if abs(v.metres / median - 1) <= filters.max_distance_change]
        self.counts["max_distance_change"] += len(views) - len(inliers)
        while len(inliers) >= filters.min_views:
            areas = np.log([[region.area for region in view.regions] for view in inliers])
            centers = np.array([[region.box_center for region in view.regions] for view in inliers])
            squared_offsets = np.square(centers - centers.mean(axis=0)).sum(axis=2)
            if np.ptp(areas, axis=0).max() > math.log(filters.max_area_ratio) + 1e-9:
                filter_name, deviations = "max_area_ratio", np.abs(areas - np.median(areas, axis=0))
            elif squared_offsets.mean(axis=0).max() > filters.max_centre_drift**2:
                filter_name, deviations = "max_centre_drift", squared_offsets
            elif len(inliers) > filters.max_views:
                inliers = self.subsample(inliers, filters.max_views, "max_views")
                continue
            else:
                break
            self.counts[filter_name] += 1
            del inliers[int(deviations.max(axis=1).argmax())]
        return inliers

    def _make_view(self, view: _Observation) -> TrackView:
        first, second = view.regions
        distances = {
            region: _get_distance(first, region)
            for region in view.others
            if not self._find_failed_filter(first, region)
        }
        log_ratios = {region: abs(math.log(d / view.metres)) for region, d in distances.items()}
        best, third = max(log_ratios, key=log_ratios.__getitem__), None
        if log_ratios[best] >= math.log(MIN_THIRD_DISTANCE_RATIO):
            third = ThirdObject(instance=best.instance, box=best.box, metres=distances[best])
        boxes = first.box, second.box
        return TrackView(frame=view.frame, boxes=boxes, metres=view.metres, third=third)


def _get_distance(first: _Region, second: _Region) -> float:
    return round(math.dist(first.center, second.center), 4)
