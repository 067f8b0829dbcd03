"""A training loop for NNX and Optax, made of the public pieces."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._backend.memory import memory_shortage
from smoothjax._devices.hosts import broadcast, check_same_everywhere, digest, to_numpy
from smoothjax._devices.layout import home_device
from smoothjax._display import progress_bar
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise, check_noise
from smoothjax._sampling.keys import one_seed
from smoothjax._training.data import Examples
from smoothjax._training.feed import open_feed
from smoothjax._training.placement import Placement, local
from smoothjax._training.recipe import Recipe
from smoothjax._training.state import StateFile
from smoothjax._training.step import Batch, Function
from smoothjax._training.target import Target
from smoothjax._training.trainer import Module, Trainer, try_model
from smoothjax._training.validation import Validation
from smoothjax._validation import Context, Numbers, check_count


def fit(
    key: jax.Array,
    model: Module,
    inputs: Any,
    labels: ArrayLike | None,
    noise: Noise,
    *,
    epochs: int,
    target_radius: Numbers | Target | None = None,
    wrt: nnx.filterlib.Filter = nnx.Param,
    context: Context = None,
    sample_weights: ArrayLike | None = None,
    loss: Function | None = None,
    attack: Function | Literal["auto"] | None = "auto",
    warmup: float = 0.1,
    num_samples: int = 4,
    batch_size: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    augment: Function | None = None,
    average: float | None = None,
    validation: Any = None,
    validation_samples: int = 2000,
    steps_per_epoch: int | None = None,
    num_inputs: int | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_epoch: Callable[[Module, dict[str, float]], None] | None = None,
    progress: bool = True,
) -> Module:
    """Trains a copy of an NNX model for a large certified radius. Returns it in evaluation mode.

    It is a loop over the steps of a `Recipe`. Each draws new noise, moves the inputs towards the
    decision boundary, and descends `soft_radius_loss`. The same key and model give the same result.
    A loss that is not finite raises `FloatingPointError`.

    Args:
        key: One key, for the order of the inputs and for the noise. That noise is never the noise
            that `certify` draws, even from the same key.
        model: An NNX module from a batch to logits. It is left unchanged.
        inputs: Floating-point inputs, or 8-bit pixels, which the device divides by 255. With
            `Ablation` or `Bands`, all integers reach the model as they are. The inputs are
            an array with a leading batch axis, which may be on a disk; or a data set with
            `__len__` and `__getitem__`, as in `certify_dataset`; or an iterable of batches. A
            batch is a pair `(inputs, labels)`, or a dict of the two that may also hold `"index"`,
            `"context"` and `"sample_weights"`.
        labels: The class of each input, or None if the items or the batches hold them. For a
            segmentation model, the class of each pixel, with -1 for those to leave out.
        noise: The noise that the model will be certified with.
        epochs: The passes over the inputs. Each is in a new order, and drops a last partial batch.
        target_radius: The radius at which to maximise certified accuracy, or a pair `(low, high)`
            between which to maximise the area under its curve, or a `Target`. Each input's
            remembered soft radius then decides how far it moves and how much it weighs.
        wrt: An NNX filter for the parameters to train, such as `nnx.PathContains("head")`. The
            others are frozen. A layer whose parameters are all frozen runs in evaluation mode, so
            its BatchNorm statistics stay as they are.
        context: Data of each input that gets no noise, as in `certify`. The model is then called
            as `model(noisy, context_rows)`, and `attack` is given `context=` too.
        sample_weights: A factor for each input's loss.
        loss: A function of `(logits, labels)` with a value for each input. If it takes `sigma`
            too, it is given the noise. By default, `soft_radius_loss` with the settings that suit
            shifted inputs: `max_handicap=0`, `consistency_weight=0.7` and `power=0.8`, or 0.5 with
            a target. A function of `(key, model, inputs, labels, noise)`, with those first two
            names, runs the model itself, as `catrs_loss` does.
        attack: A function of `(key, model, inputs, labels, noise)` that moves the inputs, such as
            `functools.partial(sj.attack, radius=1.0)`, or None. If it takes `num_samples`, it is
            given that too. `"auto"` means `boundary_shift` on one copy. It means None instead if
            `loss` is given, for segmentation, and for `Ablation` and `Bands`.
        warmup: The share of the steps over which the moves grow to their full size.
        num_samples: The noisy copies of each input.
        batch_size: The inputs in a step, on all devices together. By default 128, or down to 16
            for small data sets.
        optimizer: By default, AdamW with a warm-up and cosine decay over all the steps.
        learning_rate: The peak of the default optimiser's schedule, if not 0.004.
        augment: A function of `(key, inputs)` that is applied to each batch first, such as
            `crop_and_flip`. It must keep the order of the rows, and does not see their context.
        average: The decay in each step, such as 0.999, of a running average of the weights and of
            BatchNorm's statistics. The average is then what is validated and returned.
        validation: Held-out data to certify after each epoch: `(inputs, labels)`, `(inputs, labels,
            context)`, or a data set whose items hold their labels.
        validation_samples: The noisy copies of each held-out input.
        steps_per_epoch: For an iterable, the batches in an epoch. By default, its length.
        num_inputs: For an iterable whose batches hold an `"index"`, the size of the data set. A
            target needs it to remember the inputs.
        mesh: Devices to split each batch between. By default, the mesh that the weights are on, or
            that of `jax.set_mesh`. Sharded weights stay sharded, and so does the optimiser's
            state. On several processes, each makes the same call, with all of the data.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
            Of the processes that share a mesh, only the first reads and writes it. A second
            call is refused while this one runs.
        on_epoch: Called after each epoch with the model and its metrics: `epoch`, `loss`, and the
            `accuracy` on the noisy copies that the loss saw. With `validation`, there are also the
            certified `validation_accuracy` at radius 0, the average certified `validation_radius`
            and, with a target, the certified accuracy there as `validation_target`.
        progress: Whether to show a progress bar.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. For any other, write "
            "a loop with `Recipe`, or a step with `noisy_logits` and `soft_radius_loss`."
        )
    check_noise(noise)
    epochs, num_samples = check_count("epochs", epochs), check_count("num_samples", num_samples)
    with jax.set_mesh(None):
        seed = to_numpy(one_seed(key))
        noise, target_radius = jax.tree.map(local, (noise, target_radius))
    placement = Placement.choose(model, mesh)
    feed = open_feed(
        seed, inputs, labels, context=context, sample_weights=sample_weights, batch_size=batch_size,
        steps_per_epoch=steps_per_epoch, num_inputs=num_inputs, devices=mesh.size if mesh else 1,
        integers=noise.accepts_integer_inputs,
    )  # fmt: skip
    recipe = Recipe(
        noise, steps=feed.steps * epochs, target_radius=target_radius, loss=loss, attack=attack,
        warmup=warmup, num_samples=num_samples, optimizer=optimizer, learning_rate=learning_rate,
        augment=augment, average=average,
    )  # fmt: skip
    call = {"epochs": epochs, "batch_size": feed.size, "num_samples": num_samples}
    settings = call | _describe(recipe, seed) | feed.settings
    if placement.spans_processes:
        state_path = broadcast(None if state_path is None else str(state_path))
    if placement.spans_processes or state_path is not None:
        settings |= feed.known.fingerprints()
    if placement.spans_processes:
        texts = {name: repr(value) for name, value in settings.items()}
        check_same_everywhere(placement.mesh, model=nnx.state(model), **texts)
    placement, logits = try_model(model, feed.known, noise, placement)
    feed.known.check_values(logits)
    _check_memory(feed.known, feed.size, num_samples, placement.mesh)
    held_out = None
    if validation is not None:
        held_out = Validation(validation, validation_samples, recipe, seed, mesh)
        held_out.check(model, feed.known, logits)

    trainer = Trainer(model, recipe, seed, placement, feed.num_inputs, wrt)
    first, file = 0, None
    with contextlib.ExitStack() as stack:
        if state_path is not None:
            with jax.set_mesh(None):
                settings["frozen weights"] = digest(trainer.frozen) if trainer.frozen else None
            text = trainer.step_text(feed.example())
            file = StateFile(state_path, settings, trainer.state, text, placement.spans_processes)
            first, trainer.state = stack.enter_context(file).restore()
        bar = stack.enter_context(progress_bar(progress, "step", recipe.steps, feed.steps * first))
        batches = feed.batches(range(first, epochs), logits=logits)
        for epoch in range(first, epochs):
            summary = _run_epoch(trainer, batches, epoch, feed.steps, bar.update)
            if file is not None:
                file.save(epoch + 1, trainer.state)
            if held_out is not None:
                summary |= held_out.metrics(trainer.model())
            bar.set_postfix(summary, refresh=False)
            if on_epoch is not None:
                on_epoch(trainer.model(), summary)
    return trainer.model()


def _run_epoch(
    trainer: Trainer, batches: Iterator[Batch], epoch: int, steps: int, tick: Callable[[], object]
) -> dict[str, float]:
    total, behind = np.zeros(2), None
    for number in range(epoch * steps, (epoch + 1) * steps):
        metrics = trainer.step(number, next(batches))
        # Reading the metrics of the step before lets the device run ahead.
        total, behind = total + _finite(behind, epoch), metrics
        tick()
    mean_loss, accuracy = (total + _finite(behind, epoch)) / steps
    return {"epoch": epoch + 1, "loss": float(mean_loss), "accuracy": float(accuracy)}


def _describe(recipe: Recipe, seed: np.ndarray) -> dict[str, Any]:
    """What a resuming call must match, of the settings that are no functions."""
    numbers = {name: getattr(recipe, name) for name in ("average", "learning_rate")}
    return {
        "noise": describe(recipe.noise),
        "key": digest([seed]),
        "target_radius": describe(recipe._target),
        **{name: None if value is None else float(value) for name, value in numbers.items()},
    }


def _check_memory(data: Examples, size: int, num_samples: int, mesh: Mesh | None) -> None:
    """Counts only the noisy copies of a batch, so that nothing which could fit is refused."""
    features = math.prod(data.inputs.shape[1:])
    needed = 4 * size * num_samples * features // (mesh.size if mesh else 1)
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
