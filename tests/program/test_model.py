"""Every kind of model works, always with its current weights, and compiles once."""

import dataclasses
import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import smoothjax as sj
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.interpreter import run_program
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY, assert_same, column, compilations, threshold

NOISE, X = sj.Gaussian(0.5), column(3, -3)
W = np.array([[-1.0, 1.0]], np.float32)


def certify(model, x=X, noise=NOISE):
    return sj.certify(KEY, model, x, noise, num_samples=200)


def with_nnx(w):
    layer = nnx.Linear(1, 2, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.asarray(w)
    return layer


def with_equinox(w):
    layer = eqx.nn.Linear(1, 2, use_bias=False, key=KEY)
    return eqx.filter_vmap(eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(w.T)))


def in_control_flow(w):
    """Each of the three kinds has a `jit` inside, which keeps the weights as its own constants."""
    layer = jax.jit(lambda x: x @ w)

    def model(x):
        first = jax.lax.scan(lambda h, _: (h + layer(x), None), 0 * layer(x), length=2)[0]
        second = jax.lax.cond(jnp.sum(w**2) > 0, layer, lambda x: -layer(x), x)
        turn = lambda state: (state[0] + 1, state[1] + layer(x))  # noqa: E731
        return jax.lax.while_loop(lambda state: state[0] < 2, turn, (0, first + second))[1]

    return model


MODELS = {
    "closure": lambda w: lambda x: x @ w,
    "jitted closure": lambda w: jax.jit(lambda x: x @ w),
    "leaves and a closure": lambda w: jax.tree_util.Partial(lambda b, x: x @ w + b, jnp.zeros(2)),
    "partial": lambda w: functools.partial(lambda w, x: x @ w, w),
    "scan": lambda w: lambda x: jax.lax.map(lambda row: row @ w, x),
    "jitted closure in control flow": in_control_flow,
    "nnx": with_nnx,
    "nnx method": lambda w: with_nnx(w).__call__,
    "nnx in a closure": lambda w: (lambda layer: lambda x: layer(x))(with_nnx(w)),
    "linen": lambda w: jax.tree_util.Partial(
        linen.Dense(2, use_bias=False).apply, {"params": {"kernel": w}}
    ),
    "equinox": with_equinox,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_new_weights_are_used_and_do_not_recompile(kind):
    assert certify(MODELS[kind](W)).prediction.tolist() == [1, 0]
    flipped, x = MODELS[kind](-W), X + 0.5
    with compilations() as compiled:
        cert = certify(flipped, x, sj.Gaussian(0.25))
    assert cert.prediction.tolist() == [0, 1] and compiled == []


def test_the_counter_of_compilations_counts():
    with compilations() as compiled:
        certify(lambda x: threshold(jnp.tanh(x) ** 3))
    assert any("_run" in line for line in compiled)


def on_host(function):
    return lambda x: jax.pure_callback(lambda x: function(np.asarray(x)), threshold(x), x)


def test_an_unchanged_callback_does_not_recompile_and_a_changed_one_is_used():
    def models():
        for w in (W, flipped):  # Both closures see one variable, which the loop rebinds.
            yield on_host(lambda x: x @ w)  # noqa: B023

    flipped, model = -W, on_host(lambda x: x @ W)
    certify(model)
    with compilations() as compiled:
        certify(model)
    assert compiled == []
    assert [certify(each).prediction[0] for _ in range(2) for each in models()] == [1, 0, 1, 0]


def test_a_callback_is_not_mistaken_for_one_whose_variable_has_changed():
    def sweep(weights, x):
        classes = []
        for w in weights:
            classes.append(certify(on_host(lambda x: x @ w), x).prediction[0])  # noqa: B023
        return classes

    flipped = -W
    assert sweep([W, flipped], X) == [1, 0]
    assert sweep([flipped, W], jax.device_put(X, jax.devices()[0])) == [0, 1]


def test_a_callback_that_has_cached_old_weights_is_not_reused():
    @dataclasses.dataclass(frozen=True)
    class Loaded:
        name: str

        @functools.cached_property
        def weights(self):
            return disk[self.name]

        def __call__(self, x):
            return x @ self.weights

    disk = {"file": W}
    assert certify(on_host(Loaded("file"))).prediction[0] == 1
    disk["file"] = -W
    assert certify(on_host(Loaded("file"))).prediction[0] == 0


@pytest.mark.parametrize("partitionable", [False, True])
def test_fixed_random_features_are_those_that_the_model_draws(partitionable):
    def model(x):
        with jax.threefry_partitionable(partitionable):
            return jax.random.normal(jax.random.key(0), (1, 50)) + 0 * x

    np.testing.assert_allclose(jax.jit(run_program)(trace_model(model, X, 2), X), model(X), 1e-5)


def test_a_loop_that_ends_at_another_turn_in_each_row():
    def halved(x):
        """Odd where `x` is from 2 to 4."""
        turns = jax.lax.while_loop(lambda s: s[0] > 2, lambda s: (s[0] / 2, s[1] + 1), (x[0], 0))[1]
        return jax.nn.one_hot(turns % 2, 2)

    cert = certify(jax.vmap(halved), column(3, 6, 12), sj.Gaussian(0.1))
    assert cert.prediction.tolist() == [1, 0, 1] and cert.count.tolist() == [200] * 3


def test_the_names_of_layers_reach_the_compiled_code():
    @jax.jit
    def block(x):
        with jax.named_scope("first_layer"):
            return jnp.tanh(x @ W)

    def model(x):
        with jax.named_scope("trunk"):
            return jax.lax.map(block, x[None])[0]

    code = jax.jit(lambda x: certify(model, x).radius).lower(X).compile().as_text()
    assert re.search(r"model/trunk/.*block/first_layer/tanh", code)


def test_the_fingerprint_of_the_weights_is_that_of_the_first_release():
    def digests(inside):
        w = np.arange(9, dtype=np.float32).reshape(3, 3)
        outer, inner = (jax.jit(lambda h, shift=shift: h @ (w + shift)) for shift in (1, inside))

        def model(x):
            return jax.lax.scan(lambda h, _: (inner(h) @ (w + 2), None), outer(x) @ w, length=2)[0]

        return fingerprints(trace_model(model, jnp.ones((1, 3)), 1))

    assert digests(1)["weights"] == digests(5)["weights"] == "e29dc921675d5e0b"
    assert digests(1)["operations"] != digests(5)["operations"]


def test_weights_changed_in_place_are_used():
    layer, array, box = with_nnx(W), W.copy(), {"scale": 1.0}
    models = [layer, lambda x: layer(x), lambda x: x @ array, lambda x: box["scale"] * x @ W]
    assert [certify(model).prediction[0] for model in models] == [1] * 4
    layer.kernel[...] *= -1
    array *= -1
    box["scale"] = -1.0
    assert [certify(model).prediction[0] for model in models] == [0] * 4


def test_a_module_in_training_mode_is_evaluated_and_left_unchanged():
    class Custom(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
            self.drop = nnx.Dropout(0.9, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return threshold(self.drop(self.norm(x)))

    model = Custom()
    assert certify(model, column(3, 4)).count.tolist() == [200, 200]
    assert not model.norm.use_running_average and not model.drop.deterministic
    assert model.norm.mean[...] == 0
    with pytest.raises(TypeError, match="training mode"):
        certify(lambda x: model(x))


@pytest.mark.parametrize("shape", [(), (2, 1, 3, 2)])
def test_inputs_of_any_rank(shape):
    assert certify(threshold, jnp.full((2, *shape), 3.0)).prediction.tolist() == [1, 1]


def test_jit_agrees_with_a_plain_call():
    x = column(0.3, -0.6)
    assert_same(jax.jit(lambda x: certify(threshold, x))(x).count, certify(threshold, x).count)


ONE_MAPPED = (0, None, None), (None, 0, None), (None, None, 0)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), *(pytest.param(axes, marks=pytest.mark.slow) for axes in ONE_MAPPED)]
)
def test_vmap_agrees_with_plain_calls(axes):
    def function(x, sigma, w):
        return certify(lambda x: x @ w, x, sj.Gaussian(sigma))

    x = column(0.3, -0.6)
    values = jnp.stack([x, -x]), jnp.array([0.25, 1.0]), jnp.stack([W, -W])
    arguments = [v if axis == 0 else v[0] for v, axis in zip(values, axes, strict=True)]
    mapped = jax.vmap(function, axes)(*arguments)
    for n in range(2):
        plain = function(*(v[n * (axis == 0)] for v, axis in zip(values, axes, strict=True)))
        assert_same(mapped.count[n], plain.count)
        np.testing.assert_allclose(mapped.radius_in(np.inf)[n], plain.radius_in(np.inf), rtol=1e-5)


def test_a_module_can_be_an_argument_of_jit():
    assert nnx.jit(certify)(with_nnx(W)).prediction.tolist() == [1, 0]


@pytest.mark.parametrize(
    "noise", [NOISE, sj.Laplace(1), sj.Uniform(1), sj.QuantizedGaussian(1)], ids=repr
)
def test_it_lowers_for_accelerators_without_float64_or_callbacks(noise):
    model = sj.models.LeNet((16, 16, 1), 3, rngs=nnx.Rngs(0))
    run = jax.jit(
        lambda key, x, noise: sj.certify(key, model, x, noise, stop=sj.StopWithin(0.1)).radius
    )
    code = jax.export.export(run, platforms=["cuda", "tpu"])(
        KEY, jnp.zeros((2, 16, 16, 1)), noise
    ).mlir_module()
    code = re.sub(r"loc\(.*|0x\w+", "", code)  # Source locations and bytes may spell anything.
    assert "convolution" in code and "f64" not in code and "callback" not in code


@pytest.mark.parametrize(
    "model, x, message",
    [
        (lambda x: x, X, "one number for each input"),
        (lambda x: x[:, 0], X, "one number for each input"),
        (lambda x: threshold(x)[:1], X, r"shaped \[batch, classes\]"),
        (lambda x: threshold(x)[:, None], X, r"shaped \[batch, classes\]"),
        (lambda x: (threshold(x), x), X, "one array"),
        (lambda x: np.asarray(x) @ W, X, "cannot trace.*`from_function`"),
        (lambda x: (x / 255 if x.max() > 1 else x) @ W, X, "cannot trace.*`if` on values"),
        (lambda x: x @ jnp.ones((3, 2)), jnp.ones(3), "batch axis"),
        (threshold, jnp.float32(1), "batch axis"),
        (threshold, np.ones((2, 3), np.uint8), "floating point"),
        (lambda x: threshold(x * X), X, "row for each input as `context=`"),
        (lambda x, mask: x * mask, X, "second argument"),
        (linen.Dense(2), X, "without its variables"),
        ("model", X, "must be a function"),
    ],
)
def test_bad_models_and_inputs_are_named(model, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify(model, x)


def test_numpy_arrays_may_change_as_soon_as_the_call_returns():
    """JAX computes in the background, and does not copy an array that is aligned in memory."""
    store = np.zeros(256, np.float32)
    weights = store[-store.ctypes.data % 64 // 4 :][:128].reshape(64, 2)
    sigma, x = np.ones(64, np.float32), jnp.ones((4, 64))
    noise = sj.Gaussian(sigma)
    sigma[:] = 9
    for _ in range(12):
        weights[0] = 1, -1
        cert = sj.certify(KEY, lambda x: x @ weights, x, noise, num_samples=5000)
        weights[0] = -1, 1
        assert cert.prediction.tolist() == [0] * 4
    assert noise.sigma.max() == 1
