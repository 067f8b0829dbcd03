"""Using the caller's module, and giving it back as it was.

A module may be too large to copy, so it is borrowed. Each context manager here changes one thing
about it or about PyTorch for the length of a call, and then undoes that.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

# Each of JAX's devices calls from a thread of its own, and two models may share a layer.
_LOCK = threading.RLock()


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Puts the module in evaluation mode, and afterwards restores the mode of each layer."""
    with _LOCK:
        # A frozen TorchScript module has no mode.
        layers = [layer for layer in module.modules() if hasattr(layer, "training")]
        modes = [(layer, layer.training) for layer in layers]
        if not any(training for _, training in modes):
            yield
            return
        try:
            _set_modes([(layer, False) for layer, _ in modes])
            yield
        finally:
            _set_modes(modes)


def _set_modes(modes: list[tuple[torch.nn.Module, bool]]) -> None:
    """Calls `eval` and `train`, which may be overridden. They recurse, so parents come first."""
    for layer, training in modes:
        if layer.training != training:
            with contextlib.suppress(NotImplementedError):  # `torch.export` has fixed the mode.
                if training:
                    layer.train()
                else:
                    layer.eval()
    for layer, training in modes:
        if layer.training != training:  # It has two parents, or it ignores those calls.
            layer.training = training


@contextlib.contextmanager
def copied_buffers(module: torch.nn.Module) -> Iterator[None]:
    """Lets the module write to copies of its buffers, which are then dropped."""
    # TorchScript's table of buffers is no dict, so it is read through `items`.
    held = [(layer._buffers, dict(layer._buffers.items())) for layer in module.modules()]
    # Layers that share a buffer must share its copy.
    originals = {id(buffer): buffer for _, saved in held for buffer in saved.values()}
    copies = {key: buffer.clone() for key, buffer in originals.items() if buffer is not None}
    try:
        for buffers, saved in held:
            for name, buffer in saved.items():
                buffers[name] = copies.get(id(buffer))
        yield
    finally:
        for buffers, saved in held:
            added = dict(buffers.items()).keys() - saved.keys()
            for name in added:
                del buffers[name]
            for name, buffer in saved.items():
                buffers[name] = buffer


@contextlib.contextmanager
def settled(device: str, *, gradients: bool) -> Iterator[None]:
    """Sets PyTorch's thread-local modes, since JAX may call from the caller's thread or its own.

    Inference mode is off: a tensor that the module cached in it could never be trained with.
    """
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        torch.autocast(torch.device(device).type, enabled=False),
    ):
        yield
