"""The output of `veridical list`."""

import inspect
from collections.abc import Callable, Iterable

from rich.console import Console
from rich.table import Table

from veridical.core import plugins
from veridical.core.options import Options


def _print_models() -> None:
    from veridical.core import model_options as options
    from veridical.models.aliases import ALIASES

    rows = [
        (
            name,
            alias.output + ("" if alias.focal == "unused" else f", camera {alias.focal}"),
            alias.licence or "see model card",
        )
        for name, alias in ALIASES.items()
    ]
    rows += [(name, entry.value, "") for name, entry in plugins.list_entry_points("models").items()]
    sources = "A hub id, a directory, an .onnx or .xml file, file.py:name, saved:DIR, openai:NAME"
    _print_table(f"{sources}, or:", rows)
    classes = (options.CheckpointOptions, options.ExportOptions, options.SavedOptions)
    vlm_classes = (options.ChatOptions, options.ServerOptions)
    other_classes = (options.ResearchOptions, options.SegmenterOptions)
    _print_options("Options", "model", *classes, *vlm_classes, *other_classes)


def _print_datasets() -> None:
    from veridical.data.options import DataOptions

    rows = [
        (name, (inspect.getdoc(entry.load()) or "").partition("\n")[0])
        for name, entry in plugins.list_entry_points("datasets").items()
    ]
    _print_table("An image, a video, a directory with or without dataset.toml, or NAME:PATH", rows)
    _print_options("Options", "data", DataOptions)


def _print_probes() -> None:
    from veridical.probes.base import Probe

    for name, entry in plugins.list_entry_points("probes").items():
        probe: Probe = entry.load()()
        required = sorted(probe.selection.required)
        requirements = f" Needs {', '.join(required)}." if required else ""
        _print_options(f"{name}: {probe.get_question()}{requirements}", name, type(probe))


def _print_protocols() -> None:
    """Print each accuracy protocol with the options in which it differs from `plain`."""
    from veridical.probes.accuracy.protocol import ProtocolOptions, load_builtin_protocols

    rows = []
    for name, protocol in load_builtin_protocols().items():
        changes = protocol.options.diff_options(ProtocolOptions())
        if warp := changes.get("warp"):
            changes["warp"] = f"{warp[1]}x{warp[0]}"
        rows.append((name, protocol.about, ", ".join(f"{k}={v}" for k, v in changes.items())))
    _print_table("Select one with --set accuracy.protocol=NAME, or pass a TOML file", rows)


def _print_studies() -> None:
    from veridical.probes.common.published_results import load_paper_tables

    rows = [(name, table.about, table.source) for name, table in load_paper_tables().items()]
    _print_table("Run one with veridical reproduce STUDY --data NAME:PATH", rows)


def _print_scenes() -> None:
    from veridical.workflows.render import GROUPS, KINDS

    rows = [(name, inspect.getdoc(generate)) for name, generate in KINDS.items()]
    rows += [(name, ", ".join(kinds)) for name, kinds in GROUPS.items()]
    _print_table("Render them with veridical render OUT --kind NAME", rows)


def _print_run_options() -> None:
    from veridical.engine.cluster.connection import ClusterOptions
    from veridical.engine.early_stopping import StoppingRule

    _print_options("With --until", "until", StoppingRule)
    _print_options("With --cluster", "cluster", ClusterOptions)


def _print_tune_options() -> None:
    from veridical.workflows.tuning.options import TuneOptions

    _print_options("Options (test.OPTION sets data.OPTION for the test data)", "tune", TuneOptions)


def _print_predict_options() -> None:
    from veridical.workflows.inference.predict import PredictOptions

    _print_options("Options", "predict", PredictOptions)


PRINTERS: dict[str, Callable[[], None]] = {
    "models": _print_models,
    "datasets": _print_datasets,
    "probes": _print_probes,
    "protocols": _print_protocols,
    "studies": _print_studies,
    "scenes": _print_scenes,
    "runs": _print_run_options,
    "tuning": _print_tune_options,
    "predicting": _print_predict_options,
}


def _print_options(heading: str, prefix: str, *classes: type[Options]) -> None:
    rows = {
        f"{prefix}.{name}": (
            _format_default(field.get_default(call_default_factory=True)),
            field.description,
        )
        for option_class in classes
        for name, field in option_class.model_fields.items()
        if not field.is_required()
    }
    _print_table(heading, [(key, *cells) for key, cells in rows.items()])


def _format_default(default: object) -> str:
    """Format `default` in the syntax of `--set`."""
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else str(default)


def _print_table(heading: str, rows: Iterable[tuple[str | None, ...]]) -> None:
    table = Table(box=None, show_header=False)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    console.print(heading, style="bold")
    console.print(table, "")
