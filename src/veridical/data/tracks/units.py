"""Conversion of tracks to dataset units."""

from collections.abc import Sequence
from functools import partial

from veridical.core.errors import InputError
from veridical.data.builtin import get_builtin_room
from veridical.data.sample import RelatedFrames, Requirement, Sample, Source, Unit
from veridical.data.tracks.schema import Track

VIEW_LAYERS: frozenset[Requirement] = frozenset({"depth", "instances"})


def make_track_units(tracks: Sequence[Track], frames: Sequence[Sequence[Unit]]) -> list[Unit]:
    """Return one unit per track. `frames[i]` holds the unit of each view of `tracks[i]`."""
    has_many_sources = len({track.source for track in tracks}) > 1
    prefixes = {track.source: f"{track.source}/" if has_many_sources else "" for track in tracks}
    scenes = [prefixes[track.source] + (track.scene or track.track) for track in tracks]
    # Pair each scene with the first frame of another scene, or with the built-in room.
    first_frames = dict(zip(scenes[::-1], (views[0] for views in frames[::-1]), strict=True))
    candidates = [*first_frames.values()]
    rotated = candidates[1:] + candidates[:1] if len(candidates) > 1 else [get_builtin_room()]
    unrelated_frames = dict(zip(first_frames, rotated, strict=False))
    units = []
    for track, view_units, scene in zip(tracks, frames, scenes, strict=True):
        name, inputs = prefixes[track.source] + track.track, [*view_units, unrelated_frames[scene]]
        sources = [source for unit in inputs for source in unit.get_sources(VIEW_LAYERS).values()]
        # List every input file and setting, so that the dataset fingerprint covers them.
        files = tuple(file for source in sources for file in (source.file, *source.extra_files))
        settings = {
            "track": track.model_dump(mode="json", exclude={"data", "data_options"}),
            "sources": [dict(source.settings) for source in sources],
            "cameras": [repr(unit.get_camera((480, 640))) for unit in inputs],
        }
        image = view_units[0].image
        layer = Source(image.file, partial(_load_track, track, inputs), settings, files)
        cluster = scene if len(first_frames) > 1 else name  # With one scene, cluster by track.
        rendered = view_units[0].rendered
        units.append(
            Unit(name, image, cluster, {"track": layer}, rendered=rendered, reserved_for="track")
        )
    return units


def _load_track(
    track: Track, frames: Sequence[Unit], /, *files: object, **settings: object
) -> RelatedFrames:
    *samples, unrelated = (unit.load(VIEW_LAYERS) for unit in frames)
    for view, sample in zip(track.views, samples, strict=True):
        _check_box_bounds(track, [*view.boxes, *([view.third.box] if view.third else [])], sample)
    return RelatedFrames([*samples, unrelated], track)


def _check_box_bounds(track: Track, boxes: Sequence[Sequence[int]], sample: Sample) -> None:
    height, width = sample.size
    for box in boxes:
        if box[2] > width or box[3] > height:
            raise InputError(
                f"track {track.track}: the box {[*box]} is outside {sample.name}, which is "
                f"{width}x{height}"
            )
