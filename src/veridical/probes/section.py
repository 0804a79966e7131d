"""How a probe appears in the report."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from veridical.results.visualizations import Chart, Example, HumanBaseline


@dataclass(frozen=True)
class ReportSection:
    """The presentation of a probe.

    Attributes:
        title: The section's heading.
        charts: The charts to draw from the findings and rows.
        notes: How to read the section, one paragraph each.
        worst_by: A metric whose column of the same name is largest for the worst units. The
            report shows typical and worst units by it.
        select_examples: Returns further units to show, from one model's successful rows.
        color_key: What the colours in the example images mean.
        human_baselines: Published results for people in the same situations.
    """

    title: str
    charts: Sequence[Chart] = ()
    notes: Sequence[str] = ()
    worst_by: str | None = None
    select_examples: Callable[[pd.DataFrame], Iterable[Example]] | None = None
    color_key: str = ""
    human_baselines: Sequence[HumanBaseline] = ()
