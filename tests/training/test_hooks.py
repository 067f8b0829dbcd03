"""A researcher's own method in `fit`."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

import smoothjax as sj
from tests.helpers import KEY

NOISE, X = sj.Gaussian(0.5), np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)


def fit(labels=Y, **options):
    rows, network = [], sj.models.MLP(2, 2, hidden=(), rngs=nnx.Rngs(0))
    options = {
        "epochs": 2,
        "progress": False,
        "on_epoch": lambda _, row: rows.append(row),
    } | options
    return sj.fit(KEY, network, X, labels, NOISE, **options), rows


def test_a_loss_has_the_progress_the_index_and_the_moved_copies_and_reports_figures():
    def loss(step):
        figures = {
            "progress": step.progress,
            "misplaced": abs(jnp.asarray(X)[step.index] - step.inputs),
            "copies": step.copies()[:, 1],
            "unseen": abs(step.logits()[:, 1] - step.model(step.copies()[:, 1])),
        }
        return sj.gaussian_loss(step.logits(), step.labels), figures

    _, rows = fit(loss=loss, attack=lambda step: step.copies().at[:, 1].set(7), warmup=0)
    assert [row["progress"] for row in rows] == [2.5 / 8, 6.5 / 8]
    np.testing.assert_allclose(
        [rows[1][x] for x in ("misplaced", "copies", "unseen")], [0, 7, 0], atol=1e-5
    )
    with pytest.raises(TypeError, match="would not see"):
        fit(loss=sj.catrs_loss, attack=lambda step: step.copies())
    with pytest.raises(TypeError, match='not named "loss"'):
        fit(loss=lambda logits, y: (sj.gaussian_loss(logits, y), {"loss": 0}))


def test_soft_labels_are_learned():
    soft, options = np.tile([0.8, 0.2], (64, 1)), {"epochs": 40, "learning_rate": 0.05}
    model, rows = fit(
        soft, loss=sj.gaussian_loss, validation=(X, soft), validation_samples=50, **options
    )
    np.testing.assert_allclose(special.softmax(model(X), 1), soft, atol=0.02)
    assert rows[-1]["accuracy"] == rows[-1]["validation_accuracy"] == 1
    with pytest.raises(ValueError, match="sum to 1"):
        fit(2 * soft)


def test_every_loss_takes_a_soft_label_as_the_mean_of_hard_ones():
    logits, soft = np.random.default_rng(0).normal(size=(3, 4, 2)), np.tile([0.8, 0.2], (3, 1))
    for loss in [
        sj.consistency_loss,
        lambda *both: sj.soft_radius_loss(*both, 0.5, max_handicap=0),
        lambda *both: sj.macer_loss(*both, 0.5, weight=0),
    ]:
        hard = [jax.jit(loss)(logits, np.full(3, label)) for label in (0, 1)]
        np.testing.assert_allclose(jax.jit(loss)(logits, soft), 0.8 * hard[0] + 0.2 * hard[1], 1e-5)


def test_a_teacher_behind_a_callback_is_distilled_on_the_same_copies():
    """Were its copies other ones, the weights would come out smaller."""
    w = np.array([[1.0, -1], [-2, 2]], np.float32)

    def teacher(x):
        return jax.pure_callback(lambda x: np.asarray(x) @ w, x, x)

    options = {"epochs": 100, "learning_rate": 0.1, "optimizer": "muon", "teacher_weight": 1000}
    model, rows = fit(teacher=teacher, target_radius=0.5, **options)
    np.testing.assert_allclose(np.diff(model.layers[0].kernel[...]), np.diff(w), atol=0.1)
    assert rows[-1]["distillation"] < 1e-3 < rows[0]["distillation"]
    with pytest.raises(ValueError, match="`teacher` gives"):
        fit(teacher=lambda x: jnp.hstack([x, x]))


def test_a_bar_in_a_file_is_drawn_only_once_a_minute(monkeypatch, capsys):
    clock = types.SimpleNamespace(seconds=0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.seconds)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)

    def take_ten_seconds(metrics):
        clock.seconds += 10

    fit(epochs=30, batch_size=len(X), on_step=take_ten_seconds, progress=True)
    # At the start, after each of the first four minutes, and at the end of the fifth.
    assert capsys.readouterr().err.count("/30 [") == 6
