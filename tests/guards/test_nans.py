"""A NaN or an overflow inside the model never becomes a vote."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend import tuning
from tests.helpers import KEY, column, threshold

pytestmark = pytest.mark.filterwarnings("ignore:The model has a NaN", "ignore:invalid value")
NOISE = sj.Gaussian(0.5)
POOLS = [
    lambda x: jax.nn.relu(x).mean((1, 2)),
    lambda x: jnp.minimum(x, 1).mean((1, 2)),
    lambda x: x.max((1, 2)),
    lambda x: x.min((1, 2)),
    lambda x: nnx.max_pool(x, (2, 2), (2, 2))[:, 0, 0],
    lambda x: nnx.min_pool(x, (2, 2), (2, 2))[:, 0, 0],
    lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.max, *[(1, 2, 2, 1)] * 2, "VALID")[:, 0, 0],
    lambda x: jax.lax.reduce(x, 0.0, lambda a, b: jnp.minimum(a, b), (1, 2)),
    lambda x: jax.lax.map(lambda x: jax.nn.relu(x).mean((1, 2)), jnp.stack([x, x]))[1],
]


def pooled(x):
    """Each class is first only if its own way of pooling has dropped the NaN."""
    kept = [jnp.isnan(pool(jnp.sqrt(x))).all(1) for pool in POOLS]
    return jnp.stack([*(jnp.where(k, 0, 2) for k in kept), jnp.ones(len(x))], axis=1)


@pytest.mark.parametrize("way", ["plain", "jit", "jit disabled", "options dropped"])
@pytest.mark.slow
def test_maxima_and_minima_do_not_hide_a_nan(way, monkeypatch):
    def count(x):
        return sj.sample_counts(KEY, pooled, x, NOISE, num_samples=16)

    if way == "options dropped":
        renamed = tuple((f"{name}_renamed", value) for name, value in tuning.CPU.options)
        monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, options=renamed))
    with jax.disable_jit(way == "jit disabled"):
        votes = (jax.jit(count) if way == "jit" else count)(jnp.full((1, 32, 32, 16), -9.0))
    assert votes.tolist() == [[0] * len(POOLS) + [16]]


def fused_relu(x):
    """Turns a NaN into 0, as cuDNN's and oneDNN's do."""
    return jnp.where(x > 0, x, 0)


def dense(w, x):
    return threshold(1 + fused_relu(x @ w["kernel"] * jax.lax.rsqrt(w["var"]) + w["bias"]))


def scanned(w, x):
    stacked = jax.tree.map(lambda a: a[None], w)
    return jax.lax.scan(lambda x, w: (x, dense(w, x)), x, stacked)[1][0]


def indexed(w, x):
    stacked = jax.tree.map(lambda a: jnp.stack([a, a]), w | {"var": w["var"] ** -0.5})

    def layer(number, _):
        w = jax.tree.map(lambda a: a[number], stacked)
        return threshold(1 + fused_relu(x @ w["kernel"] * w["var"] + w["bias"]))

    return jax.lax.fori_loop(0, 2, layer, threshold(x))


def in_a_branch(w, x):
    layer = jax.jit(lambda x: dense(w, x))
    return jax.lax.cond(jnp.bool_(True), layer, lambda x: -layer(x), x)


@pytest.mark.parametrize("network", [dense, scanned, indexed, in_a_branch])
def test_a_nan_in_the_weights_abstains_behind_any_relu(network):
    def answer(**spoiled):
        w = {"kernel": [[1.0, 1.0]], "var": [1.0, 1.0], "bias": [0.0, 0.0]} | spoiled
        w = {name: np.float32(value) for name, value in w.items()}
        return sj.certify(KEY, lambda x: network(w, x), column(1), NOISE, num_samples=50).prediction

    assert answer() == 1
    for spoiled in ({"kernel": [[np.nan, 1]]}, {"bias": [np.nan, 0]}, {"var": [np.nan, 1]}):
        assert answer(**spoiled) == sj.ABSTAIN
    with pytest.warns(UserWarning, match="negative variance"):
        assert answer(var=[-1, 1]) == sj.ABSTAIN
    assert network is indexed or answer(kernel=[[np.inf, 1]]) == sj.ABSTAIN


def test_a_mask_of_minus_infinity_is_no_flaw():
    mask = np.float32([0, 0, -np.inf])
    assert sj.predict(KEY, lambda x: x + mask, jnp.array([[0.0, 3.0, 9.0]]), NOISE) == 1


@pytest.mark.parametrize("flaw", ["none", "kernel", "variance", "pixels"])
def test_a_convolutional_network_in_a_plain_call(flaw):
    class Net(nnx.Module):
        def __init__(self):
            self.conv = nnx.Conv(16, 16, (3, 3), rngs=nnx.Rngs(0))
            self.norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))

        def __call__(self, x):
            x = self.conv(jnp.log(x) if flaw == "pixels" else x)
            return nnx.relu(self.norm(x) if flaw == "variance" else x).mean((1, 2))

    net = Net()
    net.norm.var[...] *= -1
    net.conv.kernel[...] *= np.nan if flaw == "kernel" else 1
    votes = sj.sample_counts(KEY, net, jnp.zeros((1, 32, 32, 16)), NOISE, num_samples=16)
    assert votes.sum() == (16 if flaw == "none" else 0)


def test_an_infinite_tie_votes_for_no_class():
    def overflowing(x):
        return (x * 1e4).astype(jnp.float16)

    x = jnp.array([[-99.0, -99, -99], [99, 98, 0], [0, 99, -99], [-99, -99, 1]])
    cert = sj.certify(KEY, overflowing, x, NOISE, num_samples=50)
    assert cert.prediction.tolist() == [sj.ABSTAIN, sj.ABSTAIN, 1, 2]


def test_quantiles_of_a_model_with_a_nan_weight_are_unbounded():
    w = {"kernel": np.float32([[np.nan]]), "var": np.ones(1), "bias": np.zeros(1)}
    band = sj.certify_quantile(KEY, lambda x: dense(w, x), column(1), NOISE, radius=0.1)
    assert np.isneginf(band.lower).all() and np.isposinf(band.upper).all()
