"""A frozen copy of a PyTorch module, which `torch.compile` runs in half precision.

Autocast takes the products in 16 bits, and leaves in float32 what would suffer. *Freezing* makes
constants of the weights, so the compiler folds each BatchNorm in float32, and casts and packs each
kernel just once. That is safe because the copy is private, and so its weights never change.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import torch
import torch._dynamo
import torch._inductor.config

from smoothjax._torch.borrowing import evaluating
from smoothjax._torch.runner import tensor_in

# The compiler's patterns join an activation to the product before it, and oneDNN's ReLU turns a
# NaN into 0. Without them, activations are the compiler's own code, which keeps a NaN. See
# `test_a_nan_never_becomes_a_vote` in `tests/pytorch/test_precision.py`.
_OPTIONS = {"freezing": True, "pattern_matcher": False}


class Halved(torch.nn.Module):
    """Calls a copy of `module`, through `call` if that is given, with products in 16 bits."""

    network: torch.nn.Module
    call: Callable[..., Any] | None
    precision: torch.Tensor

    def __init__(
        self, module: torch.nn.Module, call: Callable[..., Any] | None, dtype_name: str
    ) -> None:
        super().__init__()
        if isinstance(module, Halved):
            call = module.call
            module = module.network
        with evaluating(module), torch.inference_mode(False):
            self.network = _copy_of(module).float().requires_grad_(False)
        self.call = call
        self.training = False
        # The weights stay in float32, so this is what tells two precisions apart in a fingerprint.
        device = next(self.network.parameters(), torch.empty(0)).device
        empty = torch.empty(0, dtype=getattr(torch, dtype_name), device=device)
        self.register_buffer("precision", empty)
        # PyTorch stops compiling a function after eight variants, unless each copy counts its own.
        self._compiled = torch.compile(Halved._uncompiled, isolate_recompiles=True)

    def forward(self, *arguments: Any) -> torch.Tensor:
        """Takes a batch, and its context if there is any."""
        with torch.autocast(arguments[0].device.type, self.precision.dtype):
            if torch.is_grad_enabled():  # Frozen code has no gradient.
                return self._uncompiled(*arguments)
            if len(arguments[0]) == 1:
                # A single row would be compiled apart, which takes as long again and rounds
                # otherwise. Beside a copy of itself, a row of the audit is still alone.
                return self._frozen(*jax.tree.map(_twice, arguments))[:1]
            return self._frozen(*arguments)

    def _frozen(self, *arguments: Any) -> torch.Tensor:
        for tensor in jax.tree.leaves(arguments):
            if tensor.ndim:  # One compilation then serves every batch size.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # The options of `torch.compile` come too late for its tracer, which must freeze too.
        with torch._inductor.config.patch(_OPTIONS):
            return self._compiled(self, *arguments)

    def _uncompiled(self, *arguments: Any) -> torch.Tensor:
        call = self.call or type(self.network).__call__
        outputs = tensor_in(call(self.network, *arguments))
        return _without_overflow(outputs) if self.precision.dtype == torch.float16 else outputs


def _without_overflow(outputs: torch.Tensor) -> torch.Tensor:
    """Turns rows that passed the range of float16 into NaN, since an infinite logit would vote.

    Minus infinity beside a finite logit may be a mask, and stays.
    """
    if not outputs.is_floating_point():
        return outputs
    rows = outputs.reshape(len(outputs), -1)
    overflowed = rows.amax(1, keepdim=True).isinf()
    return rows.masked_fill(overflowed, torch.nan).reshape(outputs.shape)


def _copy_of(module: torch.nn.Module) -> torch.nn.Module:
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise TypeError(
            "Half precision needs a copy of the PyTorch module, but `copy.deepcopy` fails on it. "
            "To run the module itself in half precision, use `torch.autocast` in the `call` of "
            f"`sj.from_torch`. {type(error).__name__}: {error}"
        ) from error


def _twice(tensor: torch.Tensor) -> torch.Tensor:
    """Two copies of a single row, in the same order in memory."""
    if not tensor.ndim:
        return tensor
    strides = (tensor.numel(), *tensor.stride()[1:])
    pair = tensor.new_empty_strided((2, *tensor.shape[1:]), strides)
    return pair.copy_(tensor)
