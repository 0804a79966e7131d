import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from corner import model
from fakes import get_finding, make_scene_image
from PIL import Image
from statsmodels.stats.inter_rater import cohens_kappa, fleiss_kappa

import veridical
from veridical.stimuli.ordinal import TRANSFORMS

height = model("height", lambda image: np.indices(image.shape[:2])[0] + 1.0, "disparity")


def read_stimuli(directory):
    text = Path(directory, "trials.js").read_text()
    return json.loads(text.removeprefix("const STUDY = ").removesuffix(";\n"))["pairs"]


def write_pairs(directory, closer):
    """Write 16 pairs in 8 images, in the paper's JSON format. Point a is on the right in half."""
    directory.mkdir()
    pairs = []
    for index in range(16):
        image_name = f"secret{index // 2}.png"
        Image.fromarray(make_scene_image(index // 2, (90, 120))).save(directory / image_name)
        a, b = [(20, 20 + index), (100, 70)][:: 1 if index % 4 < 2 else -1]
        labels = {"category": ["mirror", "normal"][index % 2], "why": "<b>because</b>"}
        pairs.append({"img": image_name, "a": a, "b": b, "closer": closer, **labels})
    credits = [{"img": "secret0.png", "source": "<i>A museum</i>", "license": "CC0"}]
    (directory / "pairs.json").write_text(json.dumps({"pairs": pairs, "credits": credits}))
    return directory / "pairs.json"


def simulate_session(session_id, ground_truth, error_indices=(), mode="study", response_count=None):
    """Return the response file of a participant who is wrong on the trials at `error_indices`."""
    responses = [
        {
            "pair": pair_id,
            "choice": {"left": "right", "right": "left"}[side] if index in error_indices else side,
            "exposure": ["flash", "unlimited"][index % 2],
            "transform": "original",
            "response_ms": 700,
            "shown_ms": None if index % 2 else 200,
        }
        for index, (pair_id, side) in enumerate(ground_truth.items())
    ]
    header = {"format": 1, "study": "s", "session": session_id, "mode": mode}
    return header | {"planned": len(responses), "answers": responses[:response_count]}


def write_response_files(sessions):
    Path("answers").mkdir()
    for name, session in sessions.items():
        Path("answers", name).write_text(json.dumps(session))


@pytest.fixture(scope="module")
def pairs_file(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("study") / "pairs", "a")


@pytest.fixture(scope="module")
def pairs_run(pairs_file):
    """A run of `height` on `pairs_file`. Tests must not modify it."""
    directory = pairs_file.parents[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VERIDICAL_CACHE", str(directory / "cache"))
        patch.chdir(directory)
        return veridical.audit(height, pairs_file, out=directory / "run")


def test_built_study_does_not_depend_on_ground_truth(pairs_file, tmp_path):
    for name, file in {"first": pairs_file, "second": write_pairs(tmp_path / "b", "b")}.items():
        assert veridical.build_study(name, file) == 16
    first, second = (
        {path.relative_to(name): path.read_bytes() for path in Path(name).rglob("*.*")}
        for name in ("first", "second")
    )
    assert first == second
    text = first[Path("trials.js")].decode()
    assert not any(word in text for word in ("secret", "mirror", "because", "closer"))
    for pair in read_stimuli("first"):
        (left, _), (right, _) = pair["views"]["original"]["points"]
        assert left < right == pytest.approx(1 - pair["views"]["rotated"]["points"][1][0], abs=2e-4)


def test_default_study_uses_pairs_of_sample_dataset(command):
    assert command("study", "build", "--out", "study")[0] == 0
    run = veridical.audit(height, probes="pairs", options={"pairs.ablations": "none"})
    assert {pair["id"] for pair in read_stimuli("study")} < set(run.rows("pairs")["pair"])
    assert command("study", "build", "--out", "study")[0] == 2


def test_metrics_of_simulated_participants_match_reference_values(pairs_run, command):
    rows = pairs_run.rows("pairs").query("transform == 'original'")
    ground_truth = dict(zip(rows["pair"], rows["closer_side"], strict=True))
    error_sets = [{0, 2, 4 + 2 * (participant % 6)} for participant in range(10)]
    sessions = {
        f"{participant}.json": simulate_session(f"p{participant}", ground_truth, error_indices)
        for participant, error_indices in enumerate(error_sets)
    }
    write_response_files(sessions | {"game.json": simulate_session("g", ground_truth, mode="game")})

    assert command("study", "analyze", "answers", "--run", pairs_run.path, "--out", "out")[0] == 0
    result = veridical.load_run("out")
    overall = get_finding(result, "human_accuracy", "people")
    assert (overall.value, overall.n, overall.clusters) == (13 / 16, 160, 10)
    assert get_finding(result, "human_accuracy", "people", exposure="flash").value == 5 / 8
    assert get_finding(result, "human_accuracy", "people", category="normal").value == 1
    assert get_finding(result, "human_accuracy", "people in the game").value == 1

    correct = np.array([[index not in errors for index in range(16)] for errors in error_sets])
    left_counts = (correct == (rows["closer_side"] == "left").to_numpy()).sum(axis=0)
    expected = fleiss_kappa(np.column_stack([left_counts, 10 - left_counts]))
    assert get_finding(result, "fleiss_kappa", "people").value == pytest.approx(expected)
    table = np.histogram2d(correct.ravel(), np.tile(rows["correct"].to_numpy(float), 10), 2)[0]
    consistency = get_finding(result, "error_consistency", "people", against="height")
    assert consistency.value == pytest.approx(cohens_kappa(table).kappa)
    pair_counts = {"both fail": 1, "models win": 1, "people win": 7}
    for outcome, pair_count in pair_counts.items():
        assert (
            get_finding(result, "outcome_share", "people", outcome=outcome).value == pair_count / 16
        )
    assert {example.role for example in result.read_visualizations("study").strips} == set(
        pair_counts
    )
    html = result.report.read_text()
    assert "<b>because" not in html
    assert "&lt;b&gt;because" in html


def test_incomplete_duplicate_and_malformed_files_are_reported(pairs_run):
    ground_truth = dict(pairs_run.rows("pairs")[["pair", "closer_side"]].to_numpy())
    invalid = simulate_session("invalid", ground_truth)
    invalid["answers"][0]["shown_ms"], invalid["answers"][1]["pair"] = 900, "unknown"
    invalid["answers"].append(invalid["answers"][3])
    sessions = {
        "early.json": simulate_session("duplicate", ground_truth, response_count=4),
        "late.json": simulate_session("duplicate", ground_truth),
        "partial.json": simulate_session("partial", ground_truth, response_count=5),
        "invalid.json": invalid,
        "<script>.json": simulate_session("markup", {"x": "<script>"}),
        "list.json": [1, 2],
    }
    write_response_files(sessions)
    Path("answers/truncated.json").write_text(json.dumps(invalid)[:99])
    result = veridical.analyze_study("answers", pairs_run)
    assert get_finding(result, "human_accuracy").n == 16 + 5 + 14
    assert Counter(skipped.unit for skipped in result.record.skipped) == {
        "invalid.json": 3,
        **dict.fromkeys(["early.json", "<script>.json", "list.json", "truncated.json"], 1),
    }
    html = result.report.read_text()
    assert "<script>" not in html
    assert "Incomplete sessions included: partial.json" in html
    message = r"no valid response; truncated\.json: it is not a valid JSON"
    with pytest.raises(veridical.InputError, match=message):
        veridical.analyze_study("answers/truncated.json", pairs_run)


@pytest.mark.browser
@pytest.mark.parametrize("tab", ["phone"], indirect=True)
def test_page_records_balanced_session_from_file_url(tab, pairs_file, pairs_run):
    def choose_point(letter=None, use_keyboard=False):
        """Choose the point `letter`, by default the lower one."""
        tab.locator("#choose-a:enabled").wait_for()
        a, b = (tab.locator(f"#point-{name}").bounding_box() for name in "ab")
        assert a["x"] < b["x"]
        letter = letter or ("a" if a["y"] > b["y"] else "b")
        if use_keyboard:
            tab.keyboard.press(letter)
        else:
            tab.press_on(f"#choose-{letter}")

    veridical.build_study("study", pairs_file, trials=8)
    tab.goto(Path("study/index.html").resolve().as_uri())
    assert tab.text_content("#credit-list") == "<i>A museum</i>, CC0"
    tab.press_on("#start-study")
    choose_point("a")
    choose_point("b", use_keyboard=True)
    tab.press_on("#resume")
    for index in range(8):
        if index == 3:
            tab.locator("#choose-a:enabled").wait_for()
            tab.reload()
            assert tab.inner_text("#message") == "You have answered 3 of 8."
            tab.press_on("#resume")
        choose_point(use_keyboard=index % 2)
    with tab.expect_download() as download:
        tab.press_on("#save")
    download.value.save_as("answers.json")

    trials = json.loads(Path("answers.json").read_text())["answers"]
    assert {(trial["exposure"], trial["transform"]) for trial in trials} == {
        (exposure, transform) for exposure in ("flash", "unlimited") for transform in TRANSFORMS
    }
    assert [trial["interrupted"] for trial in trials] == [index == 3 for index in range(8)]
    for trial in trials:
        assert (trial["shown_ms"] is None) == (trial["exposure"] == "unlimited")
    assert all(url.startswith(("file:", "blob:")) for url in tab.requested)
    # The participant and the model both choose the lower point, so their errors must coincide.
    rows = veridical.analyze_study("answers.json", pairs_run).rows("study")
    rows = rows[rows["part"] == "against"]
    assert len(rows) >= 4
    assert (rows["correct"] == rows["model_correct"]).all()

    tab.press_on("#reset")
    assert tab.inner_text("#start-game") == "Play a short game (12 pairs)"
    images = {pair["id"]: pair["views"]["original"]["image"] for pair in read_stimuli("study")}
    for plan in tab.evaluate("Array.from({length: 50}, () => planTrials(STUDY, 12))"):
        assert Counter(trial["exposure"] for trial in plan) == {"flash": 6, "unlimited": 6}
        assert set(Counter(trial["transform"] for trial in plan).values()) == {3}
        for image in images.values():
            exposures = [trial["exposure"] for trial in plan if images[trial["pair"]] == image]
            assert exposures == sorted(exposures)
