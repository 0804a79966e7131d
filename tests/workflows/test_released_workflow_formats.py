"""The study answers released at 84f0c20, and the predictions released at 538cfa3, must open."""

import json
import shutil
from pathlib import Path

import numpy as np

import veridical
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.workflows.study.responses import read_sessions

FILES = Path(__file__).parents[1] / "files"
IMAGES, PREDICTIONS = FILES / "dataset-format-1" / "rgb", FILES / "predictions-format-1"


@veridical.depth_model(output="metres")
def ramp(image):
    """The model whose predictions the fixture holds."""
    return 2 + np.indices(image.shape[:2])[0] / 16


def test_released_study_answers_keep_every_field():
    path = FILES / "study-answers-format-1.json"
    collection = read_sessions(path, {"cfac370a8239", "05ca08f26068"})
    assert [session.model_dump() for session in collection.sessions] == [
        json.loads(path.read_text())
    ]
    assert (collection.exclusions, collection.incomplete_files) == ([], [path.name])


def test_predict_writes_the_released_index_and_depth():
    veridical.predict(ramp, IMAGES, out="out")
    index = json.loads(Path("out/predictions.json").read_text())
    assert index == json.loads((PREDICTIONS / "predictions.json").read_text())
    assert np.array_equal(np.load("out/depth/matte.npy"), np.load(PREDICTIONS / "depth/matte.npy"))


def test_released_predictions_are_not_read_as_input_images():
    shutil.copytree(IMAGES, "data")
    shutil.copytree(PREDICTIONS, "data/predictions")
    assert len(open_dataset("data", DataOptions()).units) == 2
