import shutil
from pathlib import Path

import numpy as np
import pytest
from accuracy_runs import audit_accuracy
from fakes import encode_depth_image, get_finding, make_depth_millimetres
from PIL import Image

import veridical
from veridical.data.datasets import ibims

pytestmark = pytest.mark.usefixtures("skip_report")

SUBDIRECTORIES = ("rgb", "depth", *ibims.VALIDITY_MASKS)


@pytest.fixture(scope="module")
def full_ibims(tmp_path_factory):
    root = tmp_path_factory.mktemp("ibims")
    for name in SUBDIRECTORIES:
        (root / name).mkdir()
    for index in range(100):
        depth = make_depth_millimetres(index, (36, 40))
        encoded = np.round(depth / 1000 / ibims.DEPTH_SCALE).astype(np.uint16)
        mask = np.ones(depth.shape, bool)
        maps = [encode_depth_image(depth), encoded, mask, mask]
        for name, values in zip(SUBDIRECTORIES, maps, strict=True):
            Image.fromarray(values).save(root / name / f"room_{index}.png")
    return root


def audit_against_published(root, abs_rel, **options):
    Path("table.toml").write_text(
        '[[figures]]\nmodel = "fakes:far"\nsource = "A table"\n'
        f"protocols.paper-ibims = {{ abs_rel = {abs_rel} }}\n"
    )
    return audit_accuracy("fakes:far", f"ibims:{root}", published_figures="table.toml", **options)


@pytest.mark.parametrize(("abs_rel", "outcome"), [(0.202, "passes"), (0.204, "fails")])
def test_full_split_is_judged_against_published_value(full_ibims, abs_rel, outcome):
    run = audit_against_published(full_ibims, abs_rel)
    headline = get_finding(run, "abs_rel")
    assert (headline.verdict.outcome, headline.published.source) == (outcome, "A table")
    assert bool(veridical.check(run, "reproduction_gap>0.003")) == (outcome == "fails")


@pytest.mark.parametrize("overrides", [{"limit": 99}, {"max_depth": 50}, {"protocol": "plain"}])
def test_partial_split_or_other_protocol_has_no_published_value(full_ibims, overrides):
    headline = get_finding(audit_against_published(full_ibims, 0.2, **overrides), "abs_rel")
    assert (headline.published, headline.verdict) == (None, None)


def test_skipped_frame_removes_the_verdict(full_ibims):
    root = shutil.copytree(full_ibims, Path("copy"))
    (root / "rgb/room_3.png").write_text("corrupt")
    assert get_finding(audit_against_published(root, 0.2), "abs_rel").verdict is None
