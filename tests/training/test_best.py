"""Reports of each step, early stopping, and keeping the best epoch."""

import functools
import json
import shutil
import tempfile
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._files.formats import read_tensors, write_tensors
from smoothjax._training import state
from tests.helpers import FILES, KEY
from tests.training.helpers import NOISE

X = np.linspace(-1, 1, 64, dtype=np.float32).reshape(32, 2)
Y = (X[:, 0] > 0).astype(int)
STORED = FILES / "training-v4.state"  # The first four epochs of `fit(patience=3)`.


class Boundary(nnx.Module):
    """Gives class 1 where the first feature is above `place`. Its BatchNorm only keeps count."""

    def __init__(self):
        self.place = nnx.Param(np.float32([-1.5]))
        self.frozen = nnx.Param(np.float32([1]))
        self.norm = nnx.BatchNorm(2, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.norm(x)
        lead = self.frozen[0] * (x[:, 0] - self.place[0])
        return jax.numpy.stack([0 * lead, lead], 1)


def fit(**options):
    """Each epoch of two steps moves the boundary by 0.5. So it is right, at 0, after the third."""
    fixed = {
        "epochs": 8,
        "batch_size": 16,
        "loss": lambda logits, labels: logits[:, 0, 1],
        "optimizer": optax.sgd(0.25),
        "num_samples": 1,
        "wrt": nnx.Not(nnx.PathContains("frozen")),
        "validation": (X, Y),
        "validation_samples": 100,
        "progress": False,
    }
    return sj.fit(KEY, Boundary(), X, Y, NOISE, **fixed | options)


def arrays(model):
    return np.concatenate(jax.tree.leaves(nnx.state(model)))


def recorded(**options):
    """The model that `fit` returns, and the model and the metrics of each epoch that it ran."""
    models = {}
    metrics = {}

    def record(model, summary):
        models[summary["epoch"]] = model
        metrics[summary["epoch"]] = summary

    return fit(on_epoch=record, **options), models, metrics


@functools.cache
def whole():
    steps = []
    return *recorded(keep_best=True, on_step=steps.append), steps


def test_each_step_is_reported_once_and_in_order():
    *_, metrics, steps = whole()
    assert [step["step"] for step in steps] == list(range(1, 17))
    assert [step["epoch"] for step in steps] == np.repeat(range(1, 9), 2).tolist()
    means = np.reshape([step["loss"] for step in steps], (8, 2)).mean(1)
    np.testing.assert_allclose(means, [summary["loss"] for summary in metrics.values()])


def test_the_best_epoch_is_returned_with_its_statistics():
    kept, models, metrics, _ = whole()
    assert [summary["best_epoch"] for summary in metrics.values()] == [1, 2, 3, 3, 3, 3, 3, 3]
    assert kept.place[0] == pytest.approx(0, abs=1e-6)
    np.testing.assert_array_equal(arrays(kept), arrays(models[3]))
    assert np.all(models[3].norm.var[...] != models[8].norm.var[...])
    assert kept.norm.use_running_average


def test_patience_stops_it_and_survives_a_resume(tmp_path, monkeypatch, capsys):
    def interrupt(step):
        if step["step"] == 9:
            raise KeyboardInterrupt

    path = tmp_path / "state"
    with pytest.raises(KeyboardInterrupt):
        fit(patience=3, state_path=path, on_step=interrupt)
    kept, models, _ = recorded(patience=3, state_path=path, progress=True)
    assert list(models) == [5, 6]
    np.testing.assert_array_equal(arrays(kept), arrays(whole()[0]))
    assert "Keeping epoch 3 of 6" in capsys.readouterr().out

    # It has stopped for good, and so needs to write nothing, unless it is given more patience.
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=PermissionError(13, "No")))
        again, models, _ = recorded(patience=3, state_path=path)
    assert not models
    np.testing.assert_array_equal(arrays(again), arrays(kept))
    assert list(recorded(patience=4, state_path=path)[1]) == [7]


@pytest.fixture
def upgraded(monkeypatch):
    """Only the releases that wrote a file must compile the step to the same program."""
    monkeypatch.setattr(state, "versions", lambda: {"smoothjax": "a later one"})


def test_a_state_of_format_4_resumes_with_its_best_epoch(tmp_path, upgraded):
    kept, models, _ = recorded(patience=3, state_path=shutil.copy(STORED, tmp_path))
    assert list(models) == [5, 6]
    np.testing.assert_allclose(arrays(kept), arrays(whole()[0]), atol=1e-6)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"keep_best": False}, "keep_best"),
        ({"keep_best": "validation_accuracy"}, "keep_best"),
        ({"validation": (X[1:], Y[1:])}, "validation inputs"),
        ({"validation_samples": 99}, "validation samples"),
    ],
)
def test_figures_that_would_not_compare_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"differ: {message}"):
        fit(state_path=shutil.copy(STORED, tmp_path), **{"keep_best": True} | change)


@pytest.mark.parametrize("name, value", [("best_epoch", 5), ("best_figure", None)])
def test_a_damaged_best_epoch_is_named(tmp_path, upgraded, name, value):
    tensors, header = read_tensors(STORED)
    write_tensors(tmp_path / "state", tensors, state._FORMAT, json.loads(header) | {name: value})
    with pytest.raises(ValueError, match=f"damaged: `{name}`"):
        fit(keep_best=True, state_path=tmp_path / "state")


def test_the_average_is_what_is_kept_on_a_mesh(mesh):
    kept, models, metrics = recorded(keep_best="validation_accuracy", average=0.5, mesh=mesh)
    best = max(metrics, key=lambda epoch: metrics[epoch]["validation_accuracy"])
    assert best < 8
    np.testing.assert_array_equal(arrays(kept), arrays(models[best]))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"patience": 2, "validation": None}, "pass `validation`"),
        ({"keep_best": True, "validation": None}, "pass `validation`"),
        ({"patience": 0}, "`patience`"),
        ({"keep_best": "loss"}, "`keep_best` must be"),
        ({"keep_best": "validation_target"}, "`target_radius`"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)
