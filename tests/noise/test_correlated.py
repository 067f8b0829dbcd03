"""Noise with a shape: correlated, or with a scale for each feature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import smoothjax as sj
from smoothjax._training.noisy import noisy_copies
from tests.helpers import KEY, assert_rate_at_most

F = np.array([[1.0, 1, 0], [0.2, -0.4, 0.5]])
NOISE, L = sj.CorrelatedGaussian(0.3, F), 0.3 * np.eye(3) + F.T @ F


def test_the_samples_are_standard_once_the_shape_is_undone():
    white = np.linalg.solve(L, np.asarray(noisy_copies(KEY, np.zeros((1, 3)), NOISE, 40_000)[0]).T)
    np.testing.assert_allclose(np.cov(white), np.eye(3), atol=0.03)
    assert stats.kstest(white.ravel(), "norm").pvalue > 0.001


@pytest.mark.slow
def test_the_ellipsoid_of_a_half_space_reaches_its_boundary_and_no_further():
    w, x = np.array([1.0, -0.5, 2]), np.full((2000, 3), 0.5, np.float32)
    cert = sj.certify(KEY, lambda v: v @ np.c_[-w, w], x, NOISE, num_samples=2000, alpha=0.05)
    nearest = np.tile(-L @ L @ w * (x[0] @ w) / np.sum((L @ w) ** 2), (len(x), 1))
    assert_rate_at_most(cert.covers(nearest), 0.05)
    assert cert.covers(nearest).mean() > 0.02 and cert.covers(0.75 * nearest).all()


@pytest.mark.parametrize("stretch", [0.1, 250])
def test_covers_errs_on_the_safe_side_and_by_little(stretch):
    random = np.random.default_rng(0)
    f = random.normal(size=(3, 200)) + random.normal(size=200)
    f = (f * np.sqrt(0.1 * stretch / np.sum(f**2))).astype(np.float32)
    noise, matrix = sj.CorrelatedGaussian(0.1, f), 0.1 * np.eye(200) + f.T.astype(float) @ f
    white = np.r_[random.normal(size=(20, 200)), random.normal(size=(20, 3)) @ f]
    edge = (2 * white / np.linalg.norm(white, axis=1, keepdims=True)) @ matrix
    covers = jax.jit(jax.vmap(lambda delta: noise.covers(jnp.float32(2), delta)))
    assert not covers(edge).any() and covers(0.99 * edge).all()


def test_a_shape_that_rounding_would_spoil_is_refused():
    for bad in [[100.0, 0]], [[np.nan, 0]]:
        with pytest.raises(ValueError, match="squared lengths"):
            sj.CorrelatedGaussian(0.1, bad)
        assert np.isnan(
            jax.jit(lambda f: sj.CorrelatedGaussian(0.1, f).checked_scale)(np.array(bad))
        )
    with pytest.raises(ValueError, match=r"one input has shape \(2,\)"):
        sj.certify(KEY, lambda x: x, np.zeros((1, 2)), NOISE)


@pytest.mark.slow
def test_training_a_checkpoint_and_a_log(tmp_path):
    x = np.random.default_rng(0).normal(size=(256, 3)).astype(np.float32)
    y, network = (x[:, 0] > x[:, 1]).astype(int), sj.models.MLP(3, 2, hidden=(), rngs=nnx.Rngs(0))
    model = sj.fit(KEY, network, x, y, NOISE, epochs=20, learning_rate=0.05, progress=False)
    sj.models.save(tmp_path / "model", model, NOISE)
    saved = sj.models.load(tmp_path / "model")
    run = sj.certify_dataset(
        KEY, saved.model, x, y, saved.noise, num_samples=200, path=tmp_path / "a"
    )
    assert run.correct.mean() > 0.75
    np.testing.assert_array_equal(sj.read_run(tmp_path / "a").noise.directions, NOISE.directions)


@pytest.mark.parametrize(
    ("family", "law"), [(sj.Laplace, stats.laplace), (sj.Uniform, stats.uniform(-1, 2))]
)
def test_a_scale_for_each_feature(family, law):
    scale, x = np.array([0.5, 4.0]), np.full((1, 1, 2), 2, np.float32)
    noise = family(scale)
    drawn = np.asarray(noisy_copies(KEY, 0 * x, noise, 5000)) / scale
    assert stats.kstest(drawn.ravel(), law.cdf).pvalue > 0.001
    cert = sj.certify(KEY, lambda v: v[:, 0, 1:] * np.array([-1, 1]), x, noise, num_samples=10_000)
    assert 0.85 * 2 / 8 < cert.radius[0] < 2 / 8  # The boundary is 2 away, along the wide feature.
    assert cert.covers(np.array([[[0, -1.7]]]))[0] and not cert.covers(np.array([[[0, -2.0]]]))[0]


def test_a_subclass_of_laplace_covers_only_its_own_radius():
    class Half(sj.Laplace):
        def radius(self, z):
            return super().radius(z) / 2

    noise, z = Half(1.0), jnp.float32(2)
    assert [noise.covers(z, share * noise.radius(z)[None]) for share in (0.99, 1.01)] == [1, 0]
