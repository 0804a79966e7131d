"""The `dataset.toml` and pairs formats released at 538cfa3 must keep opening."""

import shutil
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from veridical import Camera, InputError
from veridical.data.options import DataOptions
from veridical.data.pairs import read_pairs, write_pairs
from veridical.data.registry import open_dataset

ROOT = Path(__file__).parents[1] / "files" / "dataset-format-1"
ALL_LAYERS = {"depth", "depicted_depth", "labels", "instances", "pose", "twin", "pairs"}
PAIR_IDS = ["cfac370a8239", "05ca08f26068"]  # Computed at 538cfa3. Study responses store them.
EXPECTED_PAIRS = [
    {"image": "rgb/mirror.png", "a": (20, 3), "b": (4, 12), "closer": "a", "category": "mirror"}
    | {"misleading": True, "why": "It is 2.95 m away, and the other 3.20 m."},
    {"image": "rgb/mirror.png", "a": (2, 5), "b": (9, 6), "closer": "b", "category": "mirror"}
    | {"misleading": False, "why": ""},
]


@pytest.mark.parametrize("name", ["dataset.toml", "rendered.toml"])
def test_released_manifest_loads_every_layer(name):
    dataset = open_dataset(ROOT / name, DataOptions())
    assert [(unit.name, unit.rendered) for unit in dataset.units] == [
        ("matte", True), ("mirror", True),
    ]  # fmt: skip
    assert (dataset.metric, dataset.missing) == (True, {})
    assert dataset.label_names == ("unlabelled", "wall", "mirror")
    matte, mirror = (unit.load(ALL_LAYERS) for unit in dataset.units)
    assert (mirror.size, mirror.image[0, 0, 0], mirror.pose[0, 3]) == ((16, 24), 150, 0.5)
    assert np.isnan(mirror.depth[0, 0])
    assert (matte.depth[1, 1], mirror.depth[1, 1], mirror.depicted_depth[1, 1]) == (2, 3, 5)
    assert (mirror.labels[0, 0], mirror.instances[0, 0]) == (2, 8)
    record = astuple(mirror.related["twin"].record)
    assert record == ("matte", "mirror", "in-front", "illusion", "choice", "shape")
    assert np.array_equal(mirror.related["twin"].frames[0].image, matte.image)
    assert [pair.model_dump() for pair in mirror.pairs] == EXPECTED_PAIRS
    assert not matte.pairs


def test_documented_manifest_has_scenes_ignore_mask_and_inline_camera():
    dataset = open_dataset(ROOT, DataOptions())
    sample = dataset.units[1].load({"depth"})
    assert ([unit.scene for unit in dataset.units], dataset.depth_filled) == (
        ["hall", "yard"],
        True,
    )
    assert np.array_equal(sample.ignore, np.eye(16, 24))
    assert sample.camera == Camera(20, 21, 11.5, 7.5, (0.1, 0, 0, 0))


def test_rendered_manifest_has_one_scene_and_per_frame_cameras():
    units = open_dataset(ROOT / "rendered.toml", DataOptions()).units
    assert {unit.scene for unit in units} == {"scene"}
    assert [unit.camera for unit in units] == [Camera(20, 21, 11.5, 7.5), Camera(21, 22, 11.5, 7.5)]


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.csv", "paper.json", "annotations.json"])
def test_released_pairs_file_loads_every_field(name):
    expected = EXPECTED_PAIRS
    if name == "annotations.json":  # DA-2K's category is the image's directory.
        expected = [pair | {"category": "rgb", "misleading": False, "why": ""} for pair in expected]
    (unit,) = open_dataset(ROOT / name, DataOptions()).units
    pairs = unit.load({"pairs"}).pairs
    assert [pair.model_dump() for pair in pairs] == expected
    assert [pair.id for pair in pairs] == PAIR_IDS


def test_write_pairs_reproduces_released_file():
    write_pairs(path := Path("pairs.jsonl"), read_pairs(ROOT / "pairs.jsonl"))
    assert path.read_text() == (ROOT / "pairs.jsonl").read_text()


def test_empty_pairs_file_is_valid_only_as_attached_json():
    root = shutil.copytree(ROOT, Path("dataset"))
    (root / "pairs.jsonl").write_text("")
    (root / "pairs.csv").write_text("image,ax,ay,bx,by,closer\n")
    assert not open_dataset(root, DataOptions()).provides("pairs")
    with pytest.raises(InputError, match="contains no pairs"):
        open_dataset(root / "pairs.jsonl", DataOptions())
    with pytest.raises(InputError, match="contains no pairs"):
        open_dataset(root, DataOptions(pairs="dataset/pairs.csv"))
