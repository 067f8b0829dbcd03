"""A PyTorch module as a function that JAX can trace and differentiate.

While JAX traces a call, `trial.py` runs the module on two rows to learn the shape of its output.
The traced code then holds a callback, the `Runner`, and a second one for the gradient. This file
does not import PyTorch, so `import smoothjax` works without it.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from smoothjax._backend.hosting import buffer_call
from smoothjax._program.foreign import ForeignError, is_torch_module, refuse_estimator
from smoothjax._program.modules import Model
from smoothjax._validation import Context, as_float, is_traced

if TYPE_CHECKING:
    import torch


def from_torch(
    module: "torch.nn.Module",
    *,
    channels_last: bool = False,
    call: Callable[..., Any] | None = None,
) -> Model:
    """Makes a model of a PyTorch module. PyTorch runs it, so nothing is ported.

    Batches pass through DLPack, on a CPU or on CUDA. Floats are cast to the type of the module's
    first floating-point parameter. Each call runs the module in evaluation mode with its current
    weights, and leaves it as it was, unless its own code writes to its parameters. The module may
    be compiled with `torch.compile`. It must return a tensor, or an object with `logits` or
    `sample`, as the models of Transformers and diffusers do.

    Gradients reach the inputs, but neither the weights nor the context. So `attack` works, while
    `fit` cannot train the module.

    Args:
        module: A `torch.nn.Module`. It is called as `module(x)`, or as `module(x, context)` with
            a tensor for each array of the context.
        channels_last: Whether the inputs are `[batch, height, width, channels]`, as the images of
            `smoothjax.datasets` are. The module then gets them with their channels first, and
            images that it returns are converted back. The context is passed as it is.
        call: Calls the module in another way, as `call(module, x)` or `call(module, x, context)`:
            to normalise `x`, to name an argument, or to pick one of several outputs.
    """
    refuse_estimator(module)
    if not is_torch_module(module):
        raise TypeError(
            f"`module` must be a `torch.nn.Module`, not a {type(module).__name__}. To put a "
            "function around one, pass `call=lambda module, x: ...`."
        )
    if call is not None and not callable(call):
        raise TypeError(f"`call` must be a function of the module and a batch, not {call!r}.")
    return TorchModel(module, channels_last, call)


@dataclasses.dataclass(frozen=True, eq=False)
class TorchModel:
    """What `from_torch` returns."""

    _module: "torch.nn.Module" = dataclasses.field(repr=False)
    _channels_last: bool
    _call: Callable[..., Any] | None

    def __call__(self, inputs: ArrayLike, context: Context = None) -> jax.Array:
        from smoothjax._torch.trial import plan  # It imports PyTorch.

        batch = jnp.asarray(inputs)
        context = jax.tree.map(jnp.asarray, context)
        if not batch.ndim or (self._channels_last and batch.ndim != 4):
            axes = "[batch, height, width, channels]" if self._channels_last else "[batch, ...]"
            raise ForeignError(
                f"With `channels_last={self._channels_last}` the inputs must be {axes}, "
                f"but they have shape {batch.shape}."
            )
        if jnp.issubdtype(batch.dtype, jnp.floating):
            batch = as_float(batch)
        runner, row_shape = plan(self._module, self._call, self._channels_last, batch, context)
        dtype = jnp.promote_types(batch.dtype, jnp.float32)
        result = jax.ShapeDtypeStruct((len(batch), *row_shape), dtype)
        if not len(batch):
            return jnp.zeros_like(result)

        @jax.custom_vjp
        def run(batch: jax.Array, context: Context) -> jax.Array:
            return buffer_call(runner, result)(batch, context)

        def forward(batch: jax.Array, context: Context) -> tuple:
            return run(batch, context), (batch, context)

        def backward(saved: tuple[jax.Array, Context], cotangent: jax.Array) -> tuple:
            batch, context = saved
            return buffer_call(runner, batch)(batch, context, cotangent), None

        run.defvjp(forward, backward)
        outputs = run(batch, context)
        if is_traced(outputs):
            return outputs
        # JAX would return at once, while the module is still borrowed.
        return outputs.block_until_ready()
