"""Context reaches the model without noise, in step with its own input."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, assert_same, threshold

NOISE, X = sj.Gaussian(0.25), np.zeros((5, 2), np.float32)
CONTEXT = {"shift": np.float64([1, 1, 0.125, -1, -0.25]), "mask": np.ones((5, 2), bool)}
SHIFTED = X + CONTEXT["shift"][:, None].astype(np.float32)


def model(x, context):
    return threshold(jnp.where(context["mask"], x, 0) + context["shift"][:, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function, options",
    [
        (sj.certify, {"stop": sj.StopAtRadii(0.2), "batch_size": 7}),
        (sj.predict, {"share_noise": True}),
        (sj.sample_counts, {"mesh": jax.sharding.Mesh(jax.devices("cpu")[:2], "devices")}),
        (sj.certify_quantile, {"radius": 0.1}),
    ],
)
def test_it_does_what_moving_each_input_would(function, options):
    found = function(KEY, model, X, NOISE, context=CONTEXT, num_samples=300, **options)
    expected = function(KEY, threshold, SHIFTED, NOISE, num_samples=300, **options)
    jax.tree.map(lambda *two: np.testing.assert_allclose(*two, atol=1e-6), found, expected)


def test_it_can_be_traced():
    def predict(context):
        return sj.predict(KEY, model, X, NOISE, context=context)

    assert jax.jit(predict)(CONTEXT).tolist() == [1, 1, 1, 0, 0]


def test_a_log_resumes_with_its_own_context_alone(tmp_path):
    def run(context):
        return sj.certify_dataset(
            KEY,
            model,
            X,
            [1, 1, 1, 0, 0],
            NOISE,
            context=context,
            path=tmp_path / "run",
            indices=[3, 0, 4],
            num_samples=300,
            progress=False,
        )

    assert_same(run(CONTEXT).prediction, np.array([0, 1, 0]))
    with pytest.raises(ValueError, match="these differ: context"):
        run(CONTEXT | {"shift": CONTEXT["shift"] + [1e-3, 0, 0, 0, 0]})


@pytest.mark.parametrize(
    "inputs, context, message",
    [
        ({"pixels": X, "mask": X}, None, "`context=`"),
        ((X, CONTEXT["mask"]), None, "`context=`"),
        (X, {"shift": np.ones(4)}, r"context\['shift'\].*5 inputs"),
        (X, 1.0, "row for each"),
        (X, list("abcde"), "array of numbers"),
    ],
)
def test_mistakes_are_named(inputs, context, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sj.certify(KEY, model, inputs, NOISE, context=context)
    with pytest.raises((TypeError, ValueError), match=message):
        sj.certify_dataset(KEY, model, inputs, [0] * 5, NOISE, context=context)


def test_a_model_that_takes_none_is_told_so():
    with pytest.raises(TypeError, match="second argument"):
        sj.certify(KEY, threshold, X, NOISE, context=CONTEXT)


def test_any_mapping_serves_as_a_dict():
    context = collections.UserDict(sign=np.float32([1, -1]))
    inputs, noise = np.float32([[3], [3]]), sj.Gaussian(0.5)

    def model(x, context):
        return threshold(x * context["sign"][:, None])

    found = sj.predict(KEY, model, inputs, noise, context=context, num_samples=20)
    assert found.tolist() == [1, 0]


@pytest.mark.parametrize("big", [np.array([3_000_000_000]), np.uint64([2**32]), [-(2**31) - 1]])
def test_integers_that_would_wrap_round_are_refused(big):
    x, noise, options = np.zeros((1, 1), np.float32), sj.Gaussian(1.0), {"context": {"ms": big}}
    for function, labels in (sj.certify, ()), (sj.certify_dataset, ([0],)):
        with pytest.raises(ValueError, match=r"`context\['ms'\]` holds .* not fit 32 bits"):
            function(KEY, lambda x, _: x, x, *labels, noise, **options)
