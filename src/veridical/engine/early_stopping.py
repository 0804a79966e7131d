"""`--until`: samples units in random order, and stops a probe when its headline is precise."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field

from veridical.core.errors import InputError
from veridical.core.options import Options, Settings, parse_amount
from veridical.data.selection import SelectedUnit
from veridical.engine.estimation import estimate_metric
from veridical.probes.base import Probe
from veridical.results.findings import NumberStyle
from veridical.stats.inference import MIN_CLUSTERS
from veridical.stats.stopping import MIN_UNITS, PrecisionTarget


class StoppingRule(Options):
    """Set as `until.OPTION`, except for `width`, which is the value of `--until`."""

    width: str
    """The target half-width: a percentage of the estimate, as 5%, or a value, as 0.002."""
    floor: float | None = Field(None, ge=0)
    """A half-width that always suffices. By default 0.01 for a fraction or ratio, else 0.001."""
    fewest: int = Field(MIN_UNITS, ge=MIN_CLUSTERS)
    """The minimum number of independent units behind a headline metric."""

    @classmethod
    def from_arguments(cls, width: str | float | None, settings: Settings) -> Self | None:
        """Parse `--until` and its options. Return None if `width` is None."""
        options = settings.get("until", {})
        if width is None:
            if options:
                raise InputError(f"until.{next(iter(options))} is set, but there is no --until")
            return None
        text = "".join(str(width).split())
        if not (amount := parse_amount(text)) or amount < 0:
            raise InputError(
                f"until = {width}: expected a percentage, such as 5%, or a value above 0"
            )
        return cls.parse({**options, "width": text}, prefix="until.")

    def get_target(self, style: NumberStyle) -> PrecisionTarget:
        """Return the precision target for a metric that is formatted in `style`."""
        amount = parse_amount(self.width) or 0
        if not self.width.endswith("%"):
            return PrecisionTarget(0, max(amount, self.floor or 0), self.fewest)
        default_floor = 0.001 if style == "number" else 0.01
        floor = default_floor if self.floor is None else self.floor
        return PrecisionTarget(amount, floor, self.fewest)

    def is_met(self, probe: Probe, rows: pd.DataFrame) -> bool:
        """Return whether one model's headline metric meets the target in each of its groups."""
        metric = next((spec for spec in probe.analysis.metrics if spec.about == "one"), None)
        if metric is None:
            return False
        groups = estimate_metric(metric, rows)
        estimates = [estimate for group, estimate, _ in groups if "images" not in group]
        return bool(estimates) and all(map(self.get_target(metric.style).is_met, estimates))


def shuffle_units(units: Sequence[SelectedUnit], seed: int) -> list[SelectedUnit]:
    """Return `units` in sampling order, which is the same for every model and probe."""
    return [units[index] for index in np.random.default_rng(seed).permutation(len(units))]
