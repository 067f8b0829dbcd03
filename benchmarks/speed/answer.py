"""The time to the table of a whole test set, beside a compiled PyTorch loop.

The loop would take hours or days for 10,000 images at n = 100,000. So its rate is measured on one
image, before and after each estimate. Our times are whole calls, with their compilation.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

import smoothjax as sj
from benchmarks import timing, torch_models
from benchmarks.speed import torch_rivals

KEY = jax.random.key(0)
NOISE = sj.Gaussian(0.5)
FULL_SAMPLES = 100_100  # For each image, with its selection samples.
PEER_SECONDS = 3


class Case(NamedTuple):
    """Our models of one data set, and the twin in PyTorch of the first, in a given type."""

    models: dict[str, Any]
    twin: Callable[[torch.dtype], torch.nn.Module]
    test: sj.datasets.Split


def fashion_mnist(options: argparse.Namespace) -> Case:
    model = sj.models.pretrained("fashion-mnist-0.5", dtype=options.dtype).model
    return Case(
        {"Fashion-MNIST, one network": model},
        lambda dtype: torch_models.BandNet(dict(model.settings), dtype),
        sj.datasets.fashion_mnist(folder=options.data_dir).test,
    )


def cifar10(options: argparse.Namespace) -> Case:
    cascade = sj.models.pretrained("cifar10-0.5", dtype=options.dtype).model
    # With an infinite margin, every row goes through both networks, as it does in the twin.
    ensemble = sj.Cascade(cascade.models, [np.inf], average=True)
    settings = [dict(model.settings) for model in cascade.models]
    return Case(
        {"CIFAR-10, two networks on every row": ensemble, "CIFAR-10, as a cascade": cascade},
        lambda dtype: torch_models.Ensemble(settings, dtype),
        sj.datasets.cifar10(folder=options.cifar10_dir).test,
    )


def best_peer(case: Case) -> Callable[[], float]:
    """A function that measures the compiled loop's rate, in the type and batch that suit it."""
    height, width, channels = case.test.inputs.shape[1:]
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        for batch in (256, 1024):
            loop = torch_rivals.plain_loop(
                case.twin(dtype), (channels, height, width), batch, compiled=True
            )
            rough_rate = max(timing.rate(loop, 2048) for _ in range(3))
            found.append((timing.rate(loop, int(rough_rate)), f"{dtype}, batches of {batch}", loop))
    rate, name, loop = max(found, key=lambda each: each[0])
    print(f"PyTorch is fastest with {name}.", flush=True)
    return lambda: timing.rate(loop, int(PEER_SECONDS * rate))


def measure(name: str, model: Any, case: Case, peer: Callable[[], float], budget: int) -> list[str]:
    rate_before = peer()
    start = time.perf_counter()
    found = sj.estimate(KEY, model, *case.test, NOISE, budget=budget, progress=False)
    table = sj.report({name: found})
    seconds = time.perf_counter() - start
    peer_seconds = len(found) * FULL_SAMPLES / np.mean([rate_before, peer()])
    print(table, flush=True)
    sooner = peer_seconds / seconds
    fewer = FULL_SAMPLES / found.num_samples.mean()
    figures = [f"{seconds:.0f}", f"{peer_seconds / 3600:.1f}", f"{sooner:.0f}", f"{fewer:.0f}"]
    return [
        name,
        "{:.3f} ± {:.3f}".format(*found.average_radius()),
        *figures,
        f"{sooner / fewer:.2f}",
    ]


def main() -> None:
    cases = {"fashion-mnist": fashion_mnist, "cifar10": cifar10}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST; by default it is fetched")
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    parser.add_argument("--dtype", help="of our networks, such as bfloat16")
    parser.add_argument("--budget", type=int, default=1000)
    options = parser.parse_args()
    torch._dynamo.config.recompile_limit = 32  # Each type and batch size is compiled once.
    rows = []
    for data in options.data:
        case = cases[data](options)
        peer = best_peer(case)
        for name, model in case.models.items():
            rows.append(measure(name, model, case, peer, options.budget))
    timing.print_hardware()
    header = [
        "Model",
        "ACR",
        "Seconds",
        "Hours in PyTorch",
        "Sooner",
        "Fewer samples",
        "Each sample",
    ]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
