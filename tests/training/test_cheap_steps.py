"""A training may begin with steps of plain cross-entropy on one noisy copy."""

import itertools
import types

import jax
import numpy as np
import pytest

import smoothjax as sj
from smoothjax._training import progress
from smoothjax._training.cheap import cheap_step
from smoothjax._training.optimizers import schedule
from tests.helpers import KEY
from tests.training.helpers import NOISE, interrupt, linear, weights

X = np.random.default_rng(0).standard_normal((8, 2), np.float32)
Y = (X[:, 0] > 0).astype(np.int32)


def telling(step):
    """A loss that reports what its step was given."""
    figures = {"progress": step.progress, "copies": np.float32(step.num_samples)}
    return sj.gaussian_loss(step.logits(), step.labels), figures


def fit(**options):
    options = {"epochs": 8, "batch_size": 8, "cheap_share": 0.5, "progress": False} | options
    return sj.fit(KEY, linear(), X, Y, NOISE, **options)


def test_the_loss_and_its_schedules_begin_after_them():
    seen = []
    fit(loss=telling, num_samples=3, on_step=seen.append)
    assert [step.get("progress") for step in seen] == [None] * 4 + [0.25, 0.5, 0.75, 1]
    assert seen[-1]["copies"] == 3


def test_a_loop_of_ones_own_takes_the_same_steps():
    recipe = sj.Recipe(sj.Gaussian(1e-5), steps=4, cheap_share=0.5, loss=telling)
    state = recipe.init(linear())
    for _ in range(4):
        state, _ = jax.jit(sj.Recipe.step)(recipe, KEY, state, X, Y)
    fitted = sj.fit(KEY, linear(), X, Y, recipe, epochs=4, batch_size=8, progress=False)
    np.testing.assert_allclose(weights(state.model()), weights(fitted), atol=1e-5)


def test_a_cheap_step_takes_the_cross_entropy_of_smoothed_labels():
    recipe = sj.Recipe(sj.Gaussian(1e-6), steps=2, cheap_share=0.5, target_radius=1e-6)
    state = recipe.init(linear(), num_inputs=8)
    state, metrics = jax.jit(sj.Recipe.step)(recipe, KEY, state, X, Y, index=np.arange(8))
    smoothed = 0.9 * np.eye(2)[Y] + 0.05
    expected = -(smoothed * jax.nn.log_softmax(linear()(X))).sum(1).mean()
    np.testing.assert_allclose(metrics["loss"], expected, atol=1e-4)
    assert not state.memory.any()


def test_a_training_resumes_from_among_them(tmp_path):
    path = tmp_path / "state"
    with pytest.raises(KeyboardInterrupt):
        fit(state_path=path, on_epoch=interrupt)
    with pytest.raises(ValueError, match="cheap_share"):
        fit(state_path=path, cheap_share=0.25)
    np.testing.assert_array_equal(weights(fit(state_path=path)), weights(fit()))


def test_the_rate_stays_at_its_peak_during_them():
    rates = schedule(1.0, steps=100, held=60)
    np.testing.assert_allclose([rates(k) for k in (0, 5, 60, 80, 100)], [0.1, 1, 1, 0.5, 0], 1e-6)


def test_the_time_that_is_announced_allows_for_the_dearer_steps(monkeypatch, capsys):
    clock = types.SimpleNamespace(monotonic=itertools.count().__next__)  # A step a second.
    monkeypatch.setattr(progress, "time", clock)
    recipe = sj.Recipe(NOISE, steps=1200, cheap_share=0.5, num_samples=2)
    with progress.Progress(True, recipe, steps_done=0) as bar:
        for _ in range(20):
            bar.tick()
    # 586 cheap steps are left, and 600 others of 8 passes for 3: 2,186 seconds.
    assert capsys.readouterr().err.count("will take about 36 minutes") == 1


def test_mixup_blends_each_label_as_it_blends_the_input():
    """The inputs are the labels, one-hot, so a blended input is the label that it should have."""
    inputs = np.eye(4, dtype=np.float32)
    fields = dict.fromkeys(["model", "context", "strength", "progress", "index"])
    step = sj.TrainStep(
        KEY, inputs=inputs, labels=np.arange(4), noise=NOISE, num_samples=1, **fields
    )
    blended, loss = cheap_step(step, 0.5, factors=np.float32([1, 1, 0, 1]))
    assert 0.5 <= blended.inputs.max(1).min() < 1
    assert blended.inputs[3, 2] == 0  # The input that weighs nothing goes into no other.

    logits = np.random.default_rng(0).standard_normal((4, 1, 4), np.float32)
    expected = -((0.9 * blended.inputs + 0.025) * jax.nn.log_softmax(logits[:, 0])).sum(1)
    np.testing.assert_allclose(loss(logits, step.labels), expected, rtol=1e-5)


def test_patience_waits_for_their_end():
    seen = []
    # At this rate no epoch does better than the first.
    still = {"learning_rate": 1e-12, "validation": (X, Y), "validation_samples": 20}
    fit(patience=2, loss=sj.gaussian_loss, on_step=seen.append, **still)
    assert len(seen) == 4 + 2
