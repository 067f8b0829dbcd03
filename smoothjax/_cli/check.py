"""`smoothjax check`: tests of soundness, memory and speed that a user runs on their own device.

Each part is a function that yields the rows of one table. The oracle is mpmath, which computes on
the host with 40 digits, so it shares nothing with the device's arithmetic.
"""

import functools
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

from smoothjax._certification.certify import certify
from smoothjax._certification.predict import sample_counts
from smoothjax._certification.statistics import radius_from_counts
from smoothjax._display import format_table
from smoothjax._files.formats import versions
from smoothjax._noise.base import Noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._noise.laplace import Laplace
from smoothjax._validation import import_extra
from smoothjax.models import ResNet

NOISE = Gaussian(1.0)  # At this sigma, a radius equals its score.
_GIB = 2**30
_SELECTION_SAMPLES = 100
_TIMED_ROUNDS = 3


class Check(NamedTuple):
    """A row of a table. `passed` is None for a figure that is only reported."""

    name: str
    found: str
    wanted: str = ""
    passed: bool | None = None

    @property
    def verdict(self) -> str:
        if self.passed is None:
            return ""
        return "ok" if self.passed else "FAILED"


class _Workload(NamedTuple):
    """A network with an input, and enough samples to fill its default batch."""

    name: str
    model: nnx.Module
    inputs: jax.Array
    num_samples: int


def statistics() -> Iterator[Check]:
    """Radii must never be above the exact ones, and only a little below."""
    cases = _vote_counts()
    counts, totals = np.array(cases).T
    errors = []
    for alpha in (0.1, 1e-3, 1e-6, 1e-12):
        scores = np.asarray(radius_from_counts(counts, totals, NOISE, alpha=alpha), float)
        for score, (count, total) in zip(scores, cases, strict=True):
            if score > 0:
                errors.append(_excess(score, count, total, alpha))
    low = float(np.min(errors))
    high = float(np.max(errors))
    yield Check(
        f"{len(errors)} radii less mpmath's, in sigmas",
        f"{low:.1e} to {high:.1e}",
        "-1e-4 to 0",
        -1e-4 <= low <= high <= 0,
    )


def _vote_counts() -> list[tuple[int, int]]:
    """Pairs of votes and samples: nearly unanimous at every size, and divided at the usual ones."""
    cases = []
    for total in (100, 1000, 10**4, 10**5, 10**6, 10**8, 2**31 - 1):
        cases += [(total - misses, total) for misses in (0, 1, 2, 7, 30, 999) if 4 * misses < total]
    for total in (1000, 10**4, 10**5, 10**6):
        cases += [(int(share * total), total) for share in np.linspace(0.62, 0.99, 12)]
    return cases


def _excess(score: float, count: int, total: int, alpha: float) -> float:
    """How far a score is above the exact bound of Clopper and Pearson.

    At the exact bound, the chance of `count` votes or more is `alpha`. The score is so close to it
    that one step of Newton's method, on the logarithm of that chance, gives the distance.
    """
    mpmath = _mpmath()
    p = mpmath.ncdf(score)
    q = mpmath.ncdf(-score)
    first_term = mpmath.binomial(total, count) * p**count * q ** (total - count)
    term = first_term
    tail = first_term
    for votes in range(count, total):
        term *= p / q * (total - votes) / (votes + 1)
        tail += term
        if term < tail * 1e-15:
            break
    slope = first_term * count / p * mpmath.npdf(score)  # Of the tail, along the score.
    return float(mpmath.log(tail / alpha) * tail / slope)


def tails() -> Iterator[Check]:
    """Chooses the random bits, down to the rarest, so that the true quantile of each is known."""
    mpmath = _mpmath()
    # A sampler takes 31 bits from each of two words. Together they rank a draw among 2^62, from
    # the largest magnitude down.
    ranks = np.unique(np.geomspace(1, 2**62 - 2**40, 300).astype(np.uint64) - np.uint64(1))
    high_word = (ranks >> 31).astype(np.uint32)
    low_word = ((ranks & (2**31 - 1)) << 1).astype(np.uint32)
    chances_beyond = [(int(rank) + mpmath.mpf(0.5)) / 2**62 for rank in ranks]

    def compare(name: str, noise: Noise, quantile: Callable, reach: int) -> Iterator[Check]:
        drawn = np.asarray(jax.jit(noise.draw)((high_word, low_word)), float)
        exact = np.array([float(quantile(chance)) for chance in chances_beyond])
        error = np.max(np.abs(drawn - exact) / np.maximum(exact, 1))
        yield Check(f"{name} sampler, largest error", f"{error:.1e}", "under 2e-6", error < 2e-6)
        yield Check(f"{name} sampler, reach", f"{drawn.max():.2f}", f"{reach}", drawn.max() > reach)

    yield from compare("Gaussian", NOISE, lambda p: mpmath.sqrt(2) * mpmath.erfinv(1 - p), reach=9)
    yield from compare("Laplace", Laplace(1.0), lambda p: -mpmath.log(p), reach=43)


def nans() -> Iterator[Check]:
    """A device's own kernels may turn a NaN into 0, and a broken model must still get no vote."""
    image = jnp.full((1, 32, 32, 3), 0.5)
    sound = _resnet(8, 10)
    nan_kernel = _resnet(8, 10)
    nan_kernel.stem.conv.kernel[...] *= np.nan
    negative_variance = _resnet(8, 10)
    negative_variance.stem.norm.var[...] *= -1

    yield from _count_votes("A sound model", sound, image, wanted=64)
    yield from _count_votes("A NaN kernel", nan_kernel, image)
    yield from _count_votes("A negative variance", negative_variance, image)
    yield from _count_votes("A root of negative pixels", lambda x: sound(jnp.sqrt(x)), image)
    yield from _count_votes("A NaN input", sound, image.at[0, 0, 0, 0].set(np.nan))


def _count_votes(name: str, model: Any, inputs: jax.Array, wanted: int = 0) -> Iterator[Check]:
    """Of 64 samples. Inside a `jit`, other code is compiled, so both ways are tried."""
    count = functools.partial(sample_counts, jax.random.key(0), model, noise=NOISE, num_samples=64)
    ways: dict[str, Callable] = {"plain": count, "in jit": jax.jit(count)}
    for way, function in ways.items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*NaN")
            votes = int(function(inputs).sum())
        yield Check(f"{name}, {way}", f"{votes} votes", f"{wanted} votes", votes == wanted)


def memory() -> Iterator[Check]:
    """At the default batch size. A peak is that of the process so far, so small models go first."""
    if _memory_use() is None:
        yield Check("Peak memory", "not measured, since this system does not report it")
        return
    for work in _workloads():
        before = _memory_after(work, work.num_samples)
        after = _memory_after(work, 8 * work.num_samples)
        yield Check(
            f"{work.name}, peak memory",
            f"{before.peak / _GIB:.2f} GiB, and {after.peak / _GIB:.2f} at 8 times the samples",
            f"flat, within {after.limit / _GIB:.0f}",
            after.peak <= min(1.1 * before.peak, 0.8 * after.limit),
        )


class _MemoryUse(NamedTuple):
    """The peak so far, and all there is, in bytes."""

    peak: int
    limit: int


def _memory_after(work: _Workload, num_samples: int) -> _MemoryUse:
    certificate = certify(
        jax.random.key(0), work.model, work.inputs, NOISE, num_samples=num_samples
    )
    jax.block_until_ready(certificate)
    use = _memory_use()
    assert use is not None
    return use


def _memory_use() -> _MemoryUse | None:
    """That of an accelerator, or else of this process. None on Windows, which lacks `resource`."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return _MemoryUse(stats["peak_bytes_in_use"], stats["bytes_limit"])
    try:
        import resource
    except ImportError:
        return None
    unit = 1 if sys.platform == "darwin" else 2**10  # macOS counts bytes, and Linux KiB.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return _MemoryUse(peak, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def speed() -> Iterator[Check]:
    """The whole call of `certify` against the network alone."""
    for work in _workloads():
        yield _compare_speed(work)


def _compare_speed(work: _Workload) -> Check:
    total = 8 * work.num_samples
    rows = 32 if _on_cpu() else work.num_samples // 8
    batch = jnp.repeat(work.inputs, rows, axis=0)
    forward = jax.jit(lambda model, batch: model(batch))

    def network_alone() -> object:
        return [forward(work.model, batch) for _ in range(total // rows)]

    def whole_call() -> object:
        return certify(
            jax.random.key(0),
            work.model,
            work.inputs,
            NOISE,
            num_samples=total - _SELECTION_SAMPLES,
            num_selection_samples=_SELECTION_SAMPLES,
        )

    # They take turns, so that other work on the machine slows both. The first round compiles.
    rounds = [(_seconds(network_alone), _seconds(whole_call)) for _ in range(1 + _TIMED_ROUNDS)]
    alone, whole = np.array(rounds[1:]).T
    return Check(
        f"{work.name}, speed and its share of the network's",
        f"{total / np.median(whole):,.0f} samples a second, {np.median(alone / whole):.2f}",
    )


def _workloads() -> Iterator[_Workload]:
    small_image = jnp.zeros((1, 32, 32, 3))
    if _on_cpu():
        yield _Workload("ResNet-20", _resnet(20, 10), small_image, 256)
    else:
        yield _Workload("ResNet-110", _resnet(110, 10), small_image, 2**15)
        yield _Workload("ResNet-50", _resnet(50, 1000), jnp.zeros((1, 224, 224, 3)), 2**11)


def _resnet(depth: int, num_classes: int) -> Any:
    model = ResNet(depth, num_classes, rngs=nnx.Rngs(0))
    model.eval()
    return model


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _mpmath() -> Any:
    mpmath = import_extra("mpmath", "examples")
    mpmath.mp.dps = 40
    return mpmath


_PARTS = {part.__name__: part for part in (statistics, tails, nans, memory, speed)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
def check_command(parts: tuple[str, ...]) -> None:
    """Check that this device computes sound certificates, and how fast. By default, all PARTS."""
    releases = ", ".join(f"{name} {version}" for name, version in versions().items())
    click.echo(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {releases}")
    all_checks = []
    for name in parts or _PARTS:
        start = time.perf_counter()
        checks = list(_PARTS[name]())
        header = [f"{name} ({time.perf_counter() - start:.0f} s)", "Found", "Wanted", "Result"]
        rows = [[check.name, check.found, check.wanted, check.verdict] for check in checks]
        click.echo("\n" + format_table(header, rows, "github"))
        all_checks += checks
    if any(check.verdict == "FAILED" for check in all_checks):
        raise ValueError("A check failed, so do not trust this device. Please send us the tables.")
