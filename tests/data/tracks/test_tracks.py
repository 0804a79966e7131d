import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from boards import VIEW_COUNT
from PIL import Image

import veridical
from veridical.data.tracks.builder import FILTER_STAGES
from veridical.data.tracks.filters import TrackFilters
from veridical.data.tracks.schema import read_tracks

FORMAT_1_PATH = Path(__file__).parents[2] / "files/tracks-format-1.jsonl"


@pytest.mark.parametrize(
    ("filter_name", "threshold"),
    [
        ("min_area", 1800),
        ("min_depth_pixels", 1800),
        ("min_distance", 2),
        ("max_distance_change", 0.001),
        ("max_centre_drift", 0.02),
        ("max_area_ratio", 1),
        ("max_views", 3),
        ("per_scene", 2),
    ],
)
def test_filter_rejections_are_counted(boards, filter_name, threshold):
    result = veridical.tracks(boards / "s0", options={f"tracks.{filter_name}": threshold})
    assert result.counts[filter_name] > 0
    rejected_count = sum(result.counts[name] for name in FILTER_STAGES["tracks"])
    assert len(result.tracks) == result.counts["tracks"] - rejected_count
    assert sum(len(track.views) for track in result.tracks) < 3 * VIEW_COUNT


def test_near_duplicate_frames_and_regions_with_inconsistent_depth_are_rejected(boards):
    scene = Path(shutil.copytree(boards / "s1", "scene"))
    for pattern in ("rgb/{}.png", "ids/{}.png", "depth/{}.png", "{}.txt"):
        shutil.copy(scene / pattern.format(0), scene / pattern.format(9))
    depth, ids = (np.array(Image.open(scene / f"{layer}/1.png")) for layer in ("depth", "ids"))
    depth[(ids == 1) & (np.arange(320) % 2 == 0)] = 30_000
    Image.fromarray(depth).save(scene / "depth/1.png")
    result = veridical.tracks(scene)
    assert (result.counts["near-duplicate"], result.counts["max_depth_variation"]) == (1, 1)
    assert [len(track.views) for track in result.tracks] == [3, 3, 4]


def test_presets_match_paper_and_explicit_options_override_them():
    presets = [TrackFilters().apply_preset(name) for name in ("hypersim", "scannet", "kitti-360")]
    assert [
        (preset.min_area, preset.min_views, preset.max_centre_drift, preset.max_area_ratio)
        for preset in presets
    ] == [(1024, 4, 0.2, 4), (1024, 3, 0.2, 4), (128, 2, 0.22, 4.5)]
    assert TrackFilters(preset="kitti-360", min_area=5).apply_preset("scannet").min_area == 5


def test_released_format_1_file_is_read_without_loss():
    expected = [json.loads(line) for line in FORMAT_1_PATH.read_text().splitlines()]
    tracks = read_tracks(FORMAT_1_PATH)
    assert [track.model_dump(mode="json", exclude_none=True) for track in tracks] == expected


def test_byte_order_mark_crlf_and_blank_lines_are_accepted():
    text = "\ufeff" + FORMAT_1_PATH.read_text() + "\n"
    Path("tracks.jsonl").write_text(text, encoding="utf-8", newline="\r\n")
    assert read_tracks(Path("tracks.jsonl")) == read_tracks(FORMAT_1_PATH)


def test_newer_format_is_rejected():
    Path("tracks.jsonl").write_text(FORMAT_1_PATH.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(veridical.InputError, match="has format 2: upgrade Veridical"):
        read_tracks(Path("tracks.jsonl"))


@pytest.mark.real_data
def test_real_shelf_has_six_tracks_with_stable_distances(real_data):
    tracks = veridical.tracks(real_data / "shelf").tracks
    assert len(tracks) == 6
    for track in tracks:
        distances = [view.metres for view in track.views]
        assert 0.09 < np.median(distances) < 0.27
        assert np.std(distances) < 0.025
