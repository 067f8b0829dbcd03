"""Gradients of certificates, against the exact ones of a half-space and of a ball."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import smoothjax as sj
from tests.helpers import KEY, column, exact_score, threshold

N, INPUTS = 200, 3000


def expected_score(p, n=N, selection=100):
    """The exact mean of the certified score of two classes. A tie selects class 0."""
    k = np.arange(1, n + 1)
    z = np.maximum(exact_score(k, n, 0.001), 0)
    one = stats.binom.sf(selection // 2, selection, p)
    return one * (stats.binom.pmf(k, n, p) @ z) + (1 - one) * (stats.binom.pmf(k, n, 1 - p) @ z)


def slopes(function, *point):
    steps = 1e-5 * np.eye(len(point))
    return [(function(*(point + h)) - function(*(point - h))) / 2e-5 for h in steps]


def assert_mean(samples, truth):
    error = np.std(samples) / np.sqrt(len(samples))
    assert abs(np.mean(samples) - truth) < 4 * error + 2e-4, (np.mean(samples), truth, error)
    assert error < 0.03 * max(abs(truth), 1)  # Or a missing term could pass.


def ball(x):
    return threshold(1.5**2 - jnp.square(x).sum(1))


@functools.partial(jax.jit, static_argnums=(0, 3))
def estimates(model, x, sigma, selection):
    """The gradient for each of 3,000 copies of an input, and for 30 groups of them in sigma."""

    def radius(x, sigma, key):
        options = {"num_samples": N, "num_selection_samples": selection}
        return sj.certify(key, model, x, sj.Gaussian(sigma), **options).radius.sum()

    gradient = functools.partial(jax.grad(radius, (0, 1)), jnp.tile(x, (INPUTS // 30, 1)), sigma)
    in_x, in_sigma = jax.lax.map(gradient, jax.random.split(KEY, 30))
    return in_x.reshape(INPUTS, -1), in_sigma / (INPUTS // 30)


@pytest.mark.parametrize("distance", [0.15, 0.5, 1.25, 2.5])
def test_half_space_from_the_boundary_to_the_ceiling(distance):
    """With five selection samples, a wrong selection makes a fifth of the gradient at 0.5."""

    def exact(t, sigma):
        return sigma * expected_score(special.ndtr(t / sigma), selection=5)

    in_x, in_sigma = estimates(threshold, jnp.array([distance, 0, 0.0]), 0.5, 5)
    truth = slopes(exact, distance, 0.5)
    assert_mean(in_x[:, 0], truth[0])
    assert_mean(in_x[:, 1], 0)
    assert_mean(in_sigma, truth[1])


@pytest.mark.slow
@pytest.mark.parametrize("distance", [0.2, 1.0])
def test_ball(distance):
    def exact(t, sigma):
        return sigma * expected_score(stats.ncx2.cdf((1.5 / sigma) ** 2, 3, (t / sigma) ** 2))

    in_x, in_sigma = estimates(ball, jnp.array([distance, 0, 0.0]), 0.4, 100)
    truth = slopes(exact, distance, 0.4)
    assert_mean(in_x[:, 0], truth[0])
    assert_mean(in_sigma, truth[1])


def behind_a_callback(x, sign):
    def numpy(x):
        return np.stack([-x.sum(1), x.sum(1)], -1)

    shape = jax.ShapeDtypeStruct((len(x), 2), x.dtype)
    return jax.pure_callback(numpy, shape, x, vmap_method="sequential") * sign


@pytest.mark.slow
def test_a_callback_with_context_and_a_sigma_for_each_feature():
    x, signs = jnp.full((400, 2), 0.3), jnp.where(jnp.arange(400) % 2, 1.0, -1.0)[:, None]

    def radius(x, sigma):
        options = {"num_samples": N, "context": signs, "batch_size": 8192}
        return sj.certify(KEY, behind_a_callback, x, sj.Gaussian(sigma), **options).radius.mean()

    def exact(t, first, second):
        return first * expected_score(special.ndtr(t / np.hypot(first, second)))

    in_x, in_sigma = jax.grad(radius, (0, 1))(x, jnp.array([0.3, 0.4]))
    truth = slopes(exact, 0.6, 0.3, 0.4)
    assert_mean(400 * in_x[:, 1], truth[0])
    np.testing.assert_allclose(in_sigma, truth[1:], atol=0.04)


@pytest.mark.slow
def test_it_composes_with_vmap():
    def slope(key):
        share = functools.partial(sj.vote_shares, key, threshold, noise=sj.Gaussian(1.0))
        return jax.grad(lambda x: share(x)[0, 1])(column(0.0))[0, 0]

    assert_mean(jax.jit(jax.vmap(slope))(jax.random.split(KEY, 50)), stats.norm.pdf(0))


@pytest.mark.slow
def test_a_mesh_gives_the_same_gradient_and_other_norms_follow_the_radius(mesh):
    def gradient(size, **options):
        def total(x, scale):
            cert = sj.certify(KEY, threshold, x, sj.Laplace(scale), num_samples=N, **options)
            return size(cert).sum()

        return jax.jit(jax.grad(total, (0, 1)))(jnp.full((500, 4), 0.7), 0.5)

    def exact(t, scale):
        k = np.arange(N // 2, N + 1)
        radii = -scale * np.log(2 * stats.beta.isf(0.001, N - k + 1, k))
        return stats.binom.pmf(k, N, 1 - np.exp(-t / scale) / 2) @ np.maximum(radii, 0)

    in_x, in_scale = gradient(lambda cert: cert.radius)
    assert_mean(in_x[:, 0], slopes(exact, 0.7, 0.5)[0])
    assert in_scale / 500 == pytest.approx(slopes(exact, 0.7, 0.5)[1], abs=0.1)
    half_x, half_scale = gradient(lambda cert: cert.radius_in(2), mesh=mesh)
    np.testing.assert_allclose(2 * half_x, in_x, atol=1e-3)
    assert 2 * half_scale == pytest.approx(float(in_scale), rel=1e-2)


@pytest.mark.parametrize("temperature", [None, 0.02])
def test_vote_shares_under_correlated_noise(temperature):
    def share(x, sigma, f):
        noise = sj.CorrelatedGaussian(sigma, f[None])
        return sj.vote_shares(KEY, threshold, x, noise, temperature=temperature)[:, 1].mean()

    def exact(t, sigma, *f):
        return special.ndtr(t / np.linalg.norm((sigma * np.eye(2) + np.outer(f, f))[0]))

    point = 0.5, 0.4, 0.6, 0.3
    value, (in_x, in_sigma, in_f) = jax.jit(jax.value_and_grad(share, (0, 1, 2)))(
        jnp.full((400, 2), 0.5), 0.4, jnp.array([0.6, 0.3])
    )
    assert value == pytest.approx(exact(*point), abs=0.003)
    np.testing.assert_allclose(
        [in_x[:, 0].sum(), in_sigma, *in_f], slopes(exact, *point), atol=0.015
    )


def test_a_temperature_reaches_the_weights_by_their_own_rules():
    def share(bias):
        rounded = bias + jax.lax.stop_gradient(jnp.round(bias) - bias)
        return sj.vote_shares(
            KEY,
            lambda x: threshold(x + rounded),
            column(0.0, 0.0),
            sj.Gaussian(1.0),
            num_samples=20_000,
            temperature=0.1,
        )[:, 1].mean()

    assert jax.jit(jax.grad(share))(1.2) == pytest.approx(stats.norm.pdf(1), abs=0.015)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}])
def test_memory_is_flat(options):
    def scratch(n):
        def share(x):
            noise = sj.Gaussian(1.0)
            return sj.vote_shares(KEY, ball, x, noise, num_samples=n, **options)[0, 0]

        compiled = jax.jit(jax.grad(share)).lower(jnp.zeros((2, 500))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(1_000_000) < 1.2 * scratch(10_000)


class Doubled(sj.Gaussian):
    def draw(self, bits):
        return 2 * super().draw(bits)


def radius_of(x=0.5, noise=None, model=threshold, **options):
    noise = noise or sj.Gaussian(0.5)
    return sj.certify(KEY, model, x * column(1), noise, num_samples=100, **options).radius[0]


G, ONE, ZERO = sj.Gaussian(0.5), column(1), np.zeros(1, int)
REFUSED = {
    "weights": (lambda w: radius_of(model=lambda x: threshold(x + w)), "temperature"),
    "context": (
        lambda c: radius_of(model=lambda x, c: threshold(x + c), context=c * ONE),
        "context",
    ),
    "stopping": (lambda x: radius_of(x, stop=sj.StopWithin(0.1)), "early stopping"),
    "runner-up": (lambda x: radius_of(x, bound="runner_up"), "runner-up"),
    "uniform": (lambda x: radius_of(x, sj.Uniform(1.0)), "log_density"),
    "another draw": (lambda x: radius_of(x, Doubled(1.0)), "log_density"),
    "keep": (lambda keep: radius_of(noise=sj.Ablation(keep)), "log_density"),
    "twice": (jax.grad(radius_of), "none of its own"),
    "keep in training": (
        lambda k: sj.noisy_logits(KEY, threshold, ONE, sj.Ablation(k), num_samples=2).sum(),
        "jump",
    ),
    "quantile": (
        lambda x: sj.certify_quantile(KEY, jnp.sin, x * ONE, G, radius=0.1).lower.sum(),
        "vote_shares",
    ),
    "top k": (
        lambda x: sj.certify_top_k(KEY, threshold, x * ONE, ZERO, G, k=1).radius[0],
        "vote_shares",
    ),
    "pixels": (
        lambda x: sj.certify_segmentation(
            KEY, lambda v: jnp.stack([v, -v], -1), x * ONE, G, radius=0.1
        ).mean_iou(ZERO[None]),
        "noisy_logits",
    ),
    "accuracy": (
        lambda x: sj.certified_accuracy(sj.certify(KEY, threshold, x * ONE, G), ZERO, 0),
        "radius",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_no_gradient_is_silently_wrong(name):
    function, advice = REFUSED[name]
    with pytest.raises(TypeError, match=advice):
        jax.eval_shape(jax.grad(function), 0.4)


def compiled_jvp(function):
    return jax.jit(lambda x: jax.jvp(function, (x,), (x,)))


@pytest.mark.parametrize(
    "differentiate",
    [jax.jacfwd, jax.hessian, lambda function: jax.jacfwd(jax.jit(function)), compiled_jvp],
    ids=["jacfwd", "hessian", "jacfwd of jit", "jit of jvp"],
)
def test_forward_mode_says_what_to_use(differentiate):
    def radius(x):
        return sj.certify(KEY, threshold, x * ONE, G).radius[0]

    with pytest.raises(TypeError, match="vote_shares"):
        differentiate(radius)(0.4)


def test_a_certificate_may_be_a_constant_of_a_loss():
    def loss(w):
        return w * jax.lax.stop_gradient(
            radius := radius_of(model=lambda x: threshold(x + w))
        ), radius

    slope, radius = jax.jit(jax.grad(loss, has_aux=True))(0.4)
    assert slope == radius > 0


@pytest.mark.slow
def test_real_counts_have_two_derivatives_and_whole_ones_are_unchanged():
    def exact(k):
        return 0.5 * exact_score(k, 1000, 0.001)

    def radius(k):
        return sj.radius_from_counts(k, 1000, G)

    k = np.array([600.25, 900.5, 996, 998.7, 999.5, 1000])
    three = radius, jax.grad(radius), jax.grad(jax.grad(radius))
    value, first, second = jax.jit(lambda k: [jax.vmap(f)(k) for f in three])(k)
    np.testing.assert_allclose(value, exact(k) - 2.5e-5, atol=3e-6)
    np.testing.assert_allclose(first, (exact(k + 0.01) - exact(k - 0.01)) / 0.02, rtol=1e-3)
    curvature = (exact(k + 0.01) - 2 * exact(k) + exact(k - 0.01)) / 1e-4
    np.testing.assert_allclose(second, curvature, rtol=0.02, atol=2e-7)
    whole = np.arange(1001)
    np.testing.assert_allclose(radius(whole.astype(float)), radius(whole), rtol=0, atol=3e-7)
    assert sj.radius_from_counts(873.0, 1000, G, runner_up_count=127.0001) > 0
    for rounded in (jnp.bfloat16(900), 1000), (1e8, 10**8):
        with pytest.raises(TypeError, match="rounded up"):
            sj.radius_from_counts(*rounded, G)


@pytest.mark.parametrize(
    ("family", "scale", "options", "truth", "slope"),
    [
        (sj.Laplace, 0.5, {}, 2, 0),
        (sj.Uniform, 4.0, {}, 2, 0),
        (sj.Gaussian, 0.5, {}, 2, 0),
        (sj.Gaussian, 0.3, {"num_samples": 1000}, 0.739, 2.463),
    ],
)
def test_the_soft_radius_of_a_half_space(family, scale, options, truth, slope):
    def soft(scale):
        logits = sj.noisy_logits(KEY, threshold, column(2), family(scale), num_samples=20_000)
        return sj.soft_radius(logits, np.array([1]), family(scale), **options)[0]

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(soft))(scale), (truth, slope), atol=0.05)
