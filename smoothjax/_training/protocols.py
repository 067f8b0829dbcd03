"""What training asks of a loss and of an attack, and the shorter ways to write one.

Both are functions of one `TrainStep`. A function that requires more arguments is a shorthand. Their
number says which, and never their names.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._data.labelled import check_pixel_labels
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._training.noisy import noisy_logits
from smoothjax._validation import Context

Function = Callable[..., jax.Array]  # A loss or an attack, in any of its forms.
_FIVE = "(key, model, inputs, labels, noise)"


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """What a loss or an attack is given.

    Attributes:
        key: The same for the attack and the loss, so that they see the same noise.
        model: In training mode.
        inputs: For the loss, as the attack or the target has moved them.
        num_samples: The noisy copies of each input.
        strength: Rises from 0 to 1 during the warm-up.
    """

    key: jax.Array
    model: Model
    inputs: jax.Array
    labels: jax.Array
    noise: Noise
    context: Context
    num_samples: int
    strength: jax.Array

    def logits(self) -> jax.Array:
        """Runs the model on the noisy copies: `[batch, samples, classes]`."""
        return noisy_logits(
            self.key, self.model, self.inputs, self.noise,
            num_samples=self.num_samples, context=self.context,
        )  # fmt: skip


class Scored(NamedTuple):
    """The loss of each input, and figures about the batch."""

    losses: jax.Array
    metrics: dict[str, jax.Array]


def as_attack(function: Function) -> Callable[[TrainStep], jax.Array]:
    """From a function of a step, or of `(key, model, inputs, labels, noise)`."""
    required = _count_required("attack", function)
    if required in (2, 3):
        raise TypeError(f"`attack` must take one step, or {_FIVE}, but takes {required} arguments.")
    return function if required == 1 else functools.partial(_unpacked, "attack", function)


def as_loss(function: Function) -> Callable[[TrainStep], Scored]:
    """From either form of an attack, or from a function of `(logits, labels)` and perhaps noise."""
    required = _count_required("loss", function)

    def of_logits(step: TrainStep) -> Scored:
        logits = step.logits()
        options = {} if required == 3 else _taken(function, sigma=step.noise)
        noise = [step.noise] if required == 3 else []
        losses = _by_input(lambda *both: function(*both, *noise, **options), logits, step)
        return Scored(losses, {"accuracy": _accuracy(logits, step.labels)})

    def of_step(step: TrainStep) -> Scored:
        trial = dataclasses.replace(step, model=evaluation_copy(step.model), num_samples=1)
        metrics = {"accuracy": _accuracy(trial.logits(), step.labels)}
        if required == 1:
            return Scored(function(step), metrics)
        return Scored(_unpacked("loss", function, step, strength=step.strength), metrics)

    return of_logits if required in (0, 2, 3) else of_step


def _count_required(name: str, function: Function) -> int:
    """The positional parameters that have no default."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, not {function!r}.")
    parameters = inspect.signature(function).parameters.values()
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def _unpacked(name: str, function: Function, step: TrainStep, **more: object) -> jax.Array:
    """Calls the shorthand of five arguments, with those of its keywords that the step knows."""
    five = step.key, step.model, step.inputs, step.labels, step.noise
    options = _taken(function, num_samples=step.num_samples, **more)
    options |= {} if step.context is None else {"context": step.context}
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
    free = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    return {name: value for name, value in known.items() if name in free}


def _by_input(loss: Function, logits: jax.Array, step: TrainStep) -> jax.Array:
    """In segmentation, each pixel counts as an input of the loss, unless its label is -1."""
    if logits.ndim == 3:
        return loss(logits, step.labels)
    size, samples, *_, classes = logits.shape
    check_pixel_labels(labels := step.labels, step.inputs.shape, logits.shape[2:])
    logits, labels = jnp.moveaxis(logits, 1, -2).reshape(-1, samples, classes), labels.ravel()
    return jnp.where(labels >= 0, loss(logits, jnp.maximum(labels, 0)), 0).reshape(size, -1).mean(1)


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    right = (logits.argmax(-1) == labels[:, None]).mean(1, dtype=jnp.float32)
    return right.sum() / jnp.maximum((labels >= 0).sum(dtype=jnp.float32), 1)
