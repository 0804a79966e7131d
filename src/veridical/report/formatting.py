"""Text formatting shared by the HTML report, the exported tables and the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from veridical.results.alignments import get_label
from veridical.results.columns import FAILURE_RATE
from veridical.results.findings import Finding, Verdict, format_value
from veridical.results.schema import (
    BackendTrial,
    DataRecord,
    ModelRecord,
    RunRecord,
    RuntimeInfo,
    SkippedInput,
)

MISSING = "–"


def format_finding_value(finding: Finding) -> str:
    """Format the value of `finding`, or return "undefined"."""
    if finding.value is None:
        return "undefined"
    return format_value(finding.value, finding.style, difference=finding.is_difference)


def format_interval(finding: Finding) -> str:
    """Format the 95% interval of `finding`, or return `MISSING`."""
    if finding.low is None or finding.high is None:
        return MISSING
    bounds, style = (finding.low, finding.high), finding.style
    return " to ".join(
        format_value(bound, style, difference=finding.is_difference) for bound in bounds
    )


def format_sample_size(finding: Finding) -> str:
    """Format the row count of `finding`, and the number of units excluded by model failures."""
    has_failures = finding.failed and finding.name != FAILURE_RATE
    return f"{finding.n:,}" + (f" (+{finding.failed:,} failed)" if has_failures else "")


def format_published(finding: Finding) -> str:
    """Format the published value, or return an empty string if there is none."""
    return format_value(finding.published.value, finding.style) if finding.published else ""


def format_published_heading(findings: Sequence[Finding]) -> str:
    """Return a column heading that names the papers' datasets, which may differ from the run's."""
    datasets = dict.fromkeys(finding.published.data for finding in findings if finding.published)
    return f"Paper, {'/'.join(datasets)}"


def format_group(finding: Finding, *, with_keys: bool = True) -> str:
    """Format the group of `finding` as a comma-separated list."""
    items = finding.group.items()
    return ", ".join(f"{key} {level}" if with_keys else str(level) for key, level in items)


def format_title(finding: Finding) -> str:
    """Format the title and group of `finding`."""
    return f"{finding.title}, {format_group(finding)}" if finding.group else finding.title


def format_alignment(finding: Finding) -> str:
    """Return the name of the finding's alignment, or an empty string if it has none."""
    return get_label(finding.alignment)


def append_alignment(text: str, finding: Finding) -> str:
    """Return `text` with the finding's alignment in parentheses, if it has one."""
    return f"{text} ({format_alignment(finding)})" if finding.alignment else text


def format_p_value(finding: Finding) -> str:
    """Format the Bonferroni-corrected p-value, or return an empty string if there is none."""
    if finding.p_bonferroni is None:
        return ""
    return "p < 1e-10" if finding.p_bonferroni < 1e-10 else f"p = {finding.p_bonferroni:.2g}"


def format_models(finding: Finding) -> str:
    """Return the label of the model, or of the pair of models, that `finding` describes."""
    if finding.versus is None:
        return finding.model
    return f"{finding.model} {'and' if finding.joint else 'minus'} {finding.versus}"


def format_columns(findings: Sequence[Finding]) -> dict[str, list[str]]:
    """Format `findings` as table columns, keyed by heading."""
    formatters = {
        "Finding": format_title,
        "Value": format_finding_value,
        "95% interval": format_interval,
        "n": format_sample_size,
        format_published_heading(findings): format_published,
        "Test": format_p_value,
        "Alignment": format_alignment,
    }
    return {heading: [*map(formatter, findings)] for heading, formatter in formatters.items()}


def list_verdicts(findings: Sequence[Finding]) -> list[Verdict]:
    """Return one probe's verdicts on one model in reverse order, so the failure rate's is first."""
    verdicts = [finding.verdict for finding in findings if finding.verdict]
    headline = findings[0]
    if headline.low is None and headline.failed == 0:
        verdicts.append(Verdict(outcome="unclear", text=f"No verdict: {headline.reason}"))
    return verdicts[::-1]


def drop_redundant(findings: Sequence[Finding]) -> list[Finding]:
    """Return `findings`, or only the one that gives the reason if no input was scored."""
    total_failures = [f for f in findings if f.name == FAILURE_RATE and f.value == 1]
    return total_failures or list(findings if any(f.n for f in findings) else findings[:1])


def format_count(number: int, noun: str) -> str:
    """Format `number` followed by the singular or plural of `noun`.

    >>> format_count(1, "input"), format_count(1449, "input")
    ('1 input', '1,449 inputs')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe_inputs(data: DataRecord, skipped: Sequence[SkippedInput]) -> str:
    """Describe how many frames were expected, found, selected and skipped."""
    frame_count = data.chosen - data.tracks
    parts = [
        f"{data.expected:,} expected" if data.expected else "",
        f"{data.found:,} found",
        f"{frame_count:,} chosen" if 0 < frame_count < data.found else "",
        format_count(data.tracks, "track") if data.tracks else "",
        f"{data.rendered:,} rendered" if data.rendered else "",
    ]
    for probe, skip_count in Counter(skip.probe for skip in skipped).items():
        parts.append(f"{skip_count:,} " + (f"skipped by {probe}" if probe else "incomplete"))
    return ", ".join(filter(None, parts))


def describe_early_stops(record: RunRecord, probe: str) -> list[str]:
    """Return a sentence per model on how many inputs of `probe` were used under `--until`."""
    sentences, width = [], (record.until or {}).get("width")
    for model in record.models:
        if stop := model.drawn.get(probe):
            inputs = f"{stop.units:,} of {format_count(stop.of, 'input')}, drawn at random"
            outcome = "reached" if stop.reached else "did not reach"
            sentences.append(f"{model.label} {outcome} --until {width} with {inputs}.")
    return sentences


def group_by_reason(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Map each reason to its distinct units, given (reason, unit) `pairs`."""
    units = defaultdict(list)
    for reason, unit in dict.fromkeys(pairs):
        units[reason].append(unit)
    return units


def format_duration(seconds: float) -> str:
    """Format `seconds` in a suitable unit.

    >>> format_duration(0.0042), format_duration(1.342), format_duration(600)
    ('4.2 ms', '1.34 s', '10 min')
    """
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 7200:
        return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def list_models(record: RunRecord) -> list[ModelRecord]:
    """Return the run's models, excluding the participant groups of a human study."""
    return [model for model in record.models if model.output != "answers"]


def summarize_model(model: ModelRecord) -> dict[str, str]:
    """Return the cost, size, licence and backend of `model`, omitting unmeasured values."""
    runtime, summary = model.facts, {}
    if runtime and (usage := runtime.cost):
        suffix = "" if runtime.measured_now else " (earlier run)"
        summary["Time per image"] = format_duration(usage.seconds_per_image) + suffix
        summary["Peak memory"] = f"{usage.peak_memory_bytes / 1e9:.2f} GB"
        if usage.peak_gpu_memory_bytes:
            summary["Peak GPU memory"] = f"{usage.peak_gpu_memory_bytes / 1e9:.2f} GB"
        if usage.joules_per_image:
            summary["Energy per image"] = f"{usage.joules_per_image:.3g} J"
    if runtime and (size := runtime.parameters) is not None:
        summary["Parameters"] = f"{size / 1e6:,.1f} M" if size >= 1e6 else f"{size:,}"
    if model.options.get("guard"):
        summary["Guard"] = "on"
    summary["Licence"] = model.licence or "not stated"
    if runtime and (backend := runtime.choice.backend).precision:
        summary["Ran as"] = f"{backend.precision} on {backend.device}, with {backend.library}"
    summary["Forward passes"] = f"{model.passes.made:,} made, {model.passes.reused:,} reused"
    return summary


def describe_model(model: ModelRecord) -> dict[str, str]:
    """Return `summarize_model` together with the settings needed to reproduce the predictions."""
    details: dict[str, str | None] = {"Source": model.source, "Predicts": model.output}
    details.update(summarize_model(model))
    if runtime := model.facts:
        details["Hardware"] = runtime.choice.backend.hardware
        details["Precision check"] = " ".join(map(_describe_trial, runtime.choice.trials))
        details["Preprocessing"] = _describe_preprocessing(runtime)
    details["Revision"] = model.revision or "none given"
    details["Options"] = format_options(model.options)
    return {name: text for name, text in details.items() if text}


def format_options(options: Mapping[str, object]) -> str:
    """Format `options` in the syntax of `--set`."""
    return ", ".join(f"{name}={setting}" for name, setting in options.items())


def _describe_trial(trial: BackendTrial) -> str:
    name = f"{trial.backend.precision} with {trial.backend.library}"
    error = "" if trial.rmse is None else f" (RMSE {trial.rmse:.4f} against fp32 at worst)"
    if trial.problem:
        return f"Not {name}: {trial.problem}{error}."
    sentences = [f"Passed in {name}{error}."] if error else []
    if trial.batch_problem:
        sentences.append(f"Batch size 1, because in a batch it {trial.batch_problem}.")
    elif trial.batch_rmse is not None:
        sentences.append(f"Independent of its batch in {name}.")
    return " ".join(sentences) or "None, as the precision was set explicitly."


def _describe_preprocessing(runtime: RuntimeInfo) -> str:
    # run.json has every setting. Only those that affect the results are shown.
    names = ["processor", "size", "keep_aspect_ratio", "image_mean", "image_std", "normalise"]
    names += ["mean", "std", "layout", "upsampling"]
    stored = runtime.preprocessing or {}
    settings = {name: stored[name] for name in names if stored.get(name) is not None}
    if isinstance(size := settings.get("size"), dict) and {"width", "height"} <= size.keys():
        settings["size"] = f"{size['width']}x{size['height']}"
    elif isinstance(size, list | tuple):
        settings["size"] = f"{size[1]}x{size[0]}"
    return format_options(settings)
