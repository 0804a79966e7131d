import pytest
from accuracy_runs import audit_accuracy, skip_report
from fakes import bent, exact, far, make_decoding_model
from scipy import stats

import veridical


def test_only_a_worse_candidate_regresses(rooms, command):
    old = audit_accuracy(make_decoding_model(lambda z: z + 0.1, "metres"), rooms, "old")
    new = audit_accuracy(make_decoding_model(lambda z: z + 0.2, "metres"), rooms, "new")
    exit_code, output, _ = command("compare", "old", "new")
    assert exit_code == 1
    assert "Regression: reads, AbsRel" in output
    assert command("compare", "old", "old")[0] == 0
    assert all(change.first.group for change in veridical.compare(new, old).regressions)
    assert command("compare", "old", "new", "--margin", "900%")[0] == 0
    for change in veridical.compare(old, new).changes:  # Each alignment has its own difference.
        expected = change.second.value - change.first.value
        assert change.difference.value == pytest.approx(expected, abs=1e-9)


def test_p_value_is_one_sided_beyond_margin_with_holm_correction(rooms):
    old = audit_accuracy(make_decoding_model(lambda z: z**1.1, "depth"), rooms)
    new = audit_accuracy(make_decoding_model(lambda z: z**1.2, "depth"), rooms)
    table = veridical.compare(old, new, margin=0.001).table
    table = table.dropna(subset="p_holm").set_index("name")
    rows = new.rows("accuracy").select_dtypes(float) - old.rows("accuracy").select_dtypes(float)
    assert table.difference["abs_rel"] == pytest.approx(rows.abs_rel.mean())
    metric = table.p_holm.idxmin()
    uncorrected = stats.ttest_1samp(rows[metric], 0.001, alternative="greater").pvalue
    assert table.p_holm[metric] == pytest.approx(uncorrected * len(table), rel=1e-4, abs=0)


def test_model_that_fails_on_every_input_regresses(rooms):
    broken = audit_accuracy(make_decoding_model(lambda z: 0 * z, "metres"), rooms)
    regressions = veridical.compare(audit_accuracy(far, rooms), broken).regressions
    assert {"abs_rel", "failure_rate"} <= {change.first.name for change in regressions}


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [({"max_depth": 5}, "accuracy.max_depth (None and 5.0)"), ({"limit": 9}, "data")],
)
def test_mismatched_runs_are_rejected_unless_unpaired(rooms, command, overrides, difference):
    audit_accuracy(exact, rooms, "old")
    audit_accuracy(far, rooms, "new", **overrides)
    exit_code, _, error = command("compare", "old", "new")
    assert exit_code == 2
    assert f"differ in their {difference}" in error
    exit_code, output, _ = command("compare", "old", "new", "--unpaired")
    assert exit_code == 1
    assert "tests nothing" in output


def test_baseline_probe_without_counterpart_regresses_unless_deselected(rooms):
    with skip_report():
        both = veridical.audit(bent, rooms, limit=2)
        collapse_only = veridical.audit(bent, rooms, limit=2, probes="collapse")
    (regression,) = veridical.compare(both, collapse_only).regressions
    assert "no accuracy results" in regression.reason
    assert veridical.compare(collapse_only, both).passed
    table = veridical.compare(both, collapse_only, probes="collapse").table
    assert set(table.probe) == {"collapse"}
    assert (table.difference == 0).all()
