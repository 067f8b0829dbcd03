"""What early stopping saves and costs: samples on a replay of CIFAR-10, and time on a real net."""

import argparse
import functools
import time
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
    return inputs.astype(np.float32), np.where(run.correct, 0, 3)


def cost(stop, full: sj.Certificate, early: sj.Certificate, labels: np.ndarray) -> str:
    if isinstance(stop, sj.StopAtRadii):
        before, after = (sj.certified_accuracy(c, labels, stop.radii) for c in (full, early))
        return f"{100 * (before - after).max():.2f} points"
    before, after = (jnp.mean(c.radius * (c.prediction == labels)) for c in (full, early))
    return f"{100 * (1 - after / before):.1f}% of the ACR"


def samples(cert: sj.Certificate | sj.Run) -> int:
    """The selection samples count too."""
    return int(np.sum(np.asarray(cert.num_samples, np.int64) + 100))


def replay(published: Path) -> None:
    rows = []
    for sigma in fashion.SIGMAS:
        inputs, labels = replay_data(published / "cifar10" / f"gaussian-{sigma}.tsv", sigma)
        certify = functools.partial(sj.certify, KEY, replay_model, inputs, sj.Gaussian(sigma))
        full = certify()
        for question, stop in questions(sigma).items():
            early = certify(stop=stop)
            saved = samples(full) / samples(early)
            rows.append([question, sigma, f"{saved:.1f}x", cost(stop, full, early, labels)])
    timing.print_table(["Question", "Sigma", "Fewer samples", "Cost"], sorted(rows))


def rows_run(published: Path) -> None:
    """The rows that the model is run on, for each sample that is used, at two batch sizes."""
    calls: list[int] = []

    def counted(x: jax.Array) -> jax.Array:
        jax.debug.callback(functools.partial(calls.append, len(x)))
        return replay_model(x)

    def ratio(size: int, **options) -> str:
        calls.clear()
        with warnings.catch_warnings(action="ignore"):
            run = sj.certify_dataset(
                KEY, counted, inputs[:size], labels[:size].clip(0, 2), sj.Gaussian(0.5),
                progress=False, **options,
            )  # fmt: skip
        jax.effects_barrier()
        spare = (sum(calls) - samples(run)) / options["batch_size"]
        return f"{sum(calls) / samples(run):.3f} ({spare:.1f})"

    inputs, labels = replay_data(published / "cifar10" / "gaussian-0.5.tsv", 0.5)
    sizes = [(1, 16384), (10, 16384), (100, 16384), (1000, 16384), (1000, 256)]
    timing.print_table(
        ["Question", *(f"{size:,} inputs, batch {batch:,}" for size, batch in sizes)],
        [
            [question, *(ratio(size, stop=stop, batch_size=batch) for size, batch in sizes)]
            for question, stop in {"No stopping": None, **questions(0.5)}.items()
        ],
    )


def wall_time(options: argparse.Namespace) -> None:
    """On the convolutional network that `benchmarks.training.radius` trains."""
    checkpoint = sj.models.load(options.results / "fashion-0.5.safetensors")
    inputs = sj.datasets.fashion_mnist(folder=options.data_dir).test.inputs[: options.images]
    certify, noise = functools.partial(sj.certify, KEY, checkpoint.model), checkpoint.noise
    # A full run costs the same for every image, so a few images give its rate.
    few = inputs[: options.images if options.full else 10]

    def timed(inputs: np.ndarray, **options) -> tuple[int, float]:
        jax.block_until_ready(certify(np.nan * inputs, noise, **options))  # Compiles, and no more.
        start = time.perf_counter()
        return samples(certify(inputs, noise, **options)), time.perf_counter() - start

    rows = []
    for question, stop in questions(0.5).items():
        (full, full_time), (early, early_time) = timed(few), timed(inputs, stop=stop)
        saved, faster = len(inputs) / len(few) * np.array([full / early, full_time / early_time])
        rows.append([question, f"{saved:.1f}x", f"{faster:.1f}x", f"{faster / saved:.2f}"])
    timing.print_table(["Question", "Fewer samples", "Less time", "Ratio"], rows)


def main() -> None:
    parser = fashion.parser(__doc__, published=True)
    parts = ["replay", "rows", "time"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--full", action="store_true", help="time the full run on every image")
    options = parser.parse_args()
    timing.print_hardware()
    if "time" in options.parts:  # First, since it fails at once without the model.
        wall_time(options)
    if "replay" in options.parts:
        replay(options.published)
    if "rows" in options.parts:
        rows_run(options.published)


if __name__ == "__main__":
    main()
