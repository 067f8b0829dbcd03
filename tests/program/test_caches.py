"""Tracing a model again and again keeps nothing for good, and never brings back old weights."""

import gc
import weakref

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._program import caches
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY, column, compilations, threshold

X = np.ones((1, 2), np.float32)


@pytest.mark.slow
def test_old_weights_are_let_go_and_the_callers_code_stays_compiled(monkeypatch):
    monkeypatch.setattr(caches, "_MOST_BYTES", 10 * caches._TRACE_BYTES)
    box = {"w": jnp.eye(2)}
    jitted, saved = jax.jit(lambda x: x @ box["w"]), jax.checkpoint(lambda x: x @ box["w"])

    def turn(x, _):
        return jitted(x) @ box["w"], None

    def model(x):
        return jax.lax.scan(turn, jax.nn.relu(saved(jitted(x))), length=2)[0]

    def live_traces():
        gc.collect()
        return sum(isinstance(x, jax.extend.core.Jaxpr) for x in gc.get_objects())

    jitted(X)
    weights, counts = [], []
    for number in range(100):
        box["w"] = jax.device_put(np.full((2, 2), number, np.float32))
        weights.append(weakref.ref(box["w"]))
        assert all(w is box["w"] for w in trace_model(model, X, 1).weights)
        if number in (19, 99):
            counts.append(live_traces())
    assert counts[1] <= counts[0] + 10
    assert sum(weight() is not None for weight in weights) <= 11
    with compilations() as compiled:
        jitted(X)
    assert not compiled


def test_dropping_traces_compiles_nothing_even_in_the_middle_of_another(monkeypatch):
    monkeypatch.setattr(caches, "_MOST_BYTES", 0)
    inner = jax.jit(lambda x: trace_model(threshold, x, 1).rows * x)
    assert trace_model(inner, X, 3).rows == 3
    for turn in range(2):
        with compilations() as compiled:
            sj.certify(KEY, threshold, column(3, -3), sj.Gaussian(0.5), num_samples=200)
        assert not (turn and compiled)
