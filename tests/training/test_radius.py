import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import smoothjax as sj
from tests.helpers import KEY, column, threshold


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_it_is_the_signed_distance_of_a_linear_classifier(scale):
    distances, w = np.linspace(-1.5, 1.5, 25), jnp.array([0.6, -0.8])
    x = distances[:, None] * w + jnp.array([0.8, 0.6])
    logits = sj.noisy_logits(
        KEY, lambda x: scale * threshold(x @ w), x, sj.Gaussian(0.5), num_samples=4096
    )
    np.testing.assert_allclose(sj.soft_radius(logits, np.ones(25, int), 0.5), distances, atol=0.1)


def test_gradients_reach_the_weights_the_inputs_and_sigma():
    def radius(bias, x, sigma):
        logits = sj.noisy_logits(
            KEY, lambda x: threshold(x + bias), x, sj.Gaussian(sigma), num_samples=4096
        )
        return sj.soft_radius(logits, jnp.array([1]), 1.0)[0]  # (x + bias) / sigma

    gradients = jax.jit(jax.grad(radius, (0, 1, 2)))(0.25, column(0.75), 0.5)
    np.testing.assert_allclose([g.item() for g in gradients], [2, 2, -4], rtol=0.05)


def test_other_noise_gives_its_deviation_or_its_own_formula():
    logits, labels = jax.random.normal(KEY, (1, 50, 2)) + jnp.array([0, 2.0]), jnp.array([1])
    z = np.asarray(sj.soft_radius(logits, labels, 1.0))
    for noise, truth in [
        (sj.Laplace(2.0), 2 * np.sqrt(2) * z),
        (sj.Uniform(2.0), 2 / np.sqrt(3) * z),
        (sj.Ablation(0.1), np.log(1.5 - stats.norm.cdf(z)) / np.log(0.9)),
    ]:
        np.testing.assert_allclose(sj.soft_radius(logits, 1 - labels, noise), -truth, rtol=2e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_it_ranks_like_the_certificate_on_a_trained_network(trained, digits):
    (x, y), noise = (part[:120] for part in digits.test), sj.Gaussian(0.25)
    cert = sj.certify(KEY, trained, x, noise, num_samples=5000)
    soft = sj.soft_radius(sj.noisy_logits(KEY, trained, x, noise, num_samples=256), y, 0.25)
    right = cert.prediction == y
    assert stats.spearmanr(soft[right], cert.radius[right]).statistic > 0.9


def test_batch_statistics_are_updated_under_grad():
    model = nnx.BatchNorm(2, momentum=0, rngs=nnx.Rngs(0))
    nnx.grad(
        lambda model: sj.noisy_logits(
            KEY, model, jnp.full((8, 2), 5.0), sj.Gaussian(0.1), num_samples=4
        ).sum()
    )(model)
    np.testing.assert_allclose(model.mean[...], 5, atol=0.1)
