"""What one step of `fit` computes."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from smoothjax._noise.base import Noise
from smoothjax._sampling.keys import as_key, fold_in
from smoothjax._training.attack import boundary_shift
from smoothjax._training.data import Examples
from smoothjax._training.losses import soft_radius_loss
from smoothjax._training.noisy import noisy_logits
from smoothjax._validation import Context, check_inputs

Function = Callable[..., jax.Array]

_DEFAULT_ATTACK = functools.partial(boundary_shift, num_samples=1)
_DEFAULT_LOSS = functools.partial(
    soft_radius_loss, max_handicap=0, consistency_weight=0.7, power=0.8
)


class State(NamedTuple):
    """All that a step changes. A state file numbers the leaves in this order."""

    weights: nnx.State
    rest: nnx.State
    moments: optax.OptState


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The arguments of `fit` that shape a step, with their defaults filled in."""

    noise: Noise
    loss: Function
    attack: Function | None
    augment: Function | None
    optimizer: optax.GradientTransformation
    num_samples: int
    warmup_steps: float

    @classmethod
    def of(
        cls,
        noise: Noise,
        loss: Function | None,
        attack: Function | Literal["auto"] | None,
        augment: Function | None,
        optimizer: optax.GradientTransformation | None,
        num_samples: int,
        warmup: float,
        steps: int,
        epochs: int,
    ) -> Self:
        """For `epochs` epochs of `steps` steps each."""
        if not 0 <= warmup <= 1:
            raise ValueError(f"`warmup` is a share of the steps, from 0 to 1, not {warmup}.")
        if isinstance(attack, str):
            if attack != "auto":
                raise ValueError(f'`attack` must be a function, "auto" or None, not {attack!r}.')
            attack = _DEFAULT_ATTACK if loss is None else None
        return cls(
            noise,
            _bind(loss or _DEFAULT_LOSS, sigma=noise),
            None if attack is None else _bind(attack, num_samples=num_samples),
            augment,
            optimizer or _default_optimizer(steps * epochs),
            num_samples,
            warmup * steps * epochs,
        )

    def check_context(self, context: Context) -> None:
        """Requires that the attack can be given the context, if there is any."""
        if context is None or self.attack is None:
            return
        try:
            inspect.signature(self.attack).bind_partial(context=context)
        except TypeError:
            raise TypeError(
                "`attack` must take the keyword `context`, since `fit` was given one. Write it as "
                "`attack(key, model, inputs, labels, noise, *, context)`, and call the model as "
                "`model(noisy, context_rows)`."
            ) from None

    def step(
        self, graph: nnx.GraphDef, state: State, seed: jax.Array, number: jax.Array, batch: Examples
    ) -> tuple[State, jax.Array]:
        """The next state, with the batch's mean loss and accuracy."""
        (weights, rest, moments), (_, labels, context) = state, batch
        key, augment_key = as_key(fold_in(fold_in(seed, number), np.arange(2, dtype=np.uint32)))
        augment = self.augment or (lambda key, inputs: inputs)
        inputs = check_inputs(augment(augment_key, batch.inputs))
        if self.attack is not None:
            model = nnx.merge(graph, weights, rest, copy=True)
            clean = {} if context is None else {"context": context}
            moved = self.attack(key, model, inputs, labels, self.noise, **clean)
            strength = jnp.minimum((number.astype(jnp.float32) + 1) / max(self.warmup_steps, 1), 1)
            inputs = inputs + strength * (moved - inputs)

        def objective(weights: nnx.State) -> tuple[jax.Array, tuple[nnx.State, jax.Array]]:
            model = nnx.merge(graph, weights, rest, copy=True)
            logits = noisy_logits(
                key, model, inputs, self.noise, num_samples=self.num_samples, context=context
            )
            accuracy = jnp.mean(logits.argmax(-1) == labels[:, None])
            return self.loss(logits, labels).mean(), (nnx.state(model, nnx.Param, ...)[1], accuracy)

        (value, (rest, accuracy)), gradients = jax.value_and_grad(objective, has_aux=True)(weights)
        optimizer = optax.with_extra_args_support(self.optimizer)
        updates, moments = optimizer.update(gradients, moments, weights)
        metrics = jnp.stack([value.astype(jnp.float32), accuracy.astype(jnp.float32)])
        return State(optax.apply_updates(weights, updates), rest, moments), metrics


def _default_optimizer(steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(4e-4, 4e-3, steps // 20, steps)
    return optax.adamw(schedule, weight_decay=0.05)


def _bind(function: Function, **known: object) -> Function:
    """Passes on the arguments that the function takes, unless the caller has bound them."""
    free = inspect.signature(function).parameters.keys() - getattr(function, "keywords", {}).keys()
    return functools.partial(function, **{name: known[name] for name in known.keys() & free})
