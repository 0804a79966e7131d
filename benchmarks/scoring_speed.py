"""Scores saved predictions with Veridical and with plumbline-bench, and compares values and time.

    pip install --no-deps plumbline-bench     # a peer, not one of the project's dependencies
    python benchmarks/scoring_speed.py --frames 300 3000
    python benchmarks/scoring_speed.py --data DATA --predictions DIR

Veridical's time is a whole audit, from opening the data to the finished report. It also decodes
each image, and adds boundary F1 and intervals. The peer's is a bare loop that reads two files,
aligns in disparity and calls its eight metric functions. Each runs in a separate process, and
imports are not timed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from common import get_peak_gigabytes, run_in_subprocess

import veridical
from veridical.data.builtin import get_builtin_image, read_sample
from veridical.data.options import DataOptions
from veridical.probes.accuracy.probe import Accuracy

METRICS = ("abs_rel", "sq_rel", "rmse", "rmse_log", "silog", "delta1", "delta2", "delta3")
DISTINCT_FRAME_COUNT = 50
DEPTH_RANGE = (0.001, 10)


def write_data(root: Path, frame_count: int) -> None:
    """Write 640x480 frames from the Middlebury motorcycle, with a noisy prediction for each."""
    rng = np.random.default_rng(0)
    depth = read_sample(None, DataOptions()).units[0].load({"depth"}).depth
    image = get_builtin_image("motorcycle").load().image
    for directory in ("rgb", "depth", "saved"):
        (root / directory).mkdir(parents=True)
    for frame in range(frame_count):
        names = [f"rgb/{frame}.jpg", f"depth/{frame}.png", f"saved/{frame}.npy"]
        if frame >= DISTINCT_FRAME_COUNT:  # Hard links save disk space.
            for name in names:
                (root / name).hardlink_to(
                    (root / name).with_stem(str(frame % DISTINCT_FRAME_COUNT))
                )
            continue
        top, left = rng.integers(20), rng.integers(100)
        window = slice(top, top + 480), slice(left, left + 640)
        ground_truth = depth[window]
        error = cv2.resize(rng.lognormal(0, 0.15, (12, 16)), (640, 480))
        PIL.Image.fromarray(image[window]).save(root / names[0], quality=90 + frame % 9)
        PIL.Image.fromarray(np.nan_to_num(ground_truth * 1000).astype(np.uint16)).save(
            root / names[1]
        )
        np.save(
            root / names[2],
            (30 * error / np.nan_to_num(ground_truth, nan=3) + 2).astype(np.float32),
        )
    manifest = 'images = "rgb/*.jpg"\ndepth = "depth/*.png"\ndepth_unit = "mm"\n'
    (root / "dataset.toml").write_text(manifest)


def time_veridical(data: Path, predictions: Path) -> dict[str, float]:
    """Audit the predictions."""
    audit, options = (
        veridical.audit,
        {"accuracy.max_depth": DEPTH_RANGE[1], "accuracy.floor": "cap"},
    )
    options["accuracy.range_applies"] = "both"

    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        options |= {"model.output": "disparity"}
        run = audit(f"saved:{predictions}", data, probes=[Accuracy()], options=options, out=out)
        seconds = time.perf_counter() - start
        metrics = dict(zip(run.findings["name"], run.findings["value"], strict=True))
    return metrics | {"seconds": seconds, "gigabytes": get_peak_gigabytes()}


def time_plumbline(data: Path, predictions: Path) -> dict[str, float]:
    """Score the predictions with the peer's functions."""
    from plumbline.metrics import alignment, depth

    start, rows = time.perf_counter(), []
    for file in sorted(predictions.glob("*.npy")):
        ground_truth = np.asarray(PIL.Image.open(data / "depth" / f"{file.stem}.png")) / 1000
        valid = (ground_truth > DEPTH_RANGE[0]) & (ground_truth < DEPTH_RANGE[1])
        as_depth = 1 / np.maximum(np.load(file), 1e-6)
        aligned = alignment.align_depth(as_depth, ground_truth, valid, mode="scale_shift").clip(
            *DEPTH_RANGE
        )
        scores = [getattr(depth, name)(aligned, ground_truth, valid) for name in METRICS[:5]]
        deltas = [
            depth.delta_threshold(aligned, ground_truth, valid, threshold=1.25**n)
            for n in (1, 2, 3)
        ]
        rows.append(scores + deltas)
    return dict(zip(METRICS, np.mean(rows, axis=0), strict=True)) | {
        "seconds": time.perf_counter() - start
    }


def print_comparison(label: str, data: Path, predictions: Path) -> None:
    """Print both times, Veridical's memory, and the largest difference in any metric."""
    audit, peer = (
        run_in_subprocess(function, data, predictions)
        for function in (time_veridical, time_plumbline)
    )
    difference = max(abs(audit[name] - peer[name]) for name in METRICS)
    print(
        f"{label}: Veridical {audit['seconds']:.1f} s, plumbline-bench {peer['seconds']:.1f} s, "
        f"{peer['seconds'] / audit['seconds']:.2f}x; peak {audit['gigabytes']:.2f} GB; "
        f"metrics differ by at most {difference:.1e}",
        flush=True,
    )


def main() -> None:
    """Run on synthetic frames of each count, or on the given ones."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, nargs="+", default=[654])
    parser.add_argument(
        "--data", type=Path, help="a dataset.toml's directory, with depth/*.png in mm"
    )
    parser.add_argument("--predictions", type=Path, help="a directory of disparities as .npy")
    arguments = parser.parse_args()
    if arguments.data:
        print_comparison(str(arguments.data), arguments.data, arguments.predictions)
        return
    for frame_count in arguments.frames:
        with tempfile.TemporaryDirectory() as temp_directory:
            write_data(Path(temp_directory), frame_count)
            print_comparison(
                f"{frame_count} frames", Path(temp_directory), Path(temp_directory, "saved")
            )


if __name__ == "__main__":
    main()
