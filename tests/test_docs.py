import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from fakes import (
    get_finding,
    make_depth_millimetres,
    make_scene_image,
    save_tiny_checkpoint,
    write_photos,
)
from PIL import Image

import veridical
from veridical.core import plugins
from veridical.probes.common.published_results import load_paper_tables
from veridical.probes.scrambled.collapse import Collapse
from veridical.workflows.render import KINDS

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def list_commands(name):
    blocks = re.findall(r"```sh\n(.*?)```", read_page(name), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def run_page_commands(name, command):
    """Run a page's shell commands verbatim, and return their outputs."""
    outputs = []
    for program, *arguments in list_commands(name):
        exit_code, output, errors = command(*arguments)
        assert (program, exit_code) == ("veridical", 0), output + errors
        outputs.append(output)
    return outputs


def test_readme_python_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", read_page("README.md"), re.DOTALL)
    exec(code, names := {"__name__": __name__})
    assert names["run"].findings.low.notna().all()


def test_choosing_guide_commands_succeed(tiny_hub, command):
    write_photos(Path("photos"), 3)
    points = (f"{n:02}.png,{80 * k},{60 * k},{k}\n" for n in range(3) for k in range(1, 7))
    Path("tape.csv").write_text("image,x,y,distance_m\n" + "".join(points))
    forecast, audit, _, table = run_page_commands("docs/guides/choosing.md", command)
    assert "Passes" in forecast
    assert "dpt-large minus depth-anything-v2-small" in audit
    assert "| Finding | dpt-large | depth-anything-v2-small |" in table


def test_gating_guide_passes_export_and_fails_wrong_normalization(command):
    pytest.importorskip("onnxruntime")
    import torch
    from transformers import AutoModelForDepthEstimation, pipeline

    settings = save_tiny_checkpoint(Path("checkpoint")) / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"resample": 2}))
    network = AutoModelForDepthEstimation.from_pretrained("checkpoint")
    torch.onnx.export(network, (torch.zeros(1, 3, 64, 64),), "model.onnx", dynamo=False)
    # The ground truth is the checkpoint's prediction with 5 % noise.
    predict, rng = pipeline("depth-estimation", "checkpoint"), np.random.default_rng(0)
    Path("robot/depth").mkdir(parents=True)
    for path in write_photos(Path("robot/rgb"), 8).iterdir():
        disparity = predict(str(path))["predicted_depth"].numpy()
        metres = 1 / (0.2 + (disparity - disparity.min()) / np.ptp(disparity))
        millimetres = metres * rng.uniform(950, 1050, metres.shape)
        Image.fromarray(millimetres.astype("u2")).save(f"robot/depth/{path.name}", compress_level=0)
    (manifest,) = re.findall(r"```toml\n(.*?)```", read_page("docs/guides/gating.md"), re.DOTALL)
    Path("robot/dataset.toml").write_text(manifest)

    assert "No regression past the margin" in run_page_commands("docs/guides/gating.md", command)[2]
    _, (_, *gate), (_, *compare), _ = list_commands("docs/guides/gating.md")
    shutil.rmtree("candidate")
    command(*(argument.replace("=half", "=imagenet") for argument in gate))
    assert command(*compare)[0] == 1


def test_reproducing_guide_commands_succeed(tiny_hub, nyu, command):
    listing, _, table, latex = run_page_commands("docs/guides/reproducing.md", command)
    assert "collapse-kitti" in listing
    assert "Substituted: 3 of nyu:datasets/nyu" in table
    assert r"2.34$\times$" in latex


def test_example_plugin_installs_and_audits(command, monkeypatch):
    plugin, dist_info = ROOT / "examples/plugin", Path("site/example-1.0.dist-info")
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: example\nVersion: 1.0\n")
    groups = tomllib.loads(read_page(plugin / "pyproject.toml"))["project"]["entry-points"]
    sections = (f"[{group}]\n{k} = {v}\n" for group in groups for k, v in groups[group].items())
    (dist_info / "entry_points.txt").write_text("".join(sections))
    monkeypatch.syspath_prepend(dist_info.parent.absolute())
    monkeypatch.syspath_prepend(plugin)
    for directory in (Path("robot/hall"), Path("robot/yard")):
        directory.mkdir(parents=True)
        Image.fromarray(make_scene_image(len(str(directory)))).save(directory / "1.color.png")
        Image.fromarray(make_depth_millimetres(0, (480, 640))).save(directory / "1.depth.png")

    _, (_, *arguments) = list_commands("docs/plugins.md")
    assert command(*arguments, "--probe", "accuracy", "--out", "run")[0] == 0
    run = veridical.load_run("run")
    assert get_finding(run, "abs_rel").clusters == 2
    # The model is equivariant to horizontal flips.
    assert run.rows("mirroring")["rmse"].max() < 1e-5
    assert run.read_visualizations("mirroring").strips


def test_links_and_anchors_resolve():
    def list_anchors(file):
        headings = re.findall(r"^#+ (.*)", read_page(file), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    for file in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read_page(file)):
            assert (target := file.parent / path if path else file).exists(), f"{file}: {path}"
            assert not anchor or anchor in list_anchors(target), f"{file}: {path}#{anchor}"


@pytest.mark.parametrize("name", plugins.list_entry_points("probes"))
def test_each_probe_has_a_page_with_all_its_options(name):
    text, probe = (
        read_page(f"docs/probes/{name}.md"),
        plugins.list_entry_points("probes")[name].load(),
    )
    for heading in ("Method", "Findings", "How to read it", "Options", "Our own choices", "Source"):
        assert f"\n## {heading}\n" in text
    for option in probe.model_fields.keys() - (Collapse.model_fields if name != "collapse" else ()):
        assert option in {"scale_free", "sparse"} or re.search(rf"[`.]{option}[`=]", text)
    assert f"]({name}.md)" in read_page("docs/probes/README.md")


def test_every_scene_dataset_study_and_extra_is_in_the_manual():
    extras = tomllib.loads(read_page("pyproject.toml"))["project"]["optional-dependencies"]
    for names, text in [
        (KINDS, read_page("docs/rendering.md")),
        (
            plugins.list_entry_points("datasets"),
            read_page("docs/datasets.md") + read_page("docs/data.md"),
        ),
        (load_paper_tables(), read_page("docs/papers.md")),
        (extras, read_page("docs/install.md")),
    ]:
        assert [name for name in names if f"`{name}`" not in text] == []


def test_missing_extra_names_its_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "mitsuba", None)
    exit_code, _, error = command("render", "scenes")
    assert exit_code == 2
    assert re.fullmatch(
        r"veridical: the render extra is not installed: pip install 'mitsuba>=[\d.]+'\n", error
    )


def test_ci_runs_the_readme_test_command():
    _, test_command = list_commands("README.md")
    ci_lines = read_page(".ci/run").splitlines()
    for step in " ".join(test_command).split(" && "):
        assert step in ci_lines


def test_requires_python_matches_the_python_version_file():
    major, minor = map(int, read_page(".python-version").split("."))
    project = tomllib.loads(read_page("pyproject.toml"))["project"]
    assert project["requires-python"] == f">={major}.{minor},<{major}.{minor + 1}"
