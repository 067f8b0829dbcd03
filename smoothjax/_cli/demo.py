"""`smoothjax demo`: the usual training and ours, side by side, on data that needs no download."""

import time
from typing import Any

import click
import jax
from flax import nnx

from smoothjax import datasets, models
from smoothjax._cli.options import COUNT
from smoothjax._noise.gaussian import Gaussian
from smoothjax._reports.report import report
from smoothjax._runs.dataset import certify_dataset
from smoothjax._runs.run import Run
from smoothjax._training.fit import fit
from smoothjax._training.losses import gaussian_loss
from smoothjax._validation import MAX_COUNT

_SIGMA = 0.25
_RADII = [0, 0.125, 0.25, 0.375, 0.5, 0.625]


@click.command()
@click.option("--epochs", type=COUNT, default=100)
@click.option("--num-samples", type=click.IntRange(1, MAX_COUNT), default=100_000)
@click.option(
    "--target-radius",
    type=click.FloatRange(0, 1),
    default=0.5,
    help="The radius at which the second network is to be right most often.",
)
def demo_command(epochs: int, num_samples: int, target_radius: float) -> None:
    """Train two small networks on handwritten digits, and certify them. It works offline."""
    data = datasets.digits()
    noise = Gaussian(_SIGMA)
    train_key, certify_key = jax.random.split(jax.random.key(0))
    network = models.MLP((8, 8, 1), 10, hidden=(128,), mean=0.3, std=0.45, rngs=nnx.Rngs(0))
    methods: dict[str, dict[str, Any]] = {
        "Gaussian augmentation": {"loss": gaussian_loss},
        f"soft radius, for r = {target_radius:g}": {"target_radius": target_radius},
    }
    runs = {}
    for name, method in methods.items():
        click.echo(f"Training on {len(data.train.labels):,} digits with {name} ...")
        model = fit(train_key, network, *data.train, noise, epochs=epochs, progress=False, **method)
        click.echo(
            f"Certifying {len(data.test.labels)} others with {num_samples:,} samples each ..."
        )
        start = time.perf_counter()
        runs[name] = certify_dataset(certify_key, model, *data.test, noise, num_samples=num_samples)
        rate = len(runs[name]) * num_samples / (time.perf_counter() - start)
        click.echo(f"  {rate:,.0f} samples per second, compilation included")
    click.echo(f"\nThe percentage that is right with an l2 radius of at least r, under {noise}:\n")
    click.echo(report(runs, radii=_RADII, intervals=False))
    plain, ours = runs.values()
    _summarise(plain, ours, target_radius)


def _summarise(plain: Run, ours: Run, target_radius: float) -> None:
    click.echo(
        f"Average certified radius (ACR): {plain.average_radius():.3f}, and "
        f"{ours.average_radius():.3f} with the soft radius."
    )
    before = float(plain.certified_accuracy(target_radius))
    after = float(ours.certified_accuracy(target_radius))
    click.echo(f"At the target radius of {target_radius:g}: {before:.1%}, and {after:.1%}.")
    click.echo("A large target costs accuracy at small radii. To keep it, try --target-radius 0.1.")
