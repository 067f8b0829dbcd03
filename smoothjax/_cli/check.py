"""`smoothjax check`."""

import dataclasses
import functools
import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from smoothjax._backend import tuning
from smoothjax._certification.certify import certify
from smoothjax._certification.predict import sample_counts
from smoothjax._certification.statistics import radius_from_counts
from smoothjax._display import format_table
from smoothjax._files.formats import versions
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.laplace import Laplace
from smoothjax._validation import import_extra
from smoothjax.models import ResNet

NOISE = Gaussian(1.0)


class Check(NamedTuple):
    name: str
    found: str
    wanted: str
    passed: bool


def _excess(z: float, count: int, total: int, alpha: float) -> float:
    """How far `z` is above the exact bound of Clopper and Pearson, by one step of Newton's."""
    mpmath = _mpmath()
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
        counts, sizes = np.array(cases).T
        scores = np.asarray(radius_from_counts(counts, sizes, NOISE, alpha=alpha), float)
        errors += [_excess(z, *case, alpha) for z, case in zip(scores, cases, strict=True) if z > 0]
    low, high = float(np.min(errors)), float(np.max(errors))
    name = f"{len(errors)} radii less mpmath's, in sigmas"
    yield Check(name, f"{low:.1e} to {high:.1e}", "-1e-4 to 0", -1e-4 <= low <= high <= 0)


def tails() -> Iterator[Check]:
    """Chooses the random bits, down to the rarest, so that the true quantile of each is known."""
    mpmath = _mpmath()
    ranks = np.unique(np.geomspace(1, 2**62 - 2**40, 300).astype(np.uint64) - np.uint64(1))
    bits = (ranks >> 31).astype(np.uint32), ((ranks & (2**31 - 1)) << 1).astype(np.uint32)
    beyond = [(int(rank) + mpmath.mpf(0.5)) / 2**62 for rank in ranks]
    families = {
        "Gaussian": (NOISE, lambda tail: mpmath.sqrt(2) * mpmath.erfinv(1 - tail), 9),
        "Laplace": (Laplace(1.0), lambda tail: -mpmath.log(tail), 43),
    }
    for name, (noise, quantile, reach) in families.items():
        drawn = np.asarray(jax.jit(noise.draw)(bits), float)
        exact = np.array([float(quantile(tail)) for tail in beyond])
        error = np.max(np.abs(drawn - exact) / np.maximum(exact, 1))
        yield Check(f"{name} sampler, largest error", f"{error:.1e}", "under 2e-6", error < 2e-6)
        yield Check(f"{name} sampler, reach", f"{drawn.max():.2f}", f"{reach}", drawn.max() > reach)


def nans() -> Iterator[Check]:
    def network(spoil: Any = None) -> ResNet:
        net = ResNet(8, 10, rngs=nnx.Rngs(0))
        net.eval()
        if spoil is not None:
            spoil(net.stem)[...] *= np.nan if spoil is kernel else -1
        return net

    def kernel(layer: Any) -> Any:
        return layer.conv.kernel

    x, net = jnp.full((1, 32, 32, 3), 0.5), network()
    cases: dict[str, tuple[Any, jax.Array]] = {
        "A sound model": (net, x),
        "A NaN kernel": (network(kernel), x),
        "A negative variance": (network(lambda layer: layer.norm.var), x),
        "A root of negative pixels": (lambda x: net(jnp.sqrt(x)), x),
        "A NaN input": (net, x.at[0, 0, 0, 0].set(np.nan)),
    }
    for (name, (model, inputs)), wrap in itertools.product(cases.items(), ("plain", "in jit")):
        key = jax.random.key(0)
        count: Any = functools.partial(sample_counts, key, model, noise=NOISE, num_samples=64)
        with warnings.catch_warnings(action="ignore"):
            votes = int((count if wrap == "plain" else jax.jit(count))(inputs).sum())
        wanted = 64 if name == "A sound model" else 0
        yield Check(f"{name}, {wrap}", f"{votes} votes", f"{wanted} votes", votes == wanted)


def memory() -> Iterator[Check]:
    """At the default batch size. A peak is that of the process so far, so small models go first."""
    for name, model, x, samples in _networks():
        peaks = []
        for n in (samples, 8 * samples):
            certify(jax.random.key(0), model, x, NOISE, num_samples=n)
            peak, limit = _memory()
            peaks.append(peak)
        found = f"{peaks[0] / 2**30:.2f} GiB, and {peaks[1] / 2**30:.2f} at 8 times the samples"
        fits = peaks[1] <= min(1.1 * peaks[0], 0.8 * limit)
        yield Check(f"{name}, peak memory", found, f"flat, within {limit / 2**30:.0f}", fits)


def _memory() -> tuple[int, int]:
    """The peak so far, and all there is, in bytes."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"], stats["bytes_limit"]
    import resource  # Windows has none.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return peak * (1 if sys.platform == "darwin" else 2**10), whole


def speed() -> Iterator[Check]:
    """The whole call of `certify` against the network alone, in turns."""
    for name, model, x, samples in _networks():
        rows, call = 32 if _on_cpu() else samples // 8, jax.jit(lambda model, x: model(x))
        batch, n, key = jnp.repeat(x, rows, axis=0), 8 * samples, jax.random.key(0)
        whole = functools.partial(certify, key, model, x, NOISE, num_samples=n - 100)
        contenders = {"": whole} | ({} if _on_cpu() else {" folded": lambda f=whole: _folded(f)})
        alone = functools.partial(_repeated, functools.partial(call, model, batch), n // rows)
        rounds = [[_seconds(f) for f in (alone, *contenders.values())] for _ in range(4)]
        bare, *times = np.array(rounds)[1:].T
        for how, ours in zip(contenders, times, strict=True):
            found = f"{n / np.median(ours):,.0f} samples a second, {np.median(bare / ours):.2f}"
            yield Check(f"{name}{how}, speed and its share of the network's", found, "any", True)


def _folded(function: Callable[[], Any]) -> Any:
    usual = tuning.ACCELERATOR
    tuning.ACCELERATOR = dataclasses.replace(usual, folds=True)
    try:
        return function()
    finally:
        tuning.ACCELERATOR = usual


def _networks() -> Iterator[tuple[str, nnx.Module, jax.Array, int]]:
    """Each with an input, and enough samples to fill its default batch."""
    sizes = [(20, 10, 32, 256)] if _on_cpu() else [(110, 10, 32, 2**15), (50, 1000, 224, 2**11)]
    for depth, classes, side, samples in sizes:
        (model := ResNet(depth, classes, rngs=nnx.Rngs(0))).eval()
        yield f"ResNet-{depth}", model, jnp.zeros((1, side, side, 3)), samples


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _repeated(function: Callable[[], jax.Array], times: int) -> list[jax.Array]:
    return [function() for _ in range(times)]


def _seconds(function: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _mpmath() -> Any:
    (mpmath := import_extra("mpmath", "examples")).mp.dps = 40
    return mpmath


_PARTS = {part.__name__: part for part in (statistics, tails, nans, memory, speed)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
def check_command(parts: tuple[str, ...]) -> None:
    """Check that this device computes sound certificates, and how fast. By default, all PARTS."""
    releases = ", ".join(f"{name} {version}" for name, version in versions().items())
    click.echo(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {releases}")
    passed = True
    for name in parts or _PARTS:
        start, checks = time.perf_counter(), list(_PARTS[name]())
        rows = [[*check[:3], "ok" if check.passed else "FAILED"] for check in checks]
        header = [f"{name} ({time.perf_counter() - start:.0f} s)", "Found", "Wanted", "Result"]
        click.echo("\n" + format_table(header, rows, "github"))
        passed &= all(check.passed for check in checks)
    if not passed:
        raise ValueError("A check failed, so do not trust this device. Please send us the tables.")
