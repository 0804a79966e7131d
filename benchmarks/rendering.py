"""Times each kind of rendered scene, and checks its depth between views.

python benchmarks/rendering.py [SCENES]
"""

import argparse
import tempfile
import time
from itertools import pairwise

import cv2
import numpy as np

import veridical
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.geometry.two_view import CameraPair
from veridical.workflows.render import KINDS

OCCLUSION_THRESHOLD = 0.02
"""The relative depth difference above which a point counts as occluded in the other view."""


def compute_reprojection_error(source, target) -> np.ndarray:
    """Return the relative error of warped depth, where all four neighbours are of one object."""
    views = CameraPair.from_poses(source.camera, source.pose, target.camera, target.pose)
    matches = views.reproject_depth(source.depth, target.size)
    error = np.abs(1 / matches.warp_backward(1 / target.depth) / matches.depth - 1)
    object_ids = [
        (256 * view.instances + view.labels).astype(np.float32) for view in (source, target)
    ]
    outline = cv2.morphologyEx(object_ids[1], cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_same_object = (
        matches.warp_backward(np.where(outline, np.nan, object_ids[1]), nearest=True)
        == object_ids[0]
    )
    return error[matches.is_visible & is_same_object & (error < OCCLUSION_THRESHOLD)]


def main() -> None:
    """Print the seconds per frame of each kind, and the agreement of the views."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenes", type=int, nargs="?", default=1)
    scene_count, errors = parser.parse_args().scenes, []
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as out:
            start = time.perf_counter()
            veridical.render(out, kind, scenes=scene_count, seed=99, progress=False)
            seconds, units = time.perf_counter() - start, open_dataset(out, DataOptions()).units
            print(f"{kind:12} {seconds / len(units):.1f} s per frame", flush=True)
            for pair in pairwise(units if kind == "views" else ()):
                if pair[0].scene == pair[1].scene:
                    views = (unit.load({"depth", "pose", "labels", "instances"}) for unit in pair)
                    errors.append(compute_reprojection_error(*views))
    pooled = np.concatenate(errors)
    print(
        f"Between views: median {np.median(pooled):.4%}, {np.mean(pooled < 0.001):.2%} under 0.1%"
    )


if __name__ == "__main__":
    main()
