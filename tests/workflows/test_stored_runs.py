import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from accuracy_runs import audit_accuracy
from fakes import write_depth_set

import veridical
from veridical import InputError
from veridical.core.progress import Progress
from veridical.workflows.stored_runs import resolve_data_source, resolve_options, restore_models

pytestmark = pytest.mark.usefixtures("skip_report")

MODEL_CODE = """
import pathlib, fakes, veridical

pathlib.Path(__file__).with_name("imported").touch()

@veridical.depth_model(output="metres")
def predict(image):
    return 1.2 * fakes.read_metres(image)
"""
IMPORT_MARKER = Path("imported")
CODE_OPTIONS = [
    {"python": "env"},
    {"code": "clone"},
    {"allow_remote_code": True},
    {"allow_pickle": True},
    {"Allow-Pickle": "true"},
]


@pytest.fixture
def run():
    """A run of `model.py:predict` on `data`, with relative paths, in the directory `run`."""
    Path("model.py").write_text(MODEL_CODE)
    write_depth_set(Path("data"), 2)
    result = audit_accuracy("model.py:predict", "data", "run")
    IMPORT_MARKER.unlink()
    return result


def edit_model(**fields):
    record = json.loads(Path("run/run.json").read_text())
    record["models"][0] |= fields
    Path("run/run.json").write_text(json.dumps(record))
    return veridical.load_run("run")


def restore(run, models=None):
    return restore_models(run, run.record.models, models, Progress(enabled=False))


def test_local_run_is_reopened_from_another_directory(run, command, monkeypatch):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    monkeypatch.setattr("os.chdir", chdir := mock.Mock(wraps=os.chdir))
    assert command("explain", "../run")[0] == 0
    assert command("stimuli", "../run", "--out", "stimuli")[0] == 0
    assert len(list(Path("stimuli").glob("*.png"))) == 2
    chdir.assert_not_called()


def test_module_is_imported_from_the_origin(tmp_path, monkeypatch):
    Path("origin_model.py").write_text(MODEL_CODE)
    original_path = list(sys.path)
    monkeypatch.setattr(sys, "path", list(original_path))
    audit_accuracy("origin_model:predict", write_depth_set(Path("data"), 2), "run")
    sys.path[:] = original_path
    del sys.modules["origin_model"]
    monkeypatch.chdir("run")
    assert len(veridical.explain(".").table) > 1
    assert str(tmp_path) not in sys.path


def test_only_paths_are_resolved(run, tmp_path, monkeypatch):
    Path("env").mkdir()
    monkeypatch.chdir("data")
    run = veridical.load_run("../run")
    paths = {"points": "a.csv", "weights": "w", "python": "env", "protocol": "p.toml-nyu"}
    assert resolve_options(run, "x", paths) == {
        f"x.{name}": str(tmp_path / path) for name, path in paths.items()
    }
    others = {"protocol": "nyu", "python": "python3", "pairs": 4, "split": "data"}
    assert list(resolve_options(run, "x", others).values()) == list(others.values())
    for source, expected in [("sample", "sample"), ("nyu:a", f"nyu:{tmp_path}/a")]:
        data = run.record.data.model_copy(update={"source": source})
        edited = veridical.Run(run.path, run.record.model_copy(update={"data": data}))
        assert resolve_data_source(edited) == expected


def test_foreign_run_imports_code_only_with_the_model_flag(run, command, monkeypatch):
    monkeypatch.setenv("VERIDICAL_CACHE", "another-users-cache")
    exit_code, _, error = command("explain", "run")
    assert (exit_code, IMPORT_MARKER.exists()) == (2, False)
    assert "--model model.py:predict" in error
    assert command("explain", "run", "--model", "model.py:predict")[0] == 0
    assert IMPORT_MARKER.exists()


def test_trust_does_not_extend_to_a_copy_with_other_code(run):
    shutil.copytree("run", "download/run")
    shutil.copy("model.py", "download")
    with pytest.raises(InputError, match="not made by you"):
        restore(veridical.load_run("download/run"))


def test_edited_source_or_option_is_untrusted(run):
    assert restore(run)[0] == {"predict": "model.py:predict"}
    for source in ("other.py:predict", "fakes:far", "label=other.py:predict"):
        with pytest.raises(InputError, match="not made by you"):
            restore(edit_model(source=source))
    for source in ("model.py:predict", "Intel/dpt-large"):
        for options in CODE_OPTIONS:
            with pytest.raises(InputError, match=r"--set model\.predict\."):
                restore(edit_model(source=source, options=options))


def test_passing_a_model_does_not_authorize_stored_code_options(run):
    for options in CODE_OPTIONS:
        edited = edit_model(options=options | {"flip": True})
        assert restore(edited, "model.py:predict")[1] == {"model.predict.flip": True}


def test_model_without_code_needs_no_trust(run):
    for source in ("Intel/dpt-large", "saved:predictions", "model.onnx"):
        assert restore(edit_model(source=source))[0] == {"predict": source}


def test_reusing_a_run_directory_does_not_trust_its_stored_source(run):
    edit_model(source="other.py:predict")
    veridical.audit("model.py:predict", "data", probes="accuracy", out="run", resume=True)
    with pytest.raises(InputError, match="not made by you"):
        restore(veridical.load_run("run"))
