from pathlib import Path

import pytest
from accuracy_runs import skip_report
from fakes import blurry, get_finding, save_tiny_checkpoint, write_walls

import veridical
from veridical import InputError
from veridical.core import plugins
from veridical.core.options import group_options
from veridical.models.aliases import ALIASES
from veridical.models.registry import open_model
from veridical.probes.accuracy.protocol import load_builtin_protocols
from veridical.probes.common.published_results import NO_MODEL, load_paper_tables
from veridical.workflows.tuning.options import TuneOptions


@pytest.fixture(autouse=True)
def _skip_report():
    with skip_report():
        yield


@pytest.mark.parametrize("name", load_paper_tables())
def test_recipe_references_valid_data_probe_options_and_metrics(name):
    study = load_paper_tables()[name]
    settings = group_options(study.options | study.data_options)
    assert study.data is None or study.data in plugins.list_entry_points("datasets")
    assert settings.get("accuracy", {"protocol": "plain"})["protocol"] in load_builtin_protocols()
    if study.tuned_model:
        for row in study.models.values():
            TuneOptions.parse(group_options(study.options | row.options)["tune"], prefix="")
        assert study.tuned_model in ALIASES
        return
    probe = plugins.list_entry_points("probes")[study.probe].load()
    probe.parse(settings.get(study.probe, {}), prefix="")
    metric_names = {metric.name for metric in probe().analysis.metrics}
    for alias, row in study.models.items():
        assert {key.split("/")[0] for key in row.published} <= metric_names
        if alias != NO_MODEL:
            open_model(alias).with_options(group_options(row.options).get("model", {}))


def test_unavailable_models_and_substituted_data_are_reported(tiny_hub, few_photos, command):
    exit_code, output, _ = command("reproduce", "collapse", "--data", few_photos, "--out", "run")
    run = veridical.load_run("run")
    assert (exit_code, [model.label for model in run.record.models]) == (0, ["dpt-large"])
    assert run.record.probes[0].options["seeds"] == "paper"
    (ratio,) = (line.split() for line in output.splitlines() if "Collapse ratio" in line)
    assert (ratio[2], ratio[-1]) == (f"{get_finding(run, 'collapse_ratio').value:.2f}×", "2.34×")
    assert "* Substituted: 3 of " in output
    assert "in place of 1,449 of NYU" in " ".join(output.split())
    assert output.count("Not run: ") == 3


def test_model_outside_the_paper_is_compared_with_published_range(few_photos):
    models = {"custom": blurry, "dpt-large": "fakes:local"}
    result = veridical.reproduce("ladder", few_photos, models=models, options={"ladder.k": 9})
    table = result.table.set_index(["figure", "model"]).loc["Collapse ratio, condition scrambled"]
    assert table.loc["custom", ["theirs", "theirs_up_to"]].tolist() == [1.88, 3.2]
    assert table.loc["dpt-large", "theirs"] == 2.34
    measured = get_finding(result.runs[0], "collapse_ratio", "custom", condition="scrambled")
    assert table.loc["custom", "ours"] == measured.value
    assert {"ladder.k=9", "fakes:local, in place of dpt-large"} < set(result.substituted)


def test_complete_recipe_has_no_substitutions(tiny_hub, nyu, monkeypatch):
    tables = load_paper_tables()
    monkeypatch.setitem(tables, "collapse", tables["collapse"].model_copy(update={"unit_count": 3}))
    result = veridical.reproduce("collapse", models="dpt-large")
    assert result.runs[0].record.data.options == {"split": "all"}
    assert (result.substituted, result.left_out) == ([], {})


def test_stimulus_only_study_makes_no_forward_pass():
    result = veridical.reproduce("priors", limit=1)
    assert result.table["ours"].notna().all()
    assert result.runs[0].record.models[0].passes.made == 0


def test_tuning_study_has_a_row_per_variant(monkeypatch):
    monkeypatch.setattr("veridical.workflows.tuning.tune.write_report", lambda run: None)
    monkeypatch.setattr("veridical.engine.runner.select_examples", lambda probe, rows: ())
    train, test = write_walls(Path("train"), range(2)), write_walls(Path("test"), [9])
    table = veridical.reproduce(
        "mirror-tuning",
        train,
        test_data=test,
        models=save_tiny_checkpoint(Path("tiny")),
        options={"tune.epochs": 0.5},
        precision="fp32",
    ).table.dropna(subset="theirs")
    assert table["model"].tolist() == ["sensor", "ignore", "plane", "plane-lora"]
    assert table["ours"].notna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"study": "colapse"}, "did you mean collapse"),
        ({"study": "focal"}, "none of the paper's models can be run here"),
        ({"study": "mirror-tuning"}, "--test-data"),
        ({"study": "collapse", "test_data": "sample"}, "does not fine-tune"),
        ({"study": "collapse", "limit": 0}, "limit = 0"),
    ],
)
def test_invalid_arguments_raise_input_error(tiny_hub, arguments, message):
    with pytest.raises(InputError, match=message):
        veridical.reproduce(**arguments)


def test_every_recipe_names_the_preprocessing_of_its_checkpoints():
    for name, study in load_paper_tables().items():
        rows = {study.tuned_model: None} if study.tuned_model else study.models
        for label, row in rows.items():
            alias = ALIASES.get(label)
            if alias and not alias.family and alias.output not in ("text", "segments"):
                assert study.preprocessing or "model.preprocessing" in row.options, name


def test_recipe_preprocessing_replaces_the_default_unless_it_is_set(tmp_path, few_photos):
    directory = save_tiny_checkpoint(tmp_path / "tiny", "depth_anything")
    for options, expected in [({}, "transformers"), ({"model.preprocessing": "paper"}, "paper")]:
        result = veridical.reproduce(
            "collapse", few_photos, models=directory, options=options, limit=1, precision="fp32"
        )
        assert result.runs[0].record.models[0].options["preprocessing"] == expected
