import os

# OpenMP reads this when torch is imported. Spinning threads would starve the other pytest worker.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests import ONNX Runtime directly, and it reads this when it initializes.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import shutil
from pathlib import Path

import numpy as np
import pytest
from boards import write_boards
from corner import write_corners
from fakes import (
    make_depth_millimetres,
    make_scene_image,
    save_tiny_checkpoint,
    write_depth_set,
    write_photos,
)
from hypothesis import settings

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_cache(tmp_path_factory):
    """Keep shared fixtures, which run before `_isolate_test`, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(tmp_path_factory.mktemp("session-cache")))
        yield


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.setenv("VERIDICAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("VERIDICAL_CACHE_GB", raising=False)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def skip_report():
    """Stop `audit` from rendering example images and report.html, which is most of its time.

    The patch lasts for the module, so request it with `pytestmark`, not from a single test.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("veridical.workflows.audit.write_report", lambda run: None)
        patch.setattr("veridical.engine.runner.select_examples", lambda probe, rows: ())
        yield


@pytest.fixture
def with_report(monkeypatch):
    """Undo `skip_report` for one test."""
    from veridical.engine.examples import select_examples
    from veridical.report.html import write_report

    monkeypatch.setattr("veridical.workflows.audit.write_report", write_report)
    monkeypatch.setattr("veridical.engine.runner.select_examples", select_examples)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A read-only directory of 12 distinct images, enough for confidence intervals."""
    return write_photos(tmp_path_factory.mktemp("photos"), 12)


@pytest.fixture
def few_photos(tmp_path):
    """A writable directory of 3 distinct images."""
    return write_photos(tmp_path / "few", 3)


@pytest.fixture
def real_data():
    if not (directory := os.environ.get("VERIDICAL_TEST_DATA")):
        pytest.skip("VERIDICAL_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture
def command(capsys):
    """A function that runs the CLI in this process, and returns (exit code, stdout, stderr)."""
    from veridical.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def rooms(tmp_path_factory):
    """A read-only dataset of 10 small images that encode their ground truth."""
    return write_depth_set(tmp_path_factory.mktemp("rooms"))


@pytest.fixture(scope="session")
def corners(tmp_path_factory):
    """A read-only dataset of 8 analytic rooms with labels and a mirror."""
    return write_corners(tmp_path_factory.mktemp("corners"))


@pytest.fixture(scope="session")
def boards(tmp_path_factory):
    """A read-only dataset of 8 scenes, each with 3 objects in 4 posed views."""
    return write_boards(tmp_path_factory.mktemp("boards"))


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture(params=["desktop", "phone"])
def tab(browser, request):
    """A page that fails its test on any error. `press_on` taps on a phone, or else clicks."""
    is_phone = request.param == "phone"
    size = {"width": 375, "height": 667} if is_phone else {"width": 1280, "height": 800}
    context = browser.new_context(viewport=size, has_touch=is_phone)
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.requested, page.press_on = [], page.tap if is_phone else page.click
    page.on("request", lambda http_request: page.requested.append(http_request.url))
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    context.close()
    assert not errors


@pytest.fixture
def tiny_hub(tmp_path, monkeypatch):
    """Mock the Hugging Face Hub with tiny random checkpoints under two real model ids."""
    families = {
        "Intel/dpt-large": "dpt",
        "depth-anything/Depth-Anything-V2-Small-hf": "depth_anything",
    }

    def download_snapshot(hub_id, **_):
        if hub_id not in families:
            raise FileNotFoundError("404")
        directory = tmp_path / "hub" / families[hub_id]
        return (
            directory if directory.exists() else save_tiny_checkpoint(directory, families[hub_id])
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    # Converting and checking even a tiny network takes seconds.
    monkeypatch.setattr("veridical.models.runtime.devices._cpu_has_bf16", lambda: False)


@pytest.fixture
def nyu():
    """Write 3 synthetic frames in the NYU Depth V2 format, at the path that `fetch` uses."""
    import scipy.io

    h5py = pytest.importorskip("h5py")
    (directory := Path("datasets/nyu")).mkdir(parents=True)
    with h5py.File(directory / "nyu_depth_v2_labeled.mat", "w") as file:
        file["images"] = np.stack([make_scene_image(seed).T for seed in range(3)])
        depths = np.stack([make_depth_millimetres(seed, (480, 640)).T / 1000 for seed in range(3)])
        file["rawDepths"] = file["depths"] = depths
        file["labels"] = np.ones(depths.shape, "u2")
        for key, texts in {"scenes": "abc", "names": "w"}.items():
            stored = [
                file.create_dataset(f"#refs#/{text}", data=[[ord(text)]], dtype="u2")
                for text in texts
            ]
            file.create_dataset(key, data=[[entry.ref for entry in stored]], dtype=h5py.ref_dtype)
    scipy.io.savemat(directory / "splits.mat", {"testNdxs": [[2], [3]], "trainNdxs": [[1]]})
