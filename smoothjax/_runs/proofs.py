"""What the counts in a log prove.

Every radius in a log comes from here, through the same compiled code. The last bit of a bound
depends on the shapes that it is compiled for. Fixed shapes make split, extended and reanalyzed runs
equal fresh ones in every digit.

A look is a number of samples at which a run may stop. A run without `stop` has one, at the end.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.patch import largest_patch
from smoothjax._certification.statistics import ceiling, score_from_counts
from smoothjax._certification.stopping import looks_up_to
from smoothjax._certification.top_k import top_k_score
from smoothjax._display import format_radius
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise

if TYPE_CHECKING:
    from smoothjax._runs.run import Run

DIGITS = 6  # The significant digits of a radius in a log.
NO_CLASS = -1  # Stands for the votes of rows with a NaN.
PATCH = "patch"
_BLOCK = 128  # Rows in one call.


def task_of(noise: Noise, settings: Mapping[str, Any]) -> str | None:
    """What a run certifies: `"patch"`, a task like `"top-3"`, or None for the usual certificate."""
    if isinstance(noise, Bands):
        return PATCH
    return f"top-{settings['top_k']}" if settings.get("top_k") else None


def proved(run: "Run", counts: np.ndarray, slack: float = 0.0) -> "Run":
    """The run with the predictions and radii that its votes prove, rounded down.

    Args:
        counts: The votes, the rival's votes and the samples of a look, as `[3, rows]`. Top-k and
            patches have one look, and need the votes of every class instead.
        slack: Is added to the score.
    """
    noise, settings = jax.device_get(run.noise), run.settings
    if isinstance(noise, Bands):
        prediction, size = _patches(run, noise.band)
        return dataclasses.replace(run, prediction=prediction, radius=size.astype(float))
    if settings.get("top_k"):
        chosen, radii = run.label, _top_k(run.label, run._votes, noise, settings, slack)
    else:
        chosen = run.prediction if run.candidate is None else run.candidate
        radii = _top_class(counts, noise, settings, slack)
    radii = np.array([format_radius(r, DIGITS) for r in np.where(radii > 0, radii, 0)], float)
    return dataclasses.replace(run, prediction=np.where(radii > 0, chosen, ABSTAIN), radius=radii)


def run_ceiling(noise: Noise, settings: Mapping[str, Any]) -> float:
    """The radius of unanimous votes."""
    samples = settings["num_samples"]
    if isinstance(noise, Bands):
        return float(max(samples // 2 - noise.band + 1, 0))
    if settings.get("top_k"):
        most = _top_k(np.zeros(1, int), [{0: samples}], jax.device_get(noise), settings, 0.0)[0]
        return float(format_radius(most, DIGITS))
    return ceiling(samples, noise, settings["alpha"])


def _top_class(
    counts: np.ndarray, noise: Noise, settings: Mapping[str, Any], slack: float
) -> np.ndarray:
    """The radius is 0 for counts that cannot occur."""
    looks, shares = looks_up_to(settings["num_samples"], settings["stop"] is not None)
    top, rival, samples = counts
    possible = np.isin(samples, looks) & (counts >= 0).all(0) & (top + rival <= samples)
    levels = settings["alpha"] * np.array(shares, np.float32)
    levels = levels.take(np.searchsorted(looks, samples), mode="clip")
    counts, runner_up = counts.astype(np.int32), settings["bound"] == "runner_up"
    radii = _in_blocks(
        lambda rows: _radius(counts[:, rows], levels[rows], noise, slack, runner_up), len(top)
    )
    return np.where(possible, radii, 0)


def _top_k(
    labels: np.ndarray, votes: Any, noise: Noise, settings: Mapping[str, Any], slack: float
) -> np.ndarray:
    k, samples = settings["top_k"], np.int32(settings["num_samples"])
    level = settings["alpha"] / (k + 1)

    def split(label: int, tally: dict[int, int]) -> list[int]:
        rivals = sorted((count for c, count in tally.items() if c != label), reverse=True)
        return [tally.get(label, 0), *rivals, *[0] * k][: k + 1]

    def radii(rows: np.ndarray) -> jax.Array:
        counts = np.array([split(labels[row], votes[row]) for row in rows], np.int32)
        score = top_k_score(counts[:, 0], counts[:, 1:], samples, level)
        return noise.radius(score + slack * (score > 0))

    return _in_blocks(radii, len(labels))


def _patches(run: "Run", band: int) -> tuple[np.ndarray, np.ndarray]:
    """The predictions and the patch sizes.

    Only the order of the classes matters, so a class without votes needs no column, except class 0.
    """
    assert run._votes is not None
    classes = np.full((len(run), run.settings["num_samples"] + 2), ABSTAIN)
    counts = np.zeros(classes.shape, np.int32)
    for row, tally in enumerate(run._votes):
        named = sorted({0, *tally} - {NO_CLASS})[: classes.shape[1] - 1]
        classes[row, : len(named)] = named
        counts[row, : len(named)] = [tally.get(c, 0) for c in named]
        counts[row, -1] = tally.get(NO_CLASS, 0)
    found = _in_blocks(lambda rows: np.stack(largest_patch(counts[rows], band), 1), len(run), 2)
    column, size = found.astype(int).T
    return classes[np.arange(len(run)), column], size


def _in_blocks(function: Callable[[np.ndarray], Any], size: int, *shape: int) -> np.ndarray:
    results = np.zeros((size, *shape))
    with jax.set_mesh(None), jax.default_device(_host()):
        for first in range(0, size, _BLOCK):
            rows = np.minimum(np.arange(first, first + _BLOCK), size - 1)
            results[rows] = function(rows)
    return results


def _host() -> jax.Device:
    """A CPU if there is one. On an accelerator, the call would wait behind the sampling."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out.
        return jax.local_devices()[0]


@functools.partial(jax.jit, static_argnums=4)
def _radius(
    counts: jax.Array, levels: jax.Array, noise: Noise, slack: float, runner_up: bool
) -> jax.Array:
    top, rival, samples = counts
    z = score_from_counts(top, samples, rival if runner_up else None, noise, levels) + slack
    return jnp.where(z > 0, noise.radius(jnp.maximum(z, 0).astype(jnp.float32)), 0)
