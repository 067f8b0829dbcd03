"""`fit`, which trains a model with the steps of a `Recipe`.

It checks all that it can before the first step: the data, the model, the memory, the held-out
inputs and any stored state. Then it hands over to a `Loop`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Unpack

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._data.labelled import DataLike
from smoothjax._data.loaders import is_loader, refuse_beside_loader
from smoothjax._data.matching import check_same_columns, for_training, knowing_columns
from smoothjax._data.suiting import check_suited
from smoothjax._devices.hosts import (
    broadcast,
    check_same_everywhere,
    digest,
    on_first_process,
    spans_processes,
    to_numpy,
)
from smoothjax._devices.layout import Layout
from smoothjax._devices.placing import off_mesh
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise
from smoothjax._program.foreign import refuse_estimator
from smoothjax._sampling.keys import one_seed
from smoothjax._training.best import BestEpoch, Criterion, criterion_for
from smoothjax._training.feed import (
    Feed,
    LoaderFeed,
    ShuffledFeed,
    describe_examples,
    training_examples,
)
from smoothjax._training.held_out import HeldOut
from smoothjax._training.loop import Loop, OnStep
from smoothjax._training.recipe import Recipe, RecipeFields
from smoothjax._training.state import began_before_0_4
from smoothjax._training.trainer import Module, Trainer, check_fits, try_model
from smoothjax._validation import MAX_COUNT, Context, check_count


def fit(
    key: jax.Array,
    model: Module,
    inputs: DataLike,
    labels: ArrayLike | None,
    noise: Noise | Recipe,
    *,
    epochs: int,
    wrt: nnx.filterlib.Filter = nnx.Param,
    context: Context = None,
    sample_weights: ArrayLike | None = None,
    batch_size: int | None = None,
    validation: DataLike | None = None,
    validation_samples: int = 2000,
    validation_budget: int | None = None,
    keep_best: bool | Criterion = False,
    patience: int | None = None,
    steps_per_epoch: int | None = None,
    num_inputs: int | None = None,
    mesh: Mesh | None = None,
    state_path: PathLike | None = None,
    on_step: OnStep | None = None,
    on_epoch: Callable[[Module, dict[str, float]], None] | None = None,
    progress: bool = True,
    **fields: Unpack[RecipeFields],
) -> Module:
    """Trains a copy of an NNX model for a large certified radius. Returns it in evaluation mode.

    It is a loop over the steps of a `Recipe`. By default, each draws new noise, moves the inputs
    towards the decision boundary, and descends `soft_radius_loss`. The same key and model give the
    same result. A loss that is not finite raises `FloatingPointError`.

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
        labels: The class of each input, as an index or a row of probabilities, or None if the
            items or the batches hold them. For a segmentation model, the class of each pixel, with
            -1 for those to leave out.
        noise: The noise that the model will be certified with, or a `Recipe` that holds it.
        epochs: The passes over the inputs. Each is in a new order, and drops a last partial batch.
        wrt: An NNX filter for the parameters to train, such as `nnx.PathContains("head")`. The
            others are frozen. A layer whose parameters are all frozen runs in evaluation mode, so
            its BatchNorm statistics stay as they are.
        context: Data of each input that gets no noise, as in `certify`. The model is then called
            as `model(noisy, context_rows)`.
        sample_weights: A factor for each input's loss.
        batch_size: The inputs in a step, on all devices together. By default 128, or down to 16
            for small data sets.
        validation: Held-out data to certify after each epoch: `(inputs, labels)`, `(inputs, labels,
            context)`, or a data set whose items hold their labels.
        validation_samples: The noisy copies of each held-out input.
        validation_budget: Validates with `estimate`, from about this many samples for each input.
            `validation_samples` can then be as large as in the final run, and each figure gets
            its standard error, such as `validation_radius_error`.
        keep_best: Whether to return the epoch that did best on `validation`, and not the last. It
            has the largest `validation_target` if there is a target, and else the largest
            `validation_radius`. Or name the figure, such as `"validation_accuracy"`.
        patience: Stops once so many epochs in a row have done no better than the best, and
            returns the best. Epochs with cheap steps do not count. A resuming call may change this
            number.
        steps_per_epoch: For an iterable, the batches in an epoch. By default, its length.
        num_inputs: For an iterable whose batches hold an `"index"`, the size of the data set. A
            target needs it to remember the inputs.
        mesh: Devices to split each batch between. By default, the mesh that the weights are on, or
            that of `jax.set_mesh`. Sharded weights stay sharded, and so does the optimiser's
            state. On several processes, each makes the same call, with all of the data.
        state_path: A file that holds the state after each epoch. The same call resumes from it.
            Of the processes that share a mesh, only the first reads and writes it. A second
            call is refused while this one runs.
        on_step: Called for each step with its metrics: `step` and `epoch`, both counted from 1,
            and the batch's `loss`, `accuracy` and the loss's own. A resuming call reports the
            steps of the interrupted epoch again.
        on_epoch: Called after each epoch with the model and its metrics: `epoch`, `loss`, the
            `accuracy` on the noisy copies that the loss saw, and the loss's own. With `validation`,
            there are also the certified `validation_accuracy` at radius 0, the average certified
            `validation_radius` and, with a target, the certified accuracy there as
            `validation_target`. With `keep_best` or `patience`, `best_epoch` is the best so far.
        progress: Whether to show a progress bar, and to say which epoch was kept.
        **fields: Any fields of the `Recipe` but `steps`, such as `target_radius` or `loss`.
    """
    refuse_estimator(model)
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be a Flax NNX module, not {type(model).__name__}. For any other, write "
            "a loop with `Recipe`, or a step with `noisy_logits` and `soft_radius_loss`."
        )
    recipe = _recipe(noise, fields)
    epochs = check_count("epochs", epochs)
    criterion = criterion_for(
        keep_best,
        patience,
        has_validation=validation is not None,
        has_target=recipe.target_radius is not None,
    )
    with jax.set_mesh(None):
        seed = to_numpy(one_seed(key))
    inputs = for_training(model, inputs)
    check_suited(model, inputs, recipe.noise, context)
    model = knowing_columns(model, inputs)
    check_same_columns([model, recipe.teacher], "The model and its teacher")
    layout = Layout.around(nnx.state(model), mesh)

    feed: Feed
    integers = recipe.noise.accepts_integer_inputs
    if is_loader(inputs):
        refuse_beside_loader(
            labels=labels, context=context, sample_weights=sample_weights, batch_size=batch_size
        )
        feed = LoaderFeed(inputs, steps_per_epoch, num_inputs, integers)
    elif steps_per_epoch is not None or num_inputs is not None:
        raise ValueError("`steps_per_epoch` and `num_inputs` are only for an iterable of batches.")
    else:
        data = training_examples(inputs, labels, context, sample_weights, integers=integers)
        feed = ShuffledFeed(data, seed, batch_size, mesh)
    recipe = _with_steps(recipe, epochs, feed.steps)

    # The settings hold digests of all the data, so they are worked out only if they are needed.
    settings: dict[str, object] = {}
    together = spans_processes(layout.mesh)
    if together:
        state_path = broadcast(None if state_path is None else str(state_path))
        settings = _describe(recipe, seed, epochs, feed)
        ending = {"keep_best": criterion, "patience": patience}
        texts = {name: repr(value) for name, value in (settings | ending).items()}
        check_same_everywhere(layout.mesh, model=nnx.state(model), **texts)
    elif state_path is not None:
        settings = _describe(recipe, seed, epochs, feed)

    if recipe.optimizer == "muon" and _began_before_0_4(state_path, together):
        recipe = recipe._with_kernels_on_adam()  # The stored moments are Adam's.

    check_fits(_least_memory(feed, recipe, layout), layout.mesh)
    layout, traced = try_model(model, feed.known, recipe.noise, layout)
    logits_shape = traced.output.shape[1:]
    feed.known = feed.known.checked(logits_shape)
    held_out = None
    if validation is not None:
        held_out = HeldOut(
            validation, model, validation_samples, validation_budget, recipe, seed, mesh
        )
        held_out.check(model, layout, feed.known.context, logits_shape)

    trainer = Trainer(model, traced, recipe, seed, layout, feed.num_inputs, wrt)
    best = None
    if criterion is not None:
        cheap_epochs = math.ceil(recipe._cheap_steps / feed.steps)
        best = BestEpoch(
            criterion, trainer.model(), wrt, patience=patience, cheap_epochs=cheap_epochs
        )
    loop = Loop(trainer, feed, logits_shape, held_out, best, on_step, on_epoch)
    if state_path is None:
        return loop.run(range(epochs), progress)
    settings["network"] = type(model).__name__
    with loop.keep_state(state_path, epochs, settings, together) as file:
        epochs_done, trainer.state = file.restore()
        return loop.run(range(epochs_done, epochs), progress)


def _recipe(noise: Noise | Recipe, fields: RecipeFields) -> Recipe:
    """The recipe with the caller's fields. Its numbers are on no mesh, so any step can use them."""
    given = noise if isinstance(noise, Recipe) else Recipe(noise)
    recipe = dataclasses.replace(given, **fields)
    with jax.set_mesh(None):
        return dataclasses.replace(
            recipe,
            noise=jax.tree.map(off_mesh, recipe.noise),
            target_radius=jax.tree.map(off_mesh, recipe.target_radius),
        )


def _began_before_0_4(state_path: PathLike | None, together: bool) -> bool:
    """Of processes that train together, only the first may be able to read the file."""
    if not together:
        return began_before_0_4(state_path)
    return bool(broadcast(on_first_process(lambda: began_before_0_4(state_path))))


def _with_steps(recipe: Recipe, epochs: int, steps: int) -> Recipe:
    if epochs * steps > MAX_COUNT:
        raise ValueError(
            f"{epochs:,} epochs of {steps:,} steps are over the limit of {MAX_COUNT:,} steps. "
            "Lower `epochs`."
        )
    if recipe.steps not in (None, epochs * steps):
        raise ValueError(
            f"The recipe is for {recipe.steps:,} steps, but this call takes {epochs:,} epochs of "
            f"{steps:,}. Leave out its `steps`."
        )
    return dataclasses.replace(recipe, steps=epochs * steps)


def _describe(recipe: Recipe, seed: np.ndarray, epochs: int, feed: Feed) -> dict[str, object]:
    """What a resuming call, or another process, must match. Functions are compared elsewhere."""
    return {
        "epochs": epochs,
        "batch_size": feed.size,
        "num_samples": int(recipe.num_samples),
        "noise": describe(recipe.noise),
        "key": digest([seed]),
        "target_radius": describe(recipe._target),
        "average": None if recipe.average is None else float(recipe.average),
        "learning_rate": None if recipe.learning_rate is None else float(recipe.learning_rate),
        "weight_decay": None if recipe.weight_decay is None else float(recipe.weight_decay),
        "cheap_share": float(recipe.cheap_share) or None,  # Older files have no such entry.
        "mixup": float(recipe.mixup) or None,
        **feed.settings,
        **describe_examples(feed.known),
    }


def _least_memory(feed: Feed, recipe: Recipe, layout: Layout) -> int:
    """The bytes of a batch's noisy copies and of a target's memory, known before any is made."""
    devices = layout.mesh.size if layout.mesh else 1
    copies = feed.size * recipe.num_samples * math.prod(feed.known.inputs.shape[1:])
    entries = copies // devices
    if recipe._target is not None and feed.num_inputs is not None:
        entries += 2 * feed.num_inputs  # Each device holds the whole memory.
    return entries * np.dtype(np.float32).itemsize
