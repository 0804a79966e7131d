import http.client
import math
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
from corner import CAMERA, MIRROR_REGION, corner, decode_room_depth, model

import veridical
from veridical.workflows.measure.server import serve_page

DEPTH = corner(0)[0]
NEAR, FAR, SECOND_FAR = ((20, 100), (20, 300)), ((300, 50), (600, 50)), ((300, 250), (500, 300))
QUERY = (100, 100), (400, 420)

biased = model("biased", lambda image: 1.3 * DEPTH)
scaled = model("scaled", lambda image: 7 * DEPTH, "scaled-depth")
disparity = model("disparity", lambda image: 5 / DEPTH - 1, "disparity")
shifted = model("shifted", lambda image: 3 * DEPTH - 9, "depth")


def compute_length(endpoints):
    return math.dist(
        *(np.array(CAMERA.backproject_pixel(x, y)) * DEPTH[y, x] for x, y in endpoints)
    )


@pytest.fixture
def measure(corners):
    """`veridical.measure` on the first room. A reference's length defaults to the ground truth."""

    def measure_room(depth_model, *references, points=QUERY, run=None):
        references = [(*ref, compute_length(ref)) if len(ref) == 2 else ref for ref in references]
        image, options = corners / "rgb/0.png", {"data.focal_pixels": 520}
        return veridical.measure(
            depth_model, image, *points, references=references, options=options, run=run
        )

    return measure_room


def test_one_reference_determines_scale(measure):
    result = measure(biased)
    assert (result.metres, result.low) == (pytest.approx(1.3 * compute_length(QUERY)), None)
    assert result.note.startswith("Uncalibrated")
    for depth_model in (biased, scaled):
        assert measure(depth_model, FAR).metres == pytest.approx(compute_length(QUERY))
    assert measure(biased, (*QUERY, "A4")).metres == pytest.approx(0.297)
    with pytest.raises(veridical.InputError, match="Mark one reference length"):
        measure(scaled)


@pytest.mark.parametrize("depth_model", [disparity, shifted])
def test_relative_model_requires_two_references_at_different_depths(measure, depth_model):
    for references in [(NEAR, FAR), (NEAR, FAR, SECOND_FAR)]:
        result = measure(depth_model, *references)
        assert result.metres == pytest.approx(compute_length(QUERY), rel=1e-3)
        assert result.depth_range == pytest.approx(DEPTH.max() / DEPTH.min(), rel=1e-3)
    for references, message in [
        ((NEAR,), "two reference lengths.*1 remaining"),
        ((FAR, SECOND_FAR), "nearly the same depth"),
        (((*NEAR, 50), FAR), "No scale and shift fit"),
        ((((5, 5), (6, 5), 1), FAR), "must span 5 pixels"),
        ((((5, 5), (700, 5), 1), FAR), "outside the image"),
    ]:
        with pytest.raises(veridical.InputError, match=message):
            measure(depth_model, *references)


def test_interval_comes_from_measuring_run_of_same_model(measure, corners):
    @veridical.depth_model(output="metres", revision="1")
    def varying_scale(image):
        depth = decode_room_depth(image)
        depth[MIRROR_REGION] *= 1.6
        return depth * (1.1 + 0.05 * (int(image[-1, 0, 1]) - 90))

    options = {"measuring.pairs": 80}
    run = veridical.audit(varying_scale, corners, probes="measuring", options=options)
    result = measure(varying_scale, points=NEAR)
    assert "8 images" in result.note
    scale_errors = result.metres / result.high, result.metres / result.low
    assert scale_errors == pytest.approx((1.1, 1.45), abs=0.03)
    referenced = measure(varying_scale, FAR, points=NEAR, run=run)
    assert referenced.high / referenced.low < result.high / result.low
    assert measure(varying_scale, points=((5, 5), (9, 9))).low is None
    assumed_focal = veridical.measure(varying_scale, corners / "rgb/0.png", *NEAR)
    assert assumed_focal.low is None
    assert "specify the focal length" in assumed_focal.note
    with pytest.raises(veridical.InputError, match="no measuring rows of biased"):
        measure(biased, run=run)


def test_server_binds_to_loopback_and_rejects_invalid_requests():
    with serve_page(biased) as url:
        address = urlsplit(url)

        def get_status(method, path, body=None, **headers):
            connection = http.client.HTTPConnection(address.hostname, address.port, timeout=20)
            headers = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                return response.status

        binary = {"Content_Type": "application/octet-stream"}
        assert (address.hostname, get_status("GET", "/")) == ("127.0.0.1", 200)
        assert get_status("GET", "/../server.py") == get_status("GET", "/%2e%2e/server.py") == 404
        assert get_status("GET", "/", Host="elsewhere.example") == 400
        assert get_status("POST", "/images", b"x", Content_Type="text/plain") == 415
        assert get_status("POST", "/images", Content_Length=str(10**9), **binary) == 413
        assert get_status("POST", "/images", b"not an image", **binary) == 400
        assert get_status("GET", "/images/none/preview") == 404
        with (
            pytest.raises(veridical.InputError, match="cannot be used"),
            serve_page(biased, port=address.port),
        ):
            pass


@pytest.mark.browser
@pytest.mark.parametrize("tab", ["phone"], indirect=True)
def test_page_shows_distance_only_after_two_references(tab, corners):
    from playwright.sync_api import expect

    def click_points(points):
        for x, y in points:
            scale = tab.locator("#image").bounding_box()["width"] / 640
            tab.press_on("#stage", position={"x": (x + 0.5) * scale, "y": (y + 0.5) * scale})

    file_name = shutil.copy(corners / "rgb/0.png", "<img src=x onerror=alert(1)>.png")
    with serve_page(disparity) as url:
        tab.goto(url)
        tab.set_input_files("#image-file", file_name)
        expect(tab.locator("#file-name")).to_contain_text(file_name)
        expect(tab.locator("#camera")).to_contain_text("assumed")
        tab.select_option("#focal-unit", "focal_pixels")
        tab.fill("#focal-value", "520")
        tab.press_on("#focal-form button")
        expect(tab.locator("#camera")).to_contain_text("520 px (63° field of view), as specified")
        click_points(QUERY)
        for remaining_count, endpoints in [(2, NEAR), (1, FAR)]:
            expect(tab.locator("#note")).to_contain_text(f"{remaining_count} remaining")
            expect(tab.locator("#distance")).to_have_text("–")
            tab.fill("#length", f"{compute_length(endpoints):.3f}".replace(".", ","))
            tab.press_on("#add-reference")
            click_points(endpoints)
        expect(tab.locator("#note")).to_contain_text("Uncalibrated")
        distance = float(tab.inner_text("#distance").removesuffix(" m"))
        assert distance == pytest.approx(compute_length(QUERY), rel=0.06)

        snapshot_script = "document.getElementById('cloud').toDataURL()"
        initial_snapshot = tab.evaluate(snapshot_script)
        tab.press("#cloud", "ArrowLeft")
        tab.evaluate("new Promise(requestAnimationFrame)")
        assert tab.evaluate(snapshot_script) != initial_snapshot
        corrupt_file = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"no"}
        tab.set_input_files("#image-file", corrupt_file)
        expect(tab.locator("#status")).to_contain_text("not an image")
    assert all(requested_url.startswith(url) for requested_url in tab.requested)
