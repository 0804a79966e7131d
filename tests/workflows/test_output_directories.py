import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from corner import corner, decode_room_depth, encode_room_image, model, perfect
from filelock import FileLock
from PIL import Image

import veridical
from veridical.data.registry import open_dataset_with_settings
from veridical.data.tracks.schema import Track, serialize_tracks
from veridical.results.run_directory import WORK_DIRECTORY

OPTIONS = {"predict.uncertainty": False, "predict.cloud_points": 1000}
NAMES = [f"{index}.png" for index in range(6)]


@pytest.fixture(scope="module")
def images():
    return [
        Image.fromarray(encode_room_image(corner(seed)[0], seed)[::8, ::8])
        for seed in range(len(NAMES))
    ]


@pytest.fixture(autouse=True)
def _write_images(images):
    Path("images").mkdir()
    for name, image in zip(NAMES, images, strict=True):
        image.save(f"images/{name}")


def run_predict(depth_model=perfect, out="out", options=None, **arguments):
    return veridical.predict(
        depth_model, "images", out, options=OPTIONS | (options or {}), **arguments
    )


def list_units(data="images"):
    return [unit.name for unit in open_dataset_with_settings(data, {})[0].units]


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def interrupt_prediction(monkeypatch, out):
    """Fail the rename of the third image's normal map, as a full disk would."""
    replace, targets = Path.replace, []

    def fail_replace(path, target):
        if Path(target).parent.name == "normals":
            targets.append(target)
        if len(targets) >= 3:
            raise OSError("no space left")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_replace)
        with pytest.raises(OSError, match="no space"):
            run_predict(out=out)


def test_interrupted_prediction_resumes_to_identical_files(monkeypatch):
    interrupt_prediction(monkeypatch, "images/out")
    inodes = {path: path.stat().st_ino for path in Path("images/out/normals").iterdir()}
    assert (len(inodes), list_units()) == (2, NAMES)
    with pytest.raises(veridical.InputError, match="--resume"):
        run_predict(out="images/out")
    run_predict(out="images/out", resume=True)
    assert inodes == {path: path.stat().st_ino for path in inodes}
    run_predict(out="uninterrupted")
    assert read_files("images/out") == read_files("uninterrupted")
    with pytest.raises(veridical.InputError, match="complete predictions"):
        run_predict(out="images/out", resume=True)


def test_only_failed_images_are_retried():
    class State:
        call_count = 0

    def fail_once(image):
        State.call_count += 1
        if State.call_count == 1:
            raise ConnectionError("reset")
        return decode_room_depth(image)

    flaky, options = model("flaky", fail_once), {"model.revision": "1"}
    assert len(run_predict(flaky, options=options)["left_out"]) == 1
    assert list(run_predict(flaky, options=options)["photos"]) == NAMES
    # One retry, and one call that verifies the cache against the model.
    assert State.call_count == len(NAMES) + 2


def test_locked_or_different_prediction_is_rejected(monkeypatch):
    interrupt_prediction(monkeypatch, "out")
    with (
        FileLock(f"out/{WORK_DIRECTORY}/lock"),
        pytest.raises(veridical.InputError, match="another predict"),
    ):
        run_predict(resume=True)
    Image.fromarray(np.zeros((60, 80), np.uint8)).save("mask.png")
    before = read_files("out")
    for arguments, difference in [
        ({"options": {"predict.depth_range": 9}}, "options"),
        ({"options": {"data.fov_degrees": 40}}, "data"),
        ({"limit": 2}, "data"),
        ({"mask": "mask.png"}, "masks"),
        ({"depth_model": model("other", lambda image: 2 * decode_room_depth(image))}, "model"),
    ]:
        with pytest.raises(veridical.InputError, match=f"differs in its {difference}"):
            run_predict(resume=True, **arguments)
    assert read_files("out") == before


def test_prediction_without_any_output_releases_its_directory():
    with pytest.raises(veridical.InputError, match="nothing could be predicted"):
        run_predict(model("negative", lambda image: -decode_room_depth(image)))
    assert not Path("out").exists()


def test_outputs_inside_data_directory_are_not_read_as_inputs():
    run_predict(out="images/new", limit=1)
    for name, removed in [("released", ["predict"]), ("unfinished", ["predict", "predictions"])]:
        shutil.copytree("images/new", f"images/{name}")
        for stem in removed:
            Path(f"images/{name}/{stem}.json").unlink()
    stimulus_count = veridical.write_stimuli("images/stimuli", "images", probes="collapse", limit=1)
    Path("pairs.csv").write_text("image,ax,ay,bx,by,closer\nimages/0.png,5,5,50,50,a\n")
    veridical.build_study("images/study", "pairs.csv")
    view = {"frame": "0", "boxes": [[0, 0, 9, 9], [20, 20, 30, 30]], "metres": 1}
    Path("images/sheet.jsonl").write_text(
        serialize_tracks([Track(track="a", data=".", views=[view] * 2)])
    )
    shutil.copy("images/0.png", "images/sheet.png")
    with tarfile.open("images.tar", "w") as archive:
        archive.add("images")

    assert list_units() == NAMES
    assert list_units("images.tar") == [f"images/{name}" for name in NAMES]
    assert len(list_units("images/stimuli")) == stimulus_count
    assert len(list_units("images/new/preview")) == 1
    Path("dataset.toml").write_text('images = "images/**/*.png"')
    assert len(list_units(".")) == len(NAMES)
    Path("dataset.toml").write_text('images = "*/stimuli/*.png"')
    assert len(list_units(".")) == stimulus_count


def test_rendered_scene_inside_image_directory_is_excluded():
    scene = Path(veridical.__file__).parent / "data/rendered/ames-7-0000"
    shutil.copytree(scene, "images/scenes/ames")
    assert list_units() == NAMES
    assert len(list_units("images/scenes")) == 4


@pytest.mark.parametrize("name", ["predictions.json", "predict.json", "stimuli.json", "0.json"])
def test_foreign_file_with_marker_name_does_not_exclude_directory(name):
    Path("images", name).write_text(json.dumps({"model": {"name": "yolo"}, "boxes": []}))
    assert len(list_units(".")) == len(NAMES)
