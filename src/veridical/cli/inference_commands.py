"""The `predict`, `measure` and `study` commands."""

import shlex
import sys
import time
import webbrowser
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from veridical.cli.arguments import Device, Limit, OutputRunPath, Precision, Settings, parse_options
from veridical.core.plugins import import_extra

ModelArgument = Annotated[str, Argument(metavar="MODEL", help="A depth model, as for audit.")]

study = typer.Typer(help="Run a human study of ordinal depth, and compare it with models.")


def predict(
    model: ModelArgument,
    images: Annotated[str, Argument(metavar="IMAGES", help="An image, a video or a directory.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new directory, or one to resume.")],
    mask: Annotated[
        Path | None,
        Option(metavar="PATH", help="A mirror and glass mask, or a directory of one per image."),
    ] = None,
    settings: Settings = None,
    limit: Limit = None,
    precision: Precision = "auto",
    device: Device = "auto",
    resume: Annotated[
        bool, Option("--resume", help="Resume with your own model code, if it is unchanged.")
    ] = False,
) -> None:
    """Write depth, normals, uncertainty, point clouds and a novel view."""
    from veridical.report.formatting import format_count
    from veridical.report.terminal import print_line
    from veridical.workflows.inference.predict import INDEX_FILE_NAME
    from veridical.workflows.inference.predict import predict as predict_images
    from veridical.workflows.inference.session import FOCAL_SOURCES

    index = predict_images(
        model,
        images,
        out,
        mask=mask,
        options=parse_options(settings),
        limit=limit,
        precision=precision,
        device=device,
        resume=resume,
    )
    for name, reason in index["left_out"].items():
        print_line(f"Skipped {name}: {reason}", "yellow")
    for name, entry in index["photos"].items():
        if warning := entry.get("mask_note"):
            print_line(f"{name}: {warning}.", "yellow")
    if depth_range := index["assumed_depth_range"]:
        print_line(
            "This model predicts relative depth. The ratio of maximum to minimum depth is assumed "
            f"to be {depth_range:g}: set predict.depth_range to change it."
        )
    focal_sources = Counter(entry["focal_from"] for entry in index["photos"].values())
    for focal_source, image_count in focal_sources.items():
        print_line(
            f"Focal length of {format_count(image_count, 'image')}: {FOCAL_SOURCES[focal_source]}."
        )
    print_line(f"Wrote {out}. {INDEX_FILE_NAME} lists each image's depth unit and camera.")


def measure(
    model: ModelArgument,
    run: Annotated[
        Path | None,
        Option("--run", metavar="RUN", help="The model's measuring run. By default, from runs/."),
    ] = None,
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="By default, any free port.")
    ] = 0,
    browser: Annotated[bool, Option(help="Open the page, when run from a terminal.")] = True,
    settings: Settings = None,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Serve a local page that measures the distance between two points in an image."""
    import_extra("flask", extra="measure")
    from veridical.workflows.measure.server import serve_page

    options = parse_options(settings)
    with (
        serve_page(
            model, port=port, run=run, options=options, precision=precision, device=device
        ) as url,
        suppress(KeyboardInterrupt),
    ):
        print(f"Measure at {url} (Ctrl+C to stop)", flush=True)
        if browser and sys.stdout.isatty():
            webbrowser.open(url)
        while True:
            time.sleep(3600)


@study.command()
def build(
    out: Annotated[Path, Option(metavar="DIR", help="A new directory.")],
    pairs: Annotated[
        str, Argument(metavar="[PAIRS]", help="A file of pairs, or a dataset with pairs.")
    ] = "sample",
    trials: Annotated[int, Option(metavar="N", help="Maximum trials per participant.")] = 80,
    credits: Annotated[
        Path | None, Option(metavar="FILE", help="Image credits, one per line.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Write a static, anonymous study page that contains no ground truth."""
    from veridical.workflows.study.build import build_study

    options = parse_options(settings)
    pair_count = build_study(out, pairs, trials=trials, credits=credits, options=options)
    flags = "".join(f" --set {shlex.quote(setting)}" for setting in settings or ())
    if pairs != "sample":
        flags += f" --data {shlex.quote(pairs)}"
    print(f"Wrote a study of {pair_count:,} pairs. Open {out / 'index.html'}, or host {out}.")
    print(f"The analysis also needs: veridical audit MODEL --probe pairs{flags}")


@study.command()
def analyze(
    answers: Annotated[
        Path, Argument(metavar="ANSWERS", help="A response file, or a directory of them.")
    ],
    run: Annotated[Path, Option("--run", metavar="RUN", help="A pairs run on the study's pairs.")],
    out: OutputRunPath = None,
) -> None:
    """Score participants' responses against a run's models, and write a report."""
    from veridical.report.terminal import print_run
    from veridical.workflows.study.analysis import analyze_study

    print_run(analyze_study(answers, run, out))
