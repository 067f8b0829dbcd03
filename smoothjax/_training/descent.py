"""The end of a step: the gradient of the loss, the optimiser's update and the running average."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from smoothjax._backend.differentiable import run_function
from smoothjax._program.modules import Model
from smoothjax._training.noisy import logits_of
from smoothjax._training.parts import Arrays, TrainState, averaged, put_together, rest_of
from smoothjax._training.protocols import Function, Metrics, TrainStep, as_loss
from smoothjax._validation import as_float


class Descent(NamedTuple):
    """The parts of a `Recipe` that act once the batch has been moved. They are described there."""

    optimizer: optax.GradientTransformationExtraArgs
    average: float | None
    teacher: Model | None
    teacher_weight: float

    def update(
        self, state: TrainState, step: TrainStep, factors: jax.Array | None, loss: Function
    ) -> tuple[TrainState, Metrics]:
        """Updates the weights by the gradient of the loss, each input's times its factor."""

        def objective(weights: Arrays) -> tuple[jax.Array, tuple[Arrays, Metrics]]:
            # Flax lets BatchNorm update only a module that was made under this `jax.grad`.
            model = put_together(state.replace(weights=weights))
            mean, metrics = self._mean_loss(dataclasses.replace(step, model=model), factors, loss)
            return mean, (rest_of(model, state), metrics)

        gradients, (rest, metrics) = jax.grad(objective, has_aux=True)(state.weights)
        update = self.optimizer.update
        if any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(gradients)):
            update = functools.partial(run_function, update)  # It may take norms, as clipping does.
        updates, moments = update(gradients, state.moments, state.weights)
        weights = optax.apply_updates(state.weights, updates)
        state = state.replace(weights=weights, rest=rest, moments=moments)
        return state.replace(average=self._next_average(state), step=state.step + 1), metrics

    def _mean_loss(
        self, step: TrainStep, factors: jax.Array | None, loss: Function
    ) -> tuple[jax.Array, Metrics]:
        """The loss of the batch, with the teacher's term, and the figures to report."""
        losses, metrics, logits = as_loss(loss)(step)
        if self.teacher is not None:
            divergence = _distillation(self.teacher, step, logits)
            losses = losses + self.teacher_weight * divergence
            metrics = metrics | {"distillation": divergence.mean()}
        if factors is not None:
            if losses.shape != factors.shape:
                raise ValueError(
                    f"To be weighed, `loss` must give a value for each input, not {losses.shape}."
                )
            losses = losses * factors
        mean = losses.mean()
        return mean, {"loss": mean.astype(jnp.float32), **metrics}

    def _next_average(self, state: TrainState) -> list[jax.Array] | None:
        """The running average, once it has taken in the state's weights and statistics."""
        if self.average is None or state.average is None:
            return state.average
        # With this share, the average holds nothing of the weights from before the first step.
        log_decay = float(np.log(self.average))
        share = jnp.expm1(log_decay) / jnp.expm1(log_decay * (state.step.astype(jnp.float32) + 1))
        pairs = zip(state.average, averaged(state.weights, state.rest), strict=True)
        # A constant may be infinite, as in an attention mask, and its difference would be NaN.
        return [jnp.where(new == old, old, old + share * (new - old)) for old, new in pairs]


def _distillation(teacher: Model, step: TrainStep, logits: jax.Array | None) -> jax.Array:
    """For each input, the KL divergence from the teacher's softmax to the model's, copy by copy."""
    if logits is None:
        logits = step.logits()
    # A callback has no gradient, so none may be asked of it.
    copies = jax.lax.stop_gradient(step.copies())
    taught = logits_of(teacher, copies, step.context, frozen=True)
    if taught.shape != logits.shape:
        raise ValueError(
            f"`teacher` gives each input logits of shape {taught.shape[2:]}, but the model "
            f"{logits.shape[2:]}."
        )
    log_teacher = jax.nn.log_softmax(as_float(taught))
    log_student = jax.nn.log_softmax(as_float(logits))
    # A class that the teacher rules out adds nothing, where 0 times infinity would be NaN.
    terms = jnp.exp(log_teacher) * jnp.where(
        jnp.isneginf(log_teacher), 0, log_teacher - log_student
    )
    return terms.sum(-1).mean(range(1, terms.ndim - 1))
