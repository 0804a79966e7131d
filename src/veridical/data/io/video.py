"""Sample frames from a video at a fixed interval."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from veridical.core.arrays import Image
from veridical.core.errors import InputError, Skip
from veridical.data.options import DataOptions
from veridical.data.sample import Dataset, Source, Unit

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})
MAX_FRAMES = 1_000_000


def read_video(path: Path, options: DataOptions) -> Dataset:
    """Return a video's sampled frames. Nearby frames are correlated, so each segment is a scene."""
    with _open_capture(path) as capture:
        fps = capture.get(cv2.CAP_PROP_FPS)
        frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        if frame_count <= 0:  # Screen and browser recordings often have no frame count.
            frame_count = sum(1 for _ in iter(capture.grab, False))
    if not (fps > 0 and frame_count):
        raise InputError(f"{path} is corrupt, or not a video")
    step = max(1.0, options.interval_seconds * fps)
    if frame_count / step > MAX_FRAMES:
        raise InputError(
            f"{path} yields over {MAX_FRAMES:,} frames: increase data.interval_seconds"
        )
    return Dataset(
        tuple(
            Unit(
                f"frame {frame}",
                Source(path, _read_frame, {"frame": frame}),
                scene=f"stretch {int(frame / fps / options.scene_seconds)}",
            )
            for frame in (np.arange(0, frame_count - 0.5, step) + 0.5).astype(int).tolist()
        )
    )


def _read_frame(path: Path, frame: int) -> Image:
    with _open_capture(path) as capture:
        capture.set(cv2.CAP_PROP_POS_FRAMES, frame)
        is_decoded, pixels = capture.read()
    if not is_decoded:
        raise Skip("cannot be decoded")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)


@contextmanager
def _open_capture(path: Path) -> Iterator[cv2.VideoCapture]:
    # An absolute path cannot be parsed as an FFmpeg protocol URL.
    capture = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        yield capture
    finally:
        capture.release()
