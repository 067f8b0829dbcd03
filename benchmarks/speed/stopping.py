"""What early stopping saves and costs, on a replay of CIFAR-10."""

import argparse
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import smoothjax as sj
from benchmarks import fashion, timing

KEY = jax.random.key(0)
CEILING = 3.8  # In sigmas: the radius of unanimous votes, as the logs round it.


def questions(sigma: float) -> dict[str, sj.StopAtRadii | sj.StopWithin]:
    return {
        "Certified at sigma?": sj.StopAtRadii(sigma),
        "Table in steps of 0.25": sj.StopAtRadii(np.arange(0, 3.76 * sigma, 0.25)),
        "Radius within 0.1 sigma": sj.StopWithin(0.1 * sigma),
    }


def replay_model(x: jax.Array) -> jax.Array:
    """Class 0 where the first feature is positive. The second splits the rest between two."""
    return jnp.stack([x[:, 0] > 0, x[:, 1] > 0, x[:, 1] <= 0], -1) * jnp.array([2.0, 1.0, 1.0])


def replay_data(log: Path, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Inputs at which `replay_model` has the top probabilities that the published network had."""
    run = sj.read_run(log)
    z = np.where(run.radius / sigma >= CEILING, 6, run.radius / sigma)
    unsure, abstained = np.random.default_rng(0).uniform(0.3, 0.5, len(run)), run.prediction < 0
    z = np.where(abstained, stats.norm.ppf(unsure), z)
    inputs = sigma * np.stack([z, np.where(abstained, 0, 100)], -1)
    return inputs.astype(np.float32), np.where(run.correct, 0, 1)


def cost(stop, full: sj.Run, early: sj.Run) -> str:
    if isinstance(stop, sj.StopAtRadii):
        before, after = (run.certified_accuracy(stop.radii) for run in (full, early))
        return f"{100 * (before - after).max():.1f} points"
    return f"{100 * (1 - early.average_radius() / full.average_radius()):.1f}%"


def samples(run: sj.Run) -> int:
    """The selection samples count too."""
    return int(np.sum(run.num_samples + 100))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", type=Path, help="the folder of published logs")
    parser.add_argument("--every", type=int, default=10, help="replay every k-th test image")
    options, cells = parser.parse_args(), {}
    warnings.filterwarnings("ignore", "Accuracy is")  # The replay has in effect one class.
    for sigma in fashion.SIGMAS:
        data = replay_data(options.published / "cifar10" / f"gaussian-{sigma}.tsv", sigma)
        full, *stopped = (
            sj.certify_dataset(
                KEY,
                replay_model,
                *data,
                sj.Gaussian(sigma),
                every=options.every,
                stop=stop,
                batch_size=16384,
                progress=False,
            )
            for stop in (None, *questions(sigma).values())
        )
        for (question, stop), early in zip(questions(sigma).items(), stopped, strict=True):
            saved = samples(full) / samples(early)
            cells.setdefault(question, []).append(f"{saved:.1f}x, {cost(stop, full, early)}")
    header = ["Question", *(f"sigma = {sigma}" for sigma in fashion.SIGMAS)]
    timing.print_table(header, [[question, *row] for question, row in cells.items()])


if __name__ == "__main__":
    main()
