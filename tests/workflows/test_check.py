from pathlib import Path

import numpy as np
import pytest
from accuracy_runs import audit_accuracy, skip_report
from fakes import make_decoding_model

import veridical


@pytest.mark.parametrize(
    ("threshold", "exit_code"),
    [
        ("abs_rel>0.1", 1),
        ("abs_rel > 0.3", 0),
        ("accuracy.delta1<90%", 0),
        ("delta1<=1", 1),
        ("failure_rate>0", 0),
        ("collapse_ratio>9", 1),
        ("reproduction_gap>0.003", 1),
        ("absrel>0.1", 2),
        ("abs_rel", 2),
    ],
)
def test_fail_if_sets_exit_code(rooms, command, threshold, exit_code):
    arguments = ["fakes:exact", "fakes:far", "--data", rooms, "--probe", "accuracy", "--limit", 2]
    with skip_report():
        assert command("audit", *arguments, "--fail-if", threshold)[0] == exit_code
    assert Path("runs").exists() == (exit_code != 2)


def test_undefined_metric_breaches_threshold(rooms):
    run = audit_accuracy(make_decoding_model(lambda z: z * np.nan, "metres"), rooms)
    breach, _ = veridical.check(run, "abs_rel>9")
    assert "abs_rel is undefined, as the model failed on every input" in breach
