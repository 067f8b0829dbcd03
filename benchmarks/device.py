"""Checks a device: the statistics, the samplers' tails, the NaN guards, memory and speed.

It needs no network and no data, and is smaller on a CPU. The exit status is 1 if a check of
soundness or memory fails. A speed that misses its target is only reported.
"""

import argparse
import functools
import itertools
import os
import resource
import sys
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import timing

KEY, NOISE = jax.random.key(0), sj.Gaussian(1.0)
ON_CPU = jax.default_backend() == "cpu"
mpmath.mp.dps = 40


class Check(NamedTuple):
    name: str
    found: str
    wanted: str
    passed: bool


def excess(z: float, count: int, total: int, alpha: float) -> float:
    """How far `z` is above the exact bound of Clopper and Pearson, by one step of Newton's."""
    p, q = mpmath.ncdf(z), mpmath.ncdf(-z)
    first = term = tail = mpmath.binomial(total, count) * p**count * q ** (total - count)
    for k in range(count, total):
        term *= p / q * (total - k) / (k + 1)
        tail += term
        if term < tail * 1e-15:
            break
    return float(mpmath.log(tail / alpha) * tail / (first * count / p * mpmath.npdf(z)))


def statistics() -> Iterator[Check]:
    totals = (100, 1000, 10**4, 10**5, 10**6, 10**8, 2**31 - 1)
    cases = [(n - miss, n) for n in totals for miss in (0, 1, 2, 7, 30, 999) if 4 * miss < n]
    cases += [(int(share * n), n) for n in totals[1:5] for share in np.linspace(0.62, 0.99, 12)]
    errors = []
    for alpha in (0.1, 1e-3, 1e-6, 1e-12):
        scores = np.asarray(sj.radius_from_counts(*np.array(cases).T, NOISE, alpha=alpha), float)
        errors += [excess(z, *case, alpha) for z, case in zip(scores, cases, strict=True) if z > 0]
    low, high = np.min(errors), np.max(errors)
    name = f"{len(errors)} radii less mpmath's, in sigmas"
    yield Check(name, f"{low:.1e} to {high:.1e}", "-1e-4 to 0", -1e-4 <= low <= high <= 0)


def tails() -> Iterator[Check]:
    """Chooses the random bits, down to the rarest, so that the true quantile of each is known."""
    ranks = np.unique(np.geomspace(1, 2**62 - 2**40, 300).astype(np.uint64) - np.uint64(1))
    bits = (ranks >> 31).astype(np.uint32), ((ranks & (2**31 - 1)) << 1).astype(np.uint32)
    beyond = [(int(rank) + mpmath.mpf(0.5)) / 2**62 for rank in ranks]
    families = {
        "Gaussian": (NOISE, lambda tail: mpmath.sqrt(2) * mpmath.erfinv(1 - tail), 9),
        "Laplace": (sj.Laplace(1.0), lambda tail: -mpmath.log(tail), 43),
    }
    for name, (noise, quantile, reach) in families.items():
        drawn = np.asarray(jax.jit(noise.draw)(bits), float)
        exact = np.array([float(quantile(tail)) for tail in beyond])
        error = np.max(np.abs(drawn - exact) / np.maximum(exact, 1))
        yield Check(f"{name} sampler, largest error", f"{error:.1e}", "under 2e-6", error < 2e-6)
        yield Check(f"{name} sampler, reach", f"{drawn.max():.2f}", f"{reach}", drawn.max() > reach)


def nan_guards() -> Iterator[Check]:
    def network(spoil=None):
        net = sj.models.ResNet(8, 10, rngs=nnx.Rngs(0))
        net.eval()
        if spoil is not None:
            spoil(net.stem)[...] *= np.nan if spoil is kernel else -1
        return net

    def kernel(layer):
        return layer.conv.kernel

    x, net = jnp.full((1, 32, 32, 3), 0.5), network()
    cases = {
        "A sound model": (net, x),
        "A NaN kernel": (network(kernel), x),
        "A negative variance": (network(lambda layer: layer.norm.var), x),
        "A root of negative pixels": (lambda x: net(jnp.sqrt(x)), x),
        "A NaN input": (net, x.at[0, 0, 0, 0].set(np.nan)),
    }
    for (name, (model, inputs)), wrap in itertools.product(cases.items(), ("plain", "in jit")):
        count = functools.partial(sj.sample_counts, KEY, model, noise=NOISE, num_samples=64)
        with warnings.catch_warnings(action="ignore"):
            votes = int((count if wrap == "plain" else jax.jit(count))(inputs).sum())
        wanted = 64 if name == "A sound model" else 0
        yield Check(f"{name}, {wrap}", f"{votes} votes", f"{wanted} votes", votes == wanted)


def memory() -> Iterator[Check]:
    """At the default batch size. A peak is that of the process so far, so small models go first."""
    models = [(20, 10, 32, 256)] if ON_CPU else [(110, 10, 32, 2**15), (50, 1000, 224, 2**11)]
    for depth, classes, side, samples in models:
        model, peaks = sj.models.ResNet(depth, classes, rngs=nnx.Rngs(0)), []
        for n in (samples, 8 * samples):
            sj.certify(KEY, model, jnp.zeros((1, side, side, 3)), NOISE, num_samples=n)
            peak, limit = _memory()
            peaks.append(peak)
        found = f"{peaks[0] / 2**30:.2f} GiB, and {peaks[1] / 2**30:.2f} at 8 times the samples"
        fits = peaks[1] <= min(1.1 * peaks[0], 0.8 * limit)
        yield Check(
            f"Peak memory, ResNet-{depth}", found, f"flat, within {limit / 2**30:.0f}", fits
        )


def _memory() -> tuple[int, int]:
    """The peak so far, and all there is, in bytes."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"], stats["bytes_limit"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return peak * (1 if sys.platform == "darwin" else 2**10), whole


def speeds() -> Iterator[Check]:
    from benchmarks.speed import certify as speed
    from benchmarks.speed import torch_rivals

    if (torch_rivals.DEVICE == "cuda") != speed.GPU:
        sys.exit("Only one of JAX and PyTorch sees a GPU, so the comparison would be unfair.")
    loop, forward = (1.25, 0.9) if ON_CPU else (2, 0.95)
    for name in ["resnet20"] if ON_CPU else ["resnet110", "resnet50"]:
        ratios = speed.measure(name, seconds=4, rounds=3, more=["compiled"])
        for rival, target in {speed.LOOP: loop, speed.COMPILED: 0, speed.FORWARD: forward}.items():
            found, wanted = ratios[rival], f"{target} or more" if target else "no target"
            yield Check(f"{name} against the {rival}", f"{found:.2f}", wanted, found >= target)


def main() -> None:
    parts = {part.__name__: part for part in (statistics, tails, nan_guards, memory, speeds)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    names, failed, start = parser.parse_args().parts, False, time.perf_counter()
    timing.print_hardware()
    for name in names:
        checks = list(parts[name]())
        bad = "missed" if name == "speeds" else "FAILED"
        rows = [[*check[:3], "ok" if check.passed else bad] for check in checks]
        timing.print_table(["Check", "Found", "Wanted", "Result"], rows)
        failed |= any(row[-1] == "FAILED" for row in rows)
    print(f"{time.perf_counter() - start:.0f} seconds in all.")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
