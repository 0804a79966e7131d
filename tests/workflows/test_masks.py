import json
import math
from pathlib import Path

import numpy as np
import pytest
from corner import CAMERA, MIRROR_REGION, corner, model
from PIL import ExifTags, Image

import veridical
from veridical.workflows.measure.server import serve_page

GROUND_TRUTH, SENSOR_DEPTH, _ = corner(0)
MASK = np.zeros(GROUND_TRUTH.shape, bool)
MASK[MIRROR_REGION] = True
MIRROR_POINTS = (400, 100), (500, 180)
LENGTH = math.dist(
    *(np.array(CAMERA.backproject_pixel(x, y)) * GROUND_TRUTH[y, x] for x, y in MIRROR_POINTS)
)
CAMERA_OPTIONS = {"data.focal_pixels": 520}

sensor = model("sensor", lambda image: SENSOR_DEPTH)


def write_mask(path="mask.png", mask=MASK, **save_options):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(mask.astype(np.uint8) * 255).save(path, **save_options)
    return path


@pytest.mark.parametrize("variant", ["png", "downscaled", "jpeg", "rotated", "directory"])
def test_predict_replaces_masked_mirror_with_wall_plane(corners, variant):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    mask = {
        "png": write_mask,
        "downscaled": lambda: write_mask(mask=MASK[::2, ::2]),
        "jpeg": lambda: write_mask("mask.JPG", quality=60),
        "rotated": lambda: write_mask(mask=MASK[::-1, ::-1], exif=exif),
        "directory": lambda: Path(write_mask("masks/0.PNG")).parent,
    }[variant]()
    options = {"predict.uncertainty": False, "predict.cloud_points": 1000, "data.frames": "0:2"}
    index = veridical.predict(sensor, corners, "out", mask=mask, options=options)
    np.testing.assert_allclose(np.load("out/depth/0.npy"), GROUND_TRUTH, rtol=1e-3)
    expected = SENSOR_DEPTH if variant == "directory" else GROUND_TRUTH
    np.testing.assert_allclose(np.load("out/depth/1.npy"), expected, rtol=1e-3)
    assert index["photos"]["0"]["mask_note"] is None


def test_predict_command_reports_mismatched_and_uncorrected_masks(corners, command):
    Path("m.py").write_text("from corner import perfect")

    def run_predict(mask):
        settings = "--set", "predict.uncertainty=false", "--set", "predict.cloud_points=1000"
        image = corners / "rgb/0.png"
        return command("predict", "m.py:perfect", image, *settings, "--out", "out", "--mask", mask)

    exit_code, _, stderr = run_predict(write_mask(mask=MASK.T))
    assert exit_code == 2
    assert "480x640, but must have the aspect ratio" in stderr
    write_mask("masks/other.png")
    assert "must match exactly one image" in run_predict("masks")[2]
    exit_code, stdout, _ = run_predict(write_mask(mask=np.ones_like(MASK)))
    assert exit_code == 0
    assert "100% of the mask is uncorrected" in stdout
    assert "mask" in json.loads(Path("out/predictions.json").read_text())["photos"]["0.png"]


def test_mask_corrects_measurement_across_mirror(corners):
    arguments = sensor, corners / "rgb/0.png", *MIRROR_POINTS
    unmasked = veridical.measure(*arguments, options=CAMERA_OPTIONS)
    masked = veridical.measure(*arguments, options=CAMERA_OPTIONS, mask=write_mask())
    assert (unmasked.metres, masked.metres) == pytest.approx((1.6 * LENGTH, LENGTH), rel=1e-3)


@pytest.mark.browser
@pytest.mark.parametrize("tab", ["desktop"], indirect=True)
def test_page_applies_polygon_and_mask_file(tab, corners):
    from playwright.sync_api import expect

    def click_points(points):
        for x, y in points:
            scale = tab.locator("#image").bounding_box()["width"] / 640
            tab.press_on("#stage", position={"x": (x + 0.5) * scale, "y": (y + 0.5) * scale})

    def wait_for_distance(metres):
        tab.wait_for_function(
            "metres => Math.abs(parseFloat(distance.textContent) / metres - 1) < 0.03", arg=metres
        )

    with serve_page(sensor, options=CAMERA_OPTIONS) as url:
        tab.goto(url)
        tab.set_input_files("#image-file", corners / "rgb/0.png")
        expect(tab.locator("#image")).to_be_visible()
        click_points(MIRROR_POINTS)
        wait_for_distance(1.6 * LENGTH)
        tab.press_on("#add-polygon")
        click_points([(377, 57), (522, 57), (522, 202), (377, 202)])
        tab.press_on("#add-polygon")
        wait_for_distance(LENGTH)
        tab.press_on("#clear-mask")
        wait_for_distance(1.6 * LENGTH)
        tab.set_input_files("#mask-file", write_mask(mask=MASK.T))
        expect(tab.locator("#status")).to_contain_text("must have the aspect ratio")
        tab.set_input_files("#mask-file", write_mask())
        wait_for_distance(LENGTH)
