"""The commands. Each imports its dependencies when it runs, so that `--help` is fast."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from veridical.cli import inference_commands
from veridical.cli.arguments import (
    Data,
    Device,
    Limit,
    OutputRunPath,
    Precision,
    Probes,
    RunPath,
    Seed,
    Settings,
    StrictGroup,
    parse_options,
)
from veridical.core.errors import InputError
from veridical.core.version import __version__

app = typer.Typer(
    cls=StrictGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

EXIT_CHECK_FAILED = 1


def _exit_on_failures(failures: Sequence[str]) -> None:
    """Print each failure, and exit with `EXIT_CHECK_FAILED` if there is any."""
    from veridical.report.terminal import print_line

    for failure in failures:
        print_line(f"Failed: {failure}", "bold red")
    if failures:
        raise typer.Exit(EXIT_CHECK_FAILED)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, Option("--version", help="Show the version.")] = False) -> None:
    """Audit machine 3D vision: where a model fails, by how much, and with what confidence."""
    if version:
        print(f"veridical {__version__}")
        raise typer.Exit


@app.command()
def audit(
    models: Annotated[
        list[str],
        Argument(
            metavar="MODEL",
            help="An alias, hub id, directory, .onnx, file.py:name, saved:DIR or openai:NAME.",
        ),
    ],
    data: Data = "sample",
    probe: Probes = None,
    settings: Settings = None,
    limit: Limit = None,
    seed: Seed = 0,
    precision: Precision = "auto",
    device: Device = "auto",
    out: OutputRunPath = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume a run of a custom model whose code is unchanged.")
    ] = False,
    fail_if: Annotated[
        list[str] | None,
        Option(
            metavar="TEST", help="Exit with 1 if, e.g., 'abs_rel>0.1', or an input is unscored."
        ),
    ] = None,
    until: Annotated[
        str | None,
        Option(metavar="WIDTH", help="Stop each probe at this precision of its headline, e.g. 5%."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only estimate the forward passes, time and disk space.")
    ] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on a Ray cluster. local starts one.")
    ] = None,
) -> None:
    """Run probes on models, and write the findings and a report."""
    from veridical.report.terminal import print_run
    from veridical.workflows import audit as api
    from veridical.workflows.check import Threshold, find_breaches
    from veridical.workflows.coverage import find_total_failures

    thresholds = [Threshold.parse(test) for test in fail_if or ()]
    if dry_run and thresholds:
        raise InputError("--dry-run measures nothing, so it cannot check --fail-if: remove one")
    keywords: dict[str, Any] = {"probes": probe, "options": parse_options(settings), "limit": limit}
    keywords |= {"seed": seed, "precision": precision, "device": device}
    if dry_run:
        from veridical.cli.output import print_forecasts

        print_forecasts(api.forecast(models, data, **keywords), until=until, cluster=cluster)
        return
    run = api.audit(models, data, **keywords, out=out, resume=resume, until=until, cluster=cluster)
    print_run(run)
    breaches = find_breaches(run, thresholds) if thresholds else []
    _exit_on_failures(breaches or find_total_failures(run))


@app.command()
def report(
    run_path: RunPath,
    format: Annotated[
        Literal["markdown", "latex", "csv"] | None,
        Option(help="Only print the tables, in this format."),
    ] = None,
    probe: Annotated[str | None, Option(metavar="NAME", help="Export only this probe.")] = None,
) -> None:
    """Regenerate a run's report, or export its tables. This needs no model, data or cache."""
    from veridical.report.html import write_report
    from veridical.report.tables import export
    from veridical.report.terminal import print_run
    from veridical.results.run import load_run

    run = load_run(run_path)
    if format or probe:
        sys.stdout.buffer.write(export(run, format or "markdown", probe=probe).encode())
    else:
        write_report(run)
        print_run(run)


@app.command()
def reproduce(
    study: Annotated[str, Argument(metavar="STUDY", help="A name from veridical list studies.")],
    data: Annotated[
        str | None,
        Option(metavar="DATA", help="The paper's dataset as NAME:PATH, or substitute data."),
    ] = None,
    model: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="One of the paper's models, or another. By default, all."),
    ] = None,
    test_data: Annotated[
        str | None,
        Option(metavar="DATA", help="The test data of a tuning study on substitute data."),
    ] = None,
    settings: Settings = None,
    limit: Limit = None,
    precision: Precision = "auto",
    device: Device = "auto",
    out: OutputRunPath = None,
) -> None:
    """Reproduce a table from one of the papers, and print it beside the published values."""
    from veridical.cli.output import print_reproduction
    from veridical.workflows import reproduce as reproduction
    from veridical.workflows.coverage import find_total_failures

    keywords: dict[str, Any] = {"models": model, "test_data": test_data, "limit": limit, "out": out}
    keywords |= {"options": parse_options(settings), "precision": precision, "device": device}
    result = reproduction.reproduce(study, data, **keywords)
    print_reproduction(result)
    _exit_on_failures([failure for run in result.runs for failure in find_total_failures(run)])


@app.command()
def explain(
    run: RunPath,
    published: Annotated[
        float | None, Option(metavar="VALUE", help="Find the choices that produce this value.")
    ] = None,
    figure: Annotated[str, Option(metavar="NAME", help="The metric to explain.")] = "abs_rel",
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A model of the run. Required if it is code, unless you made the run here.",
        ),
    ] = None,
    settings: Settings = None,
) -> None:
    """Show how much each protocol choice changes a run's accuracy."""
    from veridical.cli.output import print_explanation
    from veridical.workflows import explain as explanation

    result = explanation.explain(
        run, published=published, figure=figure, models=model, options=parse_options(settings)
    )
    print_explanation(result)


@app.command()
def compare(
    first: RunPath,
    second: RunPath,
    margin: Annotated[
        str, Option(metavar="AMOUNT", help="The tolerated regression, e.g. 1% or 0.002.")
    ] = "1%",
    unpaired: Annotated[
        bool,
        Option("--unpaired", help="Only list runs whose data or options differ. Exits with 1."),
    ] = False,
    probe: Annotated[
        list[str] | None, Option(metavar="NAME", help="A probe to compare. By default, all.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(metavar="LABEL", help="A model to compare. By default, all.")
    ] = None,
) -> None:
    """Print paired differences between two runs, and exit with 1 if the second has regressed."""
    from veridical.cli.output import print_comparison
    from veridical.workflows import compare as comparison

    result = comparison.compare(
        first, second, margin=margin, unpaired=unpaired, probes=probe, models=model
    )
    print_comparison(result)
    raise typer.Exit(0 if result.passed else EXIT_CHECK_FAILED)


@app.command()
def stimuli(
    out: Annotated[Path, Option(metavar="DIR", help="A new directory for the images.")],
    run: Annotated[
        Path | None, Argument(metavar="[RUN]", help="Take the other arguments from this run.")
    ] = None,
    data: Data = "sample",
    probe: Probes = None,
    settings: Settings = None,
    limit: Limit = None,
    seed: Seed = 0,
) -> None:
    """Export the images that an audit passes to a model, for inference elsewhere."""
    from veridical.results.run import load_run
    from veridical.workflows.export_stimuli import get_stimulus_arguments, write_stimuli

    if run is None:
        options = parse_options(settings)
        count = write_stimuli(out, data, probes=probe, options=options, limit=limit, seed=seed)
    elif (data, probe, settings, limit, seed) != ("sample", None, None, None, 0):
        raise InputError("give either RUN or --data, --probe, --set, --limit and --seed, not both")
    else:
        count = write_stimuli(out, **get_stimulus_arguments(load_run(run)))
    print(f"Wrote {count:,} images to {out}. Save each prediction under its image's name, as .npy,")
    print("and audit saved:DIR with the same data, probes, options, limit and seed.")


@app.command()
def fetch(
    dataset: Annotated[str, Argument(metavar="DATASET")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The destination. By default, under datasets/.")
    ] = None,
    mirror: Annotated[
        str | None, Option(metavar="URL", help="Download the same file names from this URL.")
    ] = None,
) -> None:
    """Download a dataset, or print instructions for obtaining it."""
    from veridical.data import downloads

    if data := downloads.fetch(dataset, out, mirror=mirror):
        print(f"Audit it with --data {data}")


@app.command()
def render(
    out: Annotated[Path, Argument(metavar="OUT", help="The output directory.")],
    kind: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A kind from veridical list scenes. By default, room."),
    ] = None,
    scenes: Annotated[int, Option(metavar="N", help="The number of scenes of each kind.")] = 8,
    seed: Annotated[int, Option(metavar="N", help="The random seed.")] = 0,
    size: Annotated[str, Option(metavar="WIDTHxHEIGHT", help="The image size.")] = "640x480",
    compact: Annotated[
        bool, Option("--compact", help="Write JPEG, and depth in millimetres.")
    ] = False,
) -> None:
    """Render scenes with exact depth: rooms, streets, mirrors, glass and illusions."""
    from veridical.workflows import render as rendering

    rendered = rendering.render(
        out, kind or "room", scenes=scenes, seed=seed, size=size, compact=compact
    )
    print(f"Scenes: {len(rendered):,}. Audit them with --data {shlex.quote(str(out))}")


@app.command()
def tracks(
    data: Annotated[str, Argument(metavar="DATA", help="Posed RGB-D frames with instance ids.")],
    out: Annotated[Path, Option(metavar="PATH", help="A .jsonl file, or its directory.")] = Path(
        "tracks.jsonl"
    ),
    settings: Settings = None,
    limit: Annotated[int | None, Option(metavar="N", help="Keep N tracks.")] = None,
) -> None:
    """Build tracks: pairs of objects in several views, with ground-truth distances."""
    from veridical.cli.output import print_tracks
    from veridical.workflows import tracks as tracking

    options = parse_options(settings)
    print_tracks(
        tracking.tracks(data, out, options=options, limit=limit), tracking.resolve_tracks_path(out)
    )


@app.command()
def tune(
    model: Annotated[str, Argument(metavar="MODEL", help="A transformers depth model.")],
    data: Annotated[list[str], Option(metavar="DATA", help="Training data. Repeatable.")],
    test_data: Annotated[str, Option(metavar="DATA", help="Test data, from other scenes.")],
    out: Annotated[Path, Option(metavar="DIR", help="The output directory.")],
    objective: Annotated[
        Literal["mirrors", "edges"],
        Option(help="Predict mirrors as surfaces, or ignore false edges."),
    ] = "mirrors",
    settings: Settings = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of sampling and augmentation.")] = 0,
    precision: Precision = "auto",
    device: Device = "auto",
) -> None:
    """Fine-tune a model, and compare it with the original. See veridical list tuning."""
    from veridical.cli.output import print_tuning_result
    from veridical.workflows.coverage import find_total_failures
    from veridical.workflows.tuning import tune

    result = tune.tune(
        model,
        data,
        test_data=test_data,
        out=out,
        objective=objective,
        options=parse_options(settings),
        seed=seed,
        precision=precision,
        device=device,
    )
    print_tuning_result(result)
    _exit_on_failures(find_total_failures(result.test))


app.command()(inference_commands.predict)
app.command()(inference_commands.measure)
app.add_typer(inference_commands.study, name="study", cls=StrictGroup)


@app.command("list")
def list_available(
    kind: Annotated[
        Literal[
            "models",
            "datasets",
            "probes",
            "protocols",
            "studies",
            "scenes",
            "runs",
            "tuning",
            "predicting",
        ],
        Argument(),
    ],
) -> None:
    """List the models, datasets, probes, protocols, studies or scenes, or a command's options."""
    from veridical.cli.listing import PRINTERS

    PRINTERS[kind]()


@app.command()
def cache(action: Annotated[Literal["info", "clear"], Argument()] = "info") -> None:
    """Show the prediction cache's location and size, or clear it."""
    from veridical.engine.cache import DiskCache, get_cache_directory, get_size_limit

    predictions = DiskCache.open_predictions()
    if action == "clear":
        predictions.clear()
        DiskCache.open_runtime_info().clear()
    count, byte_count = predictions.get_usage()
    size = f"{byte_count / 1e9:.2f} of {get_size_limit() / 1e9:g} GB"
    print(f"{get_cache_directory()}: {count:,} predictions, {size}")
