"""The public step, and what `fit` builds on it: freezing, averaging, validation and resuming."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special

import smoothjax as sj
from tests.helpers import FILES, KEY, assert_same, exact_score
from tests.training.helpers import NOISE, interrupt, linear, weights

X = np.random.default_rng(0).random((16, 2), np.float32)
Y = (X[:, 0] > 0.5).astype(int)


class Tower(nnx.Module):
    def __init__(self):
        self.body = nnx.Sequential(linear(), nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        self.head = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), linear())

    def __call__(self, x):
        return self.head(self.body(x))


def fit(model, noise=NOISE, **options):
    return sj.fit(KEY, model, X, Y, noise, **{"epochs": 3, "progress": False} | options)


def fine_tune(**options):
    """Uses all that a state of version 2 holds. `training-v2.state` is its first epoch."""
    usual = {"target_radius": (0, 0.5), "wrt": nnx.PathContains("head"), "average": 0.5}
    return fit(Tower(), batch_size=8, sample_weights=1 + Y, **usual | options)


def test_steps_with_weights_and_an_average_against_numpy():
    pixels, factors = np.uint8(X * 255), np.linspace(0, 2, 16)
    recipe = sj.Recipe(
        sj.Gaussian(1e-6), steps=3, loss=sj.gaussian_loss, optimizer=optax.sgd(2.0), average=0.6
    )
    model = jax.tree_util.Partial(lambda w, x: x @ w, jnp.eye(2))
    state, step = recipe.init(model), jax.jit(sj.Recipe.step, donate_argnames="state")
    kernels, x = [np.eye(2)], pixels / 255
    for _ in range(3):
        old, (state, _) = state, step(recipe, KEY, state, pixels, Y, sample_weights=factors)
        error = special.softmax(x @ kernels[-1], 1) - np.eye(2)[Y]
        kernels.append(kernels[-1] - 2 * x.T @ (factors[:, None] * error) / 16)
    np.testing.assert_allclose(state.weights.args[0], kernels[-1], atol=1e-4)
    average = np.average(kernels[1:], 0, [0.36, 0.6, 1])
    np.testing.assert_allclose(state.model().args[0], average, atol=1e-4)
    assert old.weights.args[0].is_deleted() and not model.args[0].is_deleted()


def test_a_recipe_with_a_new_sigma_or_target_is_not_traced_again():
    traces = []

    @jax.jit
    def step(recipe, state):
        traces.append(recipe)
        return recipe.step(KEY, state, X, Y, index=np.arange(16))[1]["loss"]

    recipes = [sj.Recipe(sj.Gaussian(size), steps=2, target_radius=size) for size in (0.25, 0.5)]
    first, second = (step(recipe, recipe.init(linear(), num_inputs=16)) for recipe in recipes)
    assert len(traces) == 1 and first != second


def test_a_changed_capture_is_seen_by_the_next_training_and_by_a_resume(tmp_path):
    scale = np.ones(10_000, np.float32)  # Too large for JAX to write it into a program.

    def loss(logits, labels):
        return jnp.asarray(scale)[labels] * sj.gaussian_loss(logits, labels)

    options = {"loss": loss, "optimizer": optax.sgd(1.0), "epochs": 1}
    assert np.any(weights(fit(linear(), state_path=tmp_path / "s", **options)) != weights(linear()))
    scale = 0 * scale
    assert_same(weights(fit(linear(), **options)), weights(linear()))
    with pytest.raises(ValueError, match="differ: loss, attack or optimizer"):
        fit(linear(), state_path=tmp_path / "s", **options)


def test_fit_is_a_loop_around_the_recipe_that_it_is_given():
    recipe = sj.Recipe(NOISE, loss=sj.gaussian_loss, num_samples=1, learning_rate=0.1)
    found = fit(linear(), recipe, num_samples=2)
    recipe = dataclasses.replace(recipe, steps=3, num_samples=2)
    state, step = recipe.init(linear()), jax.jit(sj.Recipe.step)
    for epoch in range(3):
        rows = np.random.default_rng([0, 0, epoch]).permutation(16)
        state, _ = step(recipe, KEY, state, X[rows], Y[rows])
    np.testing.assert_allclose(weights(found), weights(state.model()), atol=1e-6)
    with pytest.raises(ValueError, match="for 3 steps, but this call takes 4 epochs of 1"):
        fit(linear(), recipe, epochs=4)
    with pytest.raises(ValueError, match="needs `steps`"):
        sj.Recipe(NOISE).init(linear())


def test_an_average_keeps_infinite_constants_and_takes_plain_numbers():
    class Masked(nnx.Module):
        def __init__(self):
            self.scale, self.mask = nnx.Param(1.0), nnx.Variable(jnp.array([0, -np.inf]))

        def __call__(self, x):
            return self.scale.get_value() * x + jnp.exp(self.mask[...])

    model = fit(Masked(), average=0.5, loss=sj.gaussian_loss)
    assert model.mask[...].tolist() == [0, -np.inf] and 0 < abs(model.scale[...] - 1) < 1


@pytest.mark.parametrize(
    "wrt",
    [
        nnx.All(nnx.Param, nnx.PathContains("head")),
        nnx.Not(nnx.All(nnx.Param, nnx.PathContains("body"))),
    ],
)
def test_statistics_are_frozen_with_the_parameters_in_their_place(wrt):
    model = Tower()
    model.head.layers[0] = nnx.BatchNorm(2, use_bias=False, use_scale=False, rngs=nnx.Rngs(0))
    state = sj.Recipe(NOISE, steps=1).init(model, wrt=wrt)
    assert set(state.frozen) == {"body"} and set(state.rest) == {"head"}
    held = state.model()
    jax.tree.map(lambda array: array.delete(), state)  # As a donation does.
    assert_same(nnx.state(held), nnx.state(model))


@pytest.mark.slow
def test_fine_tuning_freezes_the_rest_and_resumes_exactly(tmp_path):
    path, models, start = tmp_path / "state", [], Tower()
    whole = fine_tune(on_epoch=lambda model, _: models.append(model))
    assert_same(nnx.state(whole.body), nnx.state(start.body))
    for before, after in zip(*map(jax.tree.leaves, (start.head, models[0].head)), strict=True):
        assert np.any(before != after)
    # A body that normalised by each batch would have kept this variance at 1.
    assert whole.head.layers[0].var[...].max() < 0.98
    with pytest.raises(KeyboardInterrupt):
        fine_tune(state_path=path, on_epoch=interrupt)
    with pytest.raises(ValueError, match=r"differ: target_radius .*; frozen weights"):
        fine_tune(state_path=path, target_radius=None, wrt=nnx.Param)
    assert_same(nnx.state(fine_tune(state_path=path)), nnx.state(whole))


def test_a_state_of_format_2_resumes_to_the_weights_of_its_release(tmp_path):
    epochs, path = [], shutil.copy(FILES / "training-v2.state", tmp_path)
    model = fine_tune(state_path=path, on_epoch=lambda _, metrics: epochs.append(metrics["epoch"]))
    assert epochs == [2, 3]
    np.testing.assert_allclose(
        weights(model.head)[:4], [0.011037, -0.01104, 0.986281, 0.986284], atol=1e-5
    )


def test_frozen_weights_are_arguments_of_the_program():
    recipe, model = sj.Recipe(NOISE, steps=1, loss=sj.gaussian_loss), Tower()
    model.body.layers[0] = linear(((1234.5, 0.0), (0.0, 1.0)))
    state = recipe.init(model, wrt=nnx.PathContains("head"))
    traced = jax.jit(sj.Recipe.step).trace(recipe, KEY, state, X, Y)
    assert not any(np.any(np.asarray(array) == 1234.5) for array in traced.jaxpr.consts)
    assert sum(leaf.size for leaf in jax.tree.leaves(state.frozen)) == 6 + 8


def test_validation_gives_the_known_certified_accuracy():
    x, rows = np.float32([[9, 0], [-9, 0], [9, 0], [0.25, 0]]), []
    fit(
        linear(((-1.0, 1.0), (0.0, 0.0))),
        epochs=1,
        optimizer=optax.sgd(0.0),
        target_radius=(0.4, 0.5),
        validation=(x, [1, 0, 0, 1]),
        on_epoch=lambda _, metrics: rows.append(metrics),
    )
    radii = 0.25 * exact_score(np.array([2000, 2000, 2000 * special.ndtr(1)]), 2000, 0.001)
    assert (rows[0]["validation_accuracy"], rows[0]["validation_target"]) == (0.75, 0.5)
    assert rows[0]["validation_radius"] == pytest.approx(radii.sum() / 4, abs=0.006)


def test_what_would_train_on_nonsense_is_refused():
    images, recipe = np.zeros((16, 3, 8, 8), np.float32), sj.Recipe(NOISE, steps=1)
    with pytest.raises(ValueError, match="channels first"):
        sj.crop_and_flip(KEY, images)
    moving = dataclasses.replace(recipe, augment=functools.partial(sj.crop_and_flip, padding=1))
    with pytest.raises(ValueError, match="not their `context`"):
        moving.step(KEY, moving.init(linear()), images[..., :2], Y, context=images[..., 0])
    variables = {"params": jnp.ones(2), "batch_stats": {"mean": jnp.zeros(2)}}
    with pytest.raises(TypeError, match="`batch_stats`"):
        recipe.init(jax.tree_util.Partial(lambda variables, x: x, variables))


def test_crop_and_flip_gives_each_image_one_of_the_allowed_changes():
    image = np.arange(20, dtype=np.float32).reshape(4, 5, 1)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "edge")
    crops = [padded[i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    allowed = {crop[:, ::side].tobytes() for crop in crops for side in (1, -1)}
    changed = jax.jit(lambda x: sj.crop_and_flip(KEY, x, padding=1))(np.stack([image] * 200))
    assert {one.tobytes() for one in np.asarray(changed)} == allowed


@pytest.mark.parametrize(
    "options, message",
    [
        ({"wrt": nnx.PathContains("tail")}, "selects no `nnx.Param`"),
        ({"target_radius": 1, "attack": sj.boundary_shift}, "Leave out `attack`"),
        ({"learning_rate": 1, "optimizer": optax.sgd(1)}, "not both"),
        ({"average": 1}, "`average`"),
        ({"sample_weights": -X[:, 0]}, "`sample_weights`"),
        ({"sample_weights": X}, "each of the 16 inputs"),
        ({"validation": (X, Y + 1)}, "In `validation`.*from 0 to 1"),
        ({"validation": (X[:, :1], Y)}, "In `validation`.*shape"),
        ({"validation": iter([(X, Y)])}, "must be a tuple"),
        ({"validation": (X, Y, Y)}, "`validation`: The context"),
        ({"validation": (X, Y), "target_radius": 1}, "Raise `validation_samples`"),
        # Nine votes of nine have a chance of 1 / 512 at p = 1/2, which is above alpha.
        ({"validation": (X, Y), "validation_samples": 9}, "certify no radius"),
        ({"steps_per_epoch": 1}, "only for an iterable"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(linear(), **options)
