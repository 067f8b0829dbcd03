"""Training models that return their new state beside their logits: Linen's, and those of Keras."""

import functools
import os

import jax
import numpy as np
import pytest
from flax import linen

import smoothjax as sj
from tests.helpers import KEY, assert_same

NOISE = sj.Gaussian(0.5)
X = 3 + np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
LABELS = np.arange(8) % 3


class Net(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(3)(linen.BatchNorm(use_running_average=not train, momentum=0.5)(x))


def noisy(model, **options):
    return sj.noisy_logits(KEY, model, X, NOISE, num_samples=2, **options)


def test_linen_gets_its_gradient_and_its_new_statistics():
    variables = Net().init(KEY, X, train=False)
    copies = noisy(lambda x: x)

    def loss(params, call):
        given = variables | {"params": params}
        apply = functools.partial(Net().apply, given, train=True, mutable=["batch_stats"])
        logits, updates = call(apply)
        return sj.gaussian_loss(logits.reshape(8, 2, 3), LABELS).mean(), updates

    def step(call):
        return jax.jit(jax.grad(functools.partial(loss, call=call), has_aux=True))(
            variables["params"]
        )

    found = step(functools.partial(noisy, has_aux=True))
    by_hand = step(lambda apply: apply(copies.reshape(16, 4)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, by_hand)
    # The running mean starts at 0, and moves half way to that of the noisy copies.
    mean = found[1]["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, copies.mean((0, 1)) / 2, rtol=1e-5)


def test_a_missing_or_needless_has_aux_is_named():
    apply = functools.partial(Net().apply, Net().init(KEY, X, train=False), train=True)
    with pytest.raises(TypeError, match=r"mutable=\[\"batch_stats\"\].*has_aux=True"):
        noisy(apply)
    with pytest.raises(TypeError, match="has_aux=True"):
        noisy(functools.partial(apply, mutable=["batch_stats"]))
    with pytest.raises(TypeError, match="must return a pair"):  # Two rows are no pair.
        sj.noisy_logits(KEY, lambda x: x, X[:1], NOISE, num_samples=2, has_aux=True)


@pytest.mark.slow
def test_keras_on_jax_certifies_as_it_is_and_trains(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "KERAS_BACKEND", "jax")
    monkeypatch.setitem(os.environ, "KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((4,)), *layers])

    def votes(model):
        return sj.sample_counts(KEY, model, X - 3, NOISE, num_samples=100)

    # A new BatchNorm only scales, and the bias is 0, so the kernel alone decides.
    kernel = layers[2].kernel
    assert_same(votes(model), votes(lambda x: x @ kernel.numpy()))
    kernel.assign(-kernel.numpy())  # New weights count at once.
    assert_same(votes(model), votes(lambda x: x @ kernel.numpy()))

    weights = [variable.value for variable in model.trainable_variables]
    state = [variable.value for variable in model.non_trainable_variables]
    call = functools.partial(model.stateless_call, weights, state, training=True)
    logits, (mean, *_) = noisy(call, has_aux=True)
    assert logits.shape == (8, 2, 3)
    np.testing.assert_allclose(mean, 0.01 * noisy(lambda x: x).mean((0, 1)), rtol=1e-4)
