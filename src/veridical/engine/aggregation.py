"""Aggregates rows into findings. It needs no model or data, so findings can be recomputed."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

import pandas as pd

from veridical.engine.estimation import (
    compute_signed_rank_p,
    estimate_differences,
    estimate_metric,
    find_failed_units,
    get_alignment,
)
from veridical.probes.analysis import MetricSpec
from veridical.probes.base import Probe
from veridical.results.alignments import get_label
from veridical.results.columns import FAILURE_RATE, RENDERED_COLUMN
from veridical.results.findings import ALL_MODELS, Finding, Verdict, format_value
from veridical.results.schema import DataRecord, ModelRecord
from veridical.stats import inference
from veridical.stats.inference import Estimate


def aggregate_findings(
    probe: Probe, rows: pd.DataFrame, models: Sequence[ModelRecord], data: DataRecord
) -> list[Finding]:
    """Return a probe's findings for each model, each pair of models, and all models together."""
    tables = {model.label: rows[rows["model"] == model.label] for model in models}
    findings: list[Finding] = []
    for model in models:
        findings += _aggregate_model(probe, model, tables[model.label], data)
    for first, second in combinations(models, 2):
        findings += _aggregate_pair(probe, first, second, tables)
    if len(joint_rows := rows[rows["model"] == ALL_MODELS]):
        failed_count = len(find_failed_units(rows))
        for metric in probe.analysis.metrics:
            if metric.about == "all":
                findings += _aggregate_metric(probe, metric, ALL_MODELS, joint_rows, failed_count)
    return findings


def apply_bonferroni(findings: Sequence[Finding]) -> list[Finding]:
    """Correct each p-value for all the tests of the run, across its models and probes."""
    test_count = sum(finding.p_value is not None for finding in findings)

    def correct_finding(finding: Finding) -> Finding:
        if finding.p_value is None:
            return finding
        p_value = min(1.0, finding.p_value * test_count)
        return finding.model_copy(update={"p_bonferroni": p_value, "comparisons": test_count})

    return [*map(correct_finding, findings)]


def add_verdicts(probe: Probe, findings: Sequence[Finding]) -> list[Finding]:
    """Add a verdict to each model's headline finding, if that has an interval."""
    judged, analysis = list(findings), probe.analysis
    if not (analysis.judge and analysis.metrics):
        return judged
    for label in (finding.model for finding in findings if finding.name == FAILURE_RATE):
        by_key = {
            finding.key: finding
            for finding in findings
            if finding.model == label and not finding.versus
        }
        headline = by_key.get(analysis.metrics[0].name)
        if headline and headline.low is not None and (verdict := analysis.judge(by_key)):
            if by_key[FAILURE_RATE].failed and verdict.outcome == "passes":
                # The failed inputs may be exactly those on which the model would score worst.
                verdict = Verdict(outcome="unclear", text="No verdict, as it failed on some inputs")
            judged[judged.index(headline)] = headline.model_copy(update={"verdict": verdict})
    return judged


def _aggregate_model(
    probe: Probe, model: ModelRecord, rows: pd.DataFrame, data: DataRecord
) -> Iterator[Finding]:
    published_values = probe.find_published(model, data)
    failed_count, is_mixed = len(find_failed_units(rows)), 0 < data.rendered < data.chosen
    for metric in (spec for spec in probe.analysis.metrics if spec.about == "one"):
        for finding in _aggregate_metric(probe, metric, model.label, rows, failed_count, is_mixed):
            published = published_values.get(finding.key)
            if published and published.tolerance and finding.n != data.chosen:
                # Part of a split cannot reproduce the published value, which is only displayed.
                published = published.model_copy(update={"tolerance": None})
            yield finding.model_copy(update={"published": published})
    yield _compute_failure_rate(probe, model.label, rows)


def _aggregate_metric(
    probe: Probe,
    metric: MetricSpec,
    label: str,
    rows: pd.DataFrame,
    failed_count: int,
    is_mixed: bool = False,
) -> Iterator[Finding]:
    """Yield a finding for each group. `is_mixed` data has both real and synthetic images."""
    for group, estimate, table in estimate_metric(metric, rows):
        fields = _get_estimate_fields(estimate, with_t_test=metric.tested and not metric.rank_test)
        if estimate.value is None:
            sentence = f"{metric.title} is undefined: {estimate.reason}."
        else:
            first_row: Any = table.iloc[0].to_dict()
            sentence = _format_sentence(metric, estimate.value, first_row | group)
            if is_mixed and first_row[RENDERED_COLUMN]:
                sentence += " These images are rendered."
            if metric.rank_test:
                fields["p_value"] = compute_signed_rank_p(metric, table)
        yield Finding(
            **_get_metric_fields(probe, metric),
            **fields,
            model=label,
            group=group,
            failed=failed_count,
            sentence=sentence,
            alignment=get_alignment(metric, table),
        )


def _aggregate_pair(
    probe: Probe, first: ModelRecord, second: ModelRecord, tables: Mapping[str, pd.DataFrame]
) -> Iterator[Finding]:
    first_rows, second_rows = tables[first.label], tables[second.label]
    failed_count = len(find_failed_units(first_rows) | find_failed_units(second_rows))
    outputs = first.output, second.output
    for metric in probe.analysis.metrics:
        is_joint = metric.about == "two"
        if not is_joint and (metric.compared == "never" or metric.about == "all"):
            continue
        differences = estimate_differences(metric, first_rows, second_rows, outputs)
        for group, estimate, alignment in differences:
            if estimate.value is None:
                sentence = f"{metric.title} cannot be compared: {estimate.reason}."
            elif is_joint:
                sentence = _format_sentence(metric, estimate.value, group)
            else:
                difference = format_value(estimate.value, metric.style, difference=True)
                difference += f" ({get_label(alignment)})" if alignment else ""
                sentence = f"{metric.title}, {first.label} minus {second.label}: {difference}."
            yield Finding(
                **_get_metric_fields(probe, metric),
                **_get_estimate_fields(estimate, with_t_test=not is_joint),
                model=first.label,
                versus=second.label,
                joint=is_joint,
                group=group,
                failed=failed_count,
                sentence=sentence,
                alignment=alignment,
            )


def _compute_failure_rate(probe: Probe, label: str, rows: pd.DataFrame) -> Finding:
    units = rows.drop_duplicates("unit")
    failures = units["failure"].dropna()
    if units.empty:
        estimate = Estimate(None, 0, 0, reason="no input could be tested")
    else:
        clusters = units["cluster"].to_numpy(str)
        estimate = inference.estimate_proportion(units["failure"].notna().to_numpy(), clusters)
    sentence, verdict = f"The model returned a valid output for all {len(units):,} inputs.", None
    if len(failures):
        qualifier = "mostly " if failures.nunique() > 1 else ""
        sentence = (
            f"The model failed on {len(failures):,} of {len(units):,} inputs: "
            f"it {qualifier}{failures.mode().iloc[0]}."
        )
        verdict = Verdict(outcome="fails", text=sentence.rstrip("."))
    return Finding(
        probe=probe.name,
        model=label,
        name=FAILURE_RATE,
        failed=len(failures),
        title="Failure rate",
        style="share",
        sentence=sentence,
        verdict=verdict,
        **_get_estimate_fields(estimate, with_t_test=False),
    )


def _format_sentence(metric: MetricSpec, value: float, fields: Mapping[str, Any]) -> str:
    return metric.sentence.format_map({**fields, "value": format_value(value, metric.style)})


def _get_metric_fields(probe: Probe, metric: MetricSpec) -> dict[str, Any]:
    return {"probe": probe.name, "name": metric.name, "title": metric.title, "style": metric.style}


def _get_estimate_fields(estimate: Estimate, *, with_t_test: bool) -> dict[str, Any]:
    t_statistic, p_value = (inference.run_t_test(estimate) if with_t_test else None) or (None, None)
    reason = estimate.reason
    if with_t_test and estimate.standard_error == 0 and not reason:
        reason = "every unit has the same value, so there is no test"
    return {
        "value": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "n": estimate.row_count,
        "clusters": estimate.cluster_count,
        "reason": reason,
        "t_statistic": t_statistic,
        "p_value": p_value,
    }
