"""Serving from a process that has no model code."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY, finish, python

SERVER = """
import json, sys, jax, numpy as np
jax.config.update("jax_disable_most_optimizations", True)
def call(path):
    exported = jax.export.deserialize(bytearray(open(path, "rb").read()))
    return exported.call(jax.random.key(0), np.load(sys.argv[1]))
classes = call(sys.argv[2])
import smoothjax  # Only a `Certificate` needs it.
cert = call(sys.argv[3])
results = classes, cert.prediction, cert.count, cert.radius_in(np.inf)
print("RESULT", json.dumps([result.tolist() for result in results]))"""


@pytest.mark.slow
def test_certify_and_predict_run_in_another_process(tmp_path):
    model, noise = sj.models.MLP(4, 3, hidden=(8,), rngs=nnx.Rngs(0)), sj.Gaussian(0.25)
    np.save(tmp_path / "x.npy", x := jax.random.normal(KEY, (5, 4)))
    functions = {
        "predict": lambda key, x: sj.predict(key, model, x, noise),
        "certify": lambda key, x: sj.certify(
            key, model, x, noise, num_samples=500, stop=sj.StopWithin(0.05)
        ),
    }
    for name, function in functions.items():
        exported = jax.export.export(jax.jit(function), platforms=["cpu"])(KEY, x)
        (tmp_path / name).write_bytes(exported.serialize())
    server = python("-c", SERVER, *(tmp_path / name for name in ("x.npy", *functions)))
    classes, cert = (function(KEY, x) for function in functions.values())
    *whole, radius = json.loads(finish(server).partition("RESULT")[2].partition("\n")[0])
    assert whole == [classes.tolist(), cert.prediction.tolist(), cert.count.tolist()]
    np.testing.assert_allclose(radius, cert.radius_in(np.inf), atol=1e-6)
    assert max(radius) > 0


def test_a_symbolic_number_of_inputs_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    with pytest.raises(ValueError, match="fixed shape"):
        jax.export.export(jax.jit(lambda x: sj.predict(KEY, lambda x: x, x, sj.Gaussian(1))))(x)
