"""`audit` and `forecast`: run an audit, or estimate its cost."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from veridical.core.errors import InputError
from veridical.core.model_types import Precision
from veridical.core.options import group_options
from veridical.core.progress import Progress
from veridical.engine.cluster.connection import ClusterOptions, connect_cluster
from veridical.engine.dry_run import Forecast, estimate_cost
from veridical.engine.early_stopping import StoppingRule
from veridical.engine.executor import ExecutorFactory, open_local_executor
from veridical.engine.plan import make_plan
from veridical.engine.request import resolve_request
from veridical.engine.runner import execute_plan
from veridical.probes.base import Probe
from veridical.report.html import write_report
from veridical.results.run import Run
from veridical.workflows.stored_runs import trust_models


def audit(
    models: object,
    data: str | PathLike[str] = "sample",
    *,
    probes: str | Sequence[str | Probe] | None = None,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    precision: Precision = "auto",
    device: str = "auto",
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    until: str | float | None = None,
    cluster: str | None = None,
    progress: bool = True,
) -> Run:
    """Run probes on models, and write the findings and a report to a run directory.

    Args:
        models: One model, a list, or a dictionary by label. A model is an alias, a hub id, a
            checkpoint directory, an ONNX or OpenVINO file, `"saved:DIR"`, `"file.py:name"`,
            `"openai:NAME"`, or the result of `depth_model` or `vision_language_model`.
        data: "sample", an image, a video, a directory with or without a `dataset.toml`, or
            "NAME:PATH".
        probes: Names or instances. By default a quick suite; "all" for every one that applies.
        options: The keys and values of `--set`: `{"collapse.alpha": 0.6, "model.output": "depth"}`.
        limit: The maximum number of units, which are spread evenly over the data.
        seed: Seeds the random stimuli, together with each image's pixels.
        precision: "auto" is the fastest that matches fp32 on built-in images. "int8" quantises.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        out: The run directory: new, empty, or holding this same run. By default under `runs/`.
        resume: Continue a run of your own code, and retry any run's failed and unreadable inputs.
        until: Sample units at random, and stop each probe when its headline metric's interval has
            this half-width: a percentage of the estimate, such as "5%", or an absolute value.
        cluster: The address of a Ray cluster to run on, or "local" to start one.
        progress: Show progress on standard error.

    Raises:
        InputError: An argument is invalid. The message names the cause.
    """
    settings, device = group_options(options or {}), str(device)
    stopping_rule = StoppingRule.from_arguments(until, settings)
    cluster_settings = settings.get("cluster", {})
    if cluster_settings and cluster is None:
        raise InputError(
            f"cluster.{next(iter(cluster_settings))} is set, but there is no --cluster"
        )
    cluster_options = ClusterOptions.parse(cluster_settings, prefix="cluster.")
    request = resolve_request(data, probes, _drop_execution_options(options), limit)
    with ExitStack() as stack:
        executor_factory: ExecutorFactory = open_local_executor
        list_backends = None
        if cluster is not None:
            stack.enter_context(connect_cluster(cluster))
            from veridical.engine.cluster.executor import Cluster

            ray_cluster = Cluster.from_options(cluster_options, device, precision)
            executor_factory, list_backends = ray_cluster.open_executor, ray_cluster.list_backends
        plan = make_plan(
            models,
            request,
            seed=seed,
            precision=precision,
            device=device,
            stopping_rule=stopping_rule,
            list_backends=list_backends,
        )
        run = execute_plan(
            plan,
            None if out is None else Path(out).expanduser(),
            resume=resume,
            progress=Progress(enabled=progress),
            executor_factory=executor_factory,
        )
    trust_models(run, plan.record.models)
    write_report(run)
    return run


def forecast(
    models: object,
    data: str | PathLike[str] = "sample",
    *,
    probes: str | Sequence[str | Probe] | None = None,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    seed: int = 0,
    precision: Precision = "auto",
    device: str = "auto",
    progress: bool = True,
) -> list[Forecast]:
    """Estimate each model's forward passes, time and disk use in an `audit` with these arguments.

    No run is written. A model that no earlier run has timed makes four passes, your own code one
    to verify its cached outputs, and a server none.
    """
    request = resolve_request(data, probes, _drop_execution_options(options), limit)
    plan = make_plan(models, request, seed=seed, precision=precision, device=str(device))
    return [estimate_cost(plan, model, Progress(enabled=progress).log) for model in plan.models]


def _drop_execution_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    prefixes = "until.", "cluster."
    return {key: value for key, value in (options or {}).items() if not key.startswith(prefixes)}
