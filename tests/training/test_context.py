"""Each noisy copy meets the context of its own input, and the context gets no noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY, assert_same, threshold

NOISE = sj.Gaussian(0.01)
X, Y = np.arange(16, dtype=np.float32)[:, None], np.arange(16) % 2
CONTEXT = {"row": np.arange(16)}


class Spy(nnx.Linear):
    def __init__(self, record=lambda x, rows: None):
        super().__init__(1, 2, rngs=nnx.Rngs(0))
        self.record = record

    def __call__(self, x, context=None):
        if context is not None:
            jax.debug.callback(self.record, x[:, 0], context["row"])
        return super().__call__(x)


def fit(model, x=X, **options):
    usual = {"epochs": 1, "batch_size": 8, "context": CONTEXT, "progress": False}
    return sj.fit(KEY, model, x, Y, NOISE, **usual | options)


def test_noisy_logits_repeats_each_row_of_the_context():
    def model(x, context):
        return jnp.hstack([x, context["pair"], jax.random.key_data(context["key"])[:, 1:]])

    context = {"pair": [[1, 2], [3, 4]], "key": jax.vmap(jax.random.key)(jnp.array([5, 6]))}
    logits = sj.noisy_logits(KEY, model, X[:2], NOISE, num_samples=3, context=context)
    assert logits[..., 1:].tolist() == [[[1, 2, 5]] * 3, [[3, 4, 6]] * 3]
    plain = sj.noisy_logits(KEY, threshold, X[:2], NOISE, num_samples=3)
    assert_same(logits[..., 0], plain[..., 1])


@pytest.mark.parametrize(
    "move",
    [
        functools.partial(sj.attack, radius=0.02, num_steps=2, num_samples=3),
        functools.partial(sj.boundary_shift, num_samples=3),
    ],
)
def test_an_attack_moves_each_input_as_its_context_says(move):
    def run(signs):
        return move(KEY, lambda x, s: threshold(x * s), signs, Y[1:4:2], NOISE, context=signs)

    np.testing.assert_allclose(jax.jit(run)(jnp.array([[1.0], [-1.0]])), [[0.98], [-0.98]], 1e-5)


def test_in_fit_it_follows_its_input_to_the_attack_and_the_loss():
    seen = []
    fit(Spy(lambda x, rows: seen.append((np.array(x), np.array(rows)))))
    jax.effects_barrier()
    assert sorted(len(rows) for _, rows in seen) == [8, 8, 32, 32]
    x, rows = map(np.concatenate, zip(*seen, strict=True))
    assert_same(np.rint(x), rows)
    assert np.bincount(rows).tolist() == [5] * 16 and np.any(np.diff(seen[0][1]) < 0)


def test_a_state_resumes_only_with_its_context(tmp_path):
    run = functools.partial(fit, Spy(), loss=sj.gaussian_loss, state_path=tmp_path / "state")
    run()
    for other in (None, {"row": CONTEXT["row"][::-1]}):
        with pytest.raises(ValueError, match=r"differ: context \(was"):
            run(context=other)
    run(on_epoch=lambda *_: pytest.fail("It started again."))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"attack": lambda key, model, x, y, noise: x}, "`attack` must take the keyword `context`"),
        ({"context": {"row": np.arange(15)}}, "each of the 16 inputs"),
        ({"x": {"x": X, "mask": Y}}, "others as `context=`"),
        ({"x": (X, Y)}, "others as `context=`"),
    ],
)
def test_fit_names_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Spy(), **options)


def test_noisy_logits_names_bad_arguments():
    with pytest.raises(ValueError, match="each of the 16 inputs"):
        sj.noisy_logits(KEY, Spy(), X, NOISE, num_samples=2, context={"row": np.arange(1)})
    with pytest.raises(TypeError, match="others as `context=`"):
        sj.noisy_logits(KEY, Spy(), (X, Y), NOISE, num_samples=2)
