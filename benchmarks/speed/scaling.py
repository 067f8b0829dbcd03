"""Time, compile time and memory at ten times the work, and the time to read a long log."""

import argparse
import functools
import multiprocessing
import resource
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from flax import nnx

import smoothjax as sj
from benchmarks import timing

# (model, inputs, samples for each)
CASES = [("mlp", 1, 10**4), ("mlp", 1, 10**6), ("mlp", 10, 10**4), ("mlp", 100, 10**4)]
CASES += [("mlp", 10, 10**5), ("resnet50", 1, 100)]


def measure(name: str, inputs: int, samples: int) -> list[str]:
    if name == "mlp":
        model, shape = sj.models.MLP(784, 10, rngs=nnx.Rngs(0)), (784,)
    else:
        model, shape = sj.models.ResNet(50, 1000, rngs=nnx.Rngs(0)), (224, 224, 3)
    x = np.zeros((inputs, *shape), np.float32)
    call = functools.partial(
        sj.certify, jax.random.key(0), model, noise=sj.Gaussian(0.5), num_samples=samples
    )
    compiling = timing.seconds(lambda: call(x * np.nan))  # NaN is never sampled.
    running = np.median([timing.seconds(lambda: call(x)) for _ in range(3)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    buffers = jax.jit(call).lower(x).compile().memory_analysis().temp_size_in_bytes / 2**20
    figures = [f"{running:.2f}", f"{compiling:.1f}", f"{buffers:.1f}", f"{peak:.0f}"]
    return [name, f"{inputs:,}", f"{samples:,}", *figures]


def read_long_log(rows: int) -> float:
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"idx": np.arange(rows), "label": 1, "predict": 1})
    table = table.assign(radius=rng.random(rows), correct=1, time=rng.random(rows))
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(path := Path(folder) / "log", sep="\t", index=False, float_format="%.6f")
        return timing.seconds(lambda: sj.read_run(path).radius)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # A process for each case, so that each has its own peak and compiles from nothing.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(measure, CASES, chunksize=1)
    timing.print_hardware()
    header = ["Model", "Inputs", "Samples", "Seconds", "Compiling", "Buffers, MiB", "Process, MiB"]
    timing.print_table(header, rows)
    print(f"`read_run` on 1,000,000 rows: {read_long_log(10**6):.1f} s")


if __name__ == "__main__":
    main()
