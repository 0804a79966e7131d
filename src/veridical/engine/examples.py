"""Selects the units that the report shows as examples, and encodes their images."""

import io
from collections.abc import Iterator

import pandas as pd
import PIL.Image

from veridical.core.hashing import hash_array
from veridical.engine.estimation import select_metric_rows
from veridical.probes.base import ImageGrid, Probe
from veridical.results.findings import format_value
from veridical.results.run import VISUALIZATIONS_DIRECTORY
from veridical.results.visualizations import CaptionedImage, Example, ExampleGrid, Panel

UNITS_PER_ROLE = 2
MAX_PANEL_SIDE = 400

RenderedExample = tuple[ExampleGrid, dict[str, bytes]]
"""An example, and the contents of its image files by path in the run directory."""


def select_examples(probe: Probe, rows: pd.DataFrame) -> Iterator[Example]:
    """Yield one model's units nearest the median, its worst units, and the probe's own choice."""
    section = probe.section
    if (valid_rows := rows[rows["failure"].isna()]).empty:
        return
    if section.worst_by is not None and section.worst_by in rows:
        metric = next(spec for spec in probe.analysis.metrics if spec.name == section.worst_by)
        by_unit = select_metric_rows(metric, rows).groupby("unit", sort=False)
        scores = by_unit[metric.name].mean().dropna()
        worst = scores.nlargest(min(UNITS_PER_ROLE, len(scores) // 2))
        typical = (scores - scores.median()).abs().drop(worst.index).nsmallest(UNITS_PER_ROLE)
        title = f"{metric.title} on average" if metric.group_by else metric.title
        for name in [*typical.index, *worst.index]:
            score = f"{title}: {format_value(scores[name], metric.style)}"
            yield Example(name, "worst" if name in worst.index else "typical", score)
    if section.select_examples:
        yield from section.select_examples(valid_rows)


def encode_example(
    example: Example, grid: ImageGrid, label: str, *, is_synthetic: bool
) -> RenderedExample:
    """Encode the images that a probe rendered for `example` and the model called `label`."""
    encoded = [[*map(encode_panel, row)] for row in grid]
    example_grid = ExampleGrid(
        model=label,
        unit=example.unit,
        role=example.role,
        score=f"{example.score} · rendered" if is_synthetic else example.score,
        panels=[[panel for panel, _ in row] for row in encoded],
    )
    files = {path: data for row in encoded for _, file in row for path, data in file.items()}
    return example_grid, files


def encode_panel(image: CaptionedImage) -> tuple[Panel, dict[str, bytes]]:
    """Return the panel of `image`, and its JPEG thumbnail by path."""
    # Files are named by content, so that the models of a run share one copy of each stimulus.
    name = f"{hash_array(image.image)[:16]}.jpg"
    thumbnail, buffer = PIL.Image.fromarray(image.image), io.BytesIO()
    thumbnail.thumbnail((MAX_PANEL_SIDE, MAX_PANEL_SIDE))
    thumbnail.save(buffer, "JPEG", quality=82)
    files = {f"{VISUALIZATIONS_DIRECTORY}/{name}": buffer.getvalue()}
    return Panel(caption=image.caption, file=name), files
