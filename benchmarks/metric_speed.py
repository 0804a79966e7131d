"""Times each metric of Geometric Collapse on one core, also relative to one Gaussian blur.

    python benchmarks/metric_speed.py [WIDTH]

The frame is the built-in motorcycle, at 4:3.
"""

import argparse
import timeit

import cv2
import numpy as np

from veridical.core.arrays import normalize_min_max
from veridical.data.builtin import read_sample
from veridical.data.options import DataOptions
from veridical.geometry.projection import make_rigid_transform
from veridical.geometry.two_view import CameraPair
from veridical.metrics import (
    consistency,
    edge_adoption,
    edge_support,
    ground_plane,
    illusion,
    long_tail,
    segments,
    structure,
    surfaces,
)
from veridical.probes.scrambled.stimulus import ScramblingOptions
from veridical.repairs import guard


def main() -> None:
    """Print the best of five timings of each metric."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("width", type=int, nargs="?", default=640)
    width = parser.parse_args().width
    cv2.setNumThreads(1)
    sample = read_sample(None, DataOptions()).units[0].load({"depth"})
    sample = sample.resize((width * 3 // 4, width))
    image, ground_truth, stimuli = (
        sample.image,
        sample.depth,
        ScramblingOptions().get_stimuli(sample),
    )
    depth = cv2.GaussianBlur(np.nan_to_num(ground_truth, nan=3), (0, 0), 2)
    relief, edges = normalize_min_max(1 / depth), ScramblingOptions().detect_edges(sample)
    normals, labels = surfaces.compute_relief_normals(relief), np.floor(8 * relief)
    camera_pair = CameraPair(
        sample.camera, sample.camera, make_rigid_transform(translation=[0.1, 0, 0])
    )

    def reproject():
        return camera_pair.reproject_depth(depth, sample.size)

    functions = {
        "one blur": lambda: cv2.GaussianBlur(depth, (0, 0), 2),
        "adoption": lambda: edge_adoption.compute_adoption_rate(
            relief, edge_adoption.Strokes.from_mask(stimuli.strokes), 30
        ),
        "G-score": lambda: edge_support.find_geometric_support(ground_truth),
        "P-score": lambda: edge_support.find_photometric_support(image),
        "O-score": lambda: edge_support.check_junction_order(edges, ground_truth),
        "Edge F1": lambda: structure.compute_edge_f1(
            *map(structure.detect_depth_edges, (depth, ground_truth))
        ),
        "SSIM": lambda: structure.compute_ssim(depth, ground_truth),
        "angle of normals": lambda: surfaces.compute_mean_angle(
            surfaces.compute_relief_normals(relief), normals
        ),
        "normal variance": lambda: surfaces.compute_normal_variance(
            surfaces.compute_relief_normals(relief)
        ),
        "planarity": lambda: surfaces.compute_planarity_error(relief),
        "folded surface": lambda: surfaces.compute_folded_fraction(relief),
        "ground": lambda: ground_plane.compute_fragmentation(
            ground_plane.find_ground(relief).navigable
        ),
        "photometric error": lambda: consistency.compute_photometric_error(
            reproject(), image, image
        ),
        "depth consistency": lambda: consistency.compute_depth_inconsistency(reproject(), depth),
        "reflection": lambda: long_tail.compute_reflection_score(image, edges, ground_truth),
        "shadow": lambda: long_tail.compute_shadow_score(image, ground_truth),
        "glass": lambda: long_tail.compute_glass_score(image, ground_truth),
        "motion blur": lambda: long_tail.compute_motion_blur_score(image, edges),
        "boundary IoU": lambda: segments.compute_boundary_iou(labels, labels),
        "illusion score": lambda: illusion.compute_illusion_score(
            1 / depth, depth, depth * (1 + stimuli.mask)
        ),
        "guard, clean image": lambda: guard.guard(image),
        "guard, false edges": lambda: guard.guard(stimuli.scrambled),
    }
    seconds = {
        name: min(timeit.repeat(call, number=1, repeat=5)) for name, call in functions.items()
    }
    for name, duration in seconds.items():
        print(f"{name:20} {1000 * duration:7.1f} ms {duration / seconds['one blur']:7.1f} blurs")


if __name__ == "__main__":
    main()
