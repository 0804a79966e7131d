"""The schema of `exhibits/`: generic charts and example images for any probe's report."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import pandas as pd
from pydantic import Field

from veridical.core.arrays import Image
from veridical.results.schema import StoredModel

RowFilter = str | Mapping[str, str | float | bool] | None
"""Selects rows: a Boolean column's name, a mapping from column to value, or None for all."""


def filter_rows(rows: pd.DataFrame, only: RowFilter) -> pd.DataFrame:
    """Return the `rows` that match `only`. A missing column matches no row."""
    for column, value in ({only: True} if isinstance(only, str) else only or {}).items():
        rows = rows[rows[column].eq(value)] if column in rows else rows.head(0)
    return rows


class IntervalChart(StoredModel):
    """Findings as points with their intervals, one row per model and group.

    Attributes:
        findings: The names of the findings to draw, which share one axis.
        grouped_by: Draw only the findings whose group has this key.
        reference: The position of a guide line, such as the value that means "no effect".
    """

    kind: Literal["intervals"] = "intervals"
    title: str
    findings: list[str]
    grouped_by: str | None = None
    axis: str
    reference: float | None = None
    caption: str = ""


class ScatterChart(StoredModel):
    """A scatter plot of column `y` against column `x`.

    Attributes:
        only: Which rows to draw.
        diagonal: Use the same range on both axes, and draw the line y = x.
        compressed: Use a symlog y axis if some values are much larger than the x range.
        beside: A model-independent column to draw as a reference. The points are then connected.
    """

    kind: Literal["scatter"] = "scatter"
    title: str
    x: str
    y: str
    x_axis: str
    y_axis: str
    only: RowFilter = None
    diagonal: bool = False
    compressed: bool = False
    beside: str | None = None
    caption: str = ""


class CurveChart(StoredModel):
    """Findings against one group key, with a line per model and value of the other keys.

    Attributes:
        findings: The names of the findings to draw, which share one axis.
        along: The group key of the x axis, which is numeric or categorical.
    """

    kind: Literal["curve"] = "curve"
    title: str
    findings: list[str]
    along: str
    x_axis: str
    y_axis: str
    reference: float | None = None
    caption: str = ""


class HistogramChart(StoredModel):
    """A distribution on logarithmic axes, with a line per model and value of `by`.

    Attributes:
        column: The column whose cells contain the fraction of values in each bin.
        edges: The bin edges.
    """

    kind: Literal["histogram"] = "histogram"
    title: str
    column: str
    edges: list[float]
    by: str
    axis: str
    caption: str = ""


class BarChart(StoredModel):
    """A histogram of `column` per model, over that of the model-independent column `beside`."""

    kind: Literal["bars"] = "bars"
    title: str
    column: str
    beside: str
    axis: str
    only: RowFilter = None
    caption: str = ""


class QuadrantChart(StoredModel):
    """Each model as a point: one headline finding against another, with both intervals.

    Attributes:
        x_reference: The finding that positions the vertical guide line.
        y_reference: The finding that positions the horizontal guide line.
        corner: The label of the area beyond both lines.
    """

    kind: Literal["quadrant"] = "quadrant"
    title: str
    x: str
    y: str
    x_axis: str
    y_axis: str
    x_reference: str
    y_reference: str
    corner: str
    caption: str = ""


Chart = Annotated[
    IntervalChart | ScatterChart | CurveChart | HistogramChart | BarChart | QuadrantChart,
    Field(discriminator="kind"),
]


@dataclass(frozen=True, eq=False)
class CaptionedImage:
    """One image of a unit's example grid."""

    caption: str
    image: Image


@dataclass(frozen=True)
class Example:
    """A unit selected for display in the report. The fields are as in `ExampleGrid`."""

    unit: str
    role: str
    score: str


class Panel(StoredModel):
    """An example image saved in `exhibits/`."""

    caption: str
    file: str = Field(pattern=r"^[0-9a-f]+\.jpg$")


class ExampleGrid(StoredModel):
    """The example images of one unit and model.

    Attributes:
        role: "typical", "worst", or the heading of a gallery.
        score: The title and value of the metric by which the unit was selected.
    """

    model: str
    unit: str
    role: str
    score: str
    panels: list[list[Panel]]


class HumanBaseline(StoredModel):
    """Published human results for a condition that a probe tests.

    Attributes:
        people: A summary of the results.
        studies: The citations.
        findings: The keys, or key prefixes, of the findings to show beside the results.
    """

    situation: str
    people: str
    studies: str
    findings: list[str]


class Visualizations(StoredModel):
    """The root object of one probe's JSON file in `exhibits/`."""

    charts: list[Chart]
    strips: list[ExampleGrid]
    literature: list[HumanBaseline] = Field(default_factory=list)
