"""A network and a recipe that suit the data, for those who give only data and noise."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from tqdm import tqdm

from smoothjax._backend.memory import memory_shortage
from smoothjax._data.intake import measured
from smoothjax._data.labelled import Examples, Readable, rows_at, scaled
from smoothjax._devices.hosts import to_numpy
from smoothjax._networks.bandnet import BandNet
from smoothjax._networks.convnet import ConvNet
from smoothjax._networks.fastnet import FastNet, default_pooling
from smoothjax._networks.lenet import LeNet
from smoothjax._networks.mlp import MLP
from smoothjax._networks.network import Network
from smoothjax._networks.resnet import ResNet
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._sampling.keys import as_key, fold_in, one_seed
from smoothjax._training.fit import fit
from smoothjax._training.noisy import crop_and_flip, noisy_copies
from smoothjax._training.target import Target
from smoothjax._validation import check_count, is_soft


def _resnet(depth: int, shape: Shape, classes: int, **options: Any) -> ResNet:
    return ResNet(depth, classes, channels=shape[2], **options)


ARCHITECTURES: dict[str, Callable[..., nnx.Module]] = {
    "mlp": MLP,
    "fastnet": FastNet,
    "fastnet-deep": functools.partial(FastNet, features=(48, 160), blocks=1, hidden=(160, 256)),
    "bandnet": BandNet,
    "convnet": ConvNet,
    "lenet": LeNet,
    "resnet20": functools.partial(_resnet, 20),
    "resnet110": functools.partial(_resnet, 110),
}
# The images that a training shows each network: about ten minutes on two cores.
_SHOWN = {"fastnet": 2_000_000, "fastnet-deep": 2_000_000, "bandnet": 3_600_000}
# The weight that hard inputs keep. A stronger network can afford to try them.
_FLOORS = {"fastnet": 0.02, "fastnet-deep": 0.1, "bandnet": 0.15}
_SAMPLE = 5000  # Inputs that stand for the data.
_LARGEST_SCORE = 3.8  # 100,000 samples certify no more.
_MOST_LOPSIDED = 0.03  # CIFAR-10 has 0.00, Fashion-MNIST 0.12, and handwritten digits 0.35.


def train(
    key: jax.Array, inputs: ArrayLike, labels: ArrayLike, noise: Noise, **options: Any
) -> nnx.Module:
    """Picks a network and a recipe that suit the data, says which, and trains with `fit`.

    It is what `smoothjax train` does. Tables and tiny images get an `MLP` and the defaults of
    `fit`. Small grey images get a `BandNet`, and all other images a `FastNet`. Those two train with
    Muon for the average certified radius. Images are mirrored only if that changes no class.

    Args:
        key: One key, for the first weights and for `fit`.
        inputs: An array with a leading batch axis, or the `inputs` of `image_folder` or
            `read_table`. Images have their channels last.
        labels: As in `fit`.
        noise: The noise that the model will be certified with.
        **options: Options of `fit`, which take the place of the chosen ones.

    Examples:
        >>> data, noise = sj.datasets.digits(), sj.Gaussian(0.25)
        >>> model = sj.train(jax.random.key(0), *data.train, noise, epochs=1)
        Training mlp for 1 epoch.
    """
    check_noise(noise)
    if labels is None or not hasattr(inputs, "shape"):
        raise TypeError("`train` takes an array and its labels. For other data, use `fit`.")
    data = Examples.of(inputs, labels, integers=noise.accepts_integer_inputs)
    if is_soft(data.labels) and data.labels.shape[1] > 1:
        classes, top = data.labels.shape[1], data.labels.argmax(1)
    else:
        top = data.with_class_indices().labels
        classes = int(top.max(initial=0)) + 1
    if classes < 2:
        raise ValueError("`labels` must have at least two classes.")
    name = architecture_for(data.inputs.shape[1:], noise)
    if name != "mlp" and data.inputs.shape[1] in (1, 3):
        raise ValueError("Images must have their channels last. Use `np.moveaxis(inputs, 1, -1)`.")
    rngs = nnx.Rngs(as_key(fold_in(one_seed(key), np.uint32(2**32 - 1))))
    network = build_network(name, data.inputs, classes, noise, rngs)
    options, description = recipe_for(name, data.inputs, top, noise, options)
    if options.get("progress", True):
        tqdm.write(description)
    model = fit(key, network, inputs, labels, noise, **options)
    model.intake = measured(inputs)  # type: ignore[attr-defined]
    return model


def architecture_for(shape: Shape, noise: Noise) -> str:
    """For inputs of this shape. An image may have its channels first or last."""
    channels, *sides = sorted(shape) or [0]
    if len(shape) != 3 or sides[0] < 16 or channels > 16 or not noise.norm:
        return "mlp"
    if channels != shape[2] and shape[0] not in (1, 3):
        return "mlp"
    return "bandnet" if channels == 1 and sides[1] <= 32 else "fastnet"


def architecture_of(network: Network) -> str:
    """The name under which `recipe_for` knows a bundled network."""
    deep = dict(network.settings).get("blocks", 0) and isinstance(network, FastNet)
    return type(network).__name__.lower() + "-deep" * bool(deep)


def recipe_for(
    name: str, inputs: Readable, labels: np.ndarray, noise: Noise, given: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """The options of `fit` for this network, with the given ones, and a sentence about them."""
    chosen: dict[str, Any] = {"epochs": 30}
    notes = {}
    if name in _SHOWN and noise.norm:
        rows = _sample_rows(inputs)
        # Where a class faces one way, the images are usually centred too.
        if _lopsidedness(np.asarray(rows_at(inputs, rows)), labels[rows]) < _MOST_LOPSIDED:
            moves: dict[str, Any] = {"padding": round(min(inputs.shape[1:3]) * 3 / 32)}
            notes["augment"] = f"mirror images and shifts of up to {moves['padding']} pixels"
        else:
            moves = {"padding": max(min(inputs.shape[1:3]) // 28, 1), "flip": False, "share": 0.28}
            notes["augment"] = "a few small shifts"
        most = float(noise.radius(jnp.float32(_LARGEST_SCORE)))
        floor = _FLOORS[name]
        chosen = {
            "epochs": int(np.clip(round(_SHOWN[name] / len(inputs)), 10, 100)),
            "batch_size": int(np.clip(len(inputs) // 32, 16, 500)),
            "num_samples": 2,
            "optimizer": "muon",
            "target_radius": Target(
                (0, most), slack=1, width=0.6, head_start=0, rate=0.12, floor=floor
            ),
            "augment": functools.partial(crop_and_flip, **moves),
        }
        notes = {"optimizer": "Muon", "target_radius": f"target radii from 0 to {most:.3g}"} | notes
        if given.keys() & {"loss", "attack"}:
            del chosen["target_radius"], chosen["num_samples"], notes["target_radius"]
    options = chosen | given
    epochs = check_count("epochs", options["epochs"])
    said = ", ".join(note for option, note in notes.items() if option not in given)
    length = f"{epochs} epoch{'s' * (epochs > 1)}"
    return options, f"Training {name} for {length}{said and f', with {said}'}."


def build_network(
    name: str, inputs: Readable, classes: int, noise: Noise, rngs: nnx.Rngs, **settings: Any
) -> nnx.Module:
    """Builds it to standardise its noisy inputs: by column for a table, else by channel."""
    shape = inputs.shape[1:]
    if name != "mlp" and len(shape) != 3:
        raise ValueError(f"{name} needs images shaped [batch, height, width, channels].")
    noise.check_input_shape(shape)
    build = functools.partial(ARCHITECTURES[name], shape, classes, **settings)
    _check_size(build, name, shape)
    sample = scaled(to_numpy(rows_at(inputs, _sample_rows(inputs))), noise.accepts_integer_inputs)
    sample, axes = sample.astype(np.float64), tuple(range(len(shape) + (len(shape) not in (1, 3))))
    spread = np.broadcast_to(noise.checked_scale * noise.deviation_in_scales, sample[:1].shape)
    spread = spread.mean(axes)
    if not noise.norm:  # Hiding features adds no spread of its own, but constant ones need some.
        sample = np.asarray(noisy_copies(jax.random.key(0), sample, noise, 1)[:, 0], np.float64)
        spread = np.asarray(sample.std() or 1)
    elif name.startswith("fastnet"):  # Pooling averages the noise.
        spread = spread / default_pooling(shape)
    std = np.sqrt(np.nan_to_num(sample.var(axes)) + spread**2)
    return build(mean=sample.mean(axes), std=std, rngs=rngs)


def _sample_rows(inputs: Readable) -> np.ndarray:
    """Evenly spaced inputs, each entry of which takes about 24 bytes."""
    size, entries = _SAMPLE, math.prod(inputs.shape[1:])
    while size > 1 and memory_shortage(24 * min(size, len(inputs)) * entries, None):
        size //= 2
    return np.arange(0, len(inputs), len(inputs) // size + 1)


def _lopsidedness(images: np.ndarray, labels: np.ndarray) -> float:
    """Of the differences between the classes' mean images, the share that a mirror reverses.

    What chance alone would give is taken off. Too few images to tell count as lopsided.
    """
    images = images.astype(np.float32)

    def between(part: np.ndarray) -> float:
        part = part - part.mean(0)
        groups = [part[labels == label] for label in np.unique(labels)]
        means = sum(len(group) * np.square(group.mean(0)).sum() for group in groups)
        within = (np.square(part).sum() - means) / max(len(part) - len(groups), 1)
        return float(means - (len(groups) - 1) * within)

    mirrored = images[:, :, ::-1]
    odd, even = between(images - mirrored), between(images + mirrored)
    return odd / (odd + even) if even > abs(odd) else 1.0


def _check_size(build: Callable[..., nnx.Module], name: str, shape: Shape) -> None:
    """Training holds the weights, their gradients and the optimiser's two moments."""
    weights = jax.tree.leaves(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
    if shortage := memory_shortage(16 * sum(weight.size for weight in weights), None):
        raise ValueError(
            f"Training {name} on inputs of shape {shape} {shortage}. Choose a smaller "
            "--image-size, or another --architecture."
        )
