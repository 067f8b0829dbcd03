"""`smoothjax train`: it reads the data, finds a network, and turns its options into those of `fit`.

Beside `--out` it keeps the state from which the same command resumes, and a checkpoint of the last
finished epoch. Both go once the training has ended.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from smoothjax._autotrain.architectures import ARCHITECTURES, build_network
from smoothjax._autotrain.magnitudes import check_magnitudes
from smoothjax._autotrain.recipes import DEFAULT_EPOCHS, recipe_for
from smoothjax._cascades.cascade import Cascade
from smoothjax._checkpoints.checkpoint import Checkpoint, load, write_checkpoint
from smoothjax._cli import examples, options, sources
from smoothjax._cli.options import COUNT, FILE
from smoothjax._files.locks import locked
from smoothjax._networks.fastnet import FastNet
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import is_torch_module
from smoothjax._quantization.quantized_model import Quantized
from smoothjax._training.adversarial import catrs_loss, smoothmix_loss
from smoothjax._training.attack import attack
from smoothjax._training.augment import crop_and_flip
from smoothjax._training.fit import fit
from smoothjax._training.losses import consistency_loss, gaussian_loss, macer_loss, soft_radius_loss
from smoothjax._training.state import began_before_0_4, stored_version
from smoothjax._training.target import Target
from smoothjax._validation import Numbers
from smoothjax._voters.composite import parts_of

_LOSSES: dict[str, Callable | None] = {
    "default": None,
    "soft-radius": soft_radius_loss,
    "gaussian": gaussian_loss,
    "macer": macer_loss,
    "consistency": consistency_loss,
    "smoothmix": smoothmix_loss,
    "cat-rs": catrs_loss,
}


@click.command()
@options.shared_options
@click.option("--out", type=FILE, required=True, help="The checkpoint to write.")
@click.option(
    "--architecture",
    type=click.Choice(list(ARCHITECTURES)),
    help="By default, the network is chosen for the data, with a recipe that suits it.",
)
@click.option(
    "--model",
    help="Start from a checkpoint, a shipped model, or the NNX module that module:factory returns.",
)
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
@click.option("--floor", type=float, help="The weight, up to 1, of inputs far from the target.")
@click.option("--epochs", type=COUNT, help="Passes over the data. By default 30, or what suits.")
@click.option(
    "--loss",
    type=click.Choice(list(_LOSSES)),
    default="default",
    help="default also moves the inputs towards the decision boundary.",
)
@click.option("--attack-radius", type=float, help="Train on SmoothAdv's attack of this radius.")
@click.option("--num-samples", type=COUNT, help="Noisy copies of each input, if not 4 or 2.")
@click.option("--batch-size", type=COUNT, help="Inputs in a step.")
@click.option("--learning-rate", type=float, help="The peak of the optimiser's schedule.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16"]),
    help="The type that a bundled network multiplies in.",
)
@click.option("--teacher", help="A checkpoint or a shipped model, whose answers are to be learned.")
@click.option("--random-crop", type=COUNT, metavar="PIXELS", help="Move images up to this far.")
@click.option("--flip", is_flag=True, help="Mirror half of the images.")
@click.option("--average", type=float, metavar="DECAY", help="Average the weights, as with 0.999.")
@click.option("--sample-weights", type=FILE, help="An .npy file with a weight for each input.")
@click.option("--hold-out", type=COUNT, help="Set this many inputs aside, to certify each epoch.")
@click.option(
    "--validation-samples", type=COUNT, default=2000, help="Copies of each held-out input."
)
@click.option(
    "--validation-budget", type=COUNT, help="Estimate their figures from about so many copies each."
)
@click.option("--steps-per-epoch", type=COUNT, help="For a data loader that has no length.")
@click.option("--num-inputs", type=COUNT, help="The size of a loader's data set, for a target.")
def train_command(
    seed: int,
    quiet: bool,
    out: Path,
    architecture: str | None,
    model: str | None,
    dtype: str | None,
    wrt: tuple[str, ...],
    target_radius: list[float] | None,
    floor: float | None,
    loss: str,
    attack_radius: float | None,
    random_crop: int | None,
    flip: bool,
    sample_weights: Path | None,
    hold_out: int | None,
    teacher: str | None,
    **passed_on: Any,
) -> None:
    """Train a network for a large certified radius. The same command resumes it."""
    if model is not None and architecture is not None:
        raise click.UsageError("Pass --model or --architecture, not both.")
    if target_radius is not None and attack_radius:
        raise click.UsageError("Pass --target-radius or --attack-radius, not both.")
    _claim(out)
    state_path = out.with_name(out.name + ".state")
    unfinished = out.with_stem(out.stem + ".unfinished")

    # These two take their own options out of `passed_on`. The rest are options of `fit`.
    source = options.take_source(passed_on)
    noise_options = options.take_noise_options(passed_on)
    own = model is not None and sources.is_factory(model)
    if own and dtype is not None:
        raise click.UsageError(f"--dtype is for the bundled networks, not {model}.")
    start = None if own or model is None else _starting_point(model, dtype)
    noise = options.make_noise(noise_options, None if start is None else start.noise)
    if model is None and architecture is None and stored_version(state_path) in (1, 2):
        architecture = "mlp"  # It was the default when this training began.

    if start is not None:
        data = examples.examples_for(start.model, source, noise)
    elif own:
        data = examples.read_examples(source, None, noise)
    else:
        data = examples.read_examples(source, architecture or examples.AUTO, noise)
    noise = options.for_table(noise, noise_options, data.intake)
    options.explain_sigmas(noise, data.intake)
    if sample_weights is not None:
        data = examples.with_weights(data, sample_weights)
    if hold_out is not None:
        data = examples.hold_out(data, hold_out)

    if start is not None:
        network = start.model
    elif model is not None:
        network = _own_network(model)
    else:
        rngs = nnx.Rngs(seed)
        network = build_network(
            data.architecture,
            data.inputs,
            data.num_logits,
            noise,
            rngs,
            intake=data.intake,
            dtype=dtype,
        )
    if data.labels is not None and not began_before_0_4(state_path):
        check_magnitudes(network, data.inputs, noise, data.intake.columns)

    asked: dict[str, Any] = passed_on | {"loss": _LOSSES[loss], "state_path": state_path}
    if target_radius is not None:
        asked["target_radius"] = np.squeeze(target_radius)
    if attack_radius:
        asked["attack"] = functools.partial(attack, radius=attack_radius)
    if random_crop or flip:
        asked["augment"] = functools.partial(crop_and_flip, padding=random_crop or 0, flip=flip)
    if teacher:
        asked["teacher"] = load(options.checkpoint_path(teacher)).model
    asked = {name: value for name, value in asked.items() if value is not None}
    if not own and architecture in (None, "fastnet", "fastnet-deep"):
        asked = _with_chosen_recipe(asked, network, data, noise)
    asked.setdefault("epochs", DEFAULT_EPOCHS)
    if floor is not None:
        asked["target_radius"] = _with_floor(asked.get("target_radius"), floor)

    def after_epoch(so_far: nnx.Module, metrics: dict[str, float]) -> None:
        # A factory may have changed the layers of a bundled network, so its settings say nothing.
        write_checkpoint(unfinished, so_far, noise, data.intake, own=own)
        if hold_out:
            _show_validation(metrics)

    try:
        trained = fit(
            jax.random.key(seed),
            network,
            data.inputs,
            data.labels,
            noise,
            wrt=_filter(wrt, network),
            sample_weights=data.sample_weights,
            validation=data.validation,
            on_epoch=after_epoch,
            progress=not quiet,
            **asked,
        )
    except KeyboardInterrupt:
        if unfinished.exists():
            message = f"\n{unfinished} holds the last finished epoch, and can be certified."
            click.echo(message, err=True)
        raise
    _check_absent(out)  # Other programs take no lock. The state file keeps this model.
    write_checkpoint(out, trained, noise, data.intake, own=own)
    state_path.unlink(missing_ok=True)
    unfinished.unlink(missing_ok=True)
    click.echo(f"Saved {out}, trained for {noise}.")


def _claim(out: Path) -> None:
    """Keeps other commands from training into the same file until this one ends."""
    _check_absent(out)
    click.get_current_context().with_resource(locked(out))
    _check_absent(out)  # The last holder of the lock may have written it meanwhile.


def _own_network(factory: str) -> Any:
    network = options.call_model_factory(factory)
    if is_torch_module(network):
        raise ValueError(
            f"--model {factory} is a PyTorch module, and only Flax models are trained here. Train "
            "it in PyTorch, on `x + sigma * torch.randn_like(x)`, and then use `smoothjax certify`."
        )
    return network


def _with_chosen_recipe(
    asked: dict[str, Any], network: nnx.Module, data: examples.TrainingData, noise: Noise
) -> dict[str, Any]:
    """Fills in the options that were not asked for, as `smoothjax.train` does, and says so."""
    assert data.labels is not None  # Only a factory's data lack them.
    choice = recipe_for(data.architecture, data.inputs, data.labels, noise, asked)
    click.echo(choice.description, err=True)
    may_face_one_way = choice.moves is not None and not choice.moves.flip
    is_symmetric = isinstance(network, FastNet) and network.mirror
    if is_symmetric and may_face_one_way and not began_before_0_4(asked["state_path"]):
        # It gives an image and its mirror image the same answer, whatever it is taught.
        network.mirror = False  # type: ignore[attr-defined]
        click.echo("The network will no longer average an image with its mirror image.", err=True)
    return choice.options


def _starting_point(name: str, dtype: str | None) -> Checkpoint:
    """The checkpoint to train further. Of a cascade, that is its last and strongest stage."""
    path = options.checkpoint_path(name)
    if not path.is_file():
        raise ValueError(f"--model {name} is no file, no shipped model, and not module:factory.")
    start = load(path, dtype=dtype)
    if isinstance(parts_of(start.model)[-1], Quantized):
        raise ValueError(f"{name} is quantised, so it cannot be trained. Train its original.")
    if not isinstance(start.model, Cascade):
        return start
    sources.note(name, "it is a cascade, so its last stage is trained")
    last: Any = start.model.models[-1]
    last.intake = start.intake
    return dataclasses.replace(start, model=last)


def _with_floor(target: Target | Numbers | None, floor: float) -> Target:
    if target is None:
        raise click.UsageError("--floor needs a --target-radius, since this recipe has none.")
    target = target if isinstance(target, Target) else Target(target)
    return dataclasses.replace(target, floor=floor)


def _check_absent(out: Path) -> None:
    if out.exists():
        raise ValueError(f"{out} exists already. Remove it, or choose another --out.")


def _filter(parts: tuple[str, ...], network: nnx.Module) -> nnx.filterlib.Filter:
    """Selects the variables whose dotted paths begin with one of the parts."""
    if not parts or not isinstance(network, nnx.Module):
        return nnx.Param

    def within(path: tuple, part: str) -> bool:
        dotted = ".".join(map(str, path))
        return dotted == part or dotted.startswith(f"{part}.")

    paths = [path for path, _ in nnx.to_flat_state(nnx.state(network, nnx.Param))]
    for part in parts:
        if not any(within(path, part) for path in paths):
            layers = dict.fromkeys(".".join(map(str, path[:-1] or path)) for path in paths)
            raise ValueError(
                f"--wrt {part} is no part of the network, whose last layers by name are "
                f"{', '.join(list(layers)[-8:])}."
            )
    return lambda path, _: any(within(path, part) for part in parts)


def _show_validation(metrics: dict[str, float]) -> None:
    def shown(name: str, style: str) -> str:
        error = metrics.get(f"{name}_error")
        return format(metrics[name], style) + ("" if error is None else f" ± {error:{style}}")

    accuracy = f"{shown('validation_accuracy', '.1%')} at radius 0"
    if "validation_target" in metrics:
        accuracy += f" and {shown('validation_target', '.1%')} at the target"
    tqdm.write(
        f"Epoch {metrics['epoch']}: certified accuracy {accuracy}, "
        f"average radius {shown('validation_radius', '.3f')}."
    )
