"""What training asks of a loss and of an attack, and the shorter ways to write one.

Both are functions of one `TrainStep`. A function that requires more arguments is a shorthand. Their
number says which, and never their names.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._data.labelled import check_pixel_labels
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._training.noisy import Noised, logits_of, noisy_copies
from smoothjax._validation import Context, as_float, is_soft, top_labels

Function = Callable[..., Any]  # A loss or an attack, in any of its forms.
Metrics = dict[str, jax.Array]
_FIVE = "(key, model, inputs, labels, noise)"


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """What a loss or an attack of your own is given: one batch, and how far training has come.

    Attributes:
        key: The same for the attack and the loss, so that they see the same noise.
        model: In training mode.
        inputs: For the loss, as the attack or the target has moved them.
        labels: Classes, or rows of probabilities if they were given so.
        noise: The noise of the recipe.
        context: The batch's data that gets no noise, or None.
        num_samples: The noisy copies of each input.
        strength: Rises from 0 to 1 during the warm-up.
        progress: The share of the training that is done after this step.
        index: Each input's position in the data set, or None if a loader does not say.

    Examples:
        This loss asks the copies to agree more as the training goes on. Pass it as `loss`.

        >>> def growing(step: sj.TrainStep) -> jax.Array:
        ...     return sj.consistency_loss(step.logits(), step.labels, weight=10 * step.progress)
        >>> recipe = sj.Recipe(sj.Gaussian(0.5), loss=growing, num_samples=2)
    """

    key: jax.Array
    model: Model
    inputs: jax.Array
    labels: jax.Array
    noise: Noise
    context: Context
    num_samples: int
    strength: jax.Array
    progress: jax.Array
    index: jax.Array | None
    _moved_copies: jax.Array | None = None

    def copies(self) -> jax.Array:
        """The noisy copies, `[batch, samples, ...]`, as any attack has moved them."""
        if self._moved_copies is not None:
            return self._moved_copies
        return noisy_copies(self.key, self.inputs, self.noise, self.num_samples, self.model)

    def logits(self) -> jax.Array:
        """Runs the model on the noisy copies: `[batch, samples, classes]`."""
        if self._moved_copies is not None:
            return logits_of(self.model, self._moved_copies, self.context)
        noised = Noised.of(
            self.key, self.model, self.inputs, self.noise, self.num_samples, self.context
        )
        return noised.logits(self.inputs)


class Assessment(NamedTuple):
    """The loss of each input, figures about the batch, and the logits if they were seen."""

    losses: jax.Array
    metrics: Metrics
    logits: jax.Array | None = None


def as_attack(function: Function) -> Callable[[TrainStep], jax.Array]:
    """From a function of a step, or of `(key, model, inputs, labels, noise)`."""
    required = _count_required("attack", function)
    if required == 1:
        return function
    if required in (2, 3):
        raise TypeError(f"`attack` must take one step, or {_FIVE}, but takes {required} arguments.")
    return functools.partial(_unpacked, "attack", function)


def attacked(step: TrainStep, attack: Function) -> TrainStep:
    """The step with its inputs, or its copies, moved as far as the warm-up allows."""
    moved = as_attack(attack)(step)

    def part_way(start: jax.Array) -> jax.Array:
        return start + step.strength * (moved - start)

    if jnp.shape(moved) == step.inputs.shape:
        return dataclasses.replace(step, inputs=part_way(step.inputs))
    copies = step.copies()
    if jnp.shape(moved) == copies.shape:
        return dataclasses.replace(step, _moved_copies=part_way(copies))
    raise ValueError(
        f"`attack` must return the moved inputs, of shape {step.inputs.shape}, or the moved "
        f"copies, of shape {copies.shape}, not {jnp.shape(moved)}."
    )


def as_loss(function: Function) -> Callable[[TrainStep], Assessment]:
    """From either form of an attack, or from a function of `(logits, labels)` and perhaps noise."""
    required = _count_required("loss", function)
    if required in (0, 2, 3):  # A wrapper that takes `*args` requires none.
        return functools.partial(_assess_logits, function, takes_noise=required == 3)
    return functools.partial(_assess_step, function, takes_five=required > 1)


def _assess_logits(function: Function, step: TrainStep, *, takes_noise: bool) -> Assessment:
    """For a loss of `(logits, labels)`, or of `(logits, labels, noise)`."""

    def loss(logits: jax.Array, labels: jax.Array) -> Any:
        if takes_noise:
            return function(logits, labels, step.noise)
        return function(logits, labels, **_taken(function, sigma=step.noise))

    logits = step.logits()
    losses, figures = _by_input(loss, logits, step)
    return Assessment(losses, {"accuracy": _accuracy(logits, step.labels)} | figures, logits)


def _assess_step(function: Function, step: TrainStep, *, takes_five: bool) -> Assessment:
    """For a loss that runs the model itself."""
    if takes_five and step._moved_copies is not None:
        raise TypeError(
            f"`attack` moves the noisy copies, which a loss of {_FIVE} would not see. Write "
            "the loss as a function of one step, or of `(logits, labels)`."
        )
    # Its logits are hidden, so the accuracy needs a pass of its own, which changes no state.
    trial = dataclasses.replace(step, model=evaluation_copy(step.model), num_samples=1)
    accuracy = _accuracy(trial.logits(), step.labels)
    if takes_five:
        result = _unpacked("loss", function, step, strength=step.strength)
    else:
        result = function(step)
    losses, figures = _with_metrics(result)
    return Assessment(losses, {"accuracy": accuracy} | figures)


def _with_metrics(result: Any) -> tuple[jax.Array, Metrics]:
    """A loss may return a dict of figures after its values. The mean of each is kept."""
    if not isinstance(result, tuple):
        return result, {}
    losses, figures = result
    if not isinstance(figures, dict) or figures.keys() & {"loss", "epoch"}:
        raise TypeError(
            "`loss` must return its values, or those and a dict of figures that are not named "
            '"loss" or "epoch".'
        )
    return losses, {name: as_float(value).mean() for name, value in figures.items()}


def _count_required(name: str, function: Function) -> int:
    """The positional parameters that have no default."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, not {function!r}.")
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len([each for each in positional if each.default is each.empty])


def _unpacked(name: str, function: Function, step: TrainStep, **more: object) -> Any:
    """Calls the shorthand of five arguments, with those of its keywords that the step knows."""
    five = (step.key, step.model, step.inputs, step.labels, step.noise)
    options = _taken(function, num_samples=step.num_samples, **more)
    if step.context is not None:
        options["context"] = step.context
    try:
        inspect.signature(function).bind(*five, **options)
    except TypeError as error:
        wanted = _FIVE if step.context is None else f"the keyword `context` after {_FIVE}"
        raise TypeError(
            f"`{name}` must take {wanted}, and require nothing else, but: {error}. Set its own "
            "options with `functools.partial`."
        ) from None
    return function(*five, **options)


def _taken(function: Function, **known: object) -> dict[str, object]:
    """The keywords that the function takes, unless the caller has bound them."""
    bound = getattr(function, "keywords", {})  # Those of a `functools.partial`.
    free = inspect.signature(function).parameters.keys() - bound.keys()
    return {name: value for name, value in known.items() if name in free}


def _by_input(loss: Function, logits: jax.Array, step: TrainStep) -> tuple[jax.Array, Metrics]:
    """In segmentation, each pixel counts as an input of the loss, unless its label is -1."""
    if logits.ndim == 3:
        return _with_metrics(loss(logits, step.labels))
    num_inputs, num_samples, *_, num_classes = logits.shape
    check_pixel_labels(step.labels, step.inputs.shape, logits.shape[2:])
    pixel_logits = jnp.moveaxis(logits, 1, -2).reshape(-1, num_samples, num_classes)
    pixel_labels = step.labels.ravel()
    losses, figures = _with_metrics(loss(pixel_logits, jnp.maximum(pixel_labels, 0)))
    losses = jnp.where(pixel_labels >= 0, losses, 0)
    return losses.reshape(num_inputs, -1).mean(1), figures


def by_pixel(labels: jax.Array) -> bool:
    """Whether there is a label for each pixel."""
    return labels.ndim > 1 and not is_soft(labels)


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The share of the copies that are right, over the inputs or pixels that have a label."""
    labels = top_labels(labels, logits.shape[-1])
    right = (logits.argmax(-1) == labels[:, None]).mean(1, dtype=jnp.float32)
    return right.sum() / jnp.maximum((labels >= 0).sum(dtype=jnp.float32), 1)
