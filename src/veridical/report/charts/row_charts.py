"""Charts of rows. Each function returns the chart's height in inches, or None if empty."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from veridical.report.charts.style import (
    GUIDE_LINE,
    LINE_STYLES,
    MUTED_COLOR,
    add_legend,
    get_model_color,
    make_legend_label,
)
from veridical.results.alignments import get_label
from veridical.results.columns import drop_synthetic_rows
from veridical.results.visualizations import BarChart, HistogramChart, ScatterChart, filter_rows

BIN_COUNT, MAX_VECTOR_POINTS = 30, 1500


def draw_histogram(
    axes: Axes, chart: HistogramChart, rows: pd.DataFrame, models: Sequence[str]
) -> float | None:
    """Draw the mean of the per-row histograms in `chart.column`."""
    if chart.column not in rows or (rows := rows.dropna(subset=chart.column)).empty:
        return None
    levels = list(rows[chart.by].unique())
    for (model, level), table in drop_synthetic_rows(rows).groupby(["model", chart.by], sort=False):
        prefix = [str(model)] if len(models) > 1 else []
        axes.stairs(
            np.mean(table[chart.column].tolist(), axis=0),
            chart.edges,
            baseline=None,
            color=get_model_color(str(model), models),
            linestyle=LINE_STYLES[levels.index(level) % len(LINE_STYLES)],
            linewidth=1.5,
            label=make_legend_label(*prefix, str(level)),
        )
    axes.set(xscale="log", yscale="log", xlabel=chart.axis, ylabel="Fraction of pixels")
    for axis in (axes.xaxis, axes.yaxis):  # The default log labels need mathtext, which is off.
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    return 3.2 + add_legend(axes)


def draw_scatter(
    axes: Axes, chart: ScatterChart, rows: pd.DataFrame, models: Sequence[str]
) -> float | None:
    """Draw the column `chart.y` against `chart.x`."""
    if chart.x not in rows or chart.y not in rows:
        return None
    if (rows := filter_rows(rows.dropna(subset=[chart.x, chart.y]), chart.only)).empty:
        return None
    if chart.beside:
        unique = rows.drop_duplicates(chart.x).sort_values(chart.x)
        x, y = unique[chart.x], unique[chart.beside]
        axes.plot(x, y, "s--", color=MUTED_COLOR, label=chart.beside)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    alignments = rows["alignment"].dropna().unique() if "alignment" in rows else []
    x_label = chart.x_axis + (f" ({get_label(alignments[0])})" if len(alignments) == 1 else "")
    for model, table in drop_synthetic_rows(rows).groupby("model", sort=False):
        suffix = [get_label(table["alignment"].iloc[0])] if len(alignments) > 1 else []
        axes.plot(
            table[chart.x],
            table[chart.y],
            "o-" if chart.beside else "o",
            markersize=5 if len(rows) < 100 else 3.5,
            markeredgewidth=0,
            alpha=0.8 if len(rows) < 100 else 0.5,
            color=get_model_color(str(model), models),
            label=make_legend_label(str(model), *suffix),
            rasterized=len(rows) > MAX_VECTOR_POINTS,
        )
    if chart.compressed and rows[chart.y].abs().max() > 3 * max(1, rows[chart.x].max()):
        axes.set_yscale("symlog")
        axes.yaxis.set_major_formatter("{x:g}")
        if chart.diagonal:
            diagonal = np.linspace(0, rows[chart.x].max())
            axes.plot(diagonal, diagonal, **GUIDE_LINE)
    elif chart.diagonal:
        limits = (min(0, *axes.dataLim.min), 1.06 * max(1e-9, *axes.dataLim.max))
        axes.axline((0, 0), slope=1, **GUIDE_LINE)
        axes.set(xlim=limits, ylim=limits)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set(xlabel=textwrap.fill(x_label, 40), ylabel=textwrap.fill(chart.y_axis, 40))
    return 3.8 + (add_legend(axes) if len(models) > 1 or chart.beside else 0)


def draw_bars(
    axes: Axes, chart: BarChart, rows: pd.DataFrame, models: Sequence[str]
) -> float | None:
    """Draw a histogram of the lengths in `chart.column`, with logarithmically spaced bins."""
    rows = drop_synthetic_rows(filter_rows(rows, chart.only))
    if chart.column not in rows or rows[chart.column].isna().all():
        return None
    lengths = rows[[chart.column, chart.beside]].to_numpy(float)
    low, high = lengths[lengths > 0].min() / 1.1, lengths[lengths > 0].max() * 1.1
    edges = np.geomspace(low, high, BIN_COUNT + 1)

    def compute_fractions(values: "pd.Series[float]") -> Any:
        return np.histogram(values.dropna().clip(lower=low), edges)[0] / max(1, values.count())

    reference = compute_fractions(rows[chart.beside])
    axes.stairs(reference, edges, fill=True, color=MUTED_COLOR, alpha=0.4, label=chart.beside)
    for model, table in rows.groupby("model", sort=False):
        color, label = get_model_color(str(model), models), make_legend_label(str(model))
        fractions = compute_fractions(table[chart.column])
        axes.stairs(fractions, edges, color=color, linewidth=1.5, label=label)
    axes.set(xscale="log", xlabel=chart.axis, ylabel="Fraction")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return 3.0 + add_legend(axes)
