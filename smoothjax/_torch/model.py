"""A PyTorch module as a function that JAX can trace and differentiate."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import ArrayLike

from smoothjax._program.foreign import ForeignError, is_torch_module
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
        from smoothjax._torch.trial import plan

        x, context = jnp.asarray(inputs), jax.tree.map(jnp.asarray, context)
        if not x.ndim or (self._channels_last and x.ndim != 4):
            axes = "[batch, height, width, channels]" if self._channels_last else "[batch, ...]"
            raise ForeignError(
                f"With `channels_last={self._channels_last}` the inputs must be {axes}, "
                f"but they have shape {x.shape}."
            )
        x = as_float(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        runner, shape = plan(self._module, self._call, self._channels_last, x, context)
        result = jax.ShapeDtypeStruct((len(x), *shape), jnp.promote_types(x.dtype, jnp.float32))
        if not len(x):
            return jnp.zeros_like(result)

        @jax.custom_vjp
        def run(x: jax.Array, context: Context) -> jax.Array:
            return _callback(runner, result)(x, context)

        def backward(saved: tuple[jax.Array, Context], cotangent: jax.Array) -> tuple:
            return _callback(runner, saved[0])(*saved, cotangent), None

        run.defvjp(lambda *arguments: (run(*arguments), arguments), backward)
        outputs = run(x, context)
        # JAX would return at once, while the module is still borrowed.
        return outputs if is_traced(outputs) else outputs.block_until_ready()


def _callback(runner: Callable, result: jax.Array | jax.ShapeDtypeStruct) -> Callable:
    return buffer_callback(runner, result, vmap_method="sequential")
