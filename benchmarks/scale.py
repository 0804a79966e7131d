"""Times everything except inference, using a trivial model.

    python benchmarks/scale.py probes --frames 60     # each probe, at 640x480
    python benchmarks/scale.py probes --frames 4 --size 6048x4032     # 24 MP, as in ETH3D
    python benchmarks/scale.py frames --counts 1500 15000             # memory as the data grows
    python benchmarks/scale.py commands               # each command, in a shell and in Python
    python benchmarks/scale.py readers DATA ...       # opening and reading, also of synthetic data

Each measurement runs in a separate process. Only `commands` includes Python's start-up time.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from common import get_peak_gigabytes, predict_trivial, run_in_subprocess, write_frames

import veridical
from veridical.core import plugins
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.sample import MAP_LAYERS
from veridical.data.selection import select_units
from veridical.engine import runner

LARGE_SIZE = (4032, 6048)


@veridical.depth_model(output="metres")
def predict_metres(image: np.ndarray) -> np.ndarray:
    """Convert the trivial disparity to metres."""
    return 4000 / (predict_trivial(image) + 800)


@veridical.depth_model(output="segments")
def predict_segments(image: np.ndarray) -> np.ndarray:
    """Quantise the green channel into four segments."""
    return image[..., 1] // 64


@veridical.vision_language_model
def predict_distance(image: np.ndarray, prompt: str) -> str:
    """Derive a distance from the first pixel."""
    return f"{1 + image[0, 0, 0] / 100} m"


MODELS = {
    "focal": predict_metres,
    "measuring": predict_metres,
    "segmentation": predict_segments,
    "views": predict_distance,
}


def time_audit(data: str, probes: Sequence[str]) -> dict[str, Any]:
    """Time an audit, from opening the data to writing the report."""
    audit, render_examples, end_times = veridical.audit, runner._Runner._render_examples, []

    def timed_render(*arguments: Any) -> None:
        end_times.extend([time.perf_counter(), time.process_time()])
        render_examples(*arguments)

    runner._Runner._render_examples = timed_render
    with tempfile.TemporaryDirectory() as out:
        start, cpu_start = time.perf_counter(), time.process_time()
        run = audit(
            MODELS.get(probes[0], predict_trivial), data, probes=probes, out=out, progress=False
        )
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        passes = run.record.models[0].passes.made
        return {
            "units": run.record.data.chosen,
            "passes": passes,
            "seconds": seconds,
            "of which reporting": start + seconds - end_times[0],
            "CPU ms per pass": 1000 * cpu_seconds / max(passes, 1),
            "cores busy": (end_times[1] - cpu_start) / (end_times[0] - start),
            "peak GB": get_peak_gigabytes(),
            "report MB": run.report.stat().st_size / 1e6,
        }


def time_probes(arguments: argparse.Namespace, temp_directory: Path) -> dict[str, Any]:
    """Time each probe alone."""
    size = tuple(map(int, arguments.size.split("x")))[::-1]
    data = arguments.data or str(write_frames(temp_directory / "data", arguments.frames, size))
    results = {}
    for name in arguments.only or plugins.list_entry_points("probes"):
        source = "sample" if name == "illusions" else data
        if name == "views":
            veridical.render(source := temp_directory / "views", "views", scenes=2, size="320x240")
        results[name] = run_in_subprocess(time_audit, str(source), [name])
    return results


def time_frame_counts(arguments: argparse.Namespace, temp_directory: Path) -> dict[str, Any]:
    """Time the default suite on each number of frames."""
    return {
        str(count): run_in_subprocess(
            time_audit, str(write_frames(temp_directory / str(count), count)), arguments.only
        )
        for count in arguments.counts
    }


def time_command(arguments: Sequence[str]) -> dict[str, Any]:
    """Time a command after importing the package."""
    from veridical.cli import main

    for name in veridical.__all__:
        getattr(veridical, name)
    with Path(os.devnull).open("w") as sys.stdout, Path(os.devnull).open("w") as sys.stderr:
        start = time.perf_counter()
        exit_code = main(arguments)
    if exit_code:
        raise SystemExit(f"{arguments} failed")
    return {"from Python": time.perf_counter() - start, "peak GB": get_peak_gigabytes()}


def time_commands(arguments: argparse.Namespace, temp_directory: Path) -> dict[str, Any]:
    """Time each command that needs no download, in a subprocess and then in-process."""
    model = f"{Path(__file__).with_name('common.py')}:predict_trivial"
    write_frames(temp_directory / "data", arguments.frames)
    write_frames(temp_directory / "large", 2, LARGE_SIZE)
    lines = [
        "--help",
        "list probes",
        "cache",
        "audit MODEL --out OUT/sample",
        "audit MODEL --data data --out OUT/run",
        "audit MODEL --data data --dry-run",
        "audit MODEL --data data --until 20% --out OUT/until",
        "audit MODEL --data data --cluster local --out OUT/cluster",
        "audit MODEL --data large --out OUT/large",
        "report OUT/run",
        "explain OUT/run",
        "compare OUT/run OUT/cluster",
        "stimuli --data data --probe collapse --out OUT/stimuli",
        "predict MODEL data --limit 8 --out OUT/depth",
        "predict MODEL large --out OUT/large-depth",
        "render OUT/views --kind views --scenes 1 --size 320x240",
        "tracks OUT/views --out OUT/tracks.jsonl",
        "study build --out OUT/study",
    ]
    os.chdir(temp_directory)
    results = {}
    for line in lines:
        shell_arguments, python_arguments = (
            shlex.split(line.replace("MODEL", shlex.quote(model)).replace("OUT", out))
            for out in ("shell", "python")
        )
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "veridical", *shell_arguments], check=True, capture_output=True
        )
        results[line] = {"shell": time.perf_counter() - start} | run_in_subprocess(
            time_command, python_arguments
        )
    return results


def time_reader(data: str) -> dict[str, Any]:
    """Time opening `data`, and reading every layer of up to 8 units."""
    start = time.perf_counter()
    dataset = open_dataset(data, DataOptions())
    open_time, megapixels = time.perf_counter(), []
    for _, unit in select_units(dataset, DataOptions(), 8):
        megapixels.append(np.prod(unit.load([*MAP_LAYERS, "pose"]).size) / 1e6)
    return {
        "units": len(dataset.units),
        "megapixels": np.mean(megapixels),
        "opening, s": open_time - start,
        "ms per unit": 1000 * (time.perf_counter() - open_time) / len(megapixels),
        "peak GB": get_peak_gigabytes(),
    }


def time_readers(arguments: argparse.Namespace, temp_directory: Path) -> dict[str, Any]:
    """Time the readers on the given data, and on synthetic data with many or large frames."""
    large, long = (
        write_frames(temp_directory / "large", 2, LARGE_SIZE),
        write_frames(temp_directory / "long", 15_000),
    )
    eth3d = temp_directory / "eth3d/office"
    for kind in ("images", "ground_truth_depth"):
        (eth3d / kind / "dslr_images").mkdir(parents=True)
    (eth3d / "images/dslr_images/1.JPG").hardlink_to(large / "rgb/0.jpg")
    depth = cv2.imread(str(large / "depth/0.png"), cv2.IMREAD_UNCHANGED) / 1000
    depth.astype("<f4").tofile(eth3d / "ground_truth_depth/dslr_images/1.JPG")
    video = cv2.VideoWriter(
        str(temp_directory / "a.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (640, 480)
    )
    for index in range(900):
        video.write(cv2.imread(str(long / f"rgb/{index}.jpg")))
    video.release()
    synthetic = {
        "dataset.toml, long": long,
        "images, long": long / "rgb",
        "dataset.toml, large": large,
        "images, large": large / "rgb",
        "eth3d": f"eth3d:{eth3d.parent}",
        "video": temp_directory / "a.mp4",
    }
    sources = synthetic | {
        source.partition(":")[0]: source for source in ["sample", *arguments.data]
    }
    return {name: run_in_subprocess(time_reader, str(data)) for name, data in sources.items()}


def main() -> None:
    """Run one benchmark and print its table."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    subparsers = parser.add_subparsers(required=True)

    def add_benchmark(name: str, function: Callable[..., Any]) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name)
        subparser.set_defaults(measure=function)
        return subparser

    probes = add_benchmark("probes", time_probes)
    probes.add_argument("--data", help="instead of synthetic frames")
    probes.add_argument("--size", default="640x480")
    probes.add_argument("--only", nargs="+", metavar="PROBE")
    probes.add_argument("--frames", type=int, default=60)
    frames = add_benchmark("frames", time_frame_counts)
    frames.add_argument("--counts", type=int, nargs="+", default=[1500, 15_000])
    frames.add_argument("--only", nargs="+", default=["collapse", "accuracy"])
    add_benchmark("commands", time_commands).add_argument("--frames", type=int, default=60)
    add_benchmark("readers", time_readers).add_argument("data", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["VERIDICAL_CACHE"] = str(Path(temp_directory, "cache"))
        table = pd.DataFrame.from_dict(
            arguments.measure(arguments, Path(temp_directory)), orient="index"
        )
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
