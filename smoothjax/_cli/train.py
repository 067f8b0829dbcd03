"""`smoothjax train`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from smoothjax._cli import options
from smoothjax._cli.channels import is_channels_first, move_channels
from smoothjax._cli.options import COUNT, FILE
from smoothjax._evaluation.labels import Classes, count_logits, label_map
from smoothjax._locking import locked
from smoothjax._validation import check_batch, check_labels

_LOSSES: dict[str, Callable | None] = {
    "default": None,
    "soft-radius": sj.soft_radius_loss,
    "gaussian": sj.gaussian_loss,
    "macer": sj.macer_loss,
    "consistency": sj.consistency_loss,
}
_PLAIN: dict[str, Any] = {
    "mlp": sj.models.MLP,
    "bandnet": sj.models.BandNet,
    "convnet": sj.models.ConvNet,
    "lenet": sj.models.LeNet,
}
_MANY_CLASSES = 100_000  # Beyond this, the labels must show that they are classes.


@click.command()
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The checkpoint to write.")
@click.option(
    "--architecture", type=click.Choice([*_PLAIN, "resnet20", "resnet110"]), default="mlp"
)
@click.option("--epochs", type=COUNT, default=30)
@click.option(
    "--loss",
    type=click.Choice(list(_LOSSES)),
    default="default",
    help="default is the soft radius with its shift of the inputs. The others shift nothing.",
)
@click.option("--attack-radius", type=float, help="Train on SmoothAdv's attack of this radius.")
@click.option("--num-samples", type=COUNT, default=4, help="Noisy copies of each input.")
@click.option("--batch-size", type=COUNT)
def train(
    data: str,
    data_dir: str | None,
    sigma: list[float] | None,
    family: str | None,
    levels: int | None,
    seed: int,
    quiet: bool,
    out: Path,
    architecture: str,
    epochs: int,
    loss: str,
    attack_radius: float | None,
    num_samples: int,
    batch_size: int | None,
    **passed_on: Any,
) -> None:
    """Train a network for a large certified radius. The same command resumes it."""
    _check_absent(out)
    click.get_current_context().with_resource(locked(out))
    _check_absent(out)  # The last holder of the lock may have written it meanwhile.
    noise = options.make_noise(family, sigma, levels)
    reading = options.take_folder_options(passed_on)
    source, labels = options.load_data(data, data_dir, reading, "train")
    if architecture != "mlp" and is_channels_first(source):
        source = move_channels(data, source, 1, 3)
    inputs, state = np.asarray(source), out.with_name(out.name + ".state")
    check_batch(inputs)
    check_labels(labels, len(inputs))
    if len(np.unique(labels)) < 2:
        raise ValueError(f"--data {data} must have inputs of at least two classes.")
    classes, num_logits = getattr(source, "classes", None), int(labels.max()) + 1
    if "classes" in reading:
        num_logits = count_logits(reading["classes"])
    elif classes is not None:
        classes = classes[:num_logits]  # Empty folders at the end get no logit.
    _check_not_ids(labels, num_logits, reading.get("classes", ()))
    model = sj.fit(
        jax.random.key(seed),
        _network(architecture, inputs, num_logits, noise, seed),
        inputs,
        labels,
        noise,
        epochs=epochs,
        loss=_LOSSES[loss],
        attack=functools.partial(sj.attack, radius=attack_radius) if attack_radius else "auto",
        num_samples=num_samples,
        batch_size=batch_size,
        state_path=state,
        progress=not quiet,
    )
    _check_absent(out)  # Other programs take no lock. The state file keeps this model.
    sj.models.save(out, model, noise, classes=classes)
    state.unlink()
    click.echo(f"Saved {out}, trained for {noise}.")


def _check_absent(out: Path) -> None:
    if out.exists():
        raise ValueError(f"{out} exists already. Remove it, or choose another --out.")


def _check_not_ids(labels: np.ndarray, num_logits: int, named: Classes) -> None:
    """Refuses a huge last layer, most of whose classes have no name and under two inputs."""
    repeated = np.count_nonzero(np.unique(labels, return_counts=True)[1] > 1)
    real = max(int(repeated), len(set(label_map(named).values())))
    if num_logits > max(_MANY_CLASSES, 2 * real):
        raise ValueError(
            f"The labels look like ID numbers: they ask for {num_logits:,} classes, of which most "
            f"have under two inputs. The limit for such labels is {_MANY_CLASSES:,} classes. "
            "Number the classes from 0, as `np.unique(labels, return_inverse=True)[1]` does, or "
            "build the network yourself for `smoothjax.fit`."
        )


def _network(name: str, inputs: np.ndarray, classes: int, noise: sj.Noise, seed: int) -> nnx.Module:
    """Builds it to standardise its noisy inputs: by column for a table, else by channel."""
    shape = inputs.shape[1:]
    if name != "mlp" and len(shape) != 3:
        raise ValueError(f"{name} needs images shaped [batch, height, width, channels].")
    noise.check_input_shape(shape)
    sample = inputs[:: len(inputs) // 5000 + 1].astype(np.float64)
    axes = tuple(range(len(shape) if len(shape) in (1, 3) else inputs.ndim))
    spread = np.broadcast_to(
        noise.checked_scale * noise.deviation_in_scales, sample[:1].shape
    ).mean(axes)
    std = np.sqrt(np.nan_to_num(sample.var(axes)) + spread**2)
    common: dict[str, Any] = {"mean": sample.mean(axes), "std": std, "rngs": nnx.Rngs(seed)}
    if name in _PLAIN:
        return _PLAIN[name](shape, classes, **common)
    return sj.models.ResNet(int(name.removeprefix("resnet")), classes, channels=shape[2], **common)
