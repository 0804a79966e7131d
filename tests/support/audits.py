"""A fast audit for tests that read only rows, findings or the run's record."""

from pathlib import Path

from veridical.core.options import group_options
from veridical.core.progress import Progress
from veridical.engine.early_stopping import StoppingRule
from veridical.engine.plan import make_plan
from veridical.engine.request import resolve_request
from veridical.engine.runner import execute_plan


def audit_without_report(
    models,
    data="sample",
    *,
    probes=None,
    options=None,
    limit=None,
    out=None,
    resume=False,
    until=None,
    **plan_arguments,
):
    """Run `veridical.audit` locally, but render no examples and write no report."""
    options = options or {}
    rule = StoppingRule.from_arguments(until, group_options(options))
    options = {key: value for key, value in options.items() if not key.startswith("until.")}
    request = resolve_request(data, probes, options, limit)
    plan = make_plan(models, request, stopping_rule=rule, **plan_arguments)
    directory, progress = Path(out) if out else None, Progress(enabled=False)
    return execute_plan(plan, directory, resume=resume, progress=progress, render_examples=False)
