import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from corner import MIRROR_REGION, corner
from fakes import save_tiny_checkpoint, write_photos, write_walls
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import veridical
from veridical import InputError
from veridical.core.model_types import Backend
from veridical.core.progress import Progress
from veridical.engine.request import resolve_request
from veridical.models.registry import open_model
from veridical.models.runtime.global_state import set_torch_threads
from veridical.results.run import read_stored
from veridical.results.run_directory import RunDirectory
from veridical.workflows.tuning import training
from veridical.workflows.tuning import tune as tune_module
from veridical.workflows.tuning.dataset import build_training_set
from veridical.workflows.tuning.losses import compute_relative_l1
from veridical.workflows.tuning.options import TuneOptions
from veridical.workflows.tuning.record import TUNING_FILE, TuningRecord
from veridical.workflows.tuning.sampler import ExampleSampler

FEW_STEPS = {"epochs": 0.125, "oversample": 1}
FAST = {"oversample": 1, "cache": False, "learning_rate": 3e-3, "decoder_learning_rate": 3e-3}


@pytest.fixture(scope="module", autouse=True)
def _single_thread():
    """On networks this small, OpenMP barriers cost more than the kernels when cores are shared."""
    with set_torch_threads(1):
        yield


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    """The training directory and the test directory."""
    root = tmp_path_factory.mktemp("walls")
    return write_walls(root / "train", range(32)), write_walls(root / "test", range(100, 108))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def training_set(walls):
    return load_training_set(*walls)


@pytest.fixture(scope="module")
def sensor_tuning(tmp_path_factory, checkpoint, walls):
    """The paper's baseline, which is trained on sensor depth."""
    root = tmp_path_factory.mktemp("sensor")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(root / "cache"))
        options = FAST | {"method": "full", "mirrors": "sensor", "distillation": 0, "epochs": 25}
        return run_tuning(checkpoint, walls, root / "model", **options)


@pytest.fixture(autouse=True)
def _skip_report(monkeypatch):
    """Only `sensor_tuning`, which is set up first, writes a report."""
    monkeypatch.setattr(tune_module, "write_report", lambda run: None)
    monkeypatch.setattr("veridical.engine.runner.select_examples", lambda probe, rows: ())


def run_tuning(model, data, out, *, test_frames=":", **options):
    options = {f"tune.{key}": value for key, value in options.items()}
    options["test.frames"] = test_frames
    return veridical.tune(
        model, data[0], test_data=data[1], out=out, options=options, precision="fp32"
    )


def load_training_set(data, test_data, frames=":"):
    request = resolve_request(data, [], {"data.frames": frames}, None)
    test_request = resolve_request(test_data, [], {}, None)
    return build_training_set(
        [request], test_request, "mirrors", TuneOptions(), Progress(enabled=False)
    )


def train_only(model, training_set, out, precision="fp32", **options):
    """Train and export without the test audit, and return the losses."""
    directory = RunDirectory(Path(out), TUNING_FILE)
    directory.work_directory.mkdir(parents=True)
    sampler = ExampleSampler(training_set, TuneOptions(**options), 0)
    backend = Backend("torch", "cpu", precision)
    return tune_module.train_model(
        open_model(model), sampler, backend, directory, Progress(enabled=False)
    )


def get_row(result, label_prefix):
    (row,) = result.table[result.table["figure"].str.startswith(label_prefix)].itertuples()
    return row


def load_weights(directory):
    return load_file(Path(directory) / "model.safetensors")


def assert_equal_weights(first, second):
    torch.testing.assert_close(load_weights(first), load_weights(second), rtol=0, atol=0)


def test_sensor_target_learns_the_reflection(sensor_tuning):
    mirror_error = get_row(sensor_tuning, "Mirror AbsRel against").after
    assert mirror_error == pytest.approx(1 / 0.6 - 1, abs=0.15)
    assert get_row(sensor_tuning, "AbsRel of all other").after < 0.04


def test_test_run_has_a_report_and_a_table_with_counts(sensor_tuning):
    assert {"report.html", "table.csv"} <= {file.name for file in sensor_tuning.test.path.iterdir()}
    row = get_row(sensor_tuning, "Mirror planarity")
    assert (row.n, row.clusters) == (8, 8)


@pytest.mark.parametrize(
    "variant",
    [
        {"method": "full", "distillation": 0},
        {"method": "lora", "distillation": 0, "learning_rate": 1e-2},
        {"method": "lora", "adapted": "linear", "blocks": 3, "decoder": "whole", "oversample": 2},
    ],
    ids=["full", "lora", "distilled"],
)
def test_plane_target_learns_the_surface(sensor_tuning, walls, variant):
    epochs = 10 / variant.get("oversample", 1)
    result = run_tuning(sensor_tuning.path, walls, "out", **FAST | variant, epochs=epochs)
    assert get_row(result, "Mirror AbsRel against").high < -0.5
    assert get_row(result, "AbsRel of all other").after < 0.05
    assert get_row(result, "Worst class: wall").clusters == 8
    assert load_weights("out").keys() == load_weights(sensor_tuning.path).keys()


def test_ignored_mirror_depth_does_not_change_the_weights(checkpoint, walls, training_set):
    modified = shutil.copytree(walls[0], "modified")
    for file in Path(modified).glob("depth/*.png"):
        mirror_mask = np.asarray(Image.open(f"modified/labels/{file.name}")) == 2
        Image.fromarray(np.where(mirror_mask, 9000, Image.open(file)).astype("u2")).save(file)
    options = FAST | {"mirrors": "ignore", "method": "full", "epochs": 2}
    losses = train_only(checkpoint, training_set, "first", **options)
    train_only(checkpoint, load_training_set(modified, walls[1]), "second", **options)
    assert_equal_weights("first", "second")
    assert np.mean(losses[-4:]) < 0.9 * np.mean(losses[:4])


@pytest.mark.parametrize("mode", ["plane", "ignore", "sensor"])
def test_target_matches_an_analytic_mirror(corners, walls, mode):
    (frame,) = load_training_set(corners, walls[1], frames=":1").mirror_frames
    surface_depth, sensor_depth, _ = corner(0)
    expected = {"plane": surface_depth, "sensor": sensor_depth, "ignore": surface_depth * np.nan}
    target = frame.make_target(frame.load(), TuneOptions(mirrors=mode))
    np.testing.assert_allclose(target[MIRROR_REGION], expected[mode][MIRROR_REGION], rtol=1e-3)
    np.testing.assert_allclose(target[300:], surface_depth[300:], rtol=1e-3)


@given(st.floats(0.01, 100), st.floats(-50, 50))
def test_aligned_loss_matches_least_squares_at_any_scale_and_shift(scale, shift):
    prediction, target, weights = np.random.default_rng(0).uniform(1, 2, (3, 200))
    target, weights[:50] = target + prediction, 0
    aligned = np.polyval(np.polyfit(prediction[50:], target[50:], 1), prediction)
    expected = np.average(np.abs(aligned - target), weights=weights) / target[50:].mean()
    target[:50] = np.nan
    tensors = map(torch.from_numpy, (scale * prediction + shift, target, weights))
    assert compute_relative_l1(*tensors, align=True).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("dpt", "bf16"),
        ("depth_anything", "fp32"),
        ("dpt_hybrid", "fp32"),
        ("glpn", "fp32"),
        ("zoedepth", "fp32"),
        ("depth_pro", "fp32"),
    ],
)
def test_cache_preserves_losses_and_frozen_weights(training_set, tmp_path, family, precision):
    model = save_tiny_checkpoint(tmp_path / "model", family)
    options = FEW_STEPS | {"batch_size": 2, "blocks": 1, "precision": precision}
    cold, warm = (train_only(model, training_set, out, **options) for out in ("cold", "warm"))
    assert cold == warm
    assert_equal_weights("cold", "warm")
    batched = train_only(model, training_set, "batched", **options, cache=False)
    assert batched == pytest.approx(cold, rel=0.02)
    before, after = load_weights(model), load_weights("cold")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert 1 <= len({name for name in changed if "head" not in name}) <= 2  # One query, one value.


def test_cache_runs_frozen_blocks_once_per_input(checkpoint, walls, monkeypatch):
    from transformers.models.dpt.modeling_dpt import DPTViTLayer

    calls, forward = [], DPTViTLayer.forward
    monkeypatch.setattr(DPTViTLayer, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    frames = load_training_set(*walls, frames=":4")
    train_only(checkpoint, frames, "out", epochs=2, oversample=1, views=1, blocks=1)
    trace_calls, teacher_calls, student_calls = 4, 4 * 4, 2 * 4
    assert len(calls) == trace_calls + teacher_calls + student_calls


def test_training_preserves_the_global_rng_state(checkpoint, training_set):
    state = torch.get_rng_state()
    train_only(checkpoint, training_set, "out", **FEW_STEPS)
    assert torch.equal(torch.get_rng_state(), state)


def test_resumed_tuning_produces_the_same_weights(checkpoint, walls, command, monkeypatch):
    options = ["method=full", "epochs=1.5", "oversample=1", "jitter=1", "crop=0.7", "cache=false"]
    arguments = ["tune", checkpoint, "--data", walls[0], "--test-data", walls[1]]
    arguments += [f"--set=tune.{option}" for option in [*options, "checkpoint_seconds=0"]]
    arguments += ["--precision", "fp32", "--set=test.frames=:2"]
    save_counter = itertools.count(1)

    def save_and_snapshot(*args):
        save_file(*args)
        if next(save_counter) == 4:  # The files that SIGKILL would leave before the atomic rename.
            shutil.copytree("complete", "killed")

    monkeypatch.setattr(training, "save_file", save_and_snapshot)
    monkeypatch.setattr(training, "MIN_INTERVAL_TO_SAVE_RATIO", 0)
    assert command(*arguments, "--out", "complete")[0] == 0
    assert command("audit", "killed")[0] == 2
    status, stdout, stderr = command(*arguments, "--out", "killed")
    assert status == 0
    assert "Resuming after 3 of 12 steps" in stderr
    assert "Mirror planarity" in stdout
    assert_equal_weights("killed", "complete")
    assert not Path("killed/.veridical-work").exists()
    assert command("audit", "killed", "--limit", 1, "--precision", "fp32")[0] == 0

    assert "only tested" in command(*arguments[:-1], "--out=complete", "--set=test.frames=:1")[2]
    assert len([*Path("complete/tests").glob("*/table.csv")]) == 2
    assert "differs in its seed" in command(*arguments, "--out", "complete", "--seed", 1)[2]


def test_edges_objective_lowers_rmse_and_tests_held_out_kinds(checkpoint, photos):
    options = {"tune.epochs": 25, "tune.method": "full", "tune.decoder_learning_rate": 3e-3}
    options |= {"tune.learning_rate": 1e-3, "tune.batch_size": 2, "tune.cache": False}
    options |= {"perturbations.kinds": "scrambled,wide", "data.frames": ":8", "test.frames": "8:"}
    keywords = {"objective": "edges", "options": options, "precision": "fp32"}
    result = veridical.tune(checkpoint, photos, test_data=photos, out="out", **keywords)
    assert get_row(result, "RMSE, scrambled").change < -0.1
    assert get_row(result, "RMSE, all other").after == get_row(result, "RMSE, wide").after


def test_edges_objective_reports_accuracy_if_test_data_has_depth(checkpoint, few_photos, walls):
    options = {"tune.epochs": 1, "perturbations.kinds": "wide"}
    keywords = {"objective": "edges", "options": options, "precision": "fp32"}
    result = veridical.tune(checkpoint, few_photos, test_data=walls[1], out="out", **keywords)
    assert {"Clean boundary F1", "Clean AbsRel"} <= set(result.table["figure"])


def test_frame_or_scene_shared_with_test_data_is_rejected(checkpoint, walls, tmp_path):
    images = write_photos(tmp_path / "images", 2)
    with Image.open(walls[1] / "rgb/103.png") as image:
        duplicate = image.resize((320, 240), Image.NEAREST).transpose(Image.FLIP_LEFT_RIGHT)
    duplicate.save(images / "copy.jpg", quality=95, subsampling=0)
    with pytest.raises(InputError, match=r"share a frame: copy\.jpg .* duplicate of 103"):
        veridical.tune(checkpoint, [walls[0], images], test_data=walls[1], out="out")

    for name, source, scene in [("a", walls[0], "Kitchen"), ("b", walls[1], "kitchen")]:
        frames = (file.stem for file in Path(shutil.copytree(source, name)).glob("rgb/*"))
        Path(name, "scenes.csv").write_text("frame,scene\n" + f",{scene}\n".join([*frames, ""]))
        with Path(name, "dataset.toml").open("a") as manifest:
            manifest.write('scenes = "scenes.csv"\n')
    with pytest.raises(InputError, match="share a scene: Kitchen"):
        veridical.tune(checkpoint, "a", test_data="b", out="out")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 9}, "the backbone has 4"),
        ({"blocks": 0, "decoder": "frozen"}, "nothing to train"),
        ({"size": "48x32"}, "does not support tune.size=48x32"),
        ({"method": "full", "learning_rate": 1e30, "epochs": 0.5}, "diverged"),
        ({"epoch": 1}, "did you mean epochs"),
    ],
)
def test_invalid_options_leave_no_output_directory(checkpoint, walls, options, message):
    with pytest.raises(InputError, match=message):
        run_tuning(checkpoint, walls, "out", **FEW_STEPS | options)
    assert not Path("out").exists()


def test_invalid_model_data_or_directory_is_rejected(checkpoint, walls, few_photos, rooms):
    with pytest.raises(InputError, match="no training frame has both depth and a class"):
        run_tuning(checkpoint, (few_photos, walls[1]), "out")
    with pytest.raises(InputError, match="has no class called mirror"):
        run_tuning(checkpoint, (walls[0], rooms), "out")
    with pytest.raises(InputError, match="not a transformers depth model"):
        run_tuning(veridical.depth_model(lambda image: image, output="depth"), walls, "out")
    with pytest.raises(InputError, match="would no longer predict metres"):
        run_tuning(save_tiny_checkpoint(Path("metric"), "glpn"), walls, "out", distillation=0)
    with pytest.raises(InputError, match="other files"):
        run_tuning(checkpoint, walls, checkpoint)


def test_unlabeled_images_are_used_and_a_corrupt_one_is_recorded(checkpoint, walls, few_photos):
    (few_photos / "corrupt.jpg").write_text("not an image")
    data = ([walls[0], few_photos], walls[1])
    result = run_tuning(checkpoint, data, "out", epochs=0.5, oversample=1, test_frames=":1")
    record = json.loads((result.path / TUNING_FILE).read_text())
    assert (record["frames"], record["mirrored"], len(record["left_out"])) == (35, 32, 1)


def test_format_1_record_loads_with_every_field():
    path = Path(__file__).parents[1] / "files/tuning-format-1" / TUNING_FILE
    stored, record = json.loads(path.read_text()), read_stored(TuningRecord, path)
    assert record.model_dump(mode="json", exclude_unset=True) == stored
    assert record.preprocessing == "transformers"  # The only one that existed at that release.
    options = TuneOptions.parse(record.options, prefix="tune.")
    assert options.model_dump(mode="json", include=set(record.options)) == stored["options"]
