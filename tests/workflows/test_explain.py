from pathlib import Path
from unittest.mock import Mock

import pytest
from accuracy_runs import audit_accuracy, skip_report
from fakes import bent, exact, far, get_finding, read_metres, write_depth_set

import veridical
from veridical import InputError


def test_published_value_matches_its_protocol_from_cached_outputs(command, monkeypatch):
    data, options = write_depth_set(Path("set"), 3), {"model.revision": "1"}
    with skip_report():
        veridical.audit("fakes:bent", "set", probes="accuracy", options=options, out="runs/a")
    published = get_finding(
        audit_accuracy(bent, data, alignment="depth", max_depth=5), "abs_rel"
    ).value
    expected = get_finding(audit_accuracy(bent, data, alignment="depth"), "abs_rel").value
    monkeypatch.setattr("fakes.read_metres", spy := Mock(wraps=read_metres))
    monkeypatch.chdir("runs")

    table = veridical.explain("a", published=published).table.set_index("choice")
    assert table.value["alignment=depth"] == pytest.approx(expected)
    assert table["shift"]["alignment=depth"] == pytest.approx(expected - table.value["as run"])
    assert table.matches["alignment=depth, max_depth=5"]
    assert not table.matches["as run"]
    assert spy.call_count == 1  # The verification pass.
    exit_code, output, _ = command("explain", "a", "--published", published)
    assert exit_code == 0
    assert "not proof" in output


def test_missing_or_changed_model_is_rejected():
    run = audit_accuracy(far, write_depth_set(Path("set"), 2))
    table = veridical.explain(run, models=far, figure="rmse").table.set_index("choice")
    assert table.value["alignment=median"] < 1e-5
    with pytest.raises(InputError, match="made in Python"):
        veridical.explain(run)
    with pytest.raises(InputError, match="has no model other"):
        veridical.explain(run, models={"other": far})
    with pytest.raises(InputError, match="no longer reproduces the run's abs_rel"):
        veridical.explain(run, models=exact)
