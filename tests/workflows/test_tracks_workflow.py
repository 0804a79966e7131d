import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from boards import VIEW_COUNT, make_board_centers, oracle
from fakes import get_finding
from PIL import Image

import veridical
from veridical.data.tracks.schema import read_tracks

pytestmark = pytest.mark.usefixtures("skip_report")


def test_command_writes_true_distances_that_audit_reads_back(boards, command):
    for name in ("s0", "s1"):
        shutil.copytree(boards / name, f"scenes/{name}")
    arguments = "tracks", "scenes", "--out", "output"
    exit_code, stdout, _ = command(*arguments)
    assert exit_code == 0
    assert "6 tracks of 2 scenes, with 24 views" in stdout
    assert Image.open("output/tracks.png").size[0] > 4 * 190
    for track in read_tracks(Path("output/tracks.jsonl")):
        first, second = make_board_centers(int(track.scene[1:]))[np.array(track.instances) - 1]
        distances = [view.metres for view in track.views]
        assert distances == pytest.approx([math.dist(first, second)] * VIEW_COUNT, abs=0.03)

    from_dataset = veridical.audit(oracle, "scenes", probes="views")
    from_file = veridical.audit(oracle, "output/tracks.jsonl", probes="views")
    assert from_dataset.finding_list == from_file.finding_list
    assert command(*arguments)[0] == 0
    exit_code, _, stderr = command(*arguments, "--limit", "3")
    assert (exit_code, "holds something else" in stderr) == (2, True)


def test_tracks_files_can_be_relocated_and_concatenated(boards):
    for name in ("one", "two"):
        shutil.copytree(boards / "s0", f"original/{name}")
        veridical.tracks(f"original/{name}", f"original/{name}.jsonl", limit=1)
    directory = Path("original").rename("moved")
    lines = "".join(path.read_text() for path in directory.glob("*.jsonl"))
    (directory / "both.jsonl").write_text(lines)
    run = veridical.audit(oracle, "moved/both.jsonl")
    assert [probe.name for probe in run.record.probes] == ["views"]
    assert get_finding(run, "mae", source="two").n == VIEW_COUNT


def test_error_names_missing_layers_or_rejecting_filter(boards, rooms):
    with pytest.raises(veridical.InputError, match="need camera and instances and pose"):
        veridical.tracks(rooms)
    with pytest.raises(veridical.InputError, match="min_area removed 12 of 12 regions"):
        veridical.audit(oracle, boards / "s0", probes="views", options={"views.min_area": 10**6})


def write_manual_track(boards, **overrides):
    shutil.copy(boards / "s0/rgb/0.png", "a.png")
    view = {"frame": "a.png", "boxes": [[0, 0, 9, 9], [50, 0, 59, 9]], "metres": 2} | overrides
    Path("manual.jsonl").write_text(json.dumps({"track": "manual", "views": [view]}))
    return "manual.jsonl"


def test_manual_track_over_plain_images_is_audited(boards):
    run = veridical.audit(oracle, write_manual_track(boards))
    assert get_finding(run, "mae").value == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"boxes": [[0, 0, 9, 9], [300, 0, 400, 9]]}, "is outside .*320x240"),
        ({"boxes": [[9, 0, 5, 9], [0, 0, 9, 9]]}, r"line 1: views.0.boxes.0 .*left, top"),
        ({"metres": 0}, "line 1: views.0.metres"),
    ],
)
def test_invalid_manual_track_raises_input_error(boards, overrides, message):
    with pytest.raises(veridical.InputError, match=message):
        veridical.audit(oracle, write_manual_track(boards, **overrides))
