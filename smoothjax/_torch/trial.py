"""A trial on two rows, which finds out what JAX must know of a module before it compiles."""

import contextlib
import dataclasses
import itertools
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import torch

from smoothjax._program.foreign import ForeignError
from smoothjax._torch.borrowing import copied_buffers, evaluating, settled
from smoothjax._torch.runner import Runner, constants
from smoothjax._validation import Context, warn

_ROWS = 2
_DYNAMIC = re.compile(r"quantized::\w+_dynamic\(|aten::quantized_(lstm|gru)")
_UNSEEN_GROWTH = 16  # TorchScript hides its activations. We assume this multiple of the input size.


def plan(
    module: torch.nn.Module,
    call: Callable[..., Any] | None,
    channels_last: bool,
    x: jax.Array,
    context: Context,
) -> tuple[Runner, tuple[int, ...]]:
    """How to run the module on such a batch, and the shape of one row of its output."""
    _check_quantisation(module)
    tensors = [*module.parameters(), *module.buffers()] or _frozen_weights(module)
    device = _shared_device(tensors[0].device if tensors else None)
    real = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    runner = Runner(module, call, channels_last, str(device), next(real, torch.float32))
    # Convolutions follow their input's format and are faster with the channels last in memory, but
    # `view` may then fail. A context is first filled with zeros, which are valid indices, and then
    # with ones, which a length or a mask may need.
    formats = [torch.channels_last] * (x.ndim == 4) + [torch.contiguous_format]
    for fill, memory_format in itertools.product([0] if context is None else [0, 1], formats):
        try:
            return _try(dataclasses.replace(runner, memory_format=memory_format), x, context, fill)
        except ForeignError:
            raise
        except Exception as error:
            failure = error
    shape = (_ROWS, x.shape[3], *x.shape[1:3]) if channels_last else (_ROWS, *x.shape[1:])
    message = f"The PyTorch module failed on a batch of shape {shape}."
    if x.ndim == 4 and shape[1] > 4 >= min(shape[2:]):
        message += f" Should `from_torch` have `channels_last={not channels_last}`?"
    raise ForeignError(f"{message} {type(failure).__name__}: {failure}") from failure


def _frozen_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    """The largest come first, since a scalar may stay on the CPU."""
    found = (value for layer in module.modules() for value in constants(layer))
    return sorted(filter(torch.is_tensor, found), key=torch.numel, reverse=True)


def _check_quantisation(module: torch.nn.Module) -> None:
    """Refuses dynamic quantisation by name. Its effect may be too small for an audit to see."""
    for name, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            dynamic = bool(_DYNAMIC.search(str(getattr(layer, "inlined_graph", ""))))
        else:  # In float16, only the weights are quantised.
            dtype = getattr(getattr(layer, "_packed_params", layer), "dtype", None)
            dynamic = ".quantized.dynamic." in type(layer).__module__ and dtype == torch.qint8
        if dynamic:
            raise ForeignError(
                f"The layer {name or type(layer).__name__!r} is quantised dynamically: it takes "
                "one scale from the whole batch, so each row depends on the others and no "
                "certificate would be true. Use static quantisation, or quantise only the weights."
            )


def _try(
    runner: Runner, x: jax.Array, context: Context, fill: int
) -> tuple[Runner, tuple[int, ...]]:
    def rows_like(array: jax.Array) -> torch.Tensor:
        shape = (_ROWS, *array.shape[1:]) if array.ndim else ()
        return torch.full(shape, fill, dtype=getattr(torch, array.dtype.name))

    module, arguments = runner.module, jax.tree.map(rows_like, (x, context))
    with evaluating(module), settled(runner.device, gradients=False), _uncompiled():
        originals = list(module.buffers())
        with copied_buffers(module):
            before = _versions(module)
            with _Meter(module) as meter:
                output = runner.forward(*arguments)
            if len(x) == 1:  # BatchNorm without running statistics takes no single row.
                runner.forward(*jax.tree.map(lambda t: t[:1] if t.ndim else t, arguments))
            # BatchNorm's kernels write without counting a version.
            writes = _versions(module) != before or not all(map(_same, originals, module.buffers()))
    if output.shape[:1] != (_ROWS,):
        raise ForeignError(
            f"The PyTorch module must return a row for each row of the batch, but for {_ROWS} rows "
            f"it returns shape {tuple(output.shape)}."
        )
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    return dataclasses.replace(
        runner,
        writes_buffers=writes,
        float_bits=_float_bits(runner, meter, scripted),
        activation=max(meter.largest // _ROWS, scripted * _UNSEEN_GROWTH * math.prod(x.shape[1:])),
        largest_weight=max((weight.numel() for weight in module.parameters()), default=0),
    ), tuple(output.shape[1:])


def _float_bits(runner: Runner, meter: "_Meter", scripted: bool) -> int | None:
    """TorchScript and subclasses of tensors hide their types, and a setting may narrow products."""
    if min(meter.bits, torch.finfo(runner.dtype).bits) < 32:
        return 16
    settings = torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv, torch.backends.mkldnn.rnn
    rounds = runner.device != "cpu" or any(
        x.fp32_precision not in ("none", "ieee") for x in settings
    )
    return None if scripted or rounds or meter.hidden else 32


class _Meter(torch.overrides.TorchFunctionMode):
    """Watches what a module computes.

    Attributes:
        largest: The size of the largest tensor, except those made from weights alone.
        bits: The size of the narrowest floats.
        hidden: Whether a subclass of tensors took part.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        tensors = [*module.parameters(), *module.buffers()]
        self.weights = weakref.WeakValueDictionary({id(x): x for x in tensors})
        self.largest, self.bits, self.hidden = 0, 32, False

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        for x in _tensors([args, result]):
            self.bits = min(self.bits, 8 * x.element_size()) if x.is_floating_point() else self.bits
            self.hidden |= type(x) not in (torch.Tensor, torch.nn.Parameter)
        if all(id(x) in self.weights for x in _tensors([*args, *(kwargs or {}).values()])):
            self.weights.update({id(x): x for x in _tensors([result])})
        else:
            self.largest = max([self.largest, *(x.numel() for x in _tensors([result]))])
        return result


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif torch.is_tensor(value):
            yield value


def _versions(module: torch.nn.Module) -> list[tuple[int, int]]:
    """Changes when a buffer is replaced or written to, even with the values that it had."""
    return [(id(x), 0 if x.is_inference() else x._version) for x in module.buffers()]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.layout != torch.strided or torch.equal(first, second)


def _uncompiled() -> contextlib.AbstractContextManager:
    """Keeps `torch.compile`, if it is in use at all, from compiling for the trial's batch size."""
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else contextlib.nullcontext()


def _shared_device(own: torch.device | None) -> torch.device:
    """The device to run a module on: its own, or else JAX's. Requires that DLPack can reach it."""
    chosen = jax.config.values["jax_default_device"] or jax.default_backend()
    platform = getattr(chosen, "platform", chosen)
    if platform == "cpu":
        return own or torch.device("cpu")
    if platform not in ("gpu", "cuda") or not torch.cuda.is_available():
        raise ForeignError(
            f"JAX runs on the {platform} backend, whose memory PyTorch {torch.__version__} cannot "
            "share. `from_torch` needs a CPU, or CUDA in both libraries. Set JAX_PLATFORMS=cpu, "
            "or use a model that is written in JAX, as those of `smoothjax.models` are."
        )
    if own is not None and own.type == "cpu":
        warn(
            "JAX runs on a GPU but the PyTorch module is on the CPU, so every batch passes "
            "through the host. Call `module.cuda()` first.",
        )
    return own or torch.device("cuda")
