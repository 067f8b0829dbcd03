"""The inputs and models that `test_sharding.py` shares with its worker processes."""

import jax
import jax.numpy as jnp

import smoothjax as sj
from tests.helpers import KEY, threshold

X = jnp.array([200, 140, 130, 255, 10], jnp.float32)[:, None] / 255
ROWS = jax.random.normal(KEY, (4, 8))
HIDDEN, HEAD = jax.random.normal(KEY, (8, 16)), jax.random.normal(KEY, (16, 4))


def model(x):
    return threshold(x - 0.5)


def network(hidden, head, x):
    return jax.lax.map(lambda x: jnp.tanh(x @ hidden), x[None])[0] @ head


def votes(model, x=ROWS, **options):
    return sj.sample_counts(KEY, model, x, sj.Gaussian(1.0), num_samples=40, **options)
