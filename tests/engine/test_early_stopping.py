"""`--until` and `--dry-run`."""

from pathlib import Path

import numpy as np
import pytest
from audits import audit_without_report
from fakes import Spy, grey, local
from PIL import Image

import veridical
from veridical import InputError
from veridical.core.model_types import DepthRequest
from veridical.probes import Analysis, Measurement, MetricSpec, Probe
from veridical.report.html import write_report
from veridical.stats import inference
from veridical.stats.mean_statistics import mean
from veridical.stats.stopping import PrecisionTarget, schedule_looks, should_stop

IMAGE_COUNT = 300


class Level(Probe):
    """What is the first value of the prediction?"""

    name = "level"
    analysis = Analysis([MetricSpec("level", "Level", mean("level"), "{value}")])
    offset: float = 0

    def measure(self, sample, predict):
        (prediction,) = predict(DepthRequest.from_image(sample.image))
        return Measurement([{"level": float(prediction.values[0, 0]) + self.offset}])


class OffsetLevel(Level):
    """The same, with a small relative error."""

    name = "offset-level"
    offset: float = 10_000


@pytest.fixture(scope="module")
def ramp(tmp_path_factory):
    """Images whose brightness grows with their index, so that a prefix is a biased sample."""
    directory = tmp_path_factory.mktemp("ramp")
    for index in range(IMAGE_COUNT):
        pixels = np.full((16, 16, 3), 50 + index // 3, np.uint8)
        pixels[-1, : 1 + index % 3] = 0
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return directory


def run_audit(data, until, model=None, probes=None, **arguments):
    model = model or veridical.depth_model(grey, output="depth")
    return audit_without_report(model, data, probes=probes or [Level()], until=until, **arguments)


def test_each_probe_stops_at_its_own_target(ramp):
    run = run_audit(ramp, "5%", probes=[Level(), OffsetLevel()])
    stops, level = run.record.models[0].drawn, run.finding_list[0]
    # The SD is 28.9 and the mean 99.5, so 5 % needs 130 units. The stop is up to two looks later.
    assert 130 <= stops["level"].units == level.n <= 200
    early_stop = stops["offset-level"]
    assert (early_stop.units, early_stop.of, early_stop.reached) == (96, IMAGE_COUNT, True)
    assert (level.high - level.low) / 2 <= 0.05 * level.value
    assert run.record.models[0].passes.made == level.n
    write_report(run)
    assert f"reached --until 5% with {level.n} of 300 inputs" in run.report.read_text()


def test_unreachable_target_measures_all_units(ramp):
    model = veridical.depth_model(grey, output="depth")
    run = veridical.audit(model, ramp, probes=[Level()], until=0.001, limit=60)
    assert not run.record.models[0].drawn["level"].reached
    assert len(run.rows("level")) == 60


def test_estimate_near_zero_stops_at_floor(ramp):
    run = run_audit(ramp, "5%", probes=[Level(offset=-99.5)], options={"until.floor": 12})
    assert run.record.models[0].drawn["level"].units == 96


def test_sample_depends_on_seed_but_not_on_interruption(ramp):
    call_count = 0

    @veridical.depth_model(output="depth")
    def interrupted_model(image):
        nonlocal call_count
        call_count += 1
        if call_count == 75:
            raise KeyboardInterrupt
        return grey(image)

    with pytest.raises(KeyboardInterrupt):
        run_audit(ramp, "6%", interrupted_model, out="run")
    runs = [run_audit(ramp, "6%", interrupted_model, out="run", resume=True)]
    runs += [run_audit(ramp, "6%", seed=seed) for seed in (0, 1)]
    resumed, same_seed, other_seed = (set(run.rows("level").unit) for run in runs)
    assert resumed == same_seed != other_seed
    with pytest.raises(InputError, match="differs in its --until"):
        run_audit(ramp, None, interrupted_model, out="run", resume=True)


def test_stopping_preserves_coverage_on_skewed_data():
    rng, target, is_covered = np.random.default_rng(0), PrecisionTarget(0.25, 0), []
    for values in rng.lognormal(-0.5, 1, (200, 600)):
        history = []
        for unit_count in schedule_looks(target.min_unit_count, len(values)):
            columns, clusters = {"x": values[:unit_count]}, np.arange(unit_count)
            estimate = inference.estimate_statistic(mean("x"), columns, clusters)
            history.append(target.is_met(estimate))
            if should_stop(history):
                break
        is_covered.append(estimate.low <= 1 <= estimate.high)
    assert np.mean(is_covered) >= 0.91  # 93 %, minus the sampling error of 200 trials.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--until", "soon"], "expected a percentage, such as 5%"),
        (["--until", "-1%"], "expected a percentage, such as 5%"),
        (["--set", "until.floor=1"], "there is no --until"),
        (["--set", "cluster.workers=1"], "there is no --cluster"),
        (["--until", "5%", "--set", "until.fewest=3"], "until.fewest"),
    ],
)
def test_invalid_argument_returns_exit_code_2(command, arguments, message):
    exit_code, _, stderr = command("audit", "fakes:local", *arguments)
    assert exit_code == 2
    assert message in stderr


def test_forecast_matches_pass_counts_of_audit(photos):
    model = Spy(local, revision="1").model
    arguments = {"probes": ["collapse", "ladder"], "limit": 2}
    (before,) = veridical.forecast(model, photos, **arguments)
    assert not Path("runs").exists()
    passes = audit_without_report(model, photos, **arguments).record.models[0].passes
    assert (before.passes, before.reused) == (passes.made + 4, passes.reused - 4)
    assert before.cache_bytes == before.passes * 640 * 480 * 4
    assert before.seconds > 0
    (after,) = veridical.forecast(model, photos, **arguments)
    assert (after.passes, after.cache_bytes) == (0, 0)


def test_dry_run_prints_unit_and_pass_counts(few_photos, command):
    exit_code, stdout, _ = command("audit", "fakes:local", "--data", few_photos, "--dry-run")
    assert (exit_code, stdout.split()[8:11]) == (0, ["local", "3", "9"])


def test_forecast_extrapolates_from_a_sample(ramp):
    (forecast,) = veridical.forecast("fakes:local", ramp, probes=[Level()])
    assert (forecast.rehearsed, forecast.passes) == (12, IMAGE_COUNT)


def test_forecast_sends_no_request_to_a_server(boards, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setattr("requests.Session.send", lambda *_, **__: pytest.fail("a request was sent"))
    (forecast,) = veridical.forecast("openai:any", boards, probes="views", limit=2)
    assert forecast.passes > 0
    assert forecast.seconds is None
