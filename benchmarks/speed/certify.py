"""Samples per second of `certify`, beside PyTorch and beside the bare forward pass.

It needs no network and no data: speed does not depend on the weights. `--extras` needs the
packages adversarial-robustness-toolbox and statsmodels.
"""

import argparse
import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import timing, torch_models
from benchmarks.speed import torch_rivals
from benchmarks.timing import Contender
from smoothjax import models
from smoothjax._certification.certify import certification
from smoothjax._planning.asking import make_batch
from smoothjax._planning.steps import make_job

GPU = jax.default_backend() == "gpu"
KEY, NOISE = jax.random.key(1), sj.Gaussian(0.5)
LOOP, COMPILED, FORWARD = "PyTorch loop", "PyTorch loop, compiled", "JAX forward pass"


class Case(NamedTuple):
    ours: Callable[..., nnx.Module]
    theirs: Callable[[], Any]
    shape: tuple[int, ...]
    batch_sizes: tuple[int, ...]


def resnet(depth: int, classes: int, side: int, batch_sizes: tuple[int, ...]) -> Case:
    ours, theirs = (
        functools.partial(f, depth, classes) for f in (models.ResNet, torch_models.resnet)
    )
    return Case(ours, theirs, (side, side, 3), batch_sizes)


CASES = {
    "mlp": Case(
        functools.partial(models.MLP, 784, 10),
        torch_models.mlp,
        (784,),
        (8192, 32768) if GPU else (128, 512, 2048),
    ),
    "lenet": Case(
        functools.partial(models.LeNet, (28, 28, 1), 10),
        torch_models.lenet,
        (28, 28, 1),
        (4096, 16384) if GPU else (64, 128, 256, 512),
    ),
    "resnet20": resnet(20, 10, 32, (1024, 8192) if GPU else (8, 16, 32, 64)),
    "resnet110": resnet(110, 10, 32, (1024, 8192) if GPU else (8, 16, 32)),
    "resnet50": resnet(50, 1000, 224, (128, 512) if GPU else (2, 4, 8)),
}


def certify(
    model: Any, shape: tuple[int, ...], inputs: int = 1, noise: Any = None, **options: Any
) -> Contender:
    """The whole call, with its checks, its tracing and its statistics."""
    x = jnp.round(jax.random.uniform(jax.random.key(0), (inputs, *shape)) * 255) / 255
    noise = noise or NOISE

    def run(n: int) -> int:
        each = n if inputs == 1 else max(n // inputs, 1000)
        cert = sj.certify(KEY, model, x, noise, num_samples=max(each, 10), **options)
        return int(cert.num_samples.sum()) + 100 * inputs

    return run


def dataset(model: nnx.Module, shape: tuple[int, ...], stop: Any) -> Contender:
    """`certify_dataset` at n = 1,000, with its fingerprints and a log. Only used samples count.

    Its runs are three times as long as the others, since it traces and digests the model first.
    """
    x = np.random.default_rng(0).random((64, *shape), np.float32)

    def certified(size: int) -> int:
        inputs, labels = np.resize(x, (size, *shape)), np.zeros(size, int)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            run = sj.certify_dataset(
                KEY,
                model,
                inputs,
                labels,
                NOISE,
                path=f"{folder}/log",
                num_samples=1000,
                stop=stop,
                progress=False,
            )
        return int(run.num_samples.sum()) + 100 * size

    each = certified(4) / 4
    return lambda n: certified(max(round(3 * n / each), 1))


def forward(model: nnx.Module, shape: tuple[int, ...], batch: int) -> Contender:
    """The model on one batch that is already on the device: no noise, no counting.

    It is compiled with the options and the convolutions that `certify` chooses for it.
    """
    x = jax.random.uniform(jax.random.key(0), (batch, *shape))
    question = certification(NOISE, 10**6, 100, 0.001, "one_vs_rest", None)
    inputs = make_batch(KEY, x[:1], None, NOISE, False)
    job = make_job(question, model, inputs, NOISE, batch_size=batch, share_noise=False, mesh=None)
    weights, structure = jax.tree.flatten(jax.device_put(job.voter.programs[0]))
    call = jax.jit(
        lambda weights, x: job.compilation.run(jax.tree.unflatten(structure, weights), x),
        compiler_options=dict(job.compilation.options),
    )

    def run(n: int) -> int:
        calls = -(-n // batch)
        for _ in range(calls):
            logits = call(weights, x)
        logits.block_until_ready()
        return calls * batch

    return run


def measure(name: str, seconds: float, rounds: int, more: Collection[str] = ()) -> dict[str, float]:
    """Prints a table. Returns how many times as fast as each contender `certify` is.

    `more` may name "compiled", "dataset" and "extras".
    """
    case = CASES[name]
    model, shape = case.ours(rngs=nnx.Rngs(0)), case.shape
    torch_shape = (shape[-1], *shape[:-1])
    default, warm_up = certify(model, shape), 2 * max(case.batch_sizes)
    if GPU:  # Enough for the default batch, so that longer runs reuse the compiled code.
        warm_up = 2**15 if shape[0] <= 32 else 2**11
    first, second = (timing.seconds(lambda: default(warm_up)) for _ in range(2))
    n = max(int(timing.rate(default, 4 * warm_up) * seconds), warm_up)
    n = max(int(timing.rate(default, n) * seconds), warm_up)

    tunable = {
        LOOP: functools.partial(torch_rivals.plain_loop, case.theirs(), torch_shape),
        FORWARD: functools.partial(forward, model, shape),
    }
    if "extras" in more:
        tunable["certify, best batch"] = lambda size: certify(model, shape, batch_size=size)
    contenders, best = {"certify, defaults": default}, {}
    for label, make in tunable.items():
        make = functools.cache(make)
        best[label] = timing.fastest(make, case.batch_sizes, max(n // 12, warm_up))
        contenders[label] = make(best[label])
    if "compiled" in more:
        contenders[COMPILED] = torch_rivals.plain_loop(case.theirs(), torch_shape, best[LOOP], True)
    if "dataset" in more and name == "mlp":
        contenders["certify, share_noise, 100 inputs"] = certify(
            model, shape, 100, share_noise=True
        )
    elif "dataset" in more:
        stop = sj.StopAtRadii([0.25, 0.5, 0.75])
        contenders["certify_dataset"] = dataset(model, shape, None)
        contenders["certify_dataset, stopping"] = dataset(model, shape, stop)
    if "extras" in more:
        half = case.ours(dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        art = torch_rivals.art(case.theirs(), torch_shape, best[LOOP])
        contenders |= {
            "certify, bfloat16 model": certify(half, shape),
            "certify, QuantizedGaussian": certify(model, shape, noise=sj.QuantizedGaussian(0.5)),
            "ART": lambda n: art(max(n // 8, best[LOOP])),  # Shorter, since it can be far slower.
        }
    for run in contenders.values():
        run(warm_up)

    rates = timing.interleave(contenders, n, rounds)
    ours = rates["certify, defaults"]
    print(f"{name}: {n:,} samples a run, {rounds} rounds, {first - second:.1f} s to compile\n")
    timing.print_table(
        [
            "Contender",
            "Batch",
            "Samples per second",
            "Defaults are faster by",
            "Of the forward pass",
        ],
        [
            [
                *(label, best.get(label, ""), f"{np.median(speed):,.0f}"),
                *(timing.spread(ours / speed), timing.spread(speed / rates[FORWARD])),
            ]
            for label, speed in rates.items()
        ],
    )
    return {label: float(np.median(ours / speed)) for label, speed in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["resnet110", "resnet50"] if GPU else ["mlp", "lenet", "resnet20"]
    parser.add_argument("--models", nargs="+", choices=CASES, default=default)
    parser.add_argument("--seconds", type=float, default=4, help="length of one timed run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--extras",
        action="store_true",
        help="also other batch sizes, bfloat16, QuantizedGaussian, ART",
    )
    options = parser.parse_args()
    if (torch_rivals.DEVICE == "cuda") != GPU:
        parser.error("only one of JAX and PyTorch sees a GPU, so the comparison would be unfair")
    timing.print_hardware()
    for name in options.models:
        more = ["compiled", "dataset", *["extras"] * options.extras]
        measure(name, options.seconds, options.rounds, more)
