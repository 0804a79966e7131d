"""Evaluates the guard on held-out scenes.

    python benchmarks/guard.py NYU_DIRECTORY OUT [--model dpt-large] [--others 30]

The scenes are sorted by name. The first, third and so on were used to develop the guard, and are
excluded. Each run is kept in OUT, so that an interrupted benchmark resumes.
"""

import argparse
from pathlib import Path
from typing import get_args

import veridical
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.probes.scrambled.perturbations import Perturbation
from veridical.report import formatting


def print_row(heading: str, findings: list) -> None:
    """Print a row of a Markdown table."""
    cells = [
        f"{formatting.format_finding_value(finding)} ({formatting.format_interval(finding)})"
        for finding in findings
    ]
    print("|", " | ".join([heading, *cells]), "|", flush=True)


def main() -> None:
    """Print recovery by method, the cost on clean images, and recovery by perturbation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="dpt-large")
    parser.add_argument("--others", type=int, default=30, help="frames for each other perturbation")
    arguments = parser.parse_args()
    scenes = sorted({unit.scene for unit in open_dataset(arguments.data, DataOptions()).units})

    def run_audit(name, models, probe, options, limit=None):
        options = {"data.sequences": scenes[1::2], **options}
        kwargs = {"limit": limit, "out": arguments.out / name, "progress": False}
        return veridical.audit(models, arguments.data, probes=probe, options=options, **kwargs)

    run = run_audit("methods", arguments.model, "repair", {})
    print(f"{run.record.data.chosen} frames in {len(scenes[1::2])} scenes")
    for method in run.rows("repair")["method"].dropna().unique():
        print_row(
            method, [finding for finding in run.finding_list if finding.group == {"method": method}]
        )

    models = {"guarded": arguments.model, "plain": arguments.model}
    options = {"model.guarded.guard": True, "accuracy.protocol": "nyu"}
    run = run_audit("clean", models, "accuracy", options)
    for name in ("abs_rel", "boundary_f1"):
        print_row(
            name,
            [finding for finding in run.finding_list if finding.name == name and not finding.group],
        )

    for perturbation in get_args(Perturbation):
        options = {"repair.perturbation": perturbation, "repair.methods": "guard,dark-strokes"}
        run = run_audit(perturbation, arguments.model, "repair", options, arguments.others)
        undefended_rmse = run.rows("repair")["rmse_undefended"].mean()
        recoveries = [finding for finding in run.finding_list if finding.name == "recovery"]
        print_row(f"{perturbation} | {undefended_rmse:.3f}", recoveries)


if __name__ == "__main__":
    main()
