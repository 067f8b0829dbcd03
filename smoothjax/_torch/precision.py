"""Half precision for models that PyTorch runs. `halved.py` does the work, and imports PyTorch."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._program.foreign import is_torch_module
from smoothjax._program.modules import Model
from smoothjax._torch.model import TorchModel, from_torch


def runs_in_pytorch(model: object) -> bool:
    """Whether it is a PyTorch module, a result of `from_torch`, or an NNX module that holds one."""
    if isinstance(model, nnx.Module):
        return any(True for _ in _places(model))
    return isinstance(model, TorchModel) or is_torch_module(model)


def lower_precision(model: Any, dtype: DTypeLike) -> Model:
    """A copy of a model for which `runs_in_pytorch`, compiled to multiply in 16 bits.

    The copy has the weights of this moment. A bare module gets its inputs as they are, as with
    `from_torch(module)`. Its first call compiles it, which on a CPU needs a C++ compiler.
    """
    name = jnp.dtype(dtype).name
    if name not in ("bfloat16", "float16"):
        raise ValueError(
            f'A model that PyTorch runs takes `dtype="bfloat16"` or `"float16"`, not "{name}". For '
            "int8, load it as a JAX network (`sj.from_transformers`, `sj.models.load_resnet`), or "
            "quantise it statically in PyTorch and pass the result to `sj.from_torch`."
        )
    if is_torch_module(model):
        model = from_torch(model)
    if isinstance(model, TorchModel):
        return _halved(model, name)

    copy = nnx.clone(model)  # It shares the PyTorch modules, which are now replaced.
    for holder, attribute in list(_places(copy)):
        setattr(holder, attribute, _halved(getattr(holder, attribute), name))
    return copy


def _halved(model: TorchModel, dtype_name: str) -> TorchModel:
    from smoothjax._torch.halved import Halved  # It imports PyTorch.

    return TorchModel(Halved(model._module, model._call, dtype_name), model._channels_last, None)


def _places(model: nnx.Module) -> Iterator[tuple[nnx.Module, str]]:
    """Each attribute that holds a result of `from_torch`. An `nnx.List` has one for each item."""
    for _, holder in nnx.iter_modules(model):
        for attribute, value in vars(holder).items():
            if isinstance(value, TorchModel):
                yield holder, attribute
