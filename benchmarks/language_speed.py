"""Times an uncached `views` audit against a plain fp32 `generate` loop on the same questions.

    python benchmarks/language_speed.py --data SCENES --tracks 4
    python benchmarks/language_speed.py --tracks 1 --tiling

Both sides use the same image settings, and loading is not timed. The audit's time also
includes the hidden states, the statistics and the report.
"""

import argparse
import os
import tempfile
import time
from typing import Any

import PIL.Image
from common import run_in_subprocess

import veridical
from veridical.engine.predictor import Predictor
from veridical.metrics.parsing.responses import parse_distance
from veridical.models.registry import open_model


def time_audit(arguments: argparse.Namespace, out: str) -> dict[str, Any]:
    """Time an audit, and record each distinct request with its response."""
    load, run, load_times, exchanges = Predictor.load, Predictor.run, [], {}

    def timed_load(predictor: Predictor) -> object:
        batcher = load(predictor)
        load_times.append(time.perf_counter())
        return batcher

    def recorded_run(predictor: Predictor, requests: Any) -> list[Any]:
        responses = run(predictor, requests)
        for request, response in zip(requests, responses, strict=True):
            exchanges[request.frame.image.tobytes()] = request, response.text
        return responses

    Predictor.load, Predictor.run = timed_load, recorded_run
    options = {"model.tiling": arguments.tiling, "views.changed_views": 0}
    kwargs = {"probes": "views", "limit": arguments.tracks, "out": out, "progress": False}
    veridical.audit(arguments.model, arguments.data, options=options, **kwargs)
    return {"seconds": time.perf_counter() - min(load_times), "exchanges": list(exchanges.values())}


def time_plain_loop(arguments: argparse.Namespace, requests: list[Any]) -> dict[str, Any]:
    """Time the same requests one at a time, with the model card's code."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    directory = open_model(arguments.model).directory
    processor = AutoProcessor.from_pretrained(directory, do_image_splitting=arguments.tiling)
    model = AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32)
    responses, start = [], time.perf_counter()
    for request in requests:
        content = [{"type": "image"}, {"type": "text", "text": request.prompt}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        image = PIL.Image.fromarray(request.frame.image)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=256)[0]
        new_tokens = tokens[inputs["input_ids"].shape[1] :]
        responses.append(processor.decode(new_tokens, skip_special_tokens=True).strip())
    return {"seconds": time.perf_counter() - start, "responses": responses}


def main() -> None:
    """Print both times, and the number of matching responses."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--data", default="sample")
    parser.add_argument("--tracks", type=int, default=8)
    parser.add_argument("--tiling", action="store_true")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["VERIDICAL_CACHE"] = f"{temp_directory}/cache"
        audit = run_in_subprocess(time_audit, arguments, f"{temp_directory}/run")
    requests, responses = zip(*audit["exchanges"], strict=True)
    plain = run_in_subprocess(time_plain_loop, arguments, requests)
    pairs = list(zip(responses, plain["responses"], strict=True))
    same_text_count = sum(first == second for first, second in pairs)
    same_distance_count = sum(
        str(parse_distance(first)) == str(parse_distance(second)) for first, second in pairs
    )
    print(
        f"{len(requests)} questions: audit {audit['seconds']:.1f} s, "
        f"plain loop {plain['seconds']:.1f} s, {plain['seconds'] / audit['seconds']:.2f}x; "
        f"the same text in {same_text_count}, and the same distance in {same_distance_count}"
    )


if __name__ == "__main__":
    main()
