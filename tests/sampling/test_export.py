"""Serving from a process that has no model code."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY, column, finish, python, threshold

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


@pytest.mark.slow
def test_one_export_takes_any_number_of_inputs_and_draws_the_same_noise():
    def model(x, shift):
        return threshold(x + shift)

    def serve(key, x, shift):
        noise = sj.Gaussian(0.5)
        classes = sj.predict(key, model, x, noise, context=shift, num_samples=100)
        return classes, sj.certify(key, model, x, noise, context=shift, num_samples=100)

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 1"), np.float32)
    stored = jax.export.export(jax.jit(serve))(KEY, rows, rows).serialize()
    served = jax.export.deserialize(stored)
    x = column(-1.0, 0.0, 0.4, np.nan, 0.4)
    shift = column(0, 0, 0, 0, -2)
    expected = serve(KEY, x, shift)
    assert expected[0].tolist() == [0, sj.ABSTAIN, 1, sj.ABSTAIN, 0]
    for size in (1, 5):
        classes, cert = served.call(KEY, x[:size], shift[:size])
        np.testing.assert_array_equal(classes, expected[0][:size])
        np.testing.assert_array_equal(cert.count, expected[1].count[:size])
        np.testing.assert_allclose(cert.radius_in(1), expected[1].radius[:size], atol=1e-6)


@pytest.mark.parametrize("share_noise", [False, True])
def test_an_export_of_any_size_takes_shared_noise_or_a_key_for_each_input(share_noise):
    def count(key, x):
        noise = sj.Gaussian(1.0)
        return sj.sample_counts(key, threshold, x, noise, num_samples=64, share_noise=share_noise)

    (size,) = jax.export.symbolic_shape("n")
    key = KEY if share_noise else jax.random.split(KEY, 3)
    key_type = KEY if share_noise else jax.ShapeDtypeStruct((size,), KEY.dtype)
    served = jax.export.export(jax.jit(count))(key_type, jax.ShapeDtypeStruct((size, 1), "float32"))
    x = column(0.1, 0.1, 0.1)
    np.testing.assert_array_equal(served.call(key, x), count(key, x))


def test_a_symbolic_number_of_features_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, d"), np.float32)
    with pytest.raises(ValueError, match="fixed shape"):
        jax.export.export(jax.jit(lambda x: sj.predict(KEY, lambda x: x, x, sj.Gaussian(1))))(x)
