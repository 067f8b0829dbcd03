"""Small models and calls that the tests of training share."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import smoothjax as sj

NOISE = sj.Gaussian(0.25)


def linear(kernel=((-1.0, 1.0), (0.5, -0.5))):
    return nnx.Linear(2, 2, kernel_init=lambda *_: jnp.array(kernel), rngs=nnx.Rngs(0))


def weights(model):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))])


def interrupt(model, metrics):
    raise KeyboardInterrupt
