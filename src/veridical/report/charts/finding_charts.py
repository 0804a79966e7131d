"""Charts of findings. Each function returns the chart's height in inches, or None if empty."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from veridical.report import formatting, pivot_tables
from veridical.report.charts.style import (
    FAILURE_COLOR,
    GUIDE_LINE,
    LINE_STYLES,
    MAX_LABEL_LENGTH,
    MUTED_COLOR,
    add_legend,
    get_model_color,
    make_legend_label,
    truncate_label,
)
from veridical.results.alignments import is_variant
from veridical.results.findings import PERCENT_STYLES, Finding
from veridical.results.visualizations import CurveChart, IntervalChart, QuadrantChart

MAX_MARKERS = 12


def draw_intervals(
    axes: Axes, chart: IntervalChart, findings: Sequence[Finding], models: Sequence[str]
) -> float | None:
    """Draw each finding as a point with its interval."""
    selected = pivot_tables.list_comparable([f for f in findings if f.name in chart.findings])
    if len({f.model for f in selected}) > 1:
        selected = [f for f in selected if not is_variant(f)]
    selected = [f for f in selected if chart.grouped_by in {None, *f.group}]
    # A headline that duplicates one of its model's groups is drawn once, with the group's label.
    grouped = {(f.model, f.name, f.value, f.n) for f in selected if f.group}
    selected = [f for f in selected if f.group or (f.model, f.name, f.value, f.n) not in grouped]
    # Put the models of each metric on adjacent rows.
    order = list(dict.fromkeys((f.name, str(f.group), f.alignment) for f in selected))
    selected.sort(key=lambda f: order.index((f.name, str(f.group), f.alignment)))
    points = [(finding, finding.value) for finding in selected if finding.value is not None]
    if not points:
        return None
    labels = []
    has_one_alignment = len({finding.alignment for finding, _ in points}) == 1
    for y, (finding, x) in enumerate(points):
        color = get_model_color(finding.model, models)
        if finding.low is not None and finding.high is not None:
            axes.plot([finding.low, finding.high], [y, y], color=color, linewidth=2)
        axes.plot(x, y, "o", color=color)
        text = formatting.format_finding_value(finding)
        axes.annotate(text, (x, y), (0, 6), textcoords="offset points", ha="center")
        if finding.published:
            label = formatting.format_published_heading([finding])
            axes.plot(finding.published.value, y + 0.25, "^", color=MUTED_COLOR, label=label)
        parts = [finding.title] if len(chart.findings) > 1 else []
        group = formatting.format_group(finding, with_keys=False)
        parts += textwrap.wrap(group, MAX_LABEL_LENGTH, max_lines=2)
        if grouped and not parts:
            parts.append("overall")
        if finding.alignment and not (has_one_alignment or is_variant(finding)):
            parts.append(formatting.format_alignment(finding))
        if len(models) > 1 or not parts:
            parts.insert(0, finding.model)
        labels.append("\n".join(map(truncate_label, parts)))
    if chart.reference is not None:
        axes.axvline(chart.reference, **GUIDE_LINE)
    first = points[0][0]
    if first.style in PERCENT_STYLES:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    if handles := axes.get_legend_handles_labels()[0][:1]:
        padding = {"borderaxespad": 0, "handletextpad": 0}
        axes.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), **padding)
    axes.set_yticks(range(len(points)), labels)
    axes.set_ylim(len(points) - 0.4, -0.7)
    axes.margins(x=0.1)
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    x_label = formatting.append_alignment(chart.axis, first) if has_one_alignment else chart.axis
    axes.set_xlabel(textwrap.fill(x_label, MAX_LABEL_LENGTH))
    return 1.0 + max(0.48, 0.2 * max(label.count("\n") + 1 for label in labels)) * len(points)


def draw_curve(
    axes: Axes, chart: CurveChart, findings: Sequence[Finding], models: Sequence[str]
) -> float | None:
    """Draw findings against the group key `chart.along`."""
    curves: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        is_selected = finding.name in chart.findings and chart.along in finding.group
        if is_selected and not finding.versus and finding.value is not None:
            parts = [str(level) for key, level in finding.group.items() if key != chart.along]
            if len(chart.findings) > 1 or not parts:
                parts.insert(0, finding.title)
            curves.setdefault((finding.model, ", ".join(parts)), []).append(finding)
    if not curves:
        return None
    names = list(dict.fromkeys(name for _, name in curves))
    for (model, name), points in curves.items():
        x: list[Any] = [finding.group[chart.along] for finding in points]
        y, lows, highs = np.array([(f.value, f.low, f.high) for f in points], float).T
        color = get_model_color(model, models)
        line_style = LINE_STYLES[names.index(name) % len(LINE_STYLES)]
        prefix = [model] if len(models) > 1 else []
        marker, label = "o" if len(x) <= MAX_MARKERS else "", make_legend_label(*prefix, name)
        axes.plot(x, y, marker=marker, color=color, linestyle=line_style, label=label)
        axes.fill_between(x, lows, highs, color=color, alpha=0.15, linewidth=0)
        if any(finding.published for finding in points):
            published = [f.published.value if f.published else np.nan for f in points]
            label = make_legend_label(*prefix, formatting.format_published_heading(points))
            axes.plot(x, published, "^", color=MUTED_COLOR, label=label)
    if marker:
        axes.set_xticks(x)
    if chart.reference is not None:
        axes.axhline(chart.reference, **GUIDE_LINE)
    if points[0].style in PERCENT_STYLES:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=chart.x_axis, ylabel=chart.y_axis)
    return 3.2 + add_legend(axes)


def draw_quadrant(
    axes: Axes, chart: QuadrantChart, findings: Sequence[Finding], models: Sequence[str]
) -> float | None:
    """Draw each model as a point with two intervals, and shade the area beyond both references."""
    headlines = {(f.model, f.name): f for f in findings if not (f.group or f.versus)}
    names = (chart.x, chart.y, chart.x_reference, chart.y_reference)
    corner = None
    for model in models:
        matches = [headlines[model, name] for name in names if (model, name) in headlines]
        if len(matches) < len(names) or any(finding.value is None for finding in matches):
            continue
        values = np.array([(f.value, f.low, f.high) for f in matches], float)
        (x, *x_interval), (y, *y_interval), *references = values.tolist()
        corner = corner or [reference[0] for reference in references]
        color = get_model_color(model, models)
        axes.plot(x_interval, [y, y], [x, x], y_interval, color=color, linewidth=1.5)
        axes.plot(x, y, "o", color=color, label=make_legend_label(model), clip_on=False)
    if not corner:
        return None
    left, bottom = corner
    right, top = max(1.0, axes.dataLim.x1), 1.15 * max(axes.dataLim.y1, 1.5 * bottom, 1e-9)
    color = FAILURE_COLOR
    axes.fill_between([left, right], bottom, top, color=color, alpha=0.08, linewidth=0)
    axes.text(0.98, 0.97, chart.corner, color=color, ha="right", va="top", transform=axes.transAxes)
    axes.axvline(left, **GUIDE_LINE)
    axes.axhline(bottom, **GUIDE_LINE)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlim=(0, right), ylim=(0, top), xlabel=chart.x_axis, ylabel=chart.y_axis)
    return 3.4 + add_legend(axes)
