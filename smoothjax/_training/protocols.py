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
from smoothjax._training.noisy import Noised, frozen_logits, logits_of, noisy_copies
from smoothjax._validation import Context, as_float, is_soft, top_labels

Function = Callable[..., Any]  # A loss or an attack, in any of its forms.
Metrics = dict[str, jax.Array]
_FIVE = "(key, model, inputs, labels, noise)"


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """What a loss or an attack is given.

    Attributes:
        key: The same for the attack and the loss, so that they see the same noise.
        model: In training mode.
        inputs: For the loss, as the attack or the target has moved them.
        labels: Classes, or rows of probabilities if they were given so.
        num_samples: The noisy copies of each input.
        strength: Rises from 0 to 1 during the warm-up.
        progress: The share of the training that is done after this step.
        index: Each input's position in the data set, or None if a loader does not say.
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


class Scored(NamedTuple):
    """The loss of each input, figures about the batch, and the logits if they were seen."""

    losses: jax.Array
    metrics: Metrics
    logits: jax.Array | None = None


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
        losses, own = _by_input(lambda *both: function(*both, *noise, **options), logits, step)
        return Scored(losses, {"accuracy": _accuracy(logits, step.labels)} | own, logits)

    def of_step(step: TrainStep) -> Scored:
        if required > 1 and step._moved_copies is not None:
            raise TypeError(
                f"`attack` moves the noisy copies, which a loss of {_FIVE} would not see. Write "
                "the loss as a function of one step, or of `(logits, labels)`."
            )
        trial = dataclasses.replace(step, model=evaluation_copy(step.model), num_samples=1)
        metrics = {"accuracy": _accuracy(trial.logits(), step.labels)}
        call = functools.partial(_unpacked, "loss", function, strength=step.strength)
        losses, own = _with_metrics((function if required == 1 else call)(step))
        return Scored(losses, metrics | own)

    return of_logits if required in (0, 2, 3) else of_step


def distillation(teacher: Model, step: TrainStep, logits: jax.Array | None) -> jax.Array:
    """For each input, the KL divergence from the teacher's softmax to the model's, copy by copy."""
    logits = step.logits() if logits is None else logits
    # A callback has no gradient, so none may be asked of it.
    taught = frozen_logits(teacher, jax.lax.stop_gradient(step.copies()), step.context)
    if taught.shape != logits.shape:
        raise ValueError(
            f"`teacher` gives each input logits of shape {taught.shape[2:]}, but the model "
            f"{logits.shape[2:]}."
        )
    log_p, log_q = (jax.nn.log_softmax(as_float(x)) for x in (taught, logits))
    terms = jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, log_p - log_q)
    return terms.sum(-1).mean(range(1, terms.ndim - 1))


def _with_metrics(result: Any) -> tuple[jax.Array, Metrics]:
    """A loss may return a dict of figures after its values. The mean of each is kept."""
    losses, own = result if isinstance(result, tuple) else (result, {})
    if not isinstance(own, dict) or own.keys() & {"loss", "epoch"}:
        raise TypeError(
            "`loss` must return its values, or those and a dict of figures that are not named "
            '"loss" or "epoch".'
        )
    return losses, {name: as_float(value).mean() for name, value in own.items()}


def _count_required(name: str, function: Function) -> int:
    """The positional parameters that have no default."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, not {function!r}.")
    parameters = inspect.signature(function).parameters.values()
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)


def _unpacked(name: str, function: Function, step: TrainStep, **more: object) -> Any:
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


def _by_input(loss: Function, logits: jax.Array, step: TrainStep) -> tuple[jax.Array, Metrics]:
    """In segmentation, each pixel counts as an input of the loss, unless its label is -1."""
    if logits.ndim == 3:
        return _with_metrics(loss(logits, step.labels))
    size, samples, *_, classes = logits.shape
    check_pixel_labels(labels := step.labels, step.inputs.shape, logits.shape[2:])
    logits, labels = jnp.moveaxis(logits, 1, -2).reshape(-1, samples, classes), labels.ravel()
    losses, own = _with_metrics(loss(logits, jnp.maximum(labels, 0)))
    return jnp.where(labels >= 0, losses, 0).reshape(size, -1).mean(1), own


def by_pixel(labels: jax.Array) -> bool:
    """Whether there is a label for each pixel."""
    return labels.ndim > 1 and not is_soft(labels)


def _accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    labels = top_labels(labels, logits.shape[-1])
    right = (logits.argmax(-1) == labels[:, None]).mean(1, dtype=jnp.float32)
    return right.sum() / jnp.maximum((labels >= 0).sum(dtype=jnp.float32), 1)
