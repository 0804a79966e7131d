"""A baseline that any depth model should beat: whatever is lower in the image is nearer."""

import cv2
import numpy as np

import veridical

BRIGHTNESS_WEIGHT = 0.2


# With a revision, its predictions are cached across runs. Change it when they change.
@veridical.depth_model(output="disparity", revision="1", licence="Apache-2.0")
def ground_plane(image: np.ndarray, camera: veridical.Camera | None = None) -> np.ndarray:
    """Return the disparity of a level floor, raised a little where the image is bright.

    Args:
        image: RGB, (H, W, 3).
        camera: Its intrinsics, if the data has them.

    Returns:
        Inverse depth up to a scale and a shift, (H, W).
    """
    height = len(image)
    horizon = camera.cy if camera else height / 2
    floor = np.maximum(np.arange(height) - horizon, 0) / height
    brightness = cv2.GaussianBlur(image.mean(axis=2) / 255, (0, 0), height / 50)
    return (floor[:, None] + BRIGHTNESS_WEIGHT * brightness).astype(np.float32)
