"""A fault during a run loses no finished work and changes no finding."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import fakes
import fuzzing
import numpy as np
import pytest
from audits import audit_without_report
from fakes import blurry, get_finding, make_scene_image, save_tiny_checkpoint, write_walls
from kill_points import (
    KillPoint,
    preload_torch,
    run_command,
    start_command,
    start_process,
    wait_for_exit,
)

import veridical
from veridical import InputError, ModelFailure
from veridical.core.model_types import DepthRequest
from veridical.engine.batcher import Batcher
from veridical.models.base import Runner

CACHED_AUDIT = ["audit", "fakes:blurry", "--set", "model.revision=1", "--probe", "collapse"]


def read_visible_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    visible = (path for path in paths if not any(part[0] == "." for part in path.parts))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in visible}


def run_with_kills(*arguments, kill_points, check_after_kill):
    """Run a command into `expected`, and then into `killed`, with a restart after each kill."""
    assert run_command(*arguments, "expected") == 0
    shutil.rmtree("cache", ignore_errors=True)
    for point in kill_points:
        assert run_command(*arguments, "killed", kill_point=point) == -signal.SIGKILL, point
        check_after_kill()
    assert run_command(*arguments, "killed") == 0


def run_cached_audit(data, out):
    return audit_without_report("fakes:blurry", data, options={"model.revision": "1"}, out=out)


def test_audit_resumes_after_sigkill(photos):
    def assert_complete_or_rejected():
        expected = veridical.load_run("expected").finding_list
        with suppress(InputError):
            assert veridical.load_run("killed").finding_list == expected
        if (report := Path("killed/report.html")).exists():
            assert report.read_text().rstrip().endswith("</html>")

    points = [
        KillPoint("os.rename", "*/run.json"),
        KillPoint("journal"),
        KillPoint("journal", occurrence=6),
        KillPoint("os.rename", "*/exhibits/*", 2),
        KillPoint("os.rename", "*/rows/*.parquet"),
        KillPoint("os.rename", "*/findings.json"),
        KillPoint("os.rename", "*/report.html"),
    ]
    arguments = [*CACHED_AUDIT, "--data", photos, "--limit=8", "--out"]
    run_with_kills(*arguments, kill_points=points, check_after_kill=assert_complete_or_rejected)
    expected, actual = read_visible_files("expected"), read_visible_files("killed")
    assert actual.keys() == expected.keys()
    assert {name for name in actual if actual[name] != expected[name]} <= {
        "run.json",
        "report.html",
    }


def test_render_resumes_after_sigkill():
    pytest.importorskip("mitsuba")

    def assert_scenes_complete():
        for directory in Path("killed").glob("room-*"):
            expected = read_visible_files(Path("expected", directory.name))
            assert read_visible_files(directory) == expected

    points = [
        KillPoint("open", "*/room-0-0000/*", 3),
        KillPoint("os.rename", "*/room-0-0000"),
        KillPoint("open", "*/room-0-0001/*"),
        KillPoint("os.rename", "*/room-0-0002"),
    ]
    arguments = ["render", "--scenes=3", "--size=64x48"]
    run_with_kills(*arguments, kill_points=points, check_after_kill=assert_scenes_complete)
    assert read_visible_files("killed") == read_visible_files("expected")


def test_tuning_resumes_after_sigkill(tmp_path):
    model = save_tiny_checkpoint(tmp_path / "tiny")
    train, test = write_walls(tmp_path / "a", range(16)), write_walls(tmp_path / "b", [99])
    options = ["method=full", "epochs=4", "oversample=1", "jitter=1", "checkpoint_seconds=0"]
    arguments = ["tune", model, "--data", train, "--test-data", test, "--precision", "fp32"]
    arguments += [*(f"--set=tune.{option}" for option in options), "--out"]

    def assert_final_weights():
        expected = Path("expected/model.safetensors").read_bytes()
        assert Path("killed/model.safetensors").read_bytes() == expected

    def assert_final_weights_if_loadable():
        if Path("killed/config.json").exists():
            assert_final_weights()

    points = [
        KillPoint("os.rename", "*/checkpoint.safetensors"),
        KillPoint("os.rename", "*/checkpoint.safetensors", 4),
        KillPoint("os.rename", "*killed/model.safetensors"),
        KillPoint("os.rename", "*killed/config.json"),
    ]
    with preload_torch():
        run_with_kills(
            *arguments, kill_points=points, check_after_kill=assert_final_weights_if_loadable
        )
    assert_final_weights()


def test_audit_resumes_after_full_disk(photos):
    arguments = [*CACHED_AUDIT, "--data", photos, "--out", "run"]
    # These limits fail the writes of run.json, the journal, an example image and the report.
    for max_file_bytes in (500, 3000, 30_000, 100_000):
        assert run_command(*arguments, max_file_bytes=max_file_bytes) == 3
        assert not Path("run/report.html").exists()
    assert veridical.load_run("run").record.models[0].resumed == 12
    assert run_command(*arguments) == 0
    run_cached_audit(photos, "expected")
    assert Path("run/findings.json").read_bytes() == Path("expected/findings.json").read_bytes()


def test_full_disk_prints_one_line(command, monkeypatch, few_photos):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", raise_no_space)
    exit_code, stdout, stderr = command("audit", "fakes:blurry", "--data", few_photos)
    assert (exit_code, stdout, stderr.count("\n")) == (3, "", 1)
    assert "No space left" in stderr


def test_corrupt_cache_changes_no_finding(few_photos):
    first = run_cached_audit(few_photos, "first")
    truncated, altered, swapped, other = sorted(Path("cache/prediction-store").rglob("*.val"))[:4]
    truncated.write_bytes(truncated.read_bytes()[:-4])
    altered.write_bytes(altered.read_bytes()[:-4] + b"\0\0\0\0")
    shutil.copyfile(other, swapped)
    second = run_cached_audit(few_photos, "second")
    assert (second.record.models[0].passes.made, second.finding_list) == (3, first.finding_list)
    Path("cache/prediction-store/cache.db").write_bytes(b"not a database" * 100)
    assert run_cached_audit(few_photos, "third").finding_list == first.finding_list


def test_read_only_cache_is_not_modified(few_photos):
    first, program = run_cached_audit(few_photos, "first"), [sys.executable, "-m", "veridical"]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root ignores file permissions, and setpriv is not installed")
        program = ["setpriv", "--bounding-set=-dac_override", *program]
    before = read_visible_files("cache")
    subprocess.run(["chmod", "-R", "a-w", "cache"], check=True)
    arguments = [*program, *CACHED_AUDIT, "--data", few_photos, "--out", "second"]
    import_paths = [str(Path(fakes.__file__).parent), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    subprocess.run(["chmod", "-R", "u+w", "cache"], check=True)
    assert result.returncode == 0, result.stderr
    assert "without the cache" in result.stderr
    assert veridical.load_run("second").finding_list == first.finding_list
    assert read_visible_files("cache") == before


def test_concurrent_runs_share_cache_and_lock_directory(few_photos):
    processes = [start_command(*CACHED_AUDIT, "--data", few_photos, "--out", out) for out in "abb"]
    separate_code, *racing_codes = map(wait_for_exit, processes)
    assert separate_code == min(racing_codes) == 0
    assert set(racing_codes) <= {0, 2}
    shutil.rmtree("cache")
    expected = run_cached_audit(few_photos, "expected").finding_list
    assert [veridical.load_run(out).finding_list for out in "ab"] == [expected] * 2


@pytest.fixture
def teardown_event():
    """An event that is set after the test, so that its timed-out threads exit."""
    event = threading.Event()
    yield event
    event.set()


def spin_until(event):
    while not event.is_set():
        pass


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda _: 1 / 0, "raised ZeroDivisionError"),
        (lambda _: np.empty(2**60, np.uint8), "MemoryError"),
        (lambda _: sys.exit(), "raised SystemExit"),
        (spin_until, "timed out"),
        (threading.Event.wait, "timed out"),
    ],
    ids=["raises", "memory", "exits", "spins", "blocks"],
)
def test_model_fault_fails_only_its_unit(few_photos, teardown_event, fault, message):
    failing_image = make_scene_image(1)

    @veridical.depth_model(output="disparity", timeout_seconds=2)
    def faulty(image):
        if np.array_equal(image, failing_image):
            fault(teardown_event)
        return blurry(image)

    run = audit_without_report([blurry, faulty], few_photos)
    expected, actual = (
        rows.set_index("unit") for _, rows in run.rows("collapse").groupby("model", sort=False)
    )
    assert message in actual.loc["01.png", "failure"]
    assert actual["rmse_noise"].dropna().equals(expected["rmse_noise"].drop("01.png"))
    assert get_finding(run, "collapse_ratio", "faulty").failed == 1


def test_timed_out_worker_process_is_restarted(few_photos):
    Path("slow.py").write_text(
        "import pathlib, re\n"
        "def predict(image):\n"
        "    if not (marker := pathlib.Path('started')).exists():\n"
        "        marker.touch(), re.match('(a+)+b', 'a' * 99)\n"
        "    return image[..., 0]\n"
    )
    options = {"model.output": "depth", "model.python": sys.executable, "model.timeout_seconds": 5}
    run = audit_without_report("slow.py:predict", few_photos, options=options)
    assert get_finding(run, "failure_rate").failed == 1


@pytest.mark.parametrize("is_timeout", [False, True], ids=["raises", "times-out"])
def test_failing_input_does_not_fail_its_batch(is_timeout, teardown_event, monkeypatch):
    class FaultyRunner(Runner):
        batch_size = 4

        def forward(self, batch):
            if any(request.seed == 13 for request in batch):
                if is_timeout:
                    teardown_event.wait()
                raise ValueError("invalid seed")
            return [np.full((2, 2), request.seed) for request in batch]

    monkeypatch.setattr("veridical.engine.batcher.MIN_TIMEOUT_SECONDS", 0.5)
    image = make_scene_image(0, (16, 16))
    requests = [DepthRequest.from_image(image, seed=seed) for seed in (1, 2, 3, 4, 5, 13, 6)]
    with closing(Batcher(FaultyRunner())) as batcher:
        outputs = list(batcher.run_requests(requests))
    values = [None if isinstance(item, ModelFailure) else item.values.max() for item in outputs]
    assert values == [1, 2, 3, 4, 5, None, 6]


def test_function_with_changed_closure_gets_no_stale_output(few_photos):
    exponent = 3

    @veridical.depth_model(output="disparity")
    def mutable(image):
        return blurry(image) ** exponent

    def run_audit(model, out=None):
        return audit_without_report(model, few_photos, limit=1, out=out).findings.value[0]

    first_value = run_audit(mutable, "run")
    exponent = 1
    with pytest.raises(InputError, match="may have changed"):
        run_audit(mutable, "run")
    assert first_value != run_audit(mutable) == run_audit(blurry)


@pytest.fixture
def failing_hub(monkeypatch, tmp_path):
    """A hub on loopback that responds to every request with its `status`, and an empty cache."""

    class ErrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(server.status)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_hub_error_prints_one_line(failing_hub, command, status):
    failing_hub.status = status
    exit_code, stdout, stderr = command("audit", "dpt-large")
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert "Intel/dpt-large" in stderr
    assert str(status) in stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("is_offline", [False, True])
def test_downloaded_model_runs_without_hub(failing_hub, few_photos, monkeypatch, is_offline):
    failing_hub.status, commit = 403, "0123456789" * 4
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
    repository = Path("hub/models--Intel--dpt-large")
    save_tiny_checkpoint(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    run = audit_without_report("dpt-large", few_photos, limit=1, precision="fp32")
    assert (run.record.models[0].revision, run.record.models[0].passes.made) == (commit, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_parsers_survive_fuzzing():
    assert wait_for_exit(start_process(fuzzing.main, 200)) == 0
