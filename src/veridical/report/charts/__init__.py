"""Renders chart specifications as SVG."""

import io
import warnings
from collections.abc import Sequence

import matplotlib as mpl
import pandas as pd
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from veridical.report.charts.finding_charts import draw_curve, draw_intervals, draw_quadrant
from veridical.report.charts.row_charts import draw_bars, draw_histogram, draw_scatter
from veridical.report.charts.style import RC_PARAMS, WIDTH_INCHES
from veridical.results.findings import Finding
from veridical.results.visualizations import (
    BarChart,
    Chart,
    CurveChart,
    HistogramChart,
    IntervalChart,
    QuadrantChart,
    ScatterChart,
)


def render_chart(
    chart: Chart, findings: Sequence[Finding], rows: pd.DataFrame, models: Sequence[str]
) -> bytes | None:
    """Render `chart` from one probe's `findings` and `rows`, or return None if it is empty."""
    with mpl.rc_context(RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the glyphs.
        figure = Figure(layout="constrained", facecolor="none", edgecolor="none")
        axes = figure.add_subplot(facecolor="none")
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        match chart:
            case IntervalChart():
                height_inches = draw_intervals(axes, chart, findings, models)
            case CurveChart():
                height_inches = draw_curve(axes, chart, findings, models)
            case ScatterChart():
                height_inches = draw_scatter(axes, chart, rows, models)
            case HistogramChart():
                height_inches = draw_histogram(axes, chart, rows, models)
            case BarChart():
                height_inches = draw_bars(axes, chart, rows, models)
            case QuadrantChart():
                height_inches = draw_quadrant(axes, chart, findings, models)
        if height_inches is None:
            return None
        figure.set_size_inches(WIDTH_INCHES, height_inches)
        svg = io.BytesIO()
        # `savefig` would draw the figure twice: once for the layout, and once for the output.
        FigureCanvasSVG(figure).print_svg(svg, metadata={"Date": None})  # type: ignore[no-untyped-call]
    # The page's font is narrower than DejaVu Sans, so the computed layout still fits.
    return svg.getvalue().replace(b"'DejaVu Sans'", b"system-ui")
