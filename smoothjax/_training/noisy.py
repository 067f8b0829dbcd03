"""A model's logits on noisy copies of its inputs, with gradients.

Unlike the engine, which streams samples through a loop, this draws all the copies at once and calls
the model on one flat batch. The noise depends only on the key and on the input's place in the
batch. So an attack and the loss after it see the same noise if they share a key.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors
from jax.typing import ArrayLike

from smoothjax._backend.differentiable import run_as_it_is, run_frozen
from smoothjax._data.admitting import admitted
from smoothjax._derivatives import without_gradient
from smoothjax._noise.base import Noise, Shape, check_noise, is_added
from smoothjax._pooling import pool, pooled_shape, split_pooling
from smoothjax._program.modules import Model, check_callable
from smoothjax._sampling.keys import Phase, fold_in, input_keys, keyed_noise, phase_keys
from smoothjax._sampling.tally import AnyVotes
from smoothjax._validation import Context, check_context, check_count, check_inputs

_LINEN = (
    'To train it, apply it with `mutable=["batch_stats"]`, and call `noisy_logits` with '
    "`has_aux=True`, which then returns the logits and the new variables. Anywhere else, apply it "
    "with `train=False`."
)


@overload
def noisy_logits(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int,
    context: Context = None,
    has_aux: Literal[False] = False,
) -> jax.Array: ...


@overload
def noisy_logits(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int,
    context: Context = None,
    has_aux: Literal[True],
) -> tuple[jax.Array, Any]: ...


def noisy_logits(
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    num_samples: int,
    context: Context = None,
    has_aux: bool = False,
) -> jax.Array | tuple[jax.Array, Any]:
    """The logits of `num_samples` noisy copies of each input: `[batch, samples, classes]`.

    The model runs once, on one flat batch, in whatever mode it is in, so BatchNorm and
    Dropout work as in any training step. Gradients reach the weights, the inputs and the scale of
    the noise. The same key gives the noise that `attack` and `boundary_shift` use, and never the
    noise of `certify`. A segmentation model gives `[batch, samples, ...pixels, classes]`.

    With `context`, a pytree of arrays with a row for each input, the model is called as
    `model(noisy, context_rows)`. Each copy has the context of its input, without noise.

    With `has_aux`, the model returns a pair `(logits, aux)`, and so does this function. That is how
    a Linen module with `mutable=["batch_stats"]` hands back BatchNorm's new statistics. `aux` is
    any pytree of arrays. It is passed on as it is, so an array with a row for each copy stays flat.

    Examples:
        >>> model, x = lambda x: x @ jnp.ones((5, 3)), jnp.zeros((2, 5))
        >>> sj.noisy_logits(jax.random.key(0), model, x, sj.Gaussian(0.5), num_samples=4).shape
        (2, 4, 3)
    """
    check_noise(noise)
    batch = check_inputs(admitted(model, inputs), integers=noise.accepts_integer_inputs)
    noised = Noised.of(key, model, batch, noise, num_samples, context)
    logits, aux = noised.outputs(batch, has_aux=has_aux)
    return (logits, aux) if has_aux else logits


class _Outputs(NamedTuple):
    """A model's logits, and what else it has returned."""

    logits: jax.Array
    aux: Any


class Noised(NamedTuple):
    """A model with the noise of one key, which is drawn after any pooling that it starts with.

    Attributes:
        side: The side of the squares that the model pools first, or 1.
        rest: The model after that pooling.
        drawn: The noise, as `[batch, samples, ...]` in the shape of a pooled input.
        is_frozen: Whether the model runs as a copy in evaluation mode.
    """

    side: int
    rest: Model
    noise: Noise
    drawn: jax.Array
    context: Context
    is_frozen: bool = False

    @classmethod
    def of(
        cls,
        key: jax.Array,
        model: Model,
        inputs: jax.Array,
        noise: Noise,
        num_samples: int,
        context: Context,
    ) -> Self:
        check_noise(noise)
        noise.check_input_shape(inputs.shape[1:])
        keys = input_keys(key, len(inputs))
        num_samples = check_count("num_samples", num_samples)
        pooled = split_pooling(model, noise, inputs.shape[1:])
        drawn = _draw(keys, noise, num_samples, pooled_shape(inputs.shape, pooled.side)[1:])
        return cls(pooled.side, pooled.rest, noise, drawn, context)

    def frozen(self) -> Self:
        """The same in evaluation mode."""
        return self._replace(is_frozen=True)

    def logits(self, inputs: jax.Array) -> jax.Array:
        """`[batch, samples, classes]`, for the first inputs or for others of their shape."""
        return self.outputs(inputs, has_aux=False).logits

    def outputs(self, inputs: jax.Array, *, has_aux: bool) -> _Outputs:
        """The same, with the second of the model's outputs if it `has_aux`."""
        copies = self.noise.add_to_inputs(pool(inputs, self.side)[:, None], self.drawn)
        outputs = _outputs_of(self.rest, copies, self.context, self.is_frozen, has_aux)
        if is_added(self.noise):
            return outputs
        message = (
            f"The noisy copies of {type(self.noise).__name__} jump as its "
            f"`{self.noise.scale_field_name}` changes, so they have no gradient in it. Compare "
            "several values instead."
        )
        return outputs._replace(logits=without_gradient(outputs.logits, self.noise, message))


def noisy_copies(
    key: jax.Array, inputs: ArrayLike, noise: Noise, num_samples: int, model: Model = jnp.asarray
) -> jax.Array:
    """The whole copies, `[batch, samples, ...]`, on which `noisy_logits` runs this model.

    Only the model's pooling matters, and the default has none.
    """
    check_noise(noise)
    batch = check_inputs(inputs, integers=noise.accepts_integer_inputs)
    noised = Noised.of(key, model, batch, noise, num_samples, None)
    drawn = noised.drawn
    if noised.side > 1:
        # That noise is for pooled images. Other noise fills in the detail that pooling drops, and
        # its own pooled part is swapped out. Pooling, transposed, spreads a value over a square.
        keys = fold_in(input_keys(key, len(batch)), np.uint32(1))
        detail = _draw(keys, noise, num_samples, batch.shape[1:])
        coarse, spread = jax.vjp(jax.vmap(functools.partial(pool, side=noised.side)), detail)
        (correction,) = spread(drawn - coarse)
        drawn = detail + correction
    return noise.add_to_inputs(batch[:, None], drawn)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw(keys: jax.Array, noise: Noise, num_samples: int, shape: Shape) -> jax.Array:
    samples = jnp.arange(num_samples, dtype=jnp.uint32)
    draw = jax.vmap(lambda words: keyed_noise(noise, words, samples, shape))
    # Fused with a sum over the few channels of an image, the cipher would not be vectorised.
    drawn = jax.lax.optimization_barrier(draw(phase_keys(keys, Phase.TRAIN)))
    return drawn.reshape(len(keys), num_samples, *shape)


def logits_of(
    model: Model, copies: jax.Array, context: Context, *, frozen: bool = False
) -> jax.Array:
    """Calls the model on `[batch, samples, ...]`, with context that is `[batch, ...]`.

    Args:
        frozen: Whether to run a copy in evaluation mode. Under a `jax.grad` that began after the
            model was made, Flax lets only such a new copy draw from its `Rngs`.
    """
    return _outputs_of(model, copies, context, frozen, has_aux=False).logits


def _outputs_of(
    model: Model, copies: jax.Array, context: Context, frozen: bool, has_aux: bool
) -> _Outputs:
    batch_and_samples = copies.shape[:2]
    num_rows = math.prod(batch_and_samples)

    def for_each_copy(array: jax.Array) -> jax.Array:
        repeated = jnp.broadcast_to(array[:, None], (*batch_and_samples, *array.shape[1:]))
        return repeated.reshape(num_rows, *array.shape[1:])

    context = jax.tree.map(for_each_copy, check_context(context, len(copies)))
    rows = copies.reshape(num_rows, *copies.shape[2:])
    run = run_frozen if frozen else run_as_it_is
    check_callable(model)
    try:
        returned = run(model, rows, context)
    except errors.ModifyScopeVariableError as error:
        raise TypeError(
            f"`model` is a Linen module that updates its variables, as BatchNorm does. {_LINEN}"
        ) from error
    logits, aux = _split(returned, has_aux)
    AnyVotes().check(jnp.shape(logits), num_rows)
    return _Outputs(logits.reshape(*batch_and_samples, *logits.shape[1:]), aux)


def _split(returned: Any, has_aux: bool) -> _Outputs:
    """Never unpacks an array, whose two rows could pass for a pair."""
    is_pair = isinstance(returned, tuple | list) and len(returned) == 2
    if has_aux and not is_pair:
        raise TypeError(
            "With `has_aux=True`, `model` must return a pair `(logits, aux)`, but it returns one "
            f"{type(returned).__name__}."
        )
    outputs = _Outputs(*returned) if has_aux else _Outputs(returned, None)
    if isinstance(outputs.logits, tuple | list | Mapping):
        raise TypeError(
            f"`model` must return its logits as one array, not a {type(outputs.logits).__name__}. "
            "To get its other outputs too, return a pair `(logits, aux)`, and call `noisy_logits` "
            "with `has_aux=True`."
        )
    return outputs
