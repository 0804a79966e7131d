"""Times an uncached audit against peers that make the same passes, and against the hardware.

    python benchmarks/audit_speed.py                          # dpt-large, 60 images
    python benchmarks/audit_speed.py --data IMAGES --peer-passes 24
    python benchmarks/audit_speed.py --random-weights --photos 2000   # a GPU, with no download

The audit's time runs from its first unit to its finished report, and includes decoding, stimuli,
scoring, the cache, statistics and examples. A peer's includes only preprocessing, the pass and
post-processing. Each runs in a separate process, and loading is not timed. The second peer is
timed if it is installed: pip install --no-deps depth-estimation.
"""

import argparse
import json
import math
import os
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import PIL.Image
from common import get_peak_gigabytes, run_in_subprocess, write_images

import veridical
from veridical.core.model_types import Backend
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.data.selection import select_units
from veridical.engine.predictor import Predictor
from veridical.models.registry import open_model
from veridical.probes.scrambled.collapse import Collapse
from veridical.stimuli.edges import REFERENCE_PIXELS


def write_random_dpt_large(directory: Path) -> None:
    """Save DPT-Large's architecture with random weights, which are as slow as the real ones."""
    import torch
    from transformers import DPTConfig, DPTForDepthEstimation

    torch.manual_seed(0)
    config = DPTConfig(
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=24,
        num_attention_heads=16,
        backbone_out_indices=[5, 11, 17, 23],
        neck_hidden_sizes=[256, 512, 1024, 1024],
    )
    DPTForDepthEstimation(config).save_pretrained(directory)
    processor = {"image_processor_type": "DPTImageProcessor", "size": 384, "resample": 2}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))


def time_audit(arguments: argparse.Namespace, out: Path) -> dict[str, float]:
    """Time an audit from the moment that the model has loaded."""
    load, start = Predictor.load, time.perf_counter()
    load_times = []

    def timed_load(predictor: Predictor) -> object:
        batcher = load(predictor)
        load_times.append(time.perf_counter())
        return batcher

    Predictor.load = timed_load
    kwargs = {"limit": arguments.image_count, "device": arguments.device, "progress": False}
    kwargs["options"] = {"model.compile": True} if arguments.compile else {}
    run = veridical.audit(arguments.model, arguments.data, probes="collapse", out=out, **kwargs)
    end, model = time.perf_counter(), run.record.models[0]
    load_time = min(load_times, default=start)
    return {
        "seconds": end - load_time,
        "loading": load_time - start,
        "passes": model.passes.made,
        "gigabytes": get_peak_gigabytes(),
        "runtime_info": model.facts,
    }


def time_peer(arguments: argparse.Namespace, name: str, device: str) -> float:
    """Return a peer's seconds per pass on the audit's first images, called as in its README."""
    import transformers

    images = []
    dataset = open_dataset(arguments.data, DataOptions())
    for _, unit in select_units(dataset, DataOptions(), math.ceil(arguments.peer_passes / 3)):
        sample = unit.load().resize_to_area(REFERENCE_PIXELS)
        stimuli = Collapse().get_stimuli(sample)
        images += map(PIL.Image.fromarray, (sample.image, stimuli.noisy, stimuli.scrambled))

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == "transformers":
        directory = str(open_model(arguments.model).directory)
        predict = transformers.pipeline("depth-estimation", directory, device=device)
    else:
        import depth_estimation

        pipeline = depth_estimation.pipeline(model="midas-dpt-large", device=device)
        predict = partial(pipeline, colorize=False)
    predict(images[0])
    start = time.perf_counter()
    for image in images:
        predict(image)
    return (time.perf_counter() - start) / len(images)


def measure_hardware_limit(model: str, backend: Backend) -> tuple[float, float]:
    """Return the FLOPs of one pass, and the peak matrix multiplication rate in FLOP/s."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForDepthEstimation

    from veridical.models.runtime.devices import list_matching_gpus
    from veridical.models.standalone.depth_loaders import DTYPES

    config = AutoConfig.from_pretrained(open_model(model).directory)
    with torch.device("meta"):
        network = AutoModelForDepthEstimation.from_config(config, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            network(torch.empty(1, 3, config.image_size, config.image_size))

    rates, dtype = [], DTYPES[backend.precision]
    for side in (1024, 2048, 4096) if backend.device == "cpu" else (8192,):
        left, right = torch.randn(2, side, side, device=backend.device).to(dtype)
        for _ in range(5):
            start = time.perf_counter()
            (left @ right)[0, 0].item()
            rates.append(2 * side**3 / (time.perf_counter() - start))
    device_count = len(list_matching_gpus()) if backend.device == "cuda" else 1
    return counter.get_total_flops(), device_count * max(rates)


def main() -> None:
    """Print the audit's time per pass, and its ratio to each baseline."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="dpt-large")
    parser.add_argument("--random-weights", action="store_true", help="of DPT-Large's shape")
    parser.add_argument("--data", help="by default, crops of the built-in images")
    parser.add_argument("--photos", dest="image_count", type=int, default=60)
    parser.add_argument("--peer-passes", type=int, default=24)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        os.environ["VERIDICAL_CACHE"] = str(temp_directory / "cache")
        if arguments.data is None:
            write_images(temp_directory / "images", arguments.image_count)
            arguments.data = temp_directory / "images"
        if arguments.random_weights:
            run_in_subprocess(write_random_dpt_large, temp_directory / "model")
            arguments.model = temp_directory / "model"

        timing = run_in_subprocess(time_audit, arguments, temp_directory / "run")
        runtime_info, seconds_per_pass = (
            timing["runtime_info"],
            timing["seconds"] / timing["passes"],
        )
        print(backend := runtime_info.choice.backend)
        busy_seconds = runtime_info.cost.seconds_per_image
        print(
            f"Audit: {timing['passes']} passes in {timing['seconds']:.1f} s, "
            f"{1000 * seconds_per_pass:.1f} ms each or {1 / seconds_per_pass:.2f} per second; "
            f"model busy {1000 * busy_seconds:.1f} ms; peak {timing['gigabytes']:.2f} GB; "
            f"loading and validation {timing['loading']:.1f} s",
            flush=True,
        )
        cached = run_in_subprocess(time_audit, arguments, temp_directory / "cached")["seconds"]
        print(f"Fully cached: {cached:.1f} s, {cached / timing['seconds']:.1%} of that")
        flop_count, peak_flops = run_in_subprocess(measure_hardware_limit, arguments.model, backend)
        min_seconds = flop_count / peak_flops
        print(
            f"Limit: {flop_count / 1e9:.0f} GFLOP at {peak_flops / 1e9:.0f} GFLOP/s is "
            f"{1000 * min_seconds:.1f} ms; the audit takes {seconds_per_pass / min_seconds:.2f}x"
        )
        peers = ["transformers"]
        if arguments.model == "dpt-large" and find_spec("depth_estimation"):
            peers.append("depth-estimation")
        for name in peers:
            seconds = run_in_subprocess(time_peer, arguments, name, backend.device)
            ratio = seconds / seconds_per_pass
            print(f"{name}: {1000 * seconds:.1f} ms per pass, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
