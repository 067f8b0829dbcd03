"""The errors of `estimate`, and how often its intervals hold, on a replay of CIFAR-10."""

import argparse
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy import stats

import smoothjax as sj
from benchmarks import fashion, timing
from benchmarks.speed.stopping import replay_data, replay_model

SAMPLES = 100_000
SCORES = np.arange(0, 3.8, 0.5)  # The radii of the table's columns, in sigmas.


class Replay(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    sigma: float

    def expected_table(self) -> np.ndarray:
        """The ACR in sigmas and the accuracies that a full run gives on average, by SciPy."""
        counts = np.arange(SAMPLES // 2, SAMPLES + 1)
        scores = stats.norm.isf(stats.beta.isf(0.001, SAMPLES - counts + 1, counts))
        rates = stats.norm.cdf(self.inputs[self.labels == 0, 0].astype(float) / self.sigma)

        def accuracy(score: float) -> float:
            needed = counts[np.searchsorted(scores, score, "right")]
            return stats.binom.sf(needed - 1, SAMPLES, rates).sum() / len(self.labels)

        # The average radius is the area under the curve.
        step = scores[-1] / 1000
        average = step * sum(map(accuracy, step * (np.arange(1000) + 0.5)))
        return np.array([average, *map(accuracy, SCORES)])

    def estimate(self, seed: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The same figures from some of the inputs, their errors, and the samples for each."""
        found = sj.estimate(
            jax.random.key(seed),
            replay_model,
            self.inputs[rows],
            self.labels[rows],
            sj.Gaussian(self.sigma),
            batch_size=4096,
            progress=False,
        )
        radius, radius_error = np.array(found.average_radius()) / self.sigma
        values, errors = found.accuracy(self.sigma * SCORES)
        return np.r_[radius, values], np.r_[radius_error, errors], found.num_samples.mean()


def errors_of(replay: Replay, truth: np.ndarray, repeats: int) -> list[str]:
    """Root mean squares over the keys, on all the inputs."""
    everything = np.arange(len(replay.labels))
    values, _, samples = zip(
        *(replay.estimate(seed, everything) for seed in range(repeats)), strict=True
    )
    radius, *columns = np.sqrt(np.mean(np.square(values - truth), axis=0))
    fewer = (SAMPLES + 100) / np.mean(samples)
    return [
        f"{fewer:.0f}",
        f"{radius:.4f}",
        f"{100 * np.median(columns):.2f}",
        f"{100 * max(columns):.2f}",
    ]


def coverage_of(replay: Replay, truth: np.ndarray, size: int, repeats: int) -> str:
    """Over all figures and in the worst column, when the inputs are drawn anew for each key."""
    random = np.random.default_rng(0)
    covered = []
    for seed in range(repeats):
        values, errors, _ = replay.estimate(seed, random.integers(len(replay.labels), size=size))
        covered.append(np.where(np.isnan(values), np.nan, abs(values - truth) <= 1.96 * errors))
    is_mostly_shown = np.isnan(covered).mean(0) < 0.5
    worst = np.nanmean(np.array(covered)[:, is_mostly_shown], axis=0).min()
    return f"{np.nanmean(covered):.1%}, {worst:.0%}, {np.isnan(covered).mean():.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", type=Path, help="the folder of published logs")
    parser.add_argument("--method", default="cat-rs", help="whose logs to replay")
    parser.add_argument("--sigmas", type=float, nargs="+", default=fashion.SIGMAS)
    parser.add_argument("--sizes", type=int, nargs="*", default=[300, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=100)
    options = parser.parse_args()
    # The replay has in effect one class, and blank columns are counted below.
    warnings.filterwarnings("ignore", "Accuracy is|.*Too few inputs")
    rows = []
    for sigma in options.sigmas:
        log = options.published / "cifar10" / f"{options.method}-{sigma}.tsv"
        replay = Replay(*replay_data(log, sigma), sigma)
        truth = replay.expected_table()
        coverages = [coverage_of(replay, truth, size, options.repeats) for size in options.sizes]
        rows.append([sigma, *errors_of(replay, truth, options.repeats), *coverages])
    header = ["sigma", "Fewer samples", "ACR, in sigmas", "Median column", "Worst column"]
    header += [f"{size:,} inputs: covered, worst, blank" for size in options.sizes]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
