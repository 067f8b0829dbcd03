"""The callback in which PyTorch runs a module on XLA's buffers.

DLPack turns each buffer into a tensor without a copy. The module gets its own copy of the batch, in
its type and order of axes, and its output is written into the buffer of the result.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import Buffer, ExecutionContext

from smoothjax._backend.hosting import on_the_host, with_rows
from smoothjax._program.foreign import Foreign, ForeignError
from smoothjax._torch.borrowing import copied_buffers, evaluating, settled
from smoothjax._validation import Context

_DLPACK_CPU = 1
_MODULE = "The PyTorch module"


@dataclasses.dataclass(frozen=True, eq=False)
class Runner(Foreign):
    """Runs a module. Compiled code is reused for an equal runner, so it holds no state of its own.

    Attributes:
        device: Where the module is.
        dtype: The type that floats are cast to before it gets them.
        memory_format: The order in memory of the batch that it gets.
        writes_buffers: Whether it changes its buffers even in evaluation mode.
    """

    module: torch.nn.Module = dataclasses.field(repr=False)
    call: Callable[..., Any] | None
    channels_last: bool
    device: str
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format
    writes_buffers: bool = False
    activation: int = 0
    largest_weight: int = 0
    float_bits: int | None = None
    precision: str | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Runner) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple:
        """Compares modules by identity, since a module's own `==` may ignore its weights."""
        module, call, *rest = (getattr(self, field.name) for field in dataclasses.fields(self))
        return id(module), id(call), *rest

    def __call__(
        self,
        execution: ExecutionContext,
        result: Buffer,
        inputs: Buffer,
        context: Context,
        cotangent: Buffer | None = None,
    ) -> None:
        """Fills `result` with the outputs or, if `cotangent` is given, with the input gradient."""
        on_the_host(lambda: self._fill(execution, result, inputs, context, cotangent))

    def _fill(
        self,
        execution: ExecutionContext,
        result: Buffer,
        inputs: Buffer,
        context: Context,
        cotangent: Buffer | None,
    ) -> None:
        with (
            evaluating(self.module),
            settled(self.device, gradients=cotangent is not None),
            _on_stream(execution, result),
            copied_buffers(self.module) if self.writes_buffers else contextlib.nullcontext(),
        ):
            target, batch, context = jax.tree.map(torch.from_dlpack, (result, inputs, context))
            if cotangent is None:
                values = self.forward(batch, context)
            else:
                values = self.backward(batch, context, torch.from_dlpack(cotangent))
            target.copy_(with_rows(values, target.shape, _MODULE))

    def forward(self, batch: torch.Tensor, context: Context) -> torch.Tensor:
        """The module's output. The batch and the result are in the caller's order of axes."""
        if self.channels_last:
            batch = batch.movedim(3, 1)
        arguments = [self._copy(batch, self.memory_format)]
        if context is not None:
            arguments.append(jax.tree.map(self._copy, context))
        if self.call is None:
            output = tensor_in(self.module(*arguments))
        else:
            output = tensor_in(self.call(self.module, *arguments))
        if self.channels_last and output.ndim == 4:  # Images, as from a denoiser.
            return output.movedim(1, 3)
        return output

    def backward(
        self, batch: torch.Tensor, context: Context, cotangent: torch.Tensor
    ) -> torch.Tensor:
        """Runs the module again, so that nothing is kept between callbacks. No `.grad` is set."""
        output = with_rows(self.forward(batch.requires_grad_(), context), cotangent.shape, _MODULE)
        (gradient,) = torch.autograd.grad(output, batch, cotangent.to(output, copy=True))
        return gradient

    def fingerprint(self) -> bytes:
        """Hashes the weights without their names, which wrappers such as `torch.compile` change."""
        digest = hashlib.sha256()
        with evaluating(self.module):
            # The state has packed quantised weights, but not every buffer.
            stored = [*self.module.state_dict().values(), *self.module.buffers()]
            stored += map(constants, self.module.modules())
            for tensor in filter(torch.is_tensor, jax.tree.leaves(stored)):
                plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
                digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
                flat = plain.cpu().flatten().clone(memory_format=torch.contiguous_format)
                digest.update(flat.view(torch.uint8).numpy())
        return digest.digest()

    def rounds_its_inputs(self) -> bool:
        return self.dtype != torch.float64

    def _copy(
        self, tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format
    ) -> torch.Tensor:
        """The module may change or keep what it is given, so it never gets XLA's own memory."""
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = self.dtype
        elif dtype == torch.int32:  # JAX's usual integers become PyTorch's.
            dtype = torch.int64
        return tensor.to(self.device, dtype, copy=True, memory_format=memory_format)


def constants(layer: torch.nn.Module) -> list[object]:
    """`torch.jit.freeze` turns weights into constants of the code, and removes the mode."""
    if isinstance(layer, torch.jit.ScriptModule) and not hasattr(layer, "training"):
        _, found = layer.code_with_constants
        return list(found.const_mapping.values())
    return []


@contextlib.contextmanager
def _on_stream(execution: ExecutionContext, buffer: Buffer) -> Iterator[None]:
    """On a GPU, queues PyTorch's kernels on XLA's stream, in order with XLA's own kernels.

    The weights are written on PyTorch's default stream, so each stream waits for the other. The
    host waits for neither.
    """
    kind, index = buffer.__dlpack_device__()
    if kind == _DLPACK_CPU:
        yield
        return
    stream = torch.cuda.ExternalStream(execution.stream, device=index)
    default = torch.cuda.default_stream(index)
    stream.wait_stream(default)
    try:
        with torch.cuda.device(index), torch.cuda.stream(stream):
            yield
    finally:
        default.wait_stream(stream)


def tensor_in(output: Any) -> torch.Tensor:
    """Finds the result among a module's outputs. It never guesses between several."""
    for name in ("logits", "sample"):
        found = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if torch.is_tensor(found):
            return tensor_in(found)
    if isinstance(output, tuple | list) and len(output) == 1:
        return tensor_in(output[0])
    if torch.is_tensor(output) and not output.is_complex():
        return output
    names = f" of {list(output)}" if isinstance(output, Mapping) else ""
    raise ForeignError(
        "The PyTorch module must return a real tensor, or an object with `logits` or `sample`, but "
        f"returns a {type(output).__name__}{names}. Pick the logits in `from_torch`, as with "
        "`call=lambda module, x: module(x)[0]`."
    )
