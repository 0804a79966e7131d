"""An analytic room with two walls, a floor and a mirror, whose image encodes its depth."""

import cv2
import numpy as np
from PIL import Image

import veridical

SIZE = (480, 640)
CAMERA = veridical.Camera.from_focal(520, SIZE)
LABEL_NAMES = ("unlabelled", "Wall", "floor", "Mirror", "pole")
WALL, FLOOR, MIRROR, POLE = 1, 2, 3, 4
MIRROR_REGION = np.s_[60:200, 380:520]
MIN_DEPTH_METRES, MAX_DEPTH_METRES = 1.0, 9.0


def corner(seed):
    """Return the surface depth and the sensor's depth, in metres, and the labels, each (H, W)."""
    back, side = np.random.default_rng(seed).uniform((4, 1), (5, 1.4))
    rays = CAMERA.backproject_depth(np.ones(SIZE, np.float32))
    with np.errstate(divide="ignore"):
        hits = np.stack([back / rays[..., 2], -side / rays[..., 0], 1.0 / rays[..., 1]])
    hits[hits <= 0] = np.inf
    depth, labels = hits.min(axis=0), np.where(hits.argmin(axis=0) == 2, FLOOR, WALL)
    labels[MIRROR_REGION], labels[100:300, 600:603] = MIRROR, POLE
    return depth, np.where(labels == MIRROR, 1.6 * depth, depth), labels.astype(np.uint8)


def encode_room_image(depth, seed):
    """Encode disparity in red, a pattern that depends on `seed` in green, and x in blue."""
    red = 255 * (1 / depth - 1 / MAX_DEPTH_METRES) / (1 / MIN_DEPTH_METRES - 1 / MAX_DEPTH_METRES)
    green = cv2.resize(np.random.default_rng(seed).uniform(40, 250, (60, 80)), SIZE[::-1])
    green[:, :150] = 90 + seed
    blue = np.broadcast_to(np.linspace(1, 255, SIZE[1]), SIZE)
    return np.dstack([red, green, blue]).round().astype(np.uint8)


def decode_room_depth(image):
    return 1 / (
        image[..., 0] / 255 * (1 / MIN_DEPTH_METRES - 1 / MAX_DEPTH_METRES) + 1 / MAX_DEPTH_METRES
    )


def decode_zoom(image):
    """Return the zoom factor, from the slope of the blue channel."""
    return 254 / 639 / np.polyfit(np.arange(200, 440), image[240, 200:440, 2], 1)[0]


def write_corners(root, count=8):
    for layer in ("rgb", "depth", "labels"):
        (root / layer).mkdir(parents=True)
    for seed in range(count):
        depth, sensor_depth, labels = corner(seed)
        sensor_depth[:10, :160] = 0
        maps = {"rgb": encode_room_image(depth, seed), "labels": labels}
        for layer, values in (maps | {"depth": (sensor_depth * 1000).round().astype("u2")}).items():
            Image.fromarray(values).save(root / f"{layer}/{seed}.png", compress_level=1)
    (root / "names.txt").write_text("\n".join(LABEL_NAMES))
    (root / "dataset.toml").write_text(
        'images = "rgb/*.png"\ndepth = "depth/*.png"\ndepth_unit = "mm"\n'
        'labels = "labels/*.png"\nlabel_names = "names.txt"\n'
        "camera = { fx = 520, fy = 520, cx = 319.5, cy = 239.5 }\n"
    )
    return root


def model(name, function, output="metres"):
    function.__name__ = name
    return veridical.depth_model(function, output=output)


perfect = model("perfect", lambda image: decode_room_depth(image))
