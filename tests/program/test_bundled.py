"""A bundled network keeps its trace only while nothing in it can have changed."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._networks import mlp as _mlp
from smoothjax._program import bundled
from smoothjax._program.bundled import for_tracing
from smoothjax._program.interpreter import run_program
from smoothjax._program.tracing import trace_model

X = np.array([[1.0, -2.0], [0.5, 3.0]], np.float32)


def network():
    return sj.models.MLP(2, 2, hidden=(3,), rngs=nnx.Rngs(0))


def outputs(model):
    return run_program(trace_model(for_tracing(model), X, len(X)), X)


def test_it_is_traced_once_and_uses_its_present_weights_and_settings():
    model = network()
    first = trace_model(for_tracing(model), X, len(X))
    model.layers[1].bias[...] += 5
    second = trace_model(for_tracing(model), X, len(X))
    assert first.body.operations[-1].equation is second.body.operations[-1].equation
    found = run_program(second, X)
    np.testing.assert_allclose(found, model(X), rtol=1e-6)
    model.layers[1].bias, model.layers[1].use_bias = None, False
    np.testing.assert_allclose(outputs(model), found - 5, atol=1e-5)


def test_it_runs_in_evaluation_mode():
    model = network()
    model.layers[0] = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    model.layers[1] = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(outputs(model), np.maximum(X, 0), atol=1e-4)
    assert not model.layers[1].deterministic


@pytest.mark.parametrize("where", ["layer", "subclass", "function", "wrapper", "hook", "method"])
def test_any_code_of_the_users_is_traced_anew(where):
    model, box = network(), [1.0]

    class Scaled(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x) * box[0]

    def product(*arguments, **options):
        return jax.lax.dot_general(*arguments, **options) * box[0]

    def method(self, x):
        return self(x) * box[0]

    match where:
        case "layer":
            model.layers[1] = jax.jit(lambda x: x * box[0] + 1)
        case "subclass":
            model.layers[1] = Scaled(3, 2, rngs=nnx.Rngs(0))
        case "function":
            model.layers[1].dot_general = product
        case "wrapper":
            model.layers[1].dot_general = functools.wraps(jax.lax.dot_general)(product)
        case "hook":
            kernel = model.layers[1].kernel[...]
            model.layers[1].kernel = nnx.Param(kernel, on_get_value=lambda _, x: x * box[0])
        case "method":
            model = method.__get__(model)
    before, box[0] = outputs(model), -1.0
    assert jnp.abs(outputs(model) - before).max() > 0.01


@pytest.mark.parametrize(
    ("space", "name"), [(nnx, "relu"), (nnx.Linear, "__call__"), (_mlp.MLP, "__call__")]
)
def test_a_patch_to_its_code_is_seen_and_does_not_outlast_itself(space, name):
    model, usual = network(), getattr(space, name)
    before = outputs(model)
    with mock.patch.object(space, name, lambda *given: usual(*given) + 1):
        np.testing.assert_allclose(outputs(model), model(X), rtol=1e-6)
    np.testing.assert_array_equal(outputs(model), before)


def test_variables_and_notes_of_any_type_are_allowed():
    @jax.tree_util.register_pytree_node_class
    class Scaled(list):
        tree_flatten, tree_unflatten = lambda x: ([*x], None), classmethod(lambda c, _, x: c(x))

        def __getitem__(self, _):
            return next(iter(self)) * box[0]

    model, box = network(), [1.0]
    before, model.intake = outputs(model), {"note": 1}
    np.testing.assert_allclose(outputs(model), before, rtol=1e-6)
    del model.intake
    model.layers[1].kernel = nnx.Param(Scaled([model.layers[1].kernel[...]]))
    np.testing.assert_allclose(outputs(model), before, rtol=1e-6)
    box[0] = -1.0
    np.testing.assert_allclose(outputs(model), -before, rtol=1e-6)


def test_the_entry_points_use_the_kept_trace():
    model = network()
    with mock.patch.object(bundled, "_apply", wraps=bundled._apply) as kept:
        jax.eval_shape(lambda x: sj.predict(jax.random.key(0), model, x, sj.Gaussian(0.5)), X)
    assert kept.called


def test_networks_that_share_their_arrays_differently_are_told_apart():
    tied, untied = (sj.models.MLP(2, 2, hidden=(2,), rngs=nnx.Rngs(seed)) for seed in (0, 1))
    tied.layers[1].kernel = tied.layers[0].kernel
    for model in (tied, untied, tied):
        np.testing.assert_allclose(outputs(model), model(X), rtol=1e-6)


def test_another_precision_or_batch_size_is_another_program():
    def body(rows):
        return trace_model(for_tracing(network()), X, rows).body

    usual = body(2)
    assert body(2) is usual and body(3) != usual
    with jax.default_matmul_precision("highest"):
        assert body(2) != usual
