"""Simulates the coverage of intervals after early stopping with `--until`.

    python benchmarks/stopping.py
    python benchmarks/stopping.py --run RUN     # also resample a run's collapse rows

Each trial draws the units of a synthetic dataset in a random order. The baseline is the naive rule,
which starts at 8 units and stops at the first narrow interval.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import pandas as pd

import veridical
from veridical.stats import inference, stopping
from veridical.stats.mean_statistics import Statistic, mean, proportion, ratio_of_means

UNIT_COUNT, MAX_BOOTSTRAP_CLUSTERS = 3000, inference.MAX_BOOTSTRAP_CLUSTERS
MEAN, RATIO, PROPORTION = mean("x"), ratio_of_means("x", "y"), proportion("x")
Sampler = Callable[[np.random.Generator], tuple[dict[str, np.ndarray], np.ndarray]]


def iterate_populations(
    run: str | None,
) -> Iterator[tuple[str, Statistic, float, Sampler, list[float]]]:
    """Yield each population's name, statistic, true value, sampler and target widths."""

    def make_lognormal(sigma: float, scene: int = 1) -> Sampler:
        def draw(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
            scenes = rng.permutation(UNIT_COUNT) // scene
            shared, *independent = rng.standard_normal((3, UNIT_COUNT))
            x, y = (
                np.exp(sigma * (0.6 * shared[scenes] + 0.8 * e) - sigma**2 / 2) for e in independent
            )
            return {"x": 2 * x, "y": y}, scenes

        return draw

    def make_unclustered_sampler(values: Callable[[np.random.Generator], np.ndarray]) -> Sampler:
        return lambda rng: ({"x": values(rng)}, np.arange(UNIT_COUNT))

    for sigma, widths in [
        (0.3, [0.1, 0.05]),
        (0.6, [0.2, 0.1, 0.05]),
        (1, [0.2, 0.1]),
        (1.5, [0.3]),
    ]:
        yield f"log-normal, sigma {sigma}", MEAN, 2, make_lognormal(sigma), widths
    yield "log-normal, sigma 1, scenes of 5", MEAN, 2, make_lognormal(1, 5), [0.2]
    yield "ratio, sigma 0.6", RATIO, 2, make_lognormal(0.6), [0.1, 0.05]
    yield "ratio, sigma 1, scenes of 5", RATIO, 2, make_lognormal(1, 5), [0.2]
    outliers = make_unclustered_sampler(
        lambda rng: rng.gamma(4, 0.25, UNIT_COUNT) * np.where(rng.random(UNIT_COUNT) < 0.05, 5, 1)
    )
    yield "one in 20 is 5 times as large", MEAN, 1.2, outliers, [0.2, 0.1]
    for probability in (0.5, 0.9):
        yield (
            f"a proportion of {probability}",
            PROPORTION,
            probability,
            make_unclustered_sampler(lambda rng, p=probability: 1.0 * (rng.random(UNIT_COUNT) < p)),
            [0.1],
        )
    if run:
        rows = veridical.load_run(run).rows("collapse").dropna(subset="rmse_noise")
        x, y = rows["rmse_scrambled"].to_numpy(), rows["rmse_noise"].to_numpy()

        def resample(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
            indices = rng.integers(len(x), size=UNIT_COUNT)
            return {"x": x[indices], "y": y[indices]}, np.arange(UNIT_COUNT)

        yield "the run", RATIO, x.mean() / y.mean(), resample, [0.1, 0.05]


def estimate_at_stop(
    statistic: Statistic,
    table: dict[str, np.ndarray],
    scenes: np.ndarray,
    width: float,
    is_conservative: bool,
) -> inference.Estimate:
    """Return the estimate at which Veridical's rule, or else the naive rule, stops."""
    target = stopping.PrecisionTarget(width, 0)
    if not is_conservative:
        target = stopping.PrecisionTarget(width, 0, 8)
    target_met = []

    def estimate(count: int, max_bootstrap_clusters: int) -> inference.Estimate:
        inference.MAX_BOOTSTRAP_CLUSTERS = max_bootstrap_clusters
        return inference.estimate_statistic(
            statistic, {k: v[:count] for k, v in table.items()}, scenes[:count]
        )

    for count in stopping.schedule_looks(target.min_unit_count, UNIT_COUNT):
        # The interval is never shorter than Student's, so most looks can skip the bootstrap.
        if count == UNIT_COUNT or target.is_met(result := estimate(count, 0)):
            result = estimate(count, MAX_BOOTSTRAP_CLUSTERS)
        target_met.append(target.is_met(result))
        if stopping.should_stop(target_met) if is_conservative else target_met[-1]:
            break
    return result


def main() -> None:
    """Print the coverage, and the median number of units, for each population and target."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run")
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, table_rows = np.random.default_rng(arguments.seed), []
    for name, statistic, true_value, draw, widths in iterate_populations(arguments.run):
        inference._get_bootstrap_weights = cache(inference._get_bootstrap_weights.__wrapped__)
        for width in widths:
            table_rows.append(row := {"population": name, "--until": f"{width:.0%}"})
            for rule, is_conservative in {"veridical": True, "naive": False}.items():
                estimates = [
                    estimate_at_stop(statistic, *draw(rng), width, is_conservative)
                    for _ in range(arguments.trials)
                ]
                covered = [e.low <= true_value <= e.high for e in estimates]
                row[f"{rule}, % covered"] = 100 * np.mean(covered)
                row[f"{rule}, units"] = int(np.median([e.row_count for e in estimates]))
    table = pd.DataFrame(table_rows)
    print(table.round(1).to_string(index=False))
    print(table.filter(like="covered").agg(["mean", "min"]).round(1))


if __name__ == "__main__":
    main()
