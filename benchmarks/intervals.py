"""Simulates the coverage of each kind of interval, and the false positive rate of each test.

    python benchmarks/intervals.py
    python benchmarks/intervals.py --only AUSE "Cohen's d" --trials 300

The grid has six populations: log-normal errors with a sigma of 0.3, 0.6 or 1, in units of one row
or in scenes of 1 to 6 correlated rows. Binary responses are correct 60, 80 or 95 % of the time. The
true value is the statistic of a very large sample.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from veridical.probes.perception import sparsification
from veridical.probes.perception.error_factors import ERROR_FACTORS
from veridical.stats import inference
from veridical.stats import mean_statistics as means
from veridical.stats.agreement import fleiss_kappa
from veridical.stats.inference import Estimate
from veridical.stats.pooled_statistics import PooledStatistic, RawColumns, quantile, slope
from veridical.stats.response_statistics import (
    MIN_ROWS_FOR_SUPPORT,
    RESPONSE_SCALE,
    WeightedResponses,
    make_response_statistic,
)

ACCURACY_BY_SIGMA = {0.3: 0.6, 0.6: 0.8, 1.0: 0.95}
PairedRows = tuple[RawColumns, RawColumns, np.ndarray]
"""The rows of two models, and each row's cluster."""


@dataclass(frozen=True)
class Population:
    """One point of the grid."""

    sigma: float
    has_scenes: bool
    rng: np.random.Generator

    def sample_clusters(self, count: int) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
        """Return each row's cluster, and a normal sampler with intra-cluster correlation 0.5."""
        sizes = self.rng.integers(1, 7, count) if self.has_scenes else 1
        clusters, normal = np.repeat(np.arange(count), sizes), self.rng.standard_normal
        return clusters, lambda: (normal(count)[clusters] + normal(len(clusters))) / np.sqrt(2)

    def sample_images(self, count: int) -> PairedRows:
        """Sample errors, fractions, responses and distances, correlated between the models."""
        clusters, normal = self.sample_clusters(count)
        difficulty, sigma = normal(), self.sigma
        distance = 2 * np.exp(sigma * normal() / 1.5)

        def sample_latent() -> np.ndarray:
            return 0.6 * difficulty + 0.8 * normal()

        def sample_model(effect: float) -> RawColumns:
            response = np.where(normal() > 0.5, 2, distance * np.exp(sigma * normal() / 2)).round(1)
            return {
                "error": effect * np.exp(sigma * sample_latent()),
                "control": np.exp(sigma * sample_latent()),
                # The control's mean, with half its spread: a true null that is not symmetric.
                "low_variance": np.exp(sigma * sample_latent() / 2 + 3 * sigma**2 / 8),
                "fraction": ndtr(sample_latent() / 2 - sigma),
                "correct": 1.0 * (sample_latent() < ndtri(ACCURACY_BY_SIGMA[sigma])),
                "also_correct": 1.0 * (sample_latent() < ndtri(ACCURACY_BY_SIGMA[sigma])),
                "truth": distance,
                "answer": response,
                "bin_width": np.full(len(clusters), 0.1),
            }

        return sample_model(2.4), sample_model(1.8), clusters

    def sample_pixels(self, count: int, pixel_count: int = 60) -> PairedRows:
        """Sample pixel errors, which a mirror multiplies by a per-image factor."""
        clusters, normal = self.sample_clusters(count)
        shape, rng = (len(clusters), pixel_count), self.rng
        mirror = rng.random(shape) < 0.3

        def sample_model() -> RawColumns:
            level, uncertainty = self.sigma * normal()[:, None] / 2, rng.normal(size=shape)
            effect = (1 + self.sigma * normal()[:, None] / 2) * mirror
            error = np.exp(level - 3 + effect + 0.4 * uncertainty + 0.6 * rng.normal(size=shape))
            maps = {"error": error, "surface": 1 * mirror, "combined": uncertainty + level + mirror}
            maps |= {"texture": rng.random(shape), "distance": rng.integers(3, size=shape)}
            maps |= {name: rng.random(shape) < 0.2 for name in ("thin", "dark")}
            table = {f"pixel_{name}": np.fromiter(values, object) for name, values in maps.items()}
            return defaultdict(partial(np.full, len(clusters), np.nan), table)

        return sample_model(), sample_model(), clusters

    def sample_people(self, count: int, pair_count: int = 24) -> PairedRows:
        """Sample responses to pairs of varied difficulty. With scenes, each person sees 60 %."""
        ease = np.linspace(-1, 1, pair_count) + ndtri(ACCURACY_BY_SIGMA[self.sigma])
        skill = self.rng.normal(0, 0.3, (count, 1))
        is_correct = self.rng.standard_normal((count, pair_count)) < ease + skill
        seen_fraction = 0.6 if self.has_scenes else 1
        person, pair = np.nonzero(self.rng.random(is_correct.shape) < seen_fraction)
        table = {"pair": pair, "choice": is_correct[person, pair] ^ (pair % 2 == 0)}
        return table, table, person


@dataclass(frozen=True)
class Case:
    """A statistic, or its difference between two models, and its sampler."""

    statistic: means.Statistic | PooledStatistic
    draw: Callable[[Population, int], PairedRows] = Population.sample_images
    paired: bool = False
    group_index: int = 0

    def estimate(self, first: RawColumns, second: RawColumns, clusters: np.ndarray) -> Estimate:
        """Estimate the statistic as an audit does."""
        if isinstance(self.statistic, PooledStatistic):
            groups = self.statistic.estimate_groups(
                clusters, first, second if self.paired else None
            )
            return [result for _, result in groups][self.group_index]
        if self.paired:
            return inference.estimate_difference(self.statistic, first, second, clusters)
        return inference.estimate_statistic(self.statistic, first, clusters)

    def compute_true_value(self, population: Population) -> float:
        """Compute the statistic on a sample whose sampling error is negligible."""
        count = 200_000 if self.draw is Population.sample_images else 10_000
        first, second, clusters = self.draw(
            population, 1500 if self.statistic is ERROR_FACTORS else count
        )
        if self.statistic is not SLOPE:
            return self.estimate(first, second, 0 * clusters).value
        # The slope uses a subsample of row pairs, so average it over 50 partitions.
        parts = np.array_split(np.arange(len(clusters)), 50)
        estimates = [
            self.estimate({k: v[rows] for k, v in first.items()}, {}, 0 * rows) for rows in parts
        ]
        return float(np.mean([estimate.value for estimate in estimates]))


SLOPE = slope("truth", "answer", undefined="")
make_support_statistic = partial(make_response_statistic, min_row_count=MIN_ROWS_FOR_SUPPORT)
POSITIVE = {"bounds": (0, np.inf)}
CASES = {
    "mean": Case(means.mean("error", **POSITIVE)),
    "mean of fractions": Case(means.mean("fraction", bounds=(0, 1))),
    "ratio or relative change": Case(means.ratio_of_means("error", "control")),
    "mean of ratios": Case(means.mean_of_ratios("error")),
    "Cohen's d": Case(means.paired_effect_size("error", "control")),
    "proportion": Case(means.proportion("correct")),
    "Cohen's kappa": Case(means.kappa("correct", "also_correct")),
    "Fleiss' kappa": Case(fleiss_kappa("pair", "choice"), Population.sample_people),
    "median": Case(quantile("error", 0.5, **POSITIVE)),
    "90th percentile": Case(quantile("error", 0.9, **POSITIVE)),
    "slope": Case(SLOPE),
    "scale": Case(RESPONSE_SCALE),
    "calibrated MAE": Case(make_response_statistic(WeightedResponses.compute_calibrated_mae)),
    "a constant's MAE": Case(make_response_statistic(WeightedResponses.compute_constant_mae)),
    "top-1 mass": Case(
        make_response_statistic(lambda r: r.compute_top1_mass(r.responses), bounds=(0, 1))
    ),
    "effective support": Case(
        make_support_statistic(lambda r: r.compute_effective_support(r.responses))
    ),
    "support ratio": Case(make_support_statistic(WeightedResponses.compute_support_ratio)),
    "Spearman": Case(sparsification.SPEARMAN, Population.sample_pixels),
    "AUSE": Case(sparsification.AUSE, Population.sample_pixels),
    "sparsification": Case(sparsification.CURVES, Population.sample_pixels, group_index=2),
    "top fraction": Case(sparsification.TOP_FRACTIONS, Population.sample_pixels, group_index=1),
    "error factor": Case(ERROR_FACTORS, Population.sample_pixels),
}
CASES |= {
    f"difference of {name}": replace(CASES[name], paired=True)
    for name in ("mean", "ratio or relative change", "proportion", "median", "Spearman")
}


def compute_coverage(
    case: Case, grid: list[Population], sizes: list[int], trials: int
) -> dict[int, float]:
    """Return the coverage in percent by sample size, or NaN if too few intervals exist."""
    covered = defaultdict(list)
    for population in grid:
        true_value = case.compute_true_value(population)
        for size in sizes:
            estimates = [case.estimate(*case.draw(population, size)) for _ in range(trials)]
            covered[size] += [e.low <= true_value <= e.high for e in estimates if e.low is not None]
    return {
        size: 100 * np.mean(hits) if len(hits) >= trials else np.nan
        for size, hits in covered.items()
    }


def run_null_tests(population: Population, size: int) -> Iterator[tuple[str, bool]]:
    """Run each test once on a true null, and yield whether it rejects at 5 %."""
    first, second, clusters = population.sample_images(size)
    nulls = {
        "identical models": first["control"] - second["control"],
        "skewed": first["control"] - first["low_variance"],
        "skewed the other way": first["low_variance"] - first["control"],
        "binary": first["correct"] - second["correct"],
    }
    for name, differences in nulls.items():
        result = inference.estimate_statistic(means.mean("gap"), {"gap": differences}, clusters)
        _, p = inference.run_t_test(result) or (0, 1)
        yield f"t, {name}", p < 0.05
        yield f"clear, {name}", p < 0.05 and not result.low <= 0 <= result.high
        is_worse = inference.is_interval_beyond(result, 1e-9, upwards=True)
        yield (
            f"compare, {name}",
            is_worse and inference.compute_one_sided_p(result, 1e-9, upwards=True) < 0.05,
        )
    yield (
        "Wilcoxon, identical models",
        inference.run_signed_rank_test(nulls["identical models"], clusters) < 0.05,
    )
    result = CASES["difference of Spearman"].estimate(*population.sample_pixels(size))
    yield "t of a pooled statistic", inference.run_t_test(result)[1] < 0.05

    classes = {f"{n}": population.sample_images(size) for n in range(5)}
    change = means.relative_change("control", "low_variance")
    changes = (
        inference.estimate_statistic(change, rows, clusters)
        for rows, _, clusters in classes.values()
    )
    worst = inference.adjust_for_selection(
        max(changes, key=lambda change: change.value), len(classes), lower_bound=-1
    )
    yield "the worst of five classes", not worst.low <= 0 <= worst.high


def main() -> None:
    """Print the coverage, and then the false positive rates, by cluster count."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[*CASES, "tests"], default=[*CASES, "tests"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 20, 60])
    parser.add_argument("--trials", type=int, default=100, help="for each population and size")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    inference._get_bootstrap_weights = cache(inference._get_bootstrap_weights.__wrapped__)
    rng = np.random.default_rng(arguments.seed)
    grid = [Population(*point, rng) for point in product(ACCURACY_BY_SIGMA, (False, True))]

    print(f"{'Coverage, %':40}", *(f"{size:5}" for size in arguments.sizes))
    for name in (name for name in arguments.only if name in CASES):
        covered = compute_coverage(CASES[name], grid, arguments.sizes, arguments.trials)
        print(f"{name:40}", *(f"{value:5.1f}" for value in covered.values()), flush=True)
    if "tests" in arguments.only:
        trials = product(arguments.sizes, grid, range(arguments.trials))
        rejections = [(size, *test) for size, p, _ in trials for test in run_null_tests(p, size)]
        table = pd.DataFrame(rejections, columns=["units", "True nulls rejected, %", "rejected"])
        print((100 * table.pivot_table("rejected", table.columns[1], "units")).round(1))


if __name__ == "__main__":
    main()
