import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from accuracy_runs import skip_report
from fakes import Spy, blurry, get_finding, make_scene_image
from filelock import FileLock
from PIL import Image

import veridical
from veridical import InputError
from veridical.core.paths import WORK_DIRECTORY
from veridical.engine.scheduler import get_max_concurrency

FORMAT_1_RUN = Path(__file__).parents[1] / "files" / "run-format-1"
KILLABLE_MODEL = """
import os, signal, cv2, veridical

if "SIGNAL" in os.environ:  # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

@veridical.depth_model(output="disparity")
def killable(image):
    with open("calls", "ab") as calls:
        calls.write(b".")
        if str(calls.tell()) == os.environ.get("KILL_AT_CALL"):
            calls.flush()
            os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
    return cv2.blur(image[::4, ::4, 1].astype("float32"), (9, 9))
"""


@pytest.fixture
def no_report():
    with skip_report():
        yield


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("signal", "exit_code"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_killed_run_repeats_only_units_in_flight(photos, no_report, monkeypatch, signal, exit_code):
    Path("model.py").write_text(KILLABLE_MODEL)
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT_CALL", "27")
        patch.setenv("SIGNAL", signal)
        arguments = ["audit", "model.py:killable", "--data", photos, "--out", "run"]
        killed = subprocess.run([sys.executable, "-m", "veridical", *arguments], check=False)
    assert killed.returncode == exit_code
    with Path("run", WORK_DIRECTORY, "journal.jsonl").open("a") as journal:
        journal.write('{"model": "killable", "pro')
    with pytest.raises(InputError, match="unfinished"):
        veridical.load_run("run")
    with pytest.raises(InputError, match="--resume"):
        veridical.audit("model.py:killable", photos, out="run")

    resumed = veridical.audit("model.py:killable", photos, out="run", resume=True)
    # On a busy machine, none of a worker's three outputs may have been stored yet.
    assert 36 <= len(Path("calls").read_bytes()) <= 36 + 3 * get_max_concurrency() + 2
    uninterrupted = veridical.audit("model.py:killable", photos, out="full")
    assert Path("run/findings.json").read_bytes() == Path("full/findings.json").read_bytes()
    assert resumed.rows("collapse").equals(uninterrupted.rows("collapse"))


def test_edited_model_file_changes_identity_despite_revision(few_photos, no_report):
    options = {"model.revision": "1"}
    Path("model.py").write_text(KILLABLE_MODEL)
    first = veridical.audit("model.py:killable", few_photos, out="run", options=options)
    Path("model.py").write_text(KILLABLE_MODEL.replace("(9, 9)", "(3, 3)"))
    with pytest.raises(InputError, match="differs in its model code"):
        veridical.audit("model.py:killable", few_photos, out="run", options=options, resume=True)
    second = veridical.audit("model.py:killable", few_photos, options=options)
    assert first.findings.value[0] != second.findings.value[0]


def test_run_directory_has_documented_files_in_strict_json(few_photos):
    run = veridical.audit(blurry, few_photos, out="run")
    assert {path.name for path in run.path.iterdir()} == {
        "run.json", "findings.json", "rows", "exhibits", "report.html",
    }  # fmt: skip
    stored = json.loads(Path("run/findings.json").read_text(), parse_constant=pytest.fail)
    keys = {"probe", "model", "versus", "name", "group", "value", "low", "high", "n"}
    assert stored["format"] == 1
    assert all(keys <= item.keys() for item in stored["findings"])
    assert veridical.load_run("run").findings.equals(run.findings)


@pytest.mark.parametrize(
    ("overrides", "part"),
    [
        ({"seed": 1}, "seed"),
        ({"limit": 2}, "data"),
        ({"options": {"collapse.k": 3}}, "probe options"),
    ],
)
def test_run_with_other_identity_is_not_modified(few_photos, no_report, overrides, part):
    veridical.audit(blurry, few_photos, out="run")
    before = read_files("run")
    with pytest.raises(InputError, match=f"differs in its {part}"):
        veridical.audit(blurry, few_photos, out="run", resume=True, **overrides)
    assert read_files("run") == before


def test_changed_image_changes_identity(few_photos, no_report):
    veridical.audit(blurry, few_photos, out="run")
    Image.fromarray(make_scene_image(99)).save(few_photos / "01.png")
    with pytest.raises(InputError, match="differs in its data"):
        veridical.audit(blurry, few_photos, out="run", resume=True)


@pytest.mark.parametrize("name", ["report.html", "run.json", "thesis.tex"])
def test_unrelated_files_are_not_modified(few_photos, name):
    Path("user").mkdir()
    Path("user", name).write_text('{"user": true}')
    for out in ("user", f"user/{name}"):
        with pytest.raises(InputError):
            veridical.audit(blurry, few_photos, out=out)
    assert read_files("user") == {Path("user", name): b'{"user": true}'}


def test_rerun_only_verifies_and_keeps_added_files(few_photos):
    spy = Spy(revision="1")
    run = veridical.audit(spy.model, few_photos)
    (run.path / "notes.txt").write_text("user")
    before = read_files(run.path)
    shutil.rmtree("cache")
    assert veridical.audit(spy.model, few_photos).path == run.path
    assert (len(spy.images), read_files(run.path)) == (9 + 1, before)  # One verification pass.


def test_unversioned_model_gets_new_directory_unless_resumed(few_photos, no_report):
    first, second, third = (
        veridical.audit(blurry, few_photos, limit=1, resume=resume).path
        for resume in (False, False, True)
    )
    assert first != second == third


def test_locked_directory_is_rejected(few_photos):
    Path("run", WORK_DIRECTORY).mkdir(parents=True)
    with (
        FileLock(Path("run", WORK_DIRECTORY, "lock")),
        pytest.raises(InputError, match="another audit"),
    ):
        veridical.audit(blurry, few_photos, out="run")


def test_run_without_results_removes_its_directory(few_photos):
    Path("bad.jpg").write_text("no")
    with pytest.raises(InputError, match=r"nothing could be tested: bad\.jpg: corrupt"):
        veridical.audit(blurry, "bad.jpg", out="run")
    with pytest.raises(InputError, match=r"shape \(480, 640, 3\)"):
        veridical.audit(Spy(lambda image: image).model, few_photos, out="run")
    assert not Path("run").exists()


def test_format_1_run_loads_reports_and_compares(command):
    shutil.copytree(FORMAT_1_RUN, "run")
    run = veridical.load_run("run")
    assert get_finding(run, "abs_rel", "far").value == pytest.approx(0.2)
    assert (len(run.rows("accuracy")), len(run.rows("collapse"))) == (24, 16)
    assert command("report", "run")[0] == command("compare", "run", "run")[0] == 0


def test_newer_format_is_rejected_with_upgrade_hint():
    record = shutil.copytree(FORMAT_1_RUN, Path("run")) / "run.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(InputError, match="format 2: upgrade"):
        veridical.load_run(record.parent)
