"""Datasets and their readers, and the stable interface for adding one."""

from veridical.data.io.annotations import read_depth, read_ids, read_mask, read_pose
from veridical.data.io.images import read_image
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, RelatedFrames, Sample, Source, Unit

__all__ = [
    "DataOptions", "Dataset", "RelatedFrames", "Sample", "Source", "Unit", "read_depth", "read_ids",
    "read_image", "read_mask", "read_pose",
]  # fmt: skip
