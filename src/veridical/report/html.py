"""Writes a run as one self-contained HTML file."""

import base64
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2

from veridical.core.errors import InputError
from veridical.report import charts, formatting, pivot_tables, scorecard, tables
from veridical.report.charts.style import get_model_color
from veridical.report.paths import shorten_paths
from veridical.results.findings import ALL_MODELS, Finding, format_value
from veridical.results.run import VISUALIZATIONS_DIRECTORY, Run
from veridical.results.schema import ProbeRecord
from veridical.results.visualizations import Chart, ExampleGrid, HumanBaseline

MAX_LISTED_NAMES = 200
# The link text, file suffix and encoding. Excel needs a byte order mark to read a CSV as UTF-8.
DOWNLOAD_FORMATS: dict[tables.Format, tuple[str, str, str]] = {
    "markdown": ("Markdown", "md", "utf-8"),
    "latex": ("LaTeX", "tex", "utf-8"),
    "csv": ("CSV", "csv", "utf-8-sig"),
}
# Templates call Python only through these names, so renaming a function does not break them.
TEMPLATE_FILTERS: dict[str, Any] = {
    "format_value": formatting.format_finding_value,
    "format_interval": formatting.format_interval,
    "format_title": formatting.format_title,
    "format_count": formatting.format_count,
    "format_duration": formatting.format_duration,
    "format_number": partial(format_value, style="number"),
    "format_alignment": formatting.format_alignment,
    "format_options": formatting.format_options,
    "format_p_value": formatting.format_p_value,
    "format_published": formatting.format_published,
    "format_published_heading": formatting.format_published_heading,
    "format_sample_size": formatting.format_sample_size,
    "describe_inputs": formatting.describe_inputs,
    "describe_early_stops": formatting.describe_early_stops,
    "list_verdicts": formatting.list_verdicts,
    "drop_redundant": formatting.drop_redundant,
    "pivot_by_group": pivot_tables.pivot_by_group,
    "pivot_by_model": pivot_tables.pivot_by_model,
    "select_visible": pivot_tables.select_visible,
}


@dataclass(frozen=True)
class _Section:
    """One probe's section of the report. `failures` holds (reason, unit) pairs."""

    probe: ProbeRecord
    by_model: dict[str, list[Finding]]
    by_pair: dict[str, list[Finding]]
    pooled: list[Finding]
    charts: list[tuple[Chart, str]]
    examples: list[ExampleGrid]
    human_baselines: list[HumanBaseline]
    failures: list[tuple[str, str]]
    exports: dict[tables.Format, str]

    def match_findings(self, baseline: HumanBaseline) -> list[Finding]:
        """Return the findings to show beside `baseline`. A headline replaces its groups."""
        prefixes = tuple(f"{key}/" for key in baseline.findings)
        matches = [
            finding
            for findings in self.by_model.values()
            for finding in findings
            if finding.value is not None and f"{finding.key}/".startswith(prefixes)
        ]
        headlines = {finding.name for finding in matches if not finding.group}
        return [finding for finding in matches if not (finding.group and finding.name in headlines)]


def write_report(run: Run) -> Path:
    """Write `report.html` from the run directory alone, and return its path."""
    record = run.record
    labels = [model.label for model in record.models]
    sections = [_build_section(run, probe, labels) for probe in record.probes]
    scores = scorecard.build_scorecard(run)
    order = [row.anchor for row in scores] + [f"probe-{probe.name}" for probe in record.probes]
    page = _load_template().render(
        record=record,
        labels=labels,
        scores=scores,
        test_count=max((finding.comparisons or 0 for finding in run.finding_list), default=0),
        headings=scorecard.HEADINGS,
        sections=sorted(sections, key=lambda section: order.index(f"probe-{section.probe.name}")),
        run_exports=[section.exports for section in sections],
        model_details={
            model.label: formatting.describe_model(model)
            for model in formatting.list_models(record)
        },
        skipped=formatting.group_by_reason((skip.reason, skip.unit) for skip in record.skipped),
        failures=formatting.group_by_reason(
            failure for section in sections for failure in section.failures
        ),
        max_listed_names=MAX_LISTED_NAMES,
        list_downloads=_list_downloads,
        get_model_color=partial(get_model_color, models=labels),
        embed_image=partial(_embed_image, run),
    )
    # Write atomically: a truncated page would look like a complete one with fewer findings.
    temp_path = run.report.with_name(f".{secrets.token_hex(4)}.html")
    try:
        temp_path.write_text(page, encoding="utf-8")
        temp_path.replace(run.report)
    finally:
        temp_path.unlink(missing_ok=True)
    return run.report


@cache
def _load_template() -> jinja2.Template:
    """Compile the templates once per process, which costs as much as drawing two charts."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("veridical.report"),
        autoescape=True,
        finalize=_shorten_displayed_paths,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(TEMPLATE_FILTERS)
    return environment.get_template("report.html.jinja")


def _shorten_displayed_paths(value: object) -> object:
    """Shorten the paths in a template expression. Markup is macro output, already shortened."""
    if not isinstance(value, str) or hasattr(value, "__html__") or value.startswith("data:"):
        return value
    return shorten_paths(value)


def _build_section(run: Run, probe: ProbeRecord, labels: list[str]) -> _Section:
    findings = [finding for finding in run.finding_list if finding.probe == probe.name]
    by_model, by_pair = defaultdict(list), defaultdict(list)
    for finding in findings:
        if finding.versus is None:
            by_model[finding.model].append(finding)
        elif finding.n:
            by_pair[formatting.format_models(finding)].append(finding)
    rows, visualizations = run.rows(probe.name), run.read_visualizations(probe.name)
    failed_rows = rows.dropna(subset="failure")[["model", "unit", "failure"]].to_numpy()
    return _Section(
        probe=probe,
        pooled=by_model.pop(ALL_MODELS, []),
        by_model=by_model,
        by_pair=by_pair,
        charts=[
            (chart, _make_data_url(svg, "image/svg+xml"))
            for chart in visualizations.charts
            if (svg := charts.render_chart(chart, findings, rows, labels))
        ],
        examples=visualizations.strips,
        human_baselines=visualizations.literature,
        failures=[(f"{model} {failure}", unit) for model, unit, failure in failed_rows],
        exports=tables.export_probe(run, probe),
    )


def _list_downloads(
    exports: Sequence[Mapping[tables.Format, str]], stem: str
) -> Iterator[tuple[str, str, str]]:
    """Yield the link text, file name and data URL of `exports` in each format."""
    for format, (text, suffix, encoding) in DOWNLOAD_FORMATS.items():
        content = tables.join_exports(exports, format).encode(encoding)
        yield text, f"{stem}.{suffix}", _make_data_url(content, "text/plain")


def _embed_image(run: Run, file_name: str) -> str:
    path = run.path / VISUALIZATIONS_DIRECTORY / file_name
    # A symlink in an untrusted run could embed one of the user's own files in the page.
    if path.is_symlink() or not path.is_file():
        raise InputError(f"{path} is missing from the run")
    return _make_data_url(path.read_bytes(), "image/jpeg")


def _make_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
