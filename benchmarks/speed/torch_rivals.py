"""Certification in PyTorch: the loop of Cohen et al. (2019, section 3.2)."""

import copy
from collections.abc import Callable

import torch
import torch._inductor.config
from scipy import stats

from benchmarks.timing import Contender

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIGMA = 0.5
SELECTION = 100
ALPHA = 0.001

# JAX multiplies float32 matrices in TF32 on a GPU, so PyTorch must be allowed to as well.
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = DEVICE == "cuda"
torch.backends.cudnn.benchmark = True


def plain_loop(
    model: torch.nn.Module,
    shape: tuple[int, ...],
    batch: int,
    compiled: bool = False,
    *,
    selection: int = SELECTION,
) -> Contender:
    """The module as it is, or `compiled` and with the channels last in memory."""
    model = model.to(DEVICE).eval()
    if not compiled:
        return loop(model, shape, batch, selection)
    layout = _fastest_layout(shape)
    if layout == torch.channels_last:
        model = model.to(memory_format=layout)
    # Each contender counts its own compilations, or PyTorch would stop compiling after eight.
    forward = torch.compile(model, dynamic=False, isolate_recompiles=True)
    return loop(forward, shape, batch, selection, layout)


def frozen_loop(
    model: torch.nn.Module, shape: tuple[int, ...], batch: int, dtype: str, *, selection: int
) -> Contender:
    """Compiled with the weights as constants, in this type. It is PyTorch at its fastest."""
    model = copy.deepcopy(model).to(getattr(torch, dtype))
    cast = torch.nn.Sequential(_Cast(getattr(torch, dtype)), model)
    run = plain_loop(cast, shape, batch, compiled=True, selection=selection)
    return torch._inductor.config.patch(freezing=True)(run)


class _Cast(torch.nn.Module):
    """The noise is added in float32, since half precision would cut off its tails."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.dtype)


def loop(
    forward: Callable[[torch.Tensor], torch.Tensor],
    shape: tuple[int, ...],
    batch: int,
    selection: int,
    layout: torch.memory_format = torch.contiguous_format,
) -> Contender:
    """Samples in whole batches, and keeps the votes on the device."""
    x = torch.rand(1, *shape, device=DEVICE)

    @torch.inference_mode()
    def count_votes(batches: int) -> torch.Tensor:
        counts = None
        for _ in range(batches):
            noisy = torch.randn(batch, *shape, device=DEVICE).mul_(SIGMA).add_(x)
            logits = forward(noisy.contiguous(memory_format=layout))
            if counts is None:
                counts = torch.zeros(logits.shape[1], dtype=torch.long, device=DEVICE)
            votes = logits.argmax(1)
            counts.index_add_(0, votes, torch.ones_like(votes))
        return counts

    def run(n: int) -> int:
        first = -(-selection // batch)
        second = -(-n // batch)
        count = int(count_votes(second)[count_votes(first).argmax()])
        stats.norm.ppf(stats.beta.ppf(ALPHA, count, second * batch - count + 1))
        return (first + second) * batch

    return run


def _fastest_layout(shape: tuple[int, ...]) -> torch.memory_format:
    return torch.channels_last if len(shape) == 3 else torch.contiguous_format
