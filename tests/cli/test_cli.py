"""The command-line interface: exit codes, usage errors, `list` and `cache`."""

import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import veridical
from veridical.cli.commands import list_available
from veridical.cli.listing import PRINTERS
from veridical.workflows import audit


def test_audit_of_the_built_in_sample_applies_arguments_and_prints_findings(command):
    # Brightness is anti-correlated with the sample's disparity, so the fakes are declared as depth.
    Path("models.py").write_text(
        "import fakes\n"
        "def blurry(image): return fakes.blurry(image)\n"
        "def local(image): return fakes.local(image)\n"
    )
    exit_code, output, _ = command(
        "audit", "soft=models.py:blurry", "models.py:local", "--out", "run", "--seed", "3",
        "--set", "model.output=depth",
        "--set", "collapse.alpha=0.6", "--set", "model.soft.licence=MIT",
    )  # fmt: skip
    assert exit_code == 0
    for expected in ["Collapses under", "soft minus local", "licence MIT", "run/report.html"]:
        assert expected in output
    record = veridical.load_run("run").record
    assert (record.seed, record.data.chosen, record.probes[1].options["alpha"]) == (3, 18, 0.6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("audit", "Missing argument"),
        ("audti x", "No such command"),
        ("audit fakes:local --limit many", "--limit"),
        ("audit fakes:local --limit 0", "limit = 0"),
        ("audit fakes:local --seed -1", "seed = -1"),
        ("audit dpt-lage", "did you mean dpt-large?"),
        ("audit missing.py:f", "missing.py does not exist"),
        ("audit broken.py", "broken.py:NAME"),
        ("audit broken.py:f", "SyntaxError"),
        ("audit fakes:grey", "does not say what it predicts"),
        ("audit fakes:write_photos --set model.output=depth", "must take an image"),
        ("audit fakes:local fakes:local", "two models are called"),
        ("audit empty", "no readable config.json"),
        ("audit fakes:local --data nowhere", "no file, directory or dataset is named nowhere"),
        ("audit fakes:local --data empty", "contains no images"),
        ("audit fakes:local --probe colapse", "did you mean collapse?"),
        ("audit fakes:local --set alpha=1", "alpha has no prefix"),
        ("audit fakes:local --set collapse.alpha", "has no value"),
        ("audit fakes:local --set collapse.alpha=2", "collapse.alpha = '2'"),
        ("audit fakes:local --set collapse.alpha=nan", "finite"),
        ("audit fakes:local --set collapse.alpah=1", "did you mean alpha?"),
        ("audit fakes:local --set colapse.alpha=1", "did you mean collapse?"),
        ("audit fakes:local --set collapse.canny_low=200", "above canny_high"),
        ("audit fakes:local --set model.other.output=depth", "model.other"),
        ("audit fakes:local --set model.size=384", "model.size is not an option"),
        ("audit fakes:local --set data.frames=60", "START:STOP"),
        ("audit fakes:local --set data.frames=50:60", "select none"),
        ("report empty", "is not a run"),
        ("audit fakes:local --data a --data=b", "--data is given 2 times"),
        ("audit fakes:local --limit 1 --limit 2", "--limit is given 2 times"),
        ("stimuli --out c --data a --data b", "--data is given 2 times"),
        ("reproduce s --data a --data b", "--data is given 2 times"),
        ("tune m --out c --data a --data b --test-data a --test-data b", "--test-data is given"),
        ("study analyze answers --run a --run b", "--run is given 2 times"),
        ("audit fakes:local --dry-run --fail-if abs_rel>0.1", "cannot check --fail-if"),
    ],
)
def test_usage_error_prints_one_line_and_returns_exit_code_2(command, arguments, message):
    Path("empty").mkdir()
    Path("broken.py").write_text("def f(:")
    exit_code, output, error = command(*arguments.split())
    assert (exit_code, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not Path("runs").exists()


def test_unexpected_exception_returns_exit_code_3(command, monkeypatch):
    monkeypatch.setattr(audit, "audit", lambda *_, **__: 1 / 0)
    assert command("audit", "x")[0] == 3


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("models", "dpt-large"),
        ("datasets", "data.frames"),
        ("probes", "collapse.alpha"),
        ("protocols", "kitti-garg"),
    ],
)
def test_list_prints_the_requested_kind(command, kind, expected):
    exit_code, output, _ = command("list", kind)
    assert exit_code == 0
    assert expected in output


def test_every_list_kind_has_a_printer():
    assert set(get_args(get_type_hints(list_available)["kind"])) == set(PRINTERS)


def test_cache_command_counts_and_clears_predictions(command, monkeypatch):
    monkeypatch.setattr(audit, "write_report", lambda run: run.report)
    command("audit", "fakes:local", "--limit=1", "--probe=collapse", "--set=model.revision=1")
    assert ": 3 predictions" in command("cache")[1]
    assert ": 0 predictions" in command("cache", "clear")[1]


def test_help_imports_no_numerical_library():
    code = (
        "import sys, veridical.cli; veridical.cli.main(['--help']);"
        "assert not {'numpy', 'torch', 'pandas', 'pydantic', 'cv2'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "audit" in result.stdout
