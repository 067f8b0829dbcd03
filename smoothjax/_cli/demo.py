"""`smoothjax demo`."""

import time

import click
import jax
from flax import nnx

import smoothjax as sj
from smoothjax._cli.options import COUNT
from smoothjax._validation import MAX_COUNT

_SIGMA = 0.25
_LOSSES = {"Gaussian augmentation": sj.gaussian_loss, "soft radius": None}  # None is the default.


@click.command()
@click.option("--epochs", type=COUNT, default=100)
@click.option("--num-samples", type=click.IntRange(1, MAX_COUNT), default=100_000)
def demo(epochs: int, num_samples: int) -> None:
    """Train two small networks on handwritten digits, and certify them. It needs no network."""
    data, noise = sj.datasets.digits(), sj.Gaussian(_SIGMA)
    train_key, certify_key = jax.random.split(jax.random.key(0))
    network = sj.models.MLP((8, 8, 1), 10, hidden=(128,), mean=0.3, std=0.45, rngs=nnx.Rngs(0))
    runs = {}
    for name, loss in _LOSSES.items():
        click.echo(f"Training with {name} on {len(data.train.labels):,} digits ...")
        model = sj.fit(
            train_key, network, *data.train, noise, epochs=epochs, loss=loss, progress=False
        )
        click.echo(
            f"Certifying {len(data.test.labels)} others with {num_samples:,} samples each ..."
        )
        start = time.perf_counter()
        runs[name] = sj.certify_dataset(
            certify_key, model, *data.test, noise, num_samples=num_samples
        )
        rate = len(runs[name]) * num_samples / (time.perf_counter() - start)
        click.echo(f"  {rate:,.0f} samples per second, compilation included")
    click.echo(f"\nThe percentage that is right with an l2 radius of at least r, under {noise}:\n")
    click.echo(sj.report(runs, radii=[0, 0.125, 0.25, 0.375, 0.5, 0.625], intervals=False))
    plain, ours = (run.average_radius() for run in runs.values())
    click.echo(f"Average certified radius (ACR): {plain:.3f}, and {ours:.3f} with the soft radius.")
    click.echo("Training for radius gives up some accuracy at small radii for more at large ones.")
