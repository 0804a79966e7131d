"""Shared benchmark helpers: synthetic data, a trivial model and isolated processes."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import psutil

import veridical
from veridical.data.builtin import BUILTIN_IMAGES, get_builtin_image
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset


@veridical.depth_model(output="disparity")
def predict_trivial(image: np.ndarray) -> np.ndarray:
    """Return a vertical disparity ramp plus the green channel."""
    ramp = np.linspace(0, 2000, len(image), dtype=np.float32)[:, None]
    return cv2.extractChannel(image, 1) + ramp


def write_images(directory: Path, count: int) -> None:
    """Write `count` distinct 640x480 crops of the built-in images."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    images = [PIL.Image.fromarray(get_builtin_image(name).load().image) for name in BUILTIN_IMAGES]
    for index in range(count):
        image = images[index % len(images)]
        top_left, bottom_right = rng.uniform(0, 0.12, 2), rng.uniform(0.88, 1, 2)
        box = (*(top_left * image.size), *(bottom_right * image.size))
        image.resize((640, 480), box=box).save(directory / f"{index}.jpg", quality=95)


def write_frames(root: Path, count: int, size: tuple[int, int] = (480, 640)) -> Path:
    """Write `count` distinct posed frames with depth and labels, from the built-in rooms."""
    dataset, layers = open_dataset("sample", DataOptions()), ["depth", "labels", "pose"]
    units = [unit for unit in dataset.units if unit.rendered and unit.has("labels")][:count]
    rooms = [unit.load(layers).resize(size) for unit in units[:: 1 + len(units) // 12]]
    for directory in ("rgb", "depth", "labels", "poses"):
        (root / directory).mkdir(parents=True)
    rng, scenes = np.random.default_rng(0), ["frame,scene"]
    for index in range(count):
        # Two frames make a scene, so that each scene has a posed pair.
        room, first_index = rooms[index // 2 % len(rooms)], 2 * (index // 2 % len(rooms))
        image = cv2.transform(room.image, np.diag(rng.uniform(0.8, 1.1, 3)))
        cv2.imwrite(str(root / f"rgb/{index}.jpg"), image[..., ::-1])
        depth, labels = (root / f"{layer}/{index}.png" for layer in ("depth", "labels"))
        if index == first_index:
            cv2.imwrite(str(depth), np.nan_to_num(1000 * room.depth).astype(np.uint16))
            cv2.imwrite(str(labels), room.labels.astype(np.uint8))
        else:  # Hard links save disk space.
            for file in (depth, labels):
                file.hardlink_to(file.with_stem(str(first_index)))
        pose = np.eye(4)
        pose[0, 3] = 0.02 * (index % 2)
        np.savetxt(root / f"poses/{index}.txt", pose)
        scenes.append(f"{index},{index // 2}")
    (root / "scenes.csv").write_text("\n".join(scenes))
    (root / "names.txt").write_text("\n".join(dataset.label_names))
    focal, center = 0.85 * size[1], (np.array(size) - 1) / 2
    (root / "dataset.toml").write_text(
        'images = "rgb/*.jpg"\ndepth = "depth/*.png"\ndepth_unit = "mm"\nposes = "poses/*.txt"\n'
        'labels = "labels/*.png"\nlabel_names = "names.txt"\nscenes = "scenes.csv"\n'
        f"camera = {{ fx = {focal}, fy = {focal}, cx = {center[1]}, cy = {center[0]} }}\n"
    )
    return root


def get_peak_gigabytes() -> float:
    """Return this process's peak resident memory."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    if sys.platform == "linux":  # `getrusage` would count the parent's memory before the fork.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def run_in_subprocess(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function` in a new interpreter, and return its result."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
