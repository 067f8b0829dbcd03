import jax
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY


@pytest.fixture(scope="session")
def digits():
    return sj.datasets.digits()


@pytest.fixture(scope="session")
def trained(digits):
    """A small network, trained by the default recipe for `Gaussian(0.25)`."""
    model = sj.models.MLP((8, 8, 1), 10, hidden=(64,), mean=0.3, std=0.45, rngs=nnx.Rngs(0))
    return sj.fit(KEY, model, *digits.train, sj.Gaussian(0.25), epochs=40, progress=False)


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(jax.devices("cpu"), "devices")


@pytest.fixture
def strict():
    """Makes silent broadcasting between ranks, and silent casts, into errors."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield
