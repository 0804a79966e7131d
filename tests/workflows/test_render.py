import numpy as np
import pytest
from PIL import Image

import veridical
from veridical.data.builtin import RENDERED_DIRECTORY
from veridical.data.options import DataOptions
from veridical.data.registry import open_dataset
from veridical.workflows import render

ALL_LAYERS = {"depth", "labels", "instances", "pose", "depicted_depth", "twin", "pairs"}


def load_samples(directory):
    units = open_dataset(directory, DataOptions()).units
    return {unit.name: unit.load(ALL_LAYERS) for unit in units}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_interrupted_render_resumes_with_identical_output(tmp_path, monkeypatch):
    options = {"size": "64x48", "scenes": 2, "progress": False}
    veridical.render("complete", **options)
    written_names, original = [], render.write_scene

    def interrupt_second_write(directory, *args, **kwargs):
        original(directory, *args, **kwargs)
        written_names.append(directory.name)
        if len(written_names) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(render, original.__name__, interrupt_second_write)
    with pytest.raises(KeyboardInterrupt):
        veridical.render("resumed", **options)
    assert len(load_samples(tmp_path / "resumed")) == 1
    veridical.render("resumed", **options)
    assert written_names == ["room-0-0000", "room-0-0001", "room-0-0001"]
    assert read_files(tmp_path / "resumed") == read_files(tmp_path / "complete")
    with pytest.raises(veridical.InputError, match="was not rendered with these settings"):
        veridical.render("complete", size="128x96", scenes=1)


def test_bundled_sample_is_small_and_reproducible(tmp_path):
    assert sum(map(len, read_files(RENDERED_DIRECTORY).values())) < 6e6
    (directory,) = veridical.render(tmp_path, scenes=1, seed=7, compact=True)
    # The path tracer's sampling noise differs between Mitsuba releases, and has zero mean.
    for name, tolerance in [("depth/view.png", 0.05), ("rgb/view.jpg", 3)]:
        actual = np.asarray(Image.open(directory / name), int)
        difference = actual - np.asarray(
            Image.open(RENDERED_DIRECTORY / directory.name / name), int
        )
        assert np.abs(difference).mean() < tolerance
        assert abs(difference.mean()) < tolerance / 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kind", "miror"], "miror is not a kind of scene"),
        (["--scenes", "0"], "scenes = 0"),
        (["--size", "641x480"], "a multiple of 4"),
        (["--size", "480x640"], "1 to 2 times the height"),
    ],
)
def test_invalid_argument_returns_exit_code_2_and_writes_nothing(
    command, tmp_path, arguments, message
):
    exit_code, _, stderr = command("render", "out", *arguments)
    assert (exit_code, message in stderr, (tmp_path / "out").exists()) == (2, True, False)


def test_render_command_writes_loadable_scene(command, tmp_path):
    exit_code, stdout, _ = command("render", "my scenes", "--scenes", 1, "--size", "64x48")
    assert (exit_code, "--data 'my scenes'" in stdout) == (0, True)
    assert list(load_samples(tmp_path / "my scenes")) == ["room-0-0000/view"]
    assert command("list", "scenes")[1].count("anamorphic") >= 2
