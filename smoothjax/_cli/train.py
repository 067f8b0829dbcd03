"""`smoothjax train`."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from smoothjax import models
from smoothjax._backend.memory import memory_shortage
from smoothjax._cli import examples, options
from smoothjax._cli.options import COUNT, FILE
from smoothjax._cli.sources import Inputs
from smoothjax._files.locks import locked
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module
from smoothjax._training.adversarial import catrs_loss, smoothmix_loss
from smoothjax._training.attack import attack
from smoothjax._training.fit import fit
from smoothjax._training.losses import consistency_loss, gaussian_loss, macer_loss, soft_radius_loss
from smoothjax._training.noisy import crop_and_flip, noisy_copies
from smoothjax.models._checkpoint import write_checkpoint

_LOSSES: dict[str, Callable | None] = {
    "default": None,
    "soft-radius": soft_radius_loss,
    "gaussian": gaussian_loss,
    "macer": macer_loss,
    "consistency": consistency_loss,
    "smoothmix": smoothmix_loss,
    "cat-rs": catrs_loss,
}
_PLAIN: dict[str, Any] = {
    "mlp": models.MLP,
    "bandnet": models.BandNet,
    "convnet": models.ConvNet,
    "lenet": models.LeNet,
}


@click.command()
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The checkpoint to write.")
@click.option(
    "--architecture", type=click.Choice([*_PLAIN, "resnet20", "resnet110"]), default="mlp"
)
@click.option("--model", metavar="MODULE:FACTORY", help="Train the NNX module that this returns.")
@click.option(
    "--wrt",
    multiple=True,
    metavar="PATH",
    help="Train only this part, such as head or layers.2, and freeze the rest. It may be repeated.",
)
@click.option(
    "--target-radius",
    type=options.numbers,
    metavar="RADIUS",
    help="Maximise certified accuracy at this radius, or between two with a comma.",
)
@click.option("--epochs", type=COUNT, default=30, help="Passes over the data.")
@click.option(
    "--loss",
    type=click.Choice(list(_LOSSES)),
    default="default",
    help="default also moves the inputs towards the decision boundary.",
)
@click.option("--attack-radius", type=float, help="Train on SmoothAdv's attack of this radius.")
@click.option("--num-samples", type=COUNT, default=4, help="Noisy copies of each input.")
@click.option("--batch-size", type=COUNT, help="Inputs in a step. By default, 128 or fewer.")
@click.option("--learning-rate", type=float, help="The peak of AdamW's schedule, if not 0.004.")
@click.option("--random-crop", type=COUNT, metavar="PIXELS", help="Move images up to this far.")
@click.option("--flip", is_flag=True, help="Mirror half of the images.")
@click.option("--average", type=float, metavar="DECAY", help="Average the weights, as with 0.999.")
@click.option("--sample-weights", type=FILE, help="An .npy file with a weight for each input.")
@click.option("--hold-out", type=COUNT, help="Set this many inputs aside, to certify each epoch.")
@click.option(
    "--validation-samples", type=COUNT, default=2000, help="Copies of each held-out input."
)
@click.option("--steps-per-epoch", type=COUNT, help="For a data loader that has no length.")
@click.option("--num-inputs", type=COUNT, help="The size of a loader's data set, for a target.")
def train_command(
    seed: int,
    quiet: bool,
    out: Path,
    architecture: str,
    model: str | None,
    wrt: tuple[str, ...],
    target_radius: list[float] | None,
    loss: str,
    attack_radius: float | None,
    random_crop: int | None,
    flip: bool,
    sample_weights: Path | None,
    hold_out: int | None,
    **passed_on: Any,
) -> None:
    """Train a network for a large certified radius. The same command resumes it."""
    chosen = click.get_current_context().get_parameter_source("architecture")
    if model is not None and chosen is not click.core.ParameterSource.DEFAULT:
        raise click.UsageError("Pass --model or --architecture, not both.")
    if target_radius is not None and attack_radius:
        raise click.UsageError("Pass --target-radius or --attack-radius, not both.")
    _check_absent(out)
    click.get_current_context().with_resource(locked(out))
    _check_absent(out)  # The last holder of the lock may have written it meanwhile.
    source = options.take_source(passed_on)
    noise = options.make_noise(options.take_noise_options(passed_on))
    given = examples.read_examples(source, None if model else architecture, noise)
    if sample_weights is not None:
        given = examples.with_weights(given, sample_weights)
    if hold_out is not None:
        given = examples.hold_out(given, hold_out)
    if model is None:
        network = _network(architecture, given.inputs, given.num_logits, noise, seed)
    else:
        network = options.call_model_factory(model)
    if is_torch_module(network):
        raise ValueError(
            f"--model {model} is a PyTorch module, and only Flax models are trained here. Train it "
            "in PyTorch, on `x + sigma * torch.randn_like(x)`, and then use `smoothjax certify`."
        )
    augment = functools.partial(crop_and_flip, padding=random_crop or 0, flip=flip)
    state = out.with_name(out.name + ".state")
    trained = fit(
        jax.random.key(seed),
        network,
        given.inputs,
        given.labels,
        noise,
        target_radius=None if target_radius is None else np.squeeze(target_radius),
        wrt=_filter(wrt, network),
        sample_weights=given.sample_weights,
        loss=_LOSSES[loss],
        attack=functools.partial(attack, radius=attack_radius) if attack_radius else "auto",
        augment=augment if random_crop or flip else None,
        validation=given.validation,
        on_epoch=_show_validation if hold_out else None,
        state_path=state,
        progress=not quiet,
        **passed_on,
    )
    _check_absent(out)  # Other programs take no lock. The state file keeps this model.
    # A factory may have changed the layers of a bundled network, so its settings say nothing.
    write_checkpoint(out, trained, noise, given.intake, own=model is not None)
    state.unlink()
    click.echo(f"Saved {out}, trained for {noise}.")


def _check_absent(out: Path) -> None:
    if out.exists():
        raise ValueError(f"{out} exists already. Remove it, or choose another --out.")


def _filter(parts: tuple[str, ...], network: nnx.Module) -> nnx.filterlib.Filter:
    """Selects the variables whose dotted paths begin with one of the parts."""
    if not parts or not isinstance(network, nnx.Module):
        return nnx.Param

    def within(path: tuple, part: str) -> bool:
        return (".".join(map(str, path)) + ".").startswith(part + ".")

    paths = [path for path, _ in nnx.to_flat_state(nnx.state(network, nnx.Param))]
    for part in parts:
        if not any(within(path, part) for path in paths):
            layers = dict.fromkeys(".".join(map(str, path[:-1] or path)) for path in paths)
            raise ValueError(
                f"--wrt {part} is no part of the network, whose last layers by name are "
                f"{', '.join(list(layers)[-8:])}."
            )
    return lambda path, _: any(within(path, part) for part in parts)


def _show_validation(_: nnx.Module, metrics: dict[str, float]) -> None:
    target = metrics.get("validation_target")
    tqdm.write(
        f"Epoch {metrics['epoch']}: certified accuracy {metrics['validation_accuracy']:.1%} at "
        f"radius 0{'' if target is None else f' and {target:.1%} at the target'}, "
        f"average radius {metrics['validation_radius']:.3f}."
    )


def _network(name: str, inputs: Inputs, classes: int, noise: Noise, seed: int) -> nnx.Module:
    """Builds it to standardise its noisy inputs: by column for a table, else by channel."""
    shape = inputs.shape[1:]
    if name != "mlp" and len(shape) != 3:
        raise ValueError(f"{name} needs images shaped [batch, height, width, channels].")
    noise.check_input_shape(shape)
    build = (
        functools.partial(_PLAIN[name], shape, classes)
        if name in _PLAIN
        else functools.partial(
            models.ResNet, int(name.removeprefix("resnet")), classes, channels=shape[2]
        )
    )
    _check_size(build, name, shape)
    size = 5000  # Inputs for the statistics, each entry of which takes about 24 bytes.
    while size > 1 and memory_shortage(24 * min(size, len(inputs)) * math.prod(shape), None):
        size //= 2
    sample = np.asarray(inputs[:: len(inputs) // size + 1], np.float64)
    axes = tuple(range(len(shape) if len(shape) in (1, 3) else len(shape) + 1))
    spread = np.broadcast_to(
        noise.checked_scale * noise.deviation_in_scales, sample[:1].shape
    ).mean(axes)
    if not noise.norm:  # Hiding features adds no spread of its own, but constant ones need some.
        sample = np.asarray(noisy_copies(jax.random.key(seed), sample, noise, 1)[:, 0], np.float64)
        spread = sample.std() or 1
    std = np.sqrt(np.nan_to_num(sample.var(axes)) + spread**2)
    return build(mean=sample.mean(axes), std=std, rngs=nnx.Rngs(seed))


def _check_size(build: Callable[..., nnx.Module], name: str, shape: tuple[int, ...]) -> None:
    """Training holds the weights, their gradients and the optimiser's two moments."""
    weights = jax.tree.leaves(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
    if shortage := memory_shortage(16 * sum(weight.size for weight in weights), None):
        raise ValueError(
            f"Training {name} on inputs of shape {shape} {shortage}. Choose a smaller "
            "--image-size, or another --architecture."
        )
