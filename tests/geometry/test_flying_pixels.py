import cv2
import numpy as np
from corner import CAMERA

from veridical.geometry.point_clouds import is_surface


def test_is_surface_excludes_flying_pixels_at_blurred_edge():
    depth = np.full((480, 640), 4, np.float32)
    depth[100:300, 200:400] = 2
    blurred = cv2.GaussianBlur(depth, (0, 0), 2)
    valid_mask = is_surface(blurred, CAMERA)
    assert valid_mask.mean() > 0.95
    assert not ((blurred > 2.05) & (blurred < 3.95))[valid_mask].any()
