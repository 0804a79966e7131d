import json
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from corner import corner, decode_room_depth, encode_room_image, model, perfect
from PIL import Image

import veridical

DEPTH = corner(0)[0]
SMALL_IMAGE = Image.fromarray(encode_room_image(DEPTH, 0)[::8, ::8])


def predict_small_image(depth_model, options=None):
    SMALL_IMAGE.save("a.png")
    options = {"predict.uncertainty": False} | (options or {})
    return veridical.predict(depth_model, "a.png", "out", options=options)


def test_output_files_match_ground_truth_geometry(corners, command):
    Path("m.py").write_text(
        "import corner\nDEPTH = corner.corner(0)[0]\nexact = corner.model('exact', lambda _: DEPTH)"
    )
    arguments = "predict", "m.py:exact", corners, "--out", "out"
    exit_code, stdout, _ = command(*arguments, "--set", "data.frames=0:1")
    assert exit_code == 0
    assert "as specified" in stdout
    entry = json.loads(Path("out/predictions.json").read_text())["photos"]["0"]
    assert (entry["unit"], entry["per_count"], entry["camera"]["fx"]) == ("metres", 0.001, 520)
    np.testing.assert_allclose(np.load("out/depth/0.npy"), DEPTH, rtol=1e-6)
    depth_png = Image.open("out/depth/0.png")
    assert depth_png.text == {"unit": "metres", "per_count": "0.001"}
    assert np.abs(np.asarray(depth_png) / 1000 - DEPTH).max() < 0.00051

    normals = np.asarray(Image.open("out/normals/0.png"), float) / 127.5 - 1
    plane_normals = [normals[y, x] for y, x in [(200, 20), (470, 400), (100, 400)]]
    assert np.array(plane_normals) == pytest.approx(np.eye(3), abs=0.01)
    ply = trimesh.load("out/cloud/0.ply")
    _, glb = trimesh.load("out/cloud/0.glb").geometry.popitem()
    assert (ply.vertices[:, 1].max(), ply.vertices[:, 2].max()) == pytest.approx((1, DEPTH.max()))
    assert np.allclose(glb.vertices, ply.vertices * (1, -1, -1))
    assert ply.colors[0, :3].tolist() == encode_room_image(DEPTH, 0)[0, 0].tolist()
    assert np.load("out/uncertainty/0.npy").shape == Image.open("out/view/0.png").size[::-1]
    assert command(*arguments)[0] == 2


def test_nonpositive_metric_depth_raises_input_error():
    with pytest.raises(veridical.InputError, match="the model returned no positive depth"):
        predict_small_image(model("negative", lambda image: -decode_room_depth(image)))


def test_large_depth_increases_png_depth_scale():
    entry = predict_small_image(model("far", lambda image: 100 * decode_room_depth(image)))[
        "photos"
    ]["a.png"]
    decoded = np.asarray(Image.open("out/depth/a.png")) * entry["per_count"]
    assert entry["per_count"] == 0.01
    assert decoded.max() > 400
    assert np.abs(decoded - np.load("out/depth/a.npy")).max() < 0.0051


def test_depth_range_option_applies_to_relative_model():
    relative = model("relative", lambda image: 7 / decode_room_depth(image) - 3, "disparity")
    index = predict_small_image(relative, {"predict.depth_range": 9})
    depth = np.load("out/depth/a.npy")
    assert (index["assumed_depth_range"], index["photos"]["a.png"]["unit"]) == (9, "relative")
    assert depth.max() / depth.min() == pytest.approx(9)
    assert np.load("out/raw/a.npy").min() < 0


def test_colliding_stems_keep_extensions_and_corrupt_image_is_skipped():
    (directory := Path("images/sub")).mkdir(parents=True)
    for name in ("a.jpg", "a.png", "b.v2.png"):
        SMALL_IMAGE.save(directory / name)
    (directory / "bad.jpg").write_text("no")
    index = veridical.predict(perfect, "images", "out", options={"predict.uncertainty": False})
    names = sorted(path.name for path in Path("out/depth/sub").glob("*.npy"))
    assert names == ["a.jpg.npy", "a.png.npy", "b.v2.npy"]
    assert list(index["left_out"]) == ["sub/bad.jpg"]


@pytest.mark.parametrize(
    ("module", "arguments"),
    [("trimesh", ["predict", "m", "sample", "--out", "out"]), ("flask", ["measure", "m"])],
)
def test_missing_extra_prints_the_install_command(module, arguments, command, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    exit_code, _, stderr = command(*arguments)
    assert exit_code == 2
    assert f"the {arguments[0]} extra is not installed: pip install" in stderr
