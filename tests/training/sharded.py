"""The training that runs on several devices, and in the two processes of `distributed_worker`."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import smoothjax as sj
from tests.helpers import KEY
from tests.training.helpers import NOISE

X = np.random.default_rng(0).random((32, 4), np.float32)
Y, CONTEXT = np.arange(32) % 2, np.linspace(-1, 1, 32, dtype=np.float32)[:, None]


class Net(nnx.Module):
    def __init__(self, constrain=lambda x: x):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
        self.dropout, self.constrain = nnx.Dropout(0.2, rngs=rngs), constrain

    def __call__(self, x, context):
        return self.last(self.constrain(self.dropout(nnx.tanh(self.first(x) + context))))


def fit(model, key=KEY, x=X, y=Y, noise=NOISE, **options):
    usual = {"epochs": 2, "batch_size": 8, "loss": sj.gaussian_loss, "context": CONTEXT}
    return sj.fit(key, model, x, y, noise, progress=False, **usual | options)


def split(model, mesh):
    """Splits the first layer between the devices along the axis `model`."""
    kernel, sharding = model.first.kernel, NamedSharding(mesh, PartitionSpec(None, "model"))
    whole = np.asarray(kernel[...])
    kernel.set_value(jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__))
    return model


def counts(model, **options):
    return sj.sample_counts(
        KEY, model, X[:2], NOISE, context=CONTEXT[:2], num_samples=40, **options
    )
