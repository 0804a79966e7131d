import sqlite3
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import Spy, blurry, local

import veridical
from veridical.core.model_types import DepthOutput
from veridical.engine.cache import RESERVED_BYTES, DiskCache

pytestmark = pytest.mark.usefixtures("skip_report")

MAP = np.random.default_rng(0).random((200, 200), np.float32)


def test_map_round_trips_exactly(tmp_path):
    DiskCache(tmp_path).put_output("a", DepthOutput(MAP))
    assert (DiskCache(tmp_path).get_output("a").values == MAP).all()


@pytest.mark.parametrize("corrupt", [lambda b: b[:-1], lambda b: b[:999] + b"x" + b[1000:], None])
def test_corrupt_entry_is_a_miss(tmp_path, corrupt):
    store = DiskCache(tmp_path)
    store.put_output("a", DepthOutput(MAP))
    (file,) = tmp_path.rglob("*.val")
    file.write_bytes(corrupt(file.read_bytes())) if corrupt else file.unlink()
    assert store.get_output("a") is None


def test_entry_marked_as_pickled_is_a_miss(tmp_path):
    store = DiskCache(tmp_path)
    store.put_output("a", DepthOutput(MAP))
    with sqlite3.connect(tmp_path / "cache.db") as index:
        index.execute("UPDATE Cache SET mode = 4")
    assert store.get_output("a") is None


def test_size_limit_evicts_least_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("VERIDICAL_CACHE_GB", "0.002")
    store = DiskCache(tmp_path)
    for index in range(60):
        store.put_output(str(index), DepthOutput(MAP))
        assert store.get_output("0") is not None
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.val")) <= 2e6
    assert store.get_output("1") is None


def test_concurrent_clients_never_read_a_wrong_value(tmp_path):
    def read_and_write(_):
        store = DiskCache(tmp_path)
        for index in range(40):
            store.put_output(str(index), DepthOutput(MAP + index))
            output = store.get_output(str(index))
            assert output is None or (output.values == MAP + index).all()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read_and_write, range(2)))


def test_unusable_cache_logs_a_warning_and_the_run_continues(tmp_path, few_photos, caplog):
    (tmp_path / "cache").write_text("a file instead of the directory")
    run = veridical.audit(Spy(revision="1").model, few_photos, limit=1)
    assert len(run.rows("collapse")) == 1
    assert "without the cache" in caplog.text


def test_outputs_persist_across_runs_only_with_a_revision(few_photos):
    spy = Spy()
    for index, (revision, pass_count) in enumerate([(None, 3), (None, 3), (1, 3), (1, 0), (2, 3)]):
        spy.images.clear()
        options = {"model.revision": revision}
        run = veridical.audit(spy.model, few_photos, limit=1, options=options, out=f"run{index}")
        assert run.record.models[0].passes.made == pass_count
        assert len(spy.images) == (pass_count or 1)  # One pass verifies a warm cache.
        assert run.record.models[0].passes.reused == 3 - pass_count


def test_cached_run_has_equal_findings_and_reuses_clean_passes(few_photos):
    spy = Spy(revision="1")
    first, second = (veridical.audit(spy.model, few_photos, limit=1, out=out) for out in "ab")
    assert first.finding_list == second.finding_list
    assert not second.record.models[0].facts.measured_now
    veridical.audit(spy.model, few_photos, limit=1, options={"collapse.alpha": 0.5})
    assert len(spy.images) == 3 + 1 + 1 + 2


def test_closures_with_equal_source_and_revision_do_not_share_outputs(few_photos):
    models = {"a": Spy(blurry, revision="1").model, "b": Spy(local, revision="1").model}
    rows = veridical.audit(models, few_photos, limit=1).rows("collapse")
    assert rows.rmse_noise.nunique() == 2


def test_concurrent_identical_requests_cost_one_pass(few_photos):
    for copy in range(4):
        (few_photos / f"00 copy {copy}.png").write_bytes((few_photos / "00.png").read_bytes())
    spy = Spy()
    assert len(veridical.audit(spy.model, few_photos).rows("collapse")) == 7
    assert len(spy.images) == 9


def test_camera_and_seed_enter_the_key_of_a_model_that_reads_them(few_photos):
    calls = []

    @veridical.depth_model(output="metres", revision="1")
    def predict(image, camera, seed):
        calls.append((round(camera.fx), seed))
        return blurry(image)

    for focal, seed in [(500, 0), (600, 0), (600, 7)]:
        veridical.audit(
            predict, few_photos, limit=1, seed=seed, options={"data.focal_pixels": focal}
        )
    verification = [(500, 0)]  # The first request is repeated to verify the cache.
    assert calls == [(500, 0)] * 3 + verification + [(600, 0)] * 3 + verification + [(600, 7)] * 3


def test_cache_shrinks_as_its_disk_fills(tmp_path, monkeypatch):
    def get_cache_bytes():
        return sum(file.stat().st_size for file in tmp_path.rglob("*.val"))

    def get_disk_usage(_):
        return SimpleNamespace(free=RESERVED_BYTES + available_bytes - get_cache_bytes())

    monkeypatch.setattr("shutil.disk_usage", get_disk_usage)
    store = DiskCache(tmp_path)
    for available_bytes, write_count in [(8_000_000, 40), (2_000_000, 1), (0, 1)]:
        for index in range(write_count):
            store.put_output(f"{available_bytes}-{index}", DepthOutput(MAP))
        assert get_cache_bytes() <= available_bytes / 2
        if write_count > 1:
            assert get_cache_bytes() > available_bytes / 4
