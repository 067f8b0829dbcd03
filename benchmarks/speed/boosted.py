"""The CPU time of certifying gradient-boosted trees, over that of their bare predictions.

    python -m benchmarks.speed.boosted adult.data

The file is the training part of UCI's adult table. The bare predictions are the estimator's own, of
as many rows as the call samples, at their best batch size, and with the noise drawn beforehand.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

import smoothjax as sj
from benchmarks import timing

TITLES = [
    *("age", "workclass", "weight", "education", "years of education", "marital status"),
    *("occupation", "relationship", "race", "sex", "capital gain", "capital loss", "hours"),
    *("country", "label"),
]
KEY = jax.random.key(0)
BATCH_SIZES = (1000, 4000, 16_000)
HELD_OUT = 1000

Call = Callable[[], int]  # It waits for its result, and returns how many samples that took.


def cpu_seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def calls(model: Any, x: np.ndarray, y: np.ndarray, noise: sj.Noise) -> dict[str, Call]:
    def predict(size: int) -> int:
        sj.predict(KEY, model, x[:size], noise).block_until_ready()
        return size * 1000

    compiled = jax.jit(lambda key, x: sj.predict(key, model, x, noise))

    def serve() -> int:
        compiled(KEY, x[:1]).block_until_ready()
        return 1000

    def certify() -> int:
        return int(sj.certify(KEY, model, x[:1], noise).num_samples.sum())

    def certify_dataset(size: int, **options: Any) -> int:
        run = sj.certify_dataset(KEY, model, x[:size], y[:size], noise, progress=False, **options)
        return int(run.num_samples.sum())

    def estimate(size: int) -> int:
        found = sj.estimate(KEY, model, x[:size], y[:size], noise, progress=False)
        return int(found.num_samples.sum())

    return {
        "predict, 1 input": lambda: predict(1),
        "predict, 1 input, under jit": serve,
        "predict, 50 inputs": lambda: predict(50),
        "certify, 1 input": certify,
        "certify_dataset, 3 inputs": lambda: certify_dataset(3),
        "certify_dataset, 200 inputs, n = 1,000": lambda: certify_dataset(200, num_samples=1000),
        "estimate, 300 inputs": lambda: estimate(300),
    }


def bare_seconds(estimator: Any, rows: np.ndarray, samples: int) -> float:
    """For so many samples, from the time of one batch of each size that is not too large."""
    sizes = [size for size in BATCH_SIZES if size <= samples]
    return samples * min(
        cpu_seconds(lambda size=size: estimator.predict(rows[:size])) / size for size in sizes
    )


def measure(
    estimator: Any, x: np.ndarray, y: np.ndarray, sigma: np.ndarray, rounds: int
) -> list[list[str]]:
    model = sj.from_function(estimator, independent_rows=True)
    # Trees are faster on copies of one input, which take the same branches.
    shape = (max(BATCH_SIZES), x.shape[1])
    rows = np.asarray(x[0]) + sigma * np.random.default_rng(0).normal(size=shape)
    lines = []
    for name, call in calls(model, x, y, sj.Gaussian(sigma)).items():
        samples = call()  # It compiles.
        times = [[cpu_seconds(call), bare_seconds(estimator, rows, samples)] for _ in range(rounds)]
        ours, bare = np.array(times).T
        lines.append([name, f"{samples:,}", f"{np.median(bare):.4f}", timing.spread(ours / bare)])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--features", type=int, help="Add random columns, up to so many in all.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    table = sj.datasets.read_table(arguments.path, titles=TITLES)
    x = np.asarray(table.inputs)
    sigma = 0.1 * table.spread
    if arguments.features:
        added = arguments.features - x.shape[1]
        x = np.hstack([x, np.random.default_rng(0).standard_normal((len(x), added), np.float32)])
        sigma = np.append(sigma, np.full(added, 0.1))
    # With more columns it is fitted on fewer rows, to save time.
    training = slice(HELD_OUT, HELD_OUT + 500_000 // x.shape[1])
    estimator = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    estimator.fit(x[training], table.labels[training])

    timing.print_hardware()
    lines = measure(estimator, x[:HELD_OUT], table.labels[:HELD_OUT], sigma, arguments.rounds)
    timing.print_table(["Call", "Samples", "Bare, in seconds", "Over bare"], lines)


if __name__ == "__main__":
    main()
