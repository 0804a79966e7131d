"""Retries, changed models and process crashes."""

import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from audits import audit_without_report
from fakes import Spy, exact, get_finding, read_metres, write_depth_set
from kill_points import run_command
from PIL import Image

import veridical
from veridical import InputError
from veridical.engine import runner
from veridical.engine.crashes import CrashLog
from veridical.results.run_directory import RETRY_STATE_DIRECTORY, RunDirectory

CRASHING_MODEL = """
import signal, veridical
from PIL import Image
import numpy as np

@veridical.depth_model(output="metres")
def predict(image):
    if (image == np.asarray(Image.open("data/rgb/02.png"))).all():
        signal.raise_signal(signal.SIGSEGV)  # To this thread, like a real fault.
    return (image[..., 0] * 256.0 + image[..., 1]) / 1000
"""


class MutableModel:
    """A metric model whose scale and fault change without any change to its code."""

    def __init__(self, **options):
        self.scale, self.fault, self.call_count = 1.0, None, 0
        first_image = np.asarray(Image.open("data/rgb/00.png"))

        def predict(image):
            self.call_count += 1
            if self.fault and not np.array_equal(image, first_image):
                return self.fault()
            return read_metres(image) * self.scale

        self.model = veridical.depth_model(predict, output="metres", **options)

    def run_audit(self, out="run", **arguments):
        self.call_count = 0
        return run_audit(self.model, out, **arguments)


@pytest.fixture(autouse=True)
def _write_dataset():
    write_depth_set(Path("data"), count=4)


def run_audit(model, out="run", **arguments):
    return audit_without_report(model, "data", probes="accuracy", out=out, **arguments)


def read_results(directory="run"):
    paths = [*Path(directory).glob("*.*"), *Path(directory).glob("rows/*")]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def raise_outage():
    raise OSError("outage")


def raise_interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("fault", [raise_outage, lambda: np.full((2, 2), np.nan)])
def test_resume_retries_only_failed_inputs(fault):
    mutable = MutableModel(revision="1")
    mutable.fault = fault
    assert get_finding(mutable.run_audit(), "failure_rate").value == 0.75
    mutable.fault = None
    assert get_finding(mutable.run_audit(), "failure_rate").value == 0.75
    retried = mutable.run_audit(resume=True)
    assert (retried.record.models[0].passes.made, mutable.call_count) == (3, 3 + 1)
    assert retried.finding_list == mutable.run_audit("uninterrupted").finding_list
    assert not (retried.path / RETRY_STATE_DIRECTORY).exists()


def test_resume_without_retry_state_measures_everything():
    mutable = MutableModel()
    mutable.fault = raise_outage
    shutil.rmtree(mutable.run_audit().path / RETRY_STATE_DIRECTORY)
    mutable.fault = None
    assert get_finding(mutable.run_audit(resume=True), "abs_rel").n == 4


@pytest.mark.parametrize("step", ["_check_output_kind", "_write_results"])
def test_interrupted_retry_loses_nothing(monkeypatch, step):
    mutable = MutableModel()
    mutable.fault = raise_outage
    mutable.run_audit()
    mutable.fault, before = None, read_results()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(runner._Runner, step, raise_interrupt)
        mutable.run_audit(resume=True)
    if step == "_check_output_kind":
        assert read_results() == before
    else:
        with pytest.raises(InputError, match="unfinished"):
            veridical.load_run("run")
    assert get_finding(mutable.run_audit(resume=True), "abs_rel").n == 4
    assert mutable.call_count == 1


def test_resume_accepts_repaired_input_but_no_other_change():
    repaired, other = Path("data/rgb/01.png"), Path("data/rgb/03.png")
    original_bytes, other_bytes = repaired.read_bytes(), other.read_bytes()
    repaired.write_bytes(b"corrupt")
    assert len(run_audit(exact).record.skipped) == 1
    before = read_results()
    repaired.write_bytes(original_bytes)
    other.write_bytes(original_bytes)
    with pytest.raises(InputError, match="differs in its data"):
        run_audit(exact, resume=True)
    assert read_results() == before
    other.write_bytes(other_bytes)
    resumed, uninterrupted = run_audit(exact, resume=True), run_audit(exact, "uninterrupted")
    assert (resumed.record.skipped, resumed.record.models[0].passes.made) == ([], 1)
    assert (resumed.finding_list, resumed.record.data) == (
        uninterrupted.finding_list,
        uninterrupted.record.data,
    )


@pytest.mark.parametrize("revision", [None, "1"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_changed_model_cannot_resume(monkeypatch, revision, is_finished):
    mutable = MutableModel(revision=revision)
    if is_finished:
        mutable.run_audit()
    else:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(runner._Runner, "_check_output_kind", raise_interrupt)
            mutable.run_audit()
    mutable.scale, before = 1.01, read_results()
    with pytest.raises(InputError, match="predict has changed since the run in run"):
        mutable.run_audit(resume=True)
    assert read_results() == before
    mutable.scale = 1.00001
    assert get_finding(mutable.run_audit(resume=True), "abs_rel").value < 1e-4


def test_changed_model_is_served_no_cached_output():
    mutable = MutableModel(revision="1")
    mutable.run_audit("first", options={"data.frames": "2:"})
    mutable.scale = 1.2
    mutable.run_audit("disjoint", options={"data.frames": ":2"})
    run = mutable.run_audit("all")
    assert (run.record.models[0].passes.made, mutable.call_count) == (2, 2 + 1)
    assert get_finding(run, "abs_rel").value == pytest.approx(0.2, abs=1e-4)


def test_forecast_counts_stale_outputs_as_passes():
    mutable = MutableModel(revision="1")
    mutable.run_audit()
    assert veridical.forecast(mutable.model, "data", probes="accuracy")[0].passes == 0
    mutable.scale = 2
    assert veridical.forecast(mutable.model, "data", probes="accuracy")[0].passes == 4


def test_nondeterministic_model_resumes_but_is_not_served_from_cache():
    rng = np.random.default_rng(0)
    spy = Spy(lambda image: rng.uniform(1, 1.1, image.shape[:2]) / read_metres(image), revision="1")
    first = run_audit(spy.model)
    assert run_audit(spy.model, resume=True).finding_list == first.finding_list
    assert run_audit(spy.model, "second").record.models[0].passes.made == 4


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_segmentation_fault_is_reported_isolated_and_recorded():
    Path("model.py").write_text(CRASHING_MODEL)
    arguments = ["audit", "model.py:predict", "--data=data", "--probe=accuracy", "--out=run"]
    exit_codes = [
        run_command(*arguments, "--resume", stderr_path=f"{index}.log") for index in range(4)
    ]
    assert exit_codes == [-11, -11, 0, 0]
    assert re.search(r"running on \S*02\S*, which now runs alone", Path("1.log").read_text())
    failures = veridical.load_run("run").rows("accuracy")["failure"].dropna()
    assert list(failures) == ["crashed the process 2 times (Segmentation fault)"]


def test_one_kill_records_no_failure():
    (directory := RunDirectory(Path("run"), "run.json")).work_directory.mkdir(parents=True)

    def simulate_kill(*units):
        crashes = CrashLog(directory)
        for unit, change in [("done", 1), *((unit, 1) for unit in units), ("done", -1)]:
            crashes.update_activity("model", unit, change)
        crashes._file.close()

    simulate_kill("unrelated", "crashing")
    with closing(CrashLog(directory)) as crashes:
        assert not crashes.is_suspect("model", "done")
        assert crashes.get_failure("model", "crashing", is_retry=False) is None
        with crashes.isolate_unit("model", "unrelated"):
            pass
    simulate_kill("crashing")
    with closing(CrashLog(directory)) as crashes:
        assert not crashes.is_suspect("model", "unrelated")
        assert "killed" in crashes.get_failure("model", "crashing", is_retry=False)
        assert crashes.get_failure("model", "crashing", is_retry=True) is None
