import cv2
import numpy as np
import pytest

from veridical.data.builtin import BUILTIN_IMAGES, get_builtin_image
from veridical.repairs import baselines
from veridical.repairs.guard import guard, review
from veridical.stimuli.edges import darken_pixels


def make_line_mask(size=(480, 640), thickness=3):
    mask = np.zeros(size, np.uint8)
    for endpoints in np.random.default_rng(0).random((12, 2, 2)) * size[::-1]:
        cv2.line(mask, *endpoints.astype(int).tolist(), 1, thickness)
    return mask > 0


def make_gradient_image(size=(480, 640)):
    ramp = np.linspace(120, 170, size[1], dtype=np.uint8)
    return np.broadcast_to(ramp[:, None], (*size, 3)).copy()


@pytest.mark.parametrize("darkness", [0.2, 0.56, -0.3])
@pytest.mark.parametrize("thickness", [1, 3, 9])
def test_drawn_lines_are_detected_and_inpainted(darkness, thickness):
    image, mask = make_gradient_image(), make_line_mask(thickness=thickness)
    perturbed = darken_pixels(image, mask, darkness)
    result = review(perturbed)
    assert result.quarantined[mask].mean() > 0.95
    assert result.quarantined[~mask].mean() < 0.002
    assert np.nanmedian(result.plausibility[mask]) < 0.1
    assert cv2.absdiff(guard(perturbed), image).mean() < 0.1 * cv2.absdiff(perturbed, image).mean()


def test_lines_with_optical_blur_are_unchanged():
    image = cv2.GaussianBlur(
        darken_pixels(make_gradient_image(), make_line_mask(), 0.4), (0, 0), 0.8
    )
    assert guard(image) is image
    assert np.nanmedian(review(image).plausibility) > 0.7


def test_blurred_lines_clipped_to_black_are_detected():
    mask = make_line_mask(thickness=5)
    soft_mask = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.8)
    assert (
        review(darken_pixels(make_gradient_image(), soft_mask, 0.8)).quarantined[mask].mean() > 0.8
    )


def test_sharp_step_edge_is_unchanged():
    image = make_gradient_image()
    image[100:300, 200:400] = 30
    assert guard(image) is image


def test_sensor_noise_is_not_detected_as_edges():
    noise = np.random.default_rng(0).normal(0, 45, (480, 640, 3))
    image = (make_gradient_image() + noise).clip(0, 255).astype(np.uint8)
    assert review(image).quarantined.mean() < 0.002


def test_line_detection_scales_with_image_size():
    mask = make_line_mask((1440, 1920), thickness=40)
    image = darken_pixels(make_gradient_image(mask.shape), mask, 0.3)
    assert review(image).quarantined[mask].mean() > 0.85


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (9, 1), (2, 3)])
def test_tiny_image_is_unchanged(size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    assert guard(image) is image


def test_real_images_have_few_false_positives():
    for name in BUILTIN_IMAGES:
        image = get_builtin_image(name).load().resize_to_area(640 * 480).image
        assert review(image).quarantined.mean() < 0.005, name


def test_edge_consistency_flags_ridge_but_not_step():
    image, prediction = make_gradient_image(), np.zeros((480, 640), np.float32)
    image[:, 200:205], image[:, 400:] = 0, 20
    prediction[:, 200:205], prediction[:, 400:] = 1, 1
    mask = baselines.find_inconsistent_edges(image, prediction)
    assert mask[:, 200:205].all()
    assert not mask[:, 220:].any()
    assert np.abs(baselines.inpaint_prediction(prediction, mask)[:, :300]).max() < 0.01
