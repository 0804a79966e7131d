"""Classifies a run's inputs as scored, failed, unreadable, inapplicable or unparsed."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from veridical.core import plugins
from veridical.probes.base import Probe
from veridical.results.columns import FAILURE_RATE
from veridical.results.run import Run
from veridical.results.visualizations import filter_rows

UNREADABLE_RATE, PARSE_RATE = "unreadable_rate", "parse_rate"


@dataclass(frozen=True)
class Coverage:
    """The status of each input for one model in one probe. Strings in mappings are reasons.

    Attributes:
        scored: The units that have rows.
        failed: The units on which the model failed.
        unreadable: The units that have a corrupt, invalid or missing file.
        not_applicable: The valid units to which the probe does not apply.
        unparsed: The number of unparsed responses, for each unit that has any.
        response_count: The number of responses that must be parsed.
        unreadable_rate: The fraction of applicable inputs that are unreadable. None without any.
    """

    probe: str
    model: str
    scored: Collection[str]
    failed: Mapping[str, str]
    unreadable: Mapping[str, str]
    not_applicable: Mapping[str, str]
    unparsed: Mapping[str, int]
    response_count: int
    unreadable_rate: float | None

    @property
    def parse_rate(self) -> float | None:
        """The fraction of responses that were parsed, ablations included. None without any."""
        if not self.response_count:
            return None
        return (self.response_count - sum(self.unparsed.values())) / self.response_count


def get_probe_class(name: str) -> type[Probe]:
    """Return the installed probe of this name, or the base class if there is none."""
    entry_point = plugins.list_entry_points("probes").get(name)
    probe_class: type[Probe] = entry_point.load() if entry_point else Probe
    return probe_class


def compute_coverage(run: Run) -> Iterator[Coverage]:
    """Yield the coverage of each model in each probe that it was run on."""
    data = run.record.data
    # A split that has its published size is complete, even if its frame list names more.
    is_complete = data.found == data.expected
    incomplete = {
        skip.unit: skip.reason for skip in run.record.skipped if not (skip.probe or is_complete)
    }
    # Incomplete frames are counted in the whole dataset, of which a limit selects only a part.
    incomplete_rate = len(incomplete) / (len(incomplete) + data.found)
    for finding in run.finding_list:
        if finding.name != FAILURE_RATE:
            continue
        rows = run.rows(finding.probe)
        rows = rows[rows["model"] == finding.model]
        failures = rows.dropna(subset="failure")
        responses = get_probe_class(finding.probe)().analysis.select_responses(rows)
        skips = [
            skip
            for skip in run.record.skipped
            if skip.probe == finding.probe and (not skip.models or finding.model in skip.models)
        ]
        unreadable = {skip.unit: skip.reason for skip in skips if not skip.not_applicable}
        rate = incomplete_rate or None
        if input_count := len(unreadable) + rows["unit"].nunique():
            rate = incomplete_rate + (1 - incomplete_rate) * len(unreadable) / input_count
        yield Coverage(
            probe=finding.probe,
            model=finding.model,
            scored=set(rows["unit"]) - set(failures["unit"]),
            failed=dict(zip(failures["unit"], failures["failure"], strict=True)),
            unreadable=unreadable | incomplete,
            not_applicable={skip.unit: skip.reason for skip in skips if skip.not_applicable},
            unparsed=Counter(filter_rows(responses, {"parsed": False})["unit"]),
            response_count=len(responses),
            unreadable_rate=rate,
        )


def find_total_failures(run: Run) -> list[str]:
    """Describe each model that failed on every input of a probe, or was scored on no input."""
    rates = [finding for finding in run.finding_list if finding.name == FAILURE_RATE]
    tested_labels = {rate.model for rate in rates if rate.n}
    return [
        f"{rate.model}: the model failed on every input of {rate.probe}"
        for rate in rates
        if rate.value == 1
    ] + [
        f"{label}: every input was skipped"
        for label in dict.fromkeys(rate.model for rate in rates)
        if label not in tested_labels
    ]


def describe_units(reasons: Mapping[str, str]) -> str:
    """Describe the first unit and its reason, followed by the number of other units.

    >>> describe_units({"a.png": "is corrupt", "b.png": "is missing"})
    'a.png: is corrupt, and 1 more'
    """
    unit, reason = next(iter(reasons.items()))
    return f"{unit}: {reason}" + (f", and {len(reasons) - 1:,} more" if len(reasons) > 1 else "")
