"""Certification in PyTorch: the loop of Cohen et al. (2019, section 3.2), and ART's."""

import numpy as np
import torch
from scipy import stats

from benchmarks.timing import Contender

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIGMA, SELECTION, ALPHA = 0.5, 100, 0.001

# JAX multiplies float32 matrices in TF32 on a GPU, so PyTorch must be allowed to as well.
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = DEVICE == "cuda"
torch.backends.cudnn.benchmark = True


def plain_loop(
    model: torch.nn.Module, shape: tuple[int, ...], batch: int, compiled: bool = False
) -> Contender:
    """Samples in whole batches, and keeps the counts on the device."""
    x, model = torch.rand(1, *shape, device=DEVICE), model.to(DEVICE).eval()
    last = compiled and len(shape) == 3
    layout = torch.channels_last if last else torch.contiguous_format
    classes = model(x).shape[1]
    if compiled:
        model = torch.compile(model.to(memory_format=layout) if last else model, dynamic=False)

    @torch.inference_mode()
    def sample(batches: int) -> torch.Tensor:
        counts = torch.zeros(classes, dtype=torch.long, device=DEVICE)
        for _ in range(batches):
            noisy = torch.randn(batch, *shape, device=DEVICE).mul_(SIGMA).add_(x)
            votes = model(noisy.contiguous(memory_format=layout)).argmax(1)
            counts.index_add_(0, votes, torch.ones_like(votes))
        return counts

    def run(n: int) -> int:
        first, second = -(-SELECTION // batch), -(-n // batch)
        count = int(sample(second)[sample(first).argmax()])
        stats.norm.ppf(stats.beta.ppf(ALPHA, count, second * batch - count + 1))
        return (first + second) * batch

    return run


def art(model: torch.nn.Module, shape: tuple[int, ...], batch: int) -> Contender:
    """`PyTorchRandomizedSmoothing`, from the package adversarial-robustness-toolbox."""
    from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing

    x = np.random.default_rng(0).random((1, *shape), np.float32)
    classes = model.cpu().eval()(torch.from_numpy(x)).shape[1]
    smoothed = PyTorchRandomizedSmoothing(
        model,
        torch.nn.CrossEntropyLoss(),
        shape,
        classes,
        sample_size=SELECTION,
        scale=SIGMA,
        alpha=ALPHA,
    )

    def run(n: int) -> int:
        smoothed.certify(x, n=n, batch_size=batch)
        return n + SELECTION

    return run
