"""What the counts in a log prove.

Every radius in a log comes from here, through the same compiled code. The last bit of a bound
depends on the shapes that it is compiled for, so only thus can split, extended and reanalyzed runs
equal fresh ones in every digit.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._certification.statistics import score_from_counts
from smoothjax._certification.stopping import looks_up_to
from smoothjax._display import format_radius
from smoothjax._noise.base import Noise

DIGITS = 6  # Of a radius in a log.
_BLOCK = 128  # Rows in one call.


def proven_radius(
    counts: np.ndarray, noise: Noise, settings: Mapping[str, Any], slack: float = 0.0
) -> np.ndarray:
    """The radius that each look certifies, rounded down. It is 0 for counts that cannot occur.

    Args:
        counts: The votes, the rival's votes and the samples, as `[3, looks]`.
        slack: Is added to the score.
    """
    looks, shares = looks_up_to(settings["num_samples"], settings["stop"] is not None)
    top, rival, samples = counts
    possible = np.isin(samples, looks) & (counts >= 0).all(0) & (top + rival <= samples)
    levels = settings["alpha"] * np.array(shares, np.float32)
    levels = levels.take(np.searchsorted(looks, samples), mode="clip")
    counts, runner_up = counts.astype(np.int32), settings["bound"] == "runner_up"
    radii = np.zeros(len(top))
    noise = jax.device_get(noise)
    with jax.set_mesh(None), jax.default_device(_host()):
        for first in range(0, len(top), _BLOCK):
            rows = np.minimum(np.arange(first, first + _BLOCK), len(top) - 1)
            radii[rows] = _radius(counts[:, rows], levels[rows], noise, slack, runner_up)
    radii = np.where(possible & (radii > 0), radii, 0)
    return np.array([format_radius(radius, DIGITS) for radius in radii], float)


def _host() -> jax.Device:
    """On an accelerator, the call would wait behind the sampling."""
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
