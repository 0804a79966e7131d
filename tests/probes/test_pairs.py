"""The pairs probe: generated ordinal pairs, and pairs read from files."""

import json

import numpy as np
import pytest
from corner import MIRROR_REGION, decode_room_depth, model, perfect
from fakes import get_finding, get_value, run_probe
from PIL import Image

import veridical
from veridical.data.pairs import read_pairs

pytestmark = pytest.mark.usefixtures("skip_report")

height = model("height", lambda image: np.indices(image.shape[:2])[0] + 1.0, "disparity")
red = model("red", lambda image: image[..., 0].astype(float), "disparity")

# The same pair in every supported format, by file name.
PAIR_FILES = {
    "p.jsonl": '{"image": "indoor/One.png", "a": [90, 10], "b": [5, 40], "closer": "a", '
    '"category": "indoor"}\n',
    "p.csv": "image,ax,ay,bx,by,closer,category\nindoor/One.png,90,10,5,40,a,indoor\n",
    "typed.CSV": "\ufeffMy pairs\n\nPhoto; X1; Y1; X2; Y2; Nearer; Category\n"
    "indoor\\one;90,0;10;5;40;Point 1;Indoor\n;;;;;;\n",
    "paper.json": json.dumps(
        {
            "pairs": [
                {"id": "p001", "img": "indoor/One.png", "w": 100, "h": 50, "a": [90, 10]}
                | {"b": [5, 40], "closer": "a", "category": "indoor", "why": "", "models": {}}
            ],
            "credits": [],
        }
    ),
    "annotations.json": json.dumps(
        {"indoor/One.png": [{"point1": [10, 90], "point2": [40, 5], "closer_point": "point1"}]}
    ),
}


@pytest.fixture
def ramp(tmp_path):
    """A directory with one 100x50 image whose intensity increases with x."""
    (directory := tmp_path / "set" / "indoor").mkdir(parents=True)
    image = np.broadcast_to(np.arange(100, dtype=np.uint8)[:, None], (50, 100, 3))
    Image.fromarray(image).save(directory / "One.png")
    return directory.parent


@pytest.fixture(scope="module")
def run(corners, tmp_path_factory, skip_report):
    def predict_near_mirror(image):
        depth = decode_room_depth(image)
        depth[MIRROR_REGION] *= 0.2
        return depth

    return veridical.audit(
        [perfect, model("sensor", predict_near_mirror), height],
        corners,
        probes="pairs",
        options={"pairs.ablations": "rotated"},
        out=tmp_path_factory.mktemp("run"),
    )


def test_generated_pairs_are_balanced_and_labelled_by_surface_depth(run):
    rows = run.rows("pairs")
    assert set(rows["category"]) >= {"normal", "mirror", "poster"}
    assert 0.3 < (rows["closer"].dropna() == "a").mean() < 0.7
    for category in ("normal", "mirror"):
        assert get_value(run, "pair_accuracy", "perfect", category=category) == 1
    assert get_finding(run, "pair_accuracy", "perfect", category="normal").low < 0.8
    assert get_value(run, "pair_accuracy", "sensor", category="mirror") == 0


def test_row_index_model_matches_baseline_and_inverts_under_rotation(run):
    upright = get_value(run, "pair_accuracy", "height")
    rotated = get_value(run, "pair_accuracy", "height", transform="rotated")
    assert upright == pytest.approx(get_value(run, "baseline_accuracy", "height"), abs=0.02)
    assert rotated == pytest.approx(1 - upright, abs=0.04)
    assert get_value(run, "accuracy_change", "perfect", transform="rotated") == 0


def test_majority_vote_and_error_consistency_match_rows(run):
    rows = run.rows("pairs").query("transform == 'original' and model != 'all models'")
    votes = rows.pivot(index="pair", columns="model", values="correct").astype(float)
    assert get_value(run, "pair_accuracy", "all models") == (votes.sum(axis=1) >= 2).mean()
    agreement = (votes["sensor"] == votes["height"]).mean()
    p, q = votes[["sensor", "height"]].mean()
    chance = p * q + (1 - p) * (1 - q)
    kappa = get_finding(run, "error_consistency", "sensor", "height")
    assert (kappa.value, kappa.joint) == (pytest.approx((agreement - chance) / (1 - chance)), True)


@pytest.mark.parametrize("file_name", PAIR_FILES)
def test_all_file_formats_yield_same_pair(ramp, file_name):
    (ramp / file_name).write_text(PAIR_FILES[file_name], encoding="utf-8")
    (pair,) = read_pairs(ramp / file_name)
    assert (pair.a, pair.b, pair.closer, pair.category) == ((90, 10), (5, 40), "a", "indoor")
    data = f"da-2k:{ramp}" if file_name == "annotations.json" else ramp / file_name
    run = run_probe(red, data, "pairs")
    assert get_value(run, "pair_accuracy", category="indoor") == 1
    assert get_value(run, "baseline_accuracy") == 0
    assert run.rows("pairs")["correct"].tolist() == [True] * 4


@pytest.mark.usefixtures("with_report")
def test_data_pairs_option_attaches_file_to_dataset(ramp, tmp_path):
    (path := tmp_path / "mine.csv").write_text("image,ax,ay,bx,by,closer\none,5,40,90,10,A\n")
    run = run_probe(red, ramp, "pairs", **{"data.pairs": str(path)})
    assert get_value(run, "pair_accuracy") == 0
    assert [grid.role for grid in run.read_visualizations("pairs").strips] == ["mistakes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("indoor/One.png,10,90,5,40,a", r"\(10, 90\) is outside One.png, which is 100x50"),
        ("indoor/Two.png,90,10,5,40,a", "Two.png, which was not found"),
        ("indoor/One.png,90,10,5,40,left", "line 2: closer = 'left'"),
        ("indoor/One.png,90,ten,5,40,a", "line 2: 'ten' is not a number"),
        ("indoor/One.png,5,40,5,40,a", "line 2: its two points are the same"),
        ("indoor/One.png,1.100,10,5,40,a", "line 2: 1.100 could be thousands"),
        ("", "contains no pairs"),
    ],
)
def test_invalid_pairs_file_raises(ramp, line, message):
    (ramp / "p.csv").write_text(f"image,ax,ay,bx,by,closer\n{line}\n")
    with pytest.raises(veridical.InputError, match=message):
        run_probe(red, ramp / "p.csv", "pairs")


def test_builtin_sample_includes_illusion_pairs():
    run = run_probe(height, "sample", "pairs", ablations="none")
    assert get_value(run, "pair_accuracy", category="illusion") == 0.5
    assert get_value(run, "pair_accuracy", illusion="alcove") == 0.5
    assert set(run.rows("pairs")["transform"]) == {"original"}


def test_data_without_depth_or_pairs_raises(few_photos):
    with pytest.raises(veridical.InputError, match="needs depth maps or a file of pairs"):
        run_probe(red, few_photos, "pairs")
