"""A training loop for NNX and Optax, made of the public pieces."""

import contextlib
import math
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._display import progress_bar
from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.devices import check_same_everywhere, home_device
from smoothjax._sampling.keys import one_seed
from smoothjax._sampling.memory import memory_shortage
from smoothjax._storage import PathLike, broadcast, describe, digest, to_numpy
from smoothjax._training.data import Examples
from smoothjax._training.placement import Placement, local
from smoothjax._training.recipe import Function, Recipe
from smoothjax._training.state import StateFile
from smoothjax._training.trainer import Module, Trainer, try_model
from smoothjax._validation import Context, check_count


def fit(
    key: jax.Array,
    model: Module,
    inputs: ArrayLike,
    labels: ArrayLike,
    noise: Noise,
    *,
    epochs: int,
    context: Context = None,
    loss: Function | None = None,
    attack: Function | Literal["auto"] | None = "auto",
    warmup: float = 0.1,
    num_samples: int = 4,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    augment: Function | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_epoch: Callable[[Module, dict[str, float]], None] | None = None,
    progress: bool = True,
) -> Module:
    """Trains a copy of an NNX model for a large certified radius. Returns it in evaluation mode.

    Each step draws new noise, moves the inputs by `boundary_shift`, and descends
    `soft_radius_loss`. The same key and model give the same result. A loss that is not finite
    raises `FloatingPointError`.

    Args:
        key: One key, for the order of the inputs and for the noise.
        model: An NNX module from a batch to logits. It is left unchanged.
        inputs: Floating-point inputs with a leading batch axis. They stay on the host.
        labels: The class of each input.
        noise: The noise that the model will be certified with.
        epochs: The passes over the inputs. Each leaves out a random remainder of under one batch.
        context: Data of each input that gets no noise, as in `certify`. The model is then called
            as `model(noisy, context_rows)`, and `attack` is given `context=` too.
        loss: A function of `(logits, labels)` with a value for each input. If it takes `sigma`
            too, it is given the noise. By default, `soft_radius_loss` with the settings that suit
            shifted inputs: `max_handicap=0`, `consistency_weight=0.7` and `power=0.8`.
        attack: A function of `(key, model, inputs, labels, noise)` that moves the inputs, such as
            `functools.partial(sj.attack, radius=1.0)`, or None. If it takes `num_samples`, it is
            given that too. `"auto"` is `boundary_shift` on one copy, or None if `loss` is given.
        warmup: The share of the steps over which the attack grows to its full size.
        num_samples: The noisy copies of each input.
        batch_size: The inputs in a step, on all devices together. By default 128, or down to 16
            for small data sets.
        optimizer: By default, AdamW with a warm-up and cosine decay over all the steps.
        augment: A function of `(key, inputs)` that is applied to each batch first. It must keep
            the order of the rows, and does not see their context.
        mesh: Devices to split each batch between. By default, the mesh that the weights are on, or
            that of `jax.set_mesh`. Sharded weights stay sharded, and so does the optimiser's
            state. On several processes, each makes the same call, with all of the data.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
            Of the processes that share a mesh, only the first reads and writes it. A second
            call is refused while this one runs.
        on_epoch: Called after each epoch with the model and its metrics: `epoch`, `loss`, and the
            `accuracy` on the noisy copies that the loss saw.
        progress: Whether to show a progress bar.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. For any other, write "
            "a step with `noisy_logits` and `soft_radius_loss`."
        )
    check_noise(noise)
    epochs, num_samples = check_count("epochs", epochs), check_count("num_samples", num_samples)
    with jax.set_mesh(None):
        seed, noise = to_numpy(one_seed(key)), jax.tree.map(local, noise)
    data, placement = Examples.of(inputs, labels, context), Placement.choose(model, mesh)
    size = _batch_size(batch_size, len(data.inputs), mesh.size if mesh else 1)
    steps = len(data.inputs) // size
    settings = {"epochs": epochs, "batch_size": size, "num_samples": num_samples}
    if placement.spans_processes:
        arrays = {"key": seed, "model": nnx.state(model), "noise": noise, **data.in_pieces()}
        check_same_everywhere(placement.mesh, **arrays, **settings)
        state_path = broadcast(None if state_path is None else str(state_path))
    placement, num_classes = try_model(model, data, placement)
    data.check_values(num_classes)
    _check_memory(data, size, num_samples, placement.mesh)

    recipe = Recipe.of(noise, loss, attack, augment, optimizer, num_samples, warmup, steps, epochs)
    recipe.check_context(context)
    trainer, first, file = Trainer(model, recipe, seed, placement), 0, None
    with contextlib.ExitStack() as stack:
        if state_path is not None:
            call = settings | {"noise": describe(noise), "key": digest([seed])}
            call |= data.fingerprints()
            text = trainer.step_text(data.take(np.arange(size)))
            file = StateFile(state_path, call, trainer.state, text, placement.spans_processes)
            first, trainer.state = stack.enter_context(file).restore()
        bar = stack.enter_context(progress_bar(progress, "step", steps * epochs, steps * first))
        for epoch in range(first, epochs):
            order = np.random.default_rng([*seed, epoch]).permutation(len(data.inputs))
            total, behind = np.zeros(2), None
            for number, rows in enumerate(order[: steps * size].reshape(steps, size)):
                metrics = trainer.step(epoch * steps + number, data.take(rows))
                # Reading the metrics of the step before lets the device run ahead.
                total, behind = total + _finite(behind, epoch), metrics
                bar.update()
            mean_loss, accuracy = (total + _finite(behind, epoch)) / steps
            summary = {"epoch": epoch + 1, "loss": float(mean_loss), "accuracy": float(accuracy)}
            bar.set_postfix(summary, refresh=False)
            if file is not None:
                file.save(epoch + 1, trainer.state)
            if on_epoch is not None:
                on_epoch(trainer.model(), summary)
    return trainer.model()


def _batch_size(asked: int | None, num_inputs: int, devices: int) -> int:
    if num_inputs < devices:
        raise ValueError(f"`inputs` must have at least {devices} rows, not {num_inputs}.")
    if asked is None:
        asked = devices * math.ceil(min(max(num_inputs // 32, 16), 128) / devices)
    if check_count("batch_size", asked) % devices:
        raise ValueError(f"`batch_size` must be a multiple of the mesh's {devices} devices.")
    return min(asked, num_inputs - num_inputs % devices)


def _check_memory(data: Examples, size: int, num_samples: int, mesh: Mesh | None) -> None:
    """Counts only the noisy copies of a batch, so that nothing which could fit is refused."""
    needed = 4 * size * num_samples * data.inputs[0].size // (mesh.size if mesh else 1)
    if shortage := memory_shortage(needed, home_device(None, mesh)):
        raise ValueError(
            f"A step with {num_samples:,} noisy copies of {size:,} inputs {shortage}. Lower "
            "`num_samples` or `batch_size`."
        )


def _finite(metrics: jax.Array | None, epoch: int) -> np.ndarray:
    values = np.zeros(2) if metrics is None else np.asarray(metrics, float)
    if not np.isfinite(values[0]):
        raise FloatingPointError(
            f"The loss became {values[0]} in epoch {epoch + 1}. Lower the learning rate, clip the "
            "gradients, or normalise the inputs inside the model."
        )
    return values
