"""Images per second in a step of `fit`, against the same step in PyTorch.

Both take the cross-entropy of one noisy copy, and update with AdamW. PyTorch has its channels last,
and runs under autocast to bfloat16, which is what `fit` multiplies in where the CPU has it.
"""

import argparse
import time

import jax
import numpy as np
import torch
from flax import nnx

import smoothjax as sj
from benchmarks import timing, torch_models

SIGMA = 0.25
STEPS = 8  # Of an epoch. The first is not timed, since the epoch's start lies in it.


def torch_rate(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: np.ndarray
) -> float:
    labels = torch.arange(len(batch)) % 10
    images = torch.from_numpy(batch).permute(0, 3, 1, 2)
    times = []
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16):
            logits = module(images + SIGMA * torch.randn_like(images))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), labels).backward()
        optimizer.step()
        times.append(time.perf_counter())
    return len(batch) / np.median(np.diff(times))


def compare(
    model: nnx.Module, module: torch.nn.Module, shape: tuple[int, ...], rounds: int
) -> list[str]:
    """PyTorch takes its turn after each of our epochs."""
    batch = np.random.default_rng(0).random(shape, np.float32)
    module = module.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3, fused=True)
    times: list[float] = []
    rates = []

    def take_turns(*_: object) -> None:
        ours = len(batch) / np.median(np.diff(times))
        rates.append((ours, torch_rate(module, optimizer, batch)))
        times.clear()

    inputs = np.concatenate([batch] * STEPS)
    sj.fit(
        jax.random.key(0),
        model,
        inputs,
        np.arange(len(inputs)) % 10,
        sj.Gaussian(SIGMA),
        epochs=rounds + 1,
        batch_size=len(batch),
        loss=sj.gaussian_loss,
        num_samples=1,
        on_step=lambda _: times.append(time.perf_counter()),
        on_epoch=take_turns,
        progress=False,
    )
    ours, theirs = np.array(rates[1:]).T
    return [f"{np.median(ours):,.0f}", f"{np.median(theirs):,.0f}", timing.spread(ours / theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rngs = nnx.Rngs(0)
    deepnet = sj.models.DeepNet((32, 32, 3), 10, rngs=rngs)
    cases = {
        "DeepNet": (deepnet, torch_models.deepnet(dict(deepnet.settings)), (256, 32, 32, 3)),
        "ResNet-20": (
            sj.models.ResNet(20, 10, rngs=rngs),
            torch_models.resnet(20, 10),
            (128, 32, 32, 3),
        ),
        "ResNet-18": (
            sj.models.ResNet(18, 10, rngs=rngs),
            torch_models.resnet(18, 10),
            (16, 224, 224, 3),
        ),
        "LeNet": (
            sj.models.LeNet((28, 28, 1), 10, rngs=rngs),
            torch_models.lenet(),
            (512, 28, 28, 1),
        ),
    }
    timing.print_hardware()
    rows = [[name, *compare(*case, rounds)] for name, case in cases.items()]
    timing.print_table(["Network", "smoothjax", "PyTorch", "Ratio"], rows)


if __name__ == "__main__":
    main()
