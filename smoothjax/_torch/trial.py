"""A trial on two rows, which finds out what JAX must know of a module before it compiles.

That is the shape of its output, the order in memory that it accepts, whether it writes to its
buffers, how large its activations are, and how narrow its floats. The batch size and the audit
depend on the last two. Mistakes show here, with PyTorch's own error, and not inside a callback.
"""

import contextlib
import dataclasses
import itertools
import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import torch

from smoothjax._program.foreign import ForeignError
from smoothjax._torch.borrowing import copied_buffers, evaluating, settled
from smoothjax._torch.runner import Runner, constants
from smoothjax._validation import Context, warn

_ROWS = 2
_DYNAMIC = re.compile(r"quantized::\w+_dynamic\(|aten::quantized_(lstm|gru)")
_UNSEEN_GROWTH = 16  # TorchScript hides its activations. We assume this multiple of the input size.


class Planned(NamedTuple):
    """How to run a module, and the shape of one row of its output."""

    runner: Runner
    row_shape: tuple[int, ...]


def plan(
    module: torch.nn.Module,
    call: Callable[..., Any] | None,
    channels_last: bool,
    batch: jax.Array,
    context: Context,
) -> Planned:
    """Tries the module on rows like those of the batch."""
    _check_quantisation(module)
    tensors = [*module.parameters(), *module.buffers()] or _frozen_weights(module)
    device = _shared_device(tensors[0].device if tensors else None)
    float_types = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    runner = Runner(module, call, channels_last, str(device), next(float_types, torch.float32))

    # Convolutions follow their input's format and are faster with the channels last in memory, but
    # `view` may then fail.
    formats = [torch.contiguous_format]
    if batch.ndim == 4:
        formats.insert(0, torch.channels_last)
    # A context is first filled with zeros, which are valid indices, and then with ones, which a
    # length or a mask may need.
    fills = [0] if context is None else [0, 1]
    for fill, memory_format in itertools.product(fills, formats):
        candidate = dataclasses.replace(runner, memory_format=memory_format)
        try:
            return _try(candidate, batch, context, fill)
        except ForeignError:
            raise
        except Exception as error:
            failure = error
    message = _describe_failure(batch.shape[1:], channels_last)
    raise ForeignError(f"{message} {type(failure).__name__}: {failure}") from failure


def _describe_failure(row_shape: tuple[int, ...], channels_last: bool) -> str:
    if channels_last:
        height, width, channels = row_shape
        row_shape = (channels, height, width)
    message = f"The PyTorch module failed on a batch of shape {(_ROWS, *row_shape)}."
    # Many channels and a very short side are what an image looks like with its axes mixed up.
    if len(row_shape) == 3 and row_shape[0] > 4 >= min(row_shape[1:]):
        message += f" Should `from_torch` have `channels_last={not channels_last}`?"
    return message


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


def _try(runner: Runner, batch: jax.Array, context: Context, fill: int) -> Planned:
    """Runs the module on rows that hold only `fill`, and completes the runner from what it does."""

    def rows_like(array: jax.Array) -> torch.Tensor:
        shape = (_ROWS, *array.shape[1:]) if array.ndim else ()
        return torch.full(shape, fill, dtype=getattr(torch, array.dtype.name))

    def first_row(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:1] if tensor.ndim else tensor

    module = runner.module
    arguments = jax.tree.map(rows_like, (batch, context))
    with evaluating(module), settled(runner.device, gradients=False), _uncompiled():
        originals = list(module.buffers())
        with copied_buffers(module):
            before = _versions(module)
            with _Meter(module) as meter:
                output = runner.forward(*arguments)
            if len(batch) == 1:  # BatchNorm without running statistics takes no single row.
                runner.forward(*jax.tree.map(first_row, arguments))
            # BatchNorm's kernels write without counting a version.
            writes = _versions(module) != before or not all(map(_same, originals, module.buffers()))
    if output.shape[:1] != (_ROWS,):
        raise ForeignError(
            f"The PyTorch module must return a row for each row of the batch, but for {_ROWS} rows "
            f"it returns shape {tuple(output.shape)}."
        )

    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules())
    activation = meter.largest // _ROWS
    if scripted:
        activation = max(activation, _UNSEEN_GROWTH * math.prod(batch.shape[1:]))
    runner = dataclasses.replace(
        runner,
        writes_buffers=writes,
        float_bits=_float_bits(runner, meter, scripted),
        precision=_precision(module, meter, scripted),
        activation=activation,
        largest_weight=max((weight.numel() for weight in module.parameters()), default=0),
    )
    return Planned(runner, tuple(output.shape[1:]))


def _float_bits(runner: Runner, meter: "_Meter", scripted: bool) -> int | None:
    """TorchScript and subclasses of tensors hide their types, and a setting may narrow products."""
    if any(dtype.itemsize < 4 for dtype in (runner.dtype, *meter.floats)):
        return 16
    onednn = torch.backends.mkldnn
    precisions = {setting.fp32_precision for setting in (onednn.matmul, onednn.conv, onednn.rnn)}
    may_round = runner.device != "cpu" or not precisions <= {"none", "ieee"}
    if scripted or may_round or meter.hidden:
        return None
    return 32


def _precision(module: torch.nn.Module, meter: "_Meter", scripted: bool) -> str | None:
    """PyTorch's quantised layers keep their integers to themselves, so their classes must tell."""
    if any("quantized" in type(layer).__module__.split(".") for layer in module.modules()):
        return "int8"
    if scripted or meter.hidden or not meter.floats:
        return None
    narrowest = min(meter.floats, key=lambda dtype: (dtype.itemsize, str(dtype)))
    return str(narrowest).removeprefix("torch.")


class _Meter(torch.overrides.TorchFunctionMode):
    """Watches what a module computes.

    Attributes:
        largest: The size of the largest tensor, except those made from weights alone.
        floats: The types of the floats.
        hidden: Whether a subclass of tensors took part.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        tensors = [*module.parameters(), *module.buffers()]
        # An entry goes when its tensor does, since another tensor may then get the same id.
        self.weights = weakref.WeakValueDictionary({id(tensor): tensor for tensor in tensors})
        self.largest = 0
        self.floats: set[torch.dtype] = set()
        self.hidden = False

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        for tensor in _tensors([args, result]):
            if tensor.is_floating_point():
                self.floats.add(tensor.dtype)
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                self.hidden = True

        outputs = list(_tensors([result]))
        operands = _tensors([*args, *kwargs.values()])
        if all(id(tensor) in self.weights for tensor in operands):
            self.weights.update({id(tensor): tensor for tensor in outputs})
        else:
            self.largest = max([self.largest, *(tensor.numel() for tensor in outputs)])
        return result


def _tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif torch.is_tensor(value):
            yield value


def _versions(module: torch.nn.Module) -> list[tuple[int, int]]:
    """Changes when a buffer is replaced or written to, even with the values that it had."""
    return [(id(each), 0 if each.is_inference() else each._version) for each in module.buffers()]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """`torch.equal` takes no sparse tensors, so only their versions are compared."""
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
