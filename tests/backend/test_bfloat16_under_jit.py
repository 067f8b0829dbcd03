"""Under a caller's `jit` XLA gets no options, and on its own it compiles these into garbage."""

import functools

import jax
import numpy as np
import pytest
from jax.nn import relu

import smoothjax as sj

RANDOM = np.random.default_rng(0)
KERNEL, X = RANDOM.normal(size=(3, 3, 32, 32)) / 17, np.float32(RANDOM.normal(size=(4, 8, 8, 32)))


def convolve(x):
    axes = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, KERNEL.astype(x.dtype), (1, 1), "SAME", None, None, axes)


MODELS = {
    "two layers": lambda x: relu(convolve(relu(convolve(x)))).mean((1, 2)),
    "a shortcut": lambda x: relu(relu(convolve(x)) + x).mean((1, 2)),
    "no product": lambda x: relu(relu(x) + 1).max((1, 2)),
}


def shares(model, x):
    return sj.vote_shares(jax.random.key(0), model, x, sj.Gaussian(0.5), num_samples=256)


@pytest.mark.parametrize("name", MODELS)
def test_the_votes_are_those_of_float32(name):
    def half(x):
        return MODELS[name](x.astype("bfloat16")).astype("float32")

    found = jax.jit(functools.partial(shares, half))(X)
    np.testing.assert_allclose(found, shares(MODELS[name], X), atol=0.08)


@pytest.mark.parametrize("how", ["exported", "custom_vmap"])
def test_what_no_barrier_can_reach_is_refused(how):
    def half(x):
        return MODELS["no product"](x.astype("bfloat16")).astype("float32")

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 8, 8, 32"), "float32")
    if how == "exported":
        model = jax.export.export(jax.jit(half))(shape).call
    else:
        model = jax.custom_batching.custom_vmap(half)
        model.def_vmap(lambda _, batched, x: (jax.lax.map(half, x), True))
    with pytest.raises(ValueError, match="bfloat16 inside"):
        jax.jit(functools.partial(shares, model))(X)
