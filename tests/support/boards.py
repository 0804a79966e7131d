"""Posed views of square boards at known positions, and fake VLMs that estimate their distance."""

import math
import re

import cv2
import numpy as np
from corner import MAX_DEPTH_METRES, decode_room_depth, encode_room_image
from PIL import Image

import veridical

SIZE = (240, 320)
CAMERA = veridical.Camera.from_focal(200, SIZE)
VIEW_COUNT, HALF_SIDE_METRES = 4, 0.45


def make_board_centers(scene):
    """Return the centres of the three boards in world coordinates, in metres, (3, 3)."""
    rng = np.random.default_rng(scene)
    return np.array([(-1.5, -0.6, 0), (0, 0.7, 0), (1.4, -0.6, 0)]) * 0.8 + rng.uniform(
        (-0.1, -0.1, 3), (0.1, 0.1, 5.2), (3, 3)
    )


def write_boards(root, scenes=8):
    for scene in range(scenes):
        for view in range(VIEW_COUNT):
            pose = np.eye(4)
            pose[0, 3] = 0.12 * view - 0.2
            rays = CAMERA.backproject_depth(np.ones(SIZE, np.float32))
            depth, ids = np.full(SIZE, MAX_DEPTH_METRES), np.zeros(SIZE, np.uint8)
            for instance_id, center in enumerate(make_board_centers(scene) - pose[:3, 3], 1):
                mask = (np.abs(rays * center[2] - center) < HALF_SIDE_METRES).all(axis=2)
                depth[mask], ids[mask] = center[2], instance_id
            image = encode_room_image(cv2.resize(depth, (640, 480), interpolation=0), scene)[
                ::2, ::2
            ]
            maps = {"rgb": image, "ids": ids, "depth": (1000 * depth).round().astype("u2")}
            for layer, values in maps.items():
                (root / f"s{scene}" / layer).mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(root / f"s{scene}/{layer}/{view}.png")
            np.savetxt(root / f"s{scene}/{view}.txt", pose)
        (root / f"s{scene}/dataset.toml").write_text(
            'images = "rgb/*.png"\ndepth = "depth/*.png"\ndepth_unit = "mm"\nposes = "*.txt"\n'
            'instances = "ids/*.png"\ncamera = { fx = 200, fy = 200, cx = 159.5, cy = 119.5 }\n'
        )
    return root


def measure_distance(image, regions):
    """Return the distance in metres between two boxes, from the disparity in the red channel."""
    if not np.ptp(image):
        return 1.0
    centers = [
        np.array(CAMERA.backproject_pixel((left + right - 1) / 2, (top + bottom - 1) / 2))
        * np.median(decode_room_depth(image[top:bottom, left:right]))
        for left, top, right, bottom in regions
    ]
    return math.dist(*centers)


def make_distance_vlm(name, respond):
    """Return a VLM that outputs `respond(distance, image)`, given the correct distance."""

    def predict(image, prompt, regions):
        assert re.findall(r"Region\[\d\]", prompt) == ["Region[0]", "Region[1]"]
        return respond(measure_distance(image, regions), image)

    predict.__name__ = name
    return veridical.vision_language_model(predict)


oracle = make_distance_vlm("oracle", lambda d, _: f"Region[0] is {d:.3f} m from Region[1].")
in_feet = make_distance_vlm("in_feet", lambda d, _: f"About {d / 0.3048:.2f} feet.")
tenth = make_distance_vlm("tenth", lambda d, _: f"{d / 10:.4f}")
constant = make_distance_vlm("constant", lambda d, image: ("Two meters.", image[::4, ::4, 0]))
