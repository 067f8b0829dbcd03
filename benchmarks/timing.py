"""Timing on a noisy machine: contenders take turns, and are compared round by round."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

# Runs about n samples, waits for the result, and returns how many it ran.
Contender = Callable[[int], int]


def seconds(function: Callable[[], Any]) -> float:
    """The wall time of one call, with its JAX results ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def rate(contender: Contender, n: int) -> float:
    """Samples per second."""
    start = time.perf_counter()
    return contender(n) / (time.perf_counter() - start)


def interleave(contenders: Mapping[Any, Contender], n: int, rounds: int) -> dict[Any, np.ndarray]:
    """Each contender's rate in each round. They must be warm already."""
    table = np.array([[rate(run, n) for run in contenders.values()] for _ in range(rounds)])
    return dict(zip(contenders, table.T, strict=True))


def fastest(make: Callable[[int], Contender], sizes: Sequence[int], n: int) -> int:
    """The batch size at which a contender does best."""
    contenders = {size: make(size) for size in sizes}
    for size, run in contenders.items():
        run(size)
    rates = interleave(contenders, n, rounds=3)
    return max(sizes, key=lambda size: np.median(rates[size]))


def spread(values: np.ndarray, style: str = ".2f") -> str:
    """The median, and the range."""
    return f"{np.median(values):{style}} ({values.min():{style}} to {values.max():{style}})"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Prints Markdown."""
    cells = [[str(cell) for cell in row] for row in rows]
    print(tabulate(cells, header, "github", disable_numparse=True), end="\n\n", flush=True)


def print_hardware() -> None:
    """Says where the figures come from."""
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
