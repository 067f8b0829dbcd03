"""`from_function` on plain NumPy functions."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, assert_same, column, threshold

NOISE = sj.Gaussian(0.5)
X = column(-0.6, 0.1, 0.4)
MIXES = "other rows of its batch"


class Sign:
    """`threshold` in NumPy. It notes the size of each batch."""

    def __init__(self):
        self.sizes = []

    def __call__(self, x):
        if type(x) is not np.ndarray:  # With `assert`, the search for modules would enter pytest.
            raise TypeError(type(x))
        self.sizes.append(len(x))
        return np.hstack([-x[:, :1], x[:, :1]])


def promised(function, **options):
    return sj.from_function(function, independent_rows=True, **options)


def counts(model, x=X, **options):
    return sj.sample_counts(KEY, model, x, NOISE, num_samples=200, **options)


@pytest.mark.parametrize("independent_rows", [False, True])
def test_the_votes_are_those_of_the_same_model_in_jax(independent_rows):
    model = sj.from_function(Sign(), independent_rows=independent_rows)
    assert_same(counts(model), counts(threshold))
    assert_same(model(X), threshold(X))


def test_with_the_promise_one_prediction_is_one_call():
    function = Sign()
    model = promised(function)

    def predict(x):
        return sj.predict(KEY, model, x, NOISE)

    wide = np.ones((1, 784), np.float32)  # A JAX model would get 512 of these rows at once.
    assert predict(wide).tolist() == [1]
    assert jax.jit(predict)(wide).tolist() == [1]
    assert function.sizes == [2, 1000, 1000]  # The first finds the shape of the output, for good.


def test_a_large_batch_wastes_no_rows():
    function = Sign()
    sj.certify(KEY, promised(function, output_shape=(2,)), X, NOISE, num_samples=6000)
    assert function.sizes == [9150, 9150]  # Three times 6,100 rows, and at most 16,384 in a call.


def test_without_the_promise_mixed_rows_are_refused():
    with pytest.raises(ValueError, match=MIXES):
        counts(sj.from_function(lambda x: Sign()(x - x.mean(0))))


@pytest.mark.parametrize(
    "around",
    [
        lambda inner, x: inner(x - x.mean(0)),
        lambda inner, x: inner(x)[::-1],
        # The promise is for the first axis. Here the rows lie along the second.
        lambda inner, x: promised(lambda v: np.cumsum(v, axis=1))(inner(x).T).T,
        # Nor does it extend to another callback.
        lambda inner, x: inner(sj.from_function(lambda v: v - v.mean(0))(x)),
    ],
)
def test_the_promise_covers_only_the_function_itself(around):
    inner = promised(Sign())
    with pytest.raises(ValueError, match=MIXES):
        counts(lambda x: around(inner, x))


def test_jax_code_that_keeps_rows_apart_needs_no_audit_around_a_promise():
    function = Sign()
    inner = promised(function, output_shape=(2,))
    assert_same(counts(lambda x: jax.nn.log_softmax(inner(2 * x))), counts(threshold))
    assert function.sizes == [600]


def test_the_function_gets_its_context_and_may_change_its_arguments():
    def shifted(x, context):
        x += context["shift"]
        context["shift"][:] = np.nan
        return Sign()(x)

    context = {"shift": column(1.0, -1.0, 0.0)}
    expected = counts(lambda x, context: threshold(x + context["shift"]), context=context)
    assert_same(counts(promised(shifted), context=context), expected)


def test_a_captured_context_with_a_row_for_each_input_is_refused():
    inner = promised(lambda x, shift: Sign()(x + shift))
    with pytest.raises(TypeError, match="a row for each"):
        counts(lambda x: inner(x, column(1.0, -1.0, 0.0)))


@pytest.mark.parametrize(
    "logged", [sj.certify_dataset, pytest.param(sj.estimate, marks=pytest.mark.slow)]
)
def test_a_log_says_that_it_rests_on_the_promise(logged, tmp_path):
    def run(model):
        options = {"num_samples": 200, "path": tmp_path / "run.tsv", "progress": False}
        return logged(KEY, model, X, np.array([0, 1, 1]), NOISE, **options)

    assert run(promised(Sign())).settings["independent_rows"] is True
    assert json.loads((tmp_path / "run.tsv.json").read_text())["independent_rows"] is True
    with pytest.raises(ValueError, match=r"independent_rows \(was True, now False\)"):
        run(sj.from_function(Sign()))


class OutOfStock(ValueError):
    pass


@pytest.mark.parametrize("where", ["on the trial's zeros", "while sampling", "on a mesh"])
def test_its_own_exception_reaches_the_user_as_it_is(where, mesh):
    if where == "on a mesh" and jax.__version_info__ < (0, 12):
        pytest.skip("This JAX would raise the failure again in every later `effects_barrier`.")
    error = OutOfStock("First line.\nSecond line.")

    def fails(x):
        raise error

    shape = None if where == "on the trial's zeros" else (2,)
    with pytest.raises(OutOfStock) as caught:
        counts(promised(fails, output_shape=shape), mesh=mesh if where == "on a mesh" else None)
    assert caught.value is error
    jax.effects_barrier()  # JAX has no failure left to raise a second time.


@pytest.mark.parametrize(
    "scores",
    [[1e9, 1e9 + 1], [1 - 1e-9, 1 - 1e-10], [1e-60, 1e-50], [-1e-50, -1e-60], [1e-40, 2e-40]],
)
def test_rounding_to_float32_never_changes_the_class(scores):
    model = promised(lambda x: np.tile(scores, (len(x), 1)))
    outputs = model(X)
    assert outputs.argmax(1).tolist() == [1, 1, 1]
    np.testing.assert_allclose(outputs[0], scores, rtol=2e-7, atol=2e-38)
    assert outputs.max() <= np.float32(max(*scores, 2e-38))


def test_a_nan_or_an_overflow_votes_for_no_class():
    def scores(x):
        return np.where(x > 0, [np.nan, 1.0], [1e200, 1e300])

    assert not counts(promised(scores)).any()


def test_on_an_accelerator_the_batch_is_copied_and_the_promise_is_still_seen(monkeypatch):
    function = Sign()
    model = promised(function, output_shape=(2,))
    monkeypatch.setattr("smoothjax._functions.calling._shares_memory", lambda: False)
    assert_same(counts(model), counts(threshold))
    assert function.sizes == [600]


def test_a_gradient_is_refused():
    model = promised(Sign())
    with pytest.raises(TypeError, match="`from_function` has no gradient"):
        jax.grad(lambda x: model(x).sum())(X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sj.from_function("model.pkl"), "only .onnx files"),
        (lambda: sj.from_function(3), "must be a function"),
        (lambda: sj.from_function(Sign(), independent_rows="no"), "True or False"),
        (lambda: counts(promised(lambda x: x.sum(0))), "a row for each row"),
        (lambda: counts(promised(lambda x: (x, x))), "one array of real numbers"),
        (lambda: counts(promised(lambda x: np.full(len(x), "cat"))), "one array of real numbers"),
        (lambda: promised(Sign(), output_shape=(3,))(X), r"returned shape \(3, 2\), not \(3, 3\)"),
        (lambda: counts(lambda x: jnp.asarray(np.asarray(x))), "NumPy code `from_function`"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
