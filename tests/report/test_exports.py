"""The scorecard, the exported tables, and the notebook representation of a run."""

import csv
import html
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from fakes import Spy, blurry, get_finding, write_depth_set

import veridical
from veridical import InputError
from veridical.report import formatting
from veridical.report.html import write_report
from veridical.report.scorecard import build_scorecard
from veridical.results.findings import Findings, Verdict
from veridical.workflows import audit

FORMAT_1_RUN = Path(__file__).parents[1] / "files/run-format-1"
FORMATS = "markdown", "latex", "csv"
MARKUP = "=1+1;@SUM(A1)|<img src=x>[a](b) \\input{x}_%&#$^~\n# www.x.org"


@veridical.depth_model(output="disparity")
def ramp_model(image):
    """Add a vertical ramp to `blurry`, so that it correlates with the ground truth."""
    disparity = blurry(image)
    return disparity + np.linspace(0, 1000, len(disparity))[:, None]


def make_verdict(outcome, text, **fields):
    return {"verdict": Verdict(outcome=outcome, text=text, **fields)}


def copy_run(run, directory, updates):
    """Copy `run`, updating the first finding of each (probe, model, name) in `updates`."""
    findings = [
        result.model_copy(update=updates.pop((result.probe, result.model, result.name), {}))
        for result in run.finding_list
    ]
    assert not updates
    shutil.copytree(run.path, directory)
    (directory / "findings.json").write_text(Findings(findings=findings).model_dump_json())
    return veridical.load_run(directory)


@pytest.fixture(scope="module")
def all_probes_run(tmp_path_factory):
    """One input per probe, with the verdicts that `blurry` gets on the whole built-in sample."""
    directory = tmp_path_factory.mktemp("all")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(directory / "cache"))
        patch.setattr(audit, "write_report", lambda run: run.report)
        run = veridical.audit(ramp_model, probes="all", limit=1, out=directory / "audit")
    verdicts = {
        "collapse": ("fails", "Collapses under false edges"),
        "sensitivity": (
            "fails",
            "Adopts false edges; collapse does not clearly rise with adoption",
        ),
        "pairs": ("unclear", "No clear gain on height in the image"),
        "views": ("unclear", "No clear gain on a constant guess"),
        "ladder": ("passes", "False edges do less harm than occlusion; the violations may add up"),
        "repair": ("passes", "The guard helps: model.guard=true"),
    }
    updates = {("illusions", "ramp_model", "failure_rate"): {"value": 0.5, "failed": 1}}
    for probe, verdict in verdicts.items():
        name = next(result.name for result in run.finding_list if result.probe == probe)
        value = 4.7 if probe == "collapse" else 0.5
        interval = {"value": value, "low": value - 0.1, "high": value + 0.1}
        updates[probe, "ramp_model", name] = make_verdict(*verdict) | interval
    return copy_run(run, directory / "run", updates)


@pytest.fixture(scope="module")
def all_probes_report(all_probes_run):
    return write_report(all_probes_run)


@pytest.fixture
def stored_run():
    return veridical.load_run(FORMAT_1_RUN)


def test_scorecard_lists_each_probe_once_with_the_worst_failure_first(all_probes_run):
    rows = build_scorecard(all_probes_run)
    topics = [row.topic for row in rows if row.anchor != "excluded"]
    assert sorted(topics) == sorted(probe.title for probe in all_probes_run.record.probes)
    failures = [row for row in rows if row.outcome == "fails"]
    assert rows[: len(failures)] == sorted(failures, key=lambda row: -row.factor)
    (collapse,) = (row for row in failures if row.anchor == "probe-collapse")
    assert collapse.factor == collapse.evidence[0].value > 1


def test_scorecard_row_shows_the_evidence_and_factor_of_its_verdict(stored_run, tmp_path):
    verdict = make_verdict("fails", "Injected", evidence="rmse_noise", factor=7)
    run = copy_run(stored_run, tmp_path / "run", {("collapse", "far", "collapse_ratio"): verdict})
    row = build_scorecard(run)[0]
    expected = "Injected", 7, [get_finding(run, "rmse_noise", "far")]
    assert (row.text, row.factor, row.evidence) == expected


def test_scorecard_merges_equal_verdicts_and_lists_failed_inputs_first(stored_run, tmp_path):
    collapses = get_finding(stored_run, "collapse_ratio", "bent").verdict
    updates = {
        ("collapse", "far", "collapse_ratio"): {"verdict": collapses},
        ("collapse", "bent", "failure_rate"): {"value": 0.1, "failed": 1},
        ("accuracy", "far", "abs_rel"): make_verdict("passes", "Injected"),
    }
    rows = build_scorecard(copy_run(stored_run, tmp_path / "run", updates))
    assert [(row.outcome, [result.model for result in row.evidence]) for row in rows[:3]] == [
        ("fails", ["bent"]),
        ("fails", ["far", "bent"]),
        ("passes", ["far"]),
    ]


@pytest.mark.browser
def test_scorecard_fits_the_viewport_and_links_to_sections(all_probes_run, all_probes_report, tab):
    tab.goto(all_probes_report.as_uri())
    viewport = tab.viewport_size
    box = tab.locator("#scorecard" if viewport["width"] > 1000 else ".scores.fails").bounding_box()
    assert box["y"] + box["height"] <= viewport["height"]
    with tab.expect_download() as download:
        tab.press_on("#scorecard a[download$='.tex']")
    assert download.value.path().read_text() == veridical.export(all_probes_run, "latex")
    tab.press_on(".score[href='#probe-ladder']")
    assert abs(tab.locator("#probe-ladder h2").bounding_box()["y"]) < 60


@pytest.mark.browser
def test_notebook_frame_keeps_the_report_after_a_link_is_clicked(stored_run, tmp_path, tab):
    run = copy_run(stored_run, Path("run"), {})
    write_report(run)
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{run._repr_html_()}", encoding="utf-8")
    tab.goto(notebook.as_uri())
    frame = tab.frame_locator("iframe")
    frame.locator(".score").first.click()
    assert frame.locator("h1").inner_text() == "Audit of far, bent"


def test_every_format_contains_every_finding(all_probes_run):
    markdown, latex, csv_text = (veridical.export(all_probes_run, name) for name in FORMATS)
    rows = list(csv.DictReader(io.StringIO(csv_text)))
    values = [float(row["value"]) if row["value"] else None for row in rows]
    assert values == [result.value for result in all_probes_run.finding_list]
    for result in all_probes_run.finding_list:
        assert formatting.format_finding_value(result) in markdown
    assert latex.count(r"\begin{longtable}") == markdown.count("### ")
    assert latex.count(r"\\") == len(re.findall(r"^(\| |### )", markdown, re.MULTILINE))
    assert max(latex) <= "ÿ"  # pdfLaTeX supports only Latin-1 by default.


def test_report_command_exports_one_probe_of_a_format_1_run(command):
    arguments = "--format", "markdown", "--probe", "accuracy"
    exit_code, output, _ = command("report", FORMAT_1_RUN, *arguments)
    assert (exit_code, "| AbsRel | 0.200" in output, "Collapse" in output) == (0, True, False)
    assert not (FORMAT_1_RUN / "report.html").exists()


def test_unknown_export_format_is_rejected():
    with pytest.raises(InputError, match="did you mean latex"):
        veridical.export(FORMAT_1_RUN, "late")


def test_exports_escape_markup_and_formulas(tmp_path):
    def raise_markup(image):
        raise ValueError(MARKUP)

    images = write_depth_set(tmp_path / "data", 3) / "rgb"
    run = veridical.audit({MARKUP: blurry, "-2+3": Spy(raise_markup).model}, images)
    markdown, latex, csv_text = (veridical.export(run, name) for name in FORMATS)
    for delimiter in ",;":
        rows = csv.reader(io.StringIO(csv_text), delimiter=delimiter)
        assert not [cell for row in rows for cell in row if re.match(r"\s*[=+@]|-2\+", cell)]
    assert r"\|\<img src=x\>\[a\](b) \\input{x}\_%\&#\$^\~ # www\.x.org" in markdown
    assert r"\textbackslash{}input\{x\}\_\%\&\#\$\textasciicircum{}" in latex
    assert not re.search(r"\\input|<img|\n#", latex)
    assert html.unescape(run._repr_html_()).count("<img src=x") == 0
