"""Differences between two segmentations ("Geometric Collapse", appendix B.7).

A segmentation is a label map in which 0 is the background.
"""

from collections.abc import Iterable

import numpy as np

from veridical.core.arrays import Map, Mask, Size
from veridical.metrics.edge_support import compute_fraction


def merge_masks(masks: Iterable[Mask], size: Size) -> Map:
    """Return a label map with one label per combination of `masks`, preserving every boundary."""
    labels, next_label = np.zeros(size, np.int32), 1
    for mask in masks:
        old_labels, inverse = np.unique(labels[mask], return_inverse=True)
        labels[mask] = next_label + inverse
        next_label += len(old_labels)
    return labels.astype(np.float32)


def find_label_boundaries(labels: Map) -> Mask:
    """Return the pixels whose label differs from that of the right or lower neighbour."""
    right = np.diff(labels, axis=1, append=labels[:, -1:]) != 0
    return np.asarray(right | (np.diff(labels, axis=0, append=labels[-1:]) != 0))


def compute_pixel_deviation(labels: Map, clean: Map) -> float:
    """Compute the fraction of pixels that are foreground in exactly one map (equation 9)."""
    return float(np.mean((labels != 0) != (clean != 0)))


def compute_boundary_iou(labels: Map, clean: Map) -> float:
    """Compute the IoU of the label boundaries, or NaN if there are none (equation 10)."""
    first, second = find_label_boundaries(labels), find_label_boundaries(clean)
    return compute_fraction(first & second, first | second)
