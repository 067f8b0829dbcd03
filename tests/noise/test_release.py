"""The noise and the radii are those of release 0.1.0, up to rounding.

`release_0_1_0.json` holds what `results` gave with that release, for each family.
"""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj

STORED = Path(__file__).with_name("release_0_1_0.json")
FAMILIES = [sj.Gaussian(0.3), sj.Laplace(0.3), sj.Uniform(0.3), sj.QuantizedGaussian(0.3)]


def results(noise):
    key, x = jax.random.key(0), jnp.zeros((1, 16))
    bulk = sj.noisy_logits(key, lambda x: x, x, noise, num_samples=4)
    numbers = 3 ** np.arange(40, dtype=np.uint64)
    tails = noise.draw(((numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)))
    total = np.array([[100], [100_000], [10**9]])
    count = (total * np.array([0.7, 0.9, 0.99, 0.9999, 1])).astype(int)
    return {
        "noise": np.append(bulk, tails),
        "radius": np.ravel(sj.radius_from_counts(count, total, noise)),
        "l-infinity": np.ravel(noise.radius_in(jnp.array([0.1, 1, 4]), math.inf, (3072,))),
    }


@pytest.mark.parametrize("noise", FAMILIES, ids=repr)
def test_results_are_those_of_the_release(noise):
    stored, now = json.loads(STORED.read_text())[type(noise).__name__], results(noise)
    before = np.float32(stored["noise"])
    ulps = np.abs(now["noise"] - before) / np.spacing(np.abs(before))
    assert ulps.max() <= 8 and np.mean(ulps <= 2) > 0.9
    for name in ("radius", "l-infinity"):
        np.testing.assert_allclose(now[name], stored[name], rtol=2e-6)
