"""The sequential stopping rule. `benchmarks/stopping.py` simulates its effect on coverage.

Skewed data looks most precise before its rare large values are sampled, so stopping at the first
narrow interval selects intervals that miss. This rule has few looks (interim analyses), starts at
a minimum sample size, and stops only after two consecutive looks meet the target.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from veridical.stats.inference import Estimate

MIN_UNITS = 80
"""With 40, a value that occurs in one unit of 20 is too often absent from the sample."""
GROWTH_FACTOR = 1.2


@dataclass(frozen=True)
class PrecisionTarget:
    """The required half-width of an interval, and the minimum number of independent units.

    The half-width must be within `relative_half_width` times the value, or `absolute_half_width`.
    """

    relative_half_width: float
    absolute_half_width: float
    min_unit_count: int = MIN_UNITS

    def is_met(self, result: Estimate) -> bool:
        """Return whether `result` has enough units and a narrow enough interval."""
        if result.value is None or result.low is None or result.high is None:
            return False
        max_half_width = max(self.relative_half_width * abs(result.value), self.absolute_half_width)
        return (
            result.cluster_count >= self.min_unit_count
            and (result.high - result.low) / 2 <= max_half_width
        )


def schedule_looks(initial_count: int, total_count: int) -> Iterable[int]:
    """Yield the unit counts at which to check the target, ending with `total_count`.

    >>> list(schedule_looks(40, 80))
    [40, 48, 58, 70, 80]
    """
    unit_count = initial_count
    while unit_count < total_count:
        yield unit_count
        unit_count = math.ceil(unit_count * GROWTH_FACTOR)
    yield total_count


def should_stop(target_met: list[bool]) -> bool:
    """Return whether the last two looks both met the target."""
    return target_met[-2:] == [True, True]
