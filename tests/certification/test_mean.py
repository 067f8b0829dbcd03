"""`certify_mean`, on outputs whose smoothed mean is known.

For a standard normal e, the mean of Phi(w (x + sigma e)) is Phi(w x / sqrt(1 + w^2 sigma^2)). That
output rises along one direction, so the worst shift is simply x - radius, and the bound is tight.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.scipy.special import ndtr
from jax.sharding import AxisType, Mesh
from scipy import stats

import smoothjax as sj
from smoothjax._backend import tuning
from tests.helpers import KEY, Counted, assert_rate_at_most, assert_same, column

UNIT = sj.Gaussian(1.0)
NOISE = sj.Gaussian(0.5)


def true_mean(x, sigma=1.0, weight=1.0):
    return ndtr(weight * x / jnp.sqrt(1 + (weight * sigma) ** 2))


def certified(model, x, noise=NOISE, **options):
    defaults = {"bounds": (0, 1), "radius": 0.25, "num_samples": 1000}
    return sj.certify_mean(KEY, model, x, noise, **defaults | options)


def exact_lower(reached, total, level, shift):
    """The bound on an output in [0, 1] by SciPy, from the samples that reached each edge."""
    reached = np.asarray(reached, float)
    probability = stats.beta.ppf(level, np.maximum(reached, 1e-9), total - reached + 1)
    return stats.norm.cdf(stats.norm.ppf(probability) - shift).mean(-1)


@pytest.fixture(scope="module")
def table():
    x = jnp.array([1.0, 3.0, 4.0])
    return sj.certify_mean(KEY, ndtr, x, UNIT, bounds=(0, 1), radius=0.5, alpha=0.002)


@pytest.mark.optimised
def test_it_is_as_tight_as_its_formula(table):
    """At 100,000 samples and 0.001 a side. The published band gives 0.629, 0.875 and 0.485."""
    x = np.array([1.0, 3.0, 4.0])
    radii = np.array([0.5, 1.0, 2.5])
    edges = np.arange(1, 1025) / 1024
    expected_counts = 100_000 * stats.norm.sf(stats.norm.ppf(edges)[None] - x[:, None])
    formula = exact_lower(expected_counts, 100_000, 0.001 / 1024, radii[:, None])
    np.testing.assert_allclose(formula, [0.632, 0.914, 0.773], atol=0.003)

    lower, upper = (np.diagonal(side) for side in table.at(radii))
    # The tolerances are three standard errors of the samples, and more for a far tail.
    assert np.all(np.abs(lower - formula) < [0.003, 0.003, 0.012])
    assert np.all(lower < true_mean(x - radii))
    assert np.all((upper > true_mean(x + radii)) & (upper < true_mean(x + radii) + 0.008))
    np.testing.assert_allclose(table.mean, true_mean(x), atol=0.002)
    assert_same(table.at(0.5), sj.Interval(table.lower, table.upper))


@pytest.mark.optimised
def test_the_radius_is_the_largest_that_keeps_the_threshold(table):
    """The mean crosses 1/2 at 0, and 0.9 at 1.81."""
    radius = np.asarray(table.radius_above(0.5))
    assert np.all((radius < [1, 3, 4]) & (radius > [0.95, 2.7, 3.2]))
    assert np.all(np.diagonal(table.at(radius).lower) > 0.5)
    assert np.all(np.diagonal(table.at(radius + 1e-4).lower) <= 0.5)
    below = table.radius_below(0.9)
    assert 0.77 < below[0] < 0.81
    assert below[1] == below[2] == 0
    assert_same(table.radius_above(np.array([-0.1, 1.0, np.inf])), np.array([np.inf, 0, 0]))
    assert "0.631" in repr(table) and "<table" in table._repr_html_()


@pytest.mark.optimised
@pytest.mark.parametrize("num_bins", [1, 8])
def test_coverage(num_bins):
    """An output with a level for each edge loses nothing to the bins, so it can really fail."""
    levels = np.arange(1, num_bins + 1) / (num_bins + 1)
    steps = np.float32(stats.norm.ppf(levels))

    def stairs(x):
        return (x >= steps[None]).mean(1)

    options = {"num_samples": 200, "alpha": 0.1, "num_bins": num_bins}
    bound = certified(stairs, jnp.zeros((4000, 1)), UNIT, **options)
    radii = np.array([0, 0.5, 2.0])
    lower, upper = bound.at(radii)
    least = stats.norm.sf(steps[None] + radii[:, None]).mean(1, keepdims=True)
    too_high = (lower > least).any(0)
    too_low = (upper < 1 - least).any(0)
    for wrong in (too_high, too_low):
        assert_rate_at_most(wrong, 0.05)
    if num_bins == 1:  # This is one binomial bound, which should use most of its share of alpha.
        assert min(too_high.mean(), too_low.mean()) > 0.025


@pytest.mark.parametrize("bounds", [(0, 1), (-0.1, 0.3), (1000, 1000.7), (-3e20, 1e20)])
def test_it_rounds_outwards_and_by_little(bounds):
    """A constant output gives known counts. These lie just beside the edges of 10 bins."""
    low, high = bounds
    edges = np.float32(np.linspace(low, high, 11)[1:-1])
    values = np.concatenate([np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    options = {"bounds": bounds, "radius": 0.0, "num_bins": 10, "num_samples": 100}
    bound = certified(lambda x: jnp.tile(values, (len(x), 1)), column(0), **options)
    shares = (values.astype(float) - low) / (high - low)
    slack = 1e-4 * (high - low) + 1e-6 * max(abs(low), abs(high))
    for radius in (0.0, 1.0):
        lower, upper = np.float64(bound.at(radius))[:, 0]
        kept = exact_lower([100], 100, 0.001 / 20, radius / 0.5)
        for gained, share in [(lower - low, shares), (high - upper, 1 - shares)]:
            # Rounding may choose the next bin, but never gains more than the output is worth.
            assert np.all(gained <= kept * share * (high - low))
            assert np.all(gained >= kept * (share - 0.1) * (high - low) - slack)


def test_an_output_at_a_bound_between_two_floats_loses_no_bin():
    """Float32 rounds 0.1 up and 0.7 down, so neither output equals its widened bound."""
    options = {"bounds": (0.1, 0.7), "radius": 0.0, "num_bins": 1, "num_samples": 100}
    bound = certified(lambda x: jnp.tile(jnp.array([0.1, 0.7]), (len(x), 1)), column(0), **options)
    gained = np.array([0.7 - bound.upper[0, 0], bound.lower[0, 1] - 0.1])
    exact = 0.6 * exact_lower([100], 100, 0.001 / 2, 0)
    assert np.all((exact - 1e-4 < gained) & (gained < exact))


def test_each_output_has_its_own_bounds_and_each_feature_its_sigma():
    """The mean of a linear output moves with the input, and the last feature gets no noise."""
    noise = sj.Gaussian([0.5, 2.0, 0.0])
    x = jnp.array([[1.0, 10.0, 7.0]])
    bounds = [-3, -6, 6.9], [5, 26, 7.1]
    bound = certified(lambda x: x, x, noise, bounds=bounds, radius=0.5, num_samples=20_000)
    # The radius is one of the smallest sigma, so the second feature is covered for 2.
    reach = np.array([0.5, 2.0, 0.0])
    # At 20,000 samples, a fifth of each sigma is ample for the confidence bounds and the bins.
    for gap in (x - reach - bound.lower, bound.upper - x - reach):
        assert np.all((gap >= 0) & (gap < np.array([0.1, 0.4, 0.002])))


@pytest.mark.slow
@pytest.mark.parametrize("noise", [sj.CorrelatedGaussian(0.5, [[0, 1]]), sj.QuantizedGaussian(0.5)])
def test_the_other_gaussian_families(noise):
    bound = certified(lambda x: ndtr(x[:, 0]), jnp.array([[1.0, 0.0]]), noise, num_samples=20_000)
    assert 0 < true_mean(0.75, 0.5) - bound.lower[0] < 0.02
    assert 0 < bound.upper[0] - true_mean(1.25, 0.5) < 0.02


def test_outputs_outside_and_nan_count_against_both_sides():
    def model(x):  # It is 1/2, but each of the others replaces that where x is positive.
        return jnp.hstack([jnp.where(x > 0, other, 0.5) for other in (jnp.nan, 2.0, -jnp.inf)])

    with pytest.warns(UserWarning, match="NaN"), pytest.warns(UserWarning, match="outside"):
        bound = certified(model, column(0, 9, np.nan), radius=0.0)
    assert np.all((bound.lower[0] > 0.2) & (bound.lower[0] < 0.25))
    assert np.all((bound.upper[0] > 0.75) & (bound.upper[0] < 0.8))
    assert np.all(bound.lower[1:] == 0) and np.all(bound.upper[1:] == 1)
    assert bound.num_nan[1].tolist() == [1000, 0, 0]
    assert bound.num_outside[1].tolist() == [0, 1000, 1000]
    assert bound.reason.tolist() == [0, 0, sj.Reason.BAD_INPUT]
    assert np.isnan(bound.mean[1:]).all()
    assert not bound.radius_above(-1)[1:].any()


def test_bad_traced_arguments_give_only_the_bounds():
    @jax.jit
    def run(radius, sigma):
        return certified(ndtr, jnp.ones(1), sj.Gaussian(sigma), radius=radius, num_bins=4)

    for radius, sigma in [(-0.1, 1.0), (np.nan, 1.0), (np.inf, 1.0), (0.1, -1.0)]:
        bound = run(radius, sigma)
        assert (bound.lower, bound.upper, bound.reason) == (0, 1, sj.Reason.BAD_ARGUMENT)


class Wider(sj.Gaussian):
    pass


@pytest.mark.parametrize(
    "options, message",
    [
        ({"noise": sj.Laplace(1.0)}, "Gaussian shift bound"),
        ({"noise": sj.Ablation(0.1)}, "Gaussian shift bound"),
        ({"noise": Wider(1.0)}, "Gaussian shift bound"),
        ({"bounds": (1, 0)}, "first below the second"),
        ({"bounds": (0, np.inf)}, "must be finite"),
        ({"bounds": (np.nan, 1)}, "must be finite"),
        ({"bounds": 1}, "least and the greatest"),
        ({"bounds": (0, 1, 2)}, "least and the greatest"),
        ({"bounds": (0, [1, 2, 3])}, "does not broadcast"),
        ({"radius": -1}, "`radius`"),
        ({"num_bins": 0}, "`num_bins`"),
        ({"alpha": 1e-10}, "`alpha`"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certified(ndtr, jnp.zeros((1, 2)), **options)


def test_histograms_that_the_device_cannot_hold_are_refused(monkeypatch):
    monkeypatch.setattr(tuning, "_describe", lambda device: ("gpu", 10**9))
    with pytest.raises(ValueError, match=r"100 inputs x 3,072 outputs x 1,024 bins"):
        certified(ndtr, np.zeros((100, 3072), np.float32))


def lower_and_upper(weight, x, sigma, radius, **options):
    noise = sj.Gaussian(sigma)
    bound = certified(lambda v: ndtr(weight * v), x[None], noise, radius=radius, **options)
    return jnp.concatenate([bound.lower, bound.upper, bound.mean, bound.radius_above(0.6)])


def their_truth(weight, x, sigma, radius):
    means = true_mean(x + jnp.array([-1, 1, 0]) * radius, sigma, weight)
    crossing = stats.norm.ppf(0.6) * jnp.sqrt(1 + (weight * sigma) ** 2) / weight
    return jnp.append(means, x - crossing)


@pytest.mark.optimised
@pytest.mark.parametrize("through_model", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_gradients_are_those_of_the_true_extremes(through_model):
    arguments = tuple(jnp.float32([1.5, 1.0, 0.8, 0.5]))
    wanted = (0, 1, 2, 3) if through_model else (1, 2, 3)

    def results(*arguments):
        return lower_and_upper(*arguments, num_samples=200_000, through_model=through_model)

    found = jax.jit(jax.jacrev(results, wanted))(*arguments)
    truth = jax.jacrev(their_truth, wanted)(*arguments)
    np.testing.assert_allclose(found, truth, rtol=0.04, atol=0.006)


@pytest.mark.slow
@pytest.mark.parametrize("through_model", [True, False])
def test_each_output_of_each_input_has_its_own_gradient(through_model):
    x = jnp.array([[0.0, 1.0], [1.5, -0.5]])
    weights = jnp.array([[1.0, -2.0], [0.0, 3.0]])

    def weighted(x):
        bound = certified(ndtr, x, num_samples=50_000, through_model=through_model)
        return (weights * bound.upper).sum()

    truth = jax.grad(lambda x: (weights * true_mean(x + 0.25, 0.5)).sum())(x)
    np.testing.assert_allclose(jax.jit(jax.grad(weighted))(x), truth, atol=0.025)


@pytest.mark.slow
def test_with_few_samples_the_gradient_is_that_of_the_very_bound():
    """Differences of the bound under one key see its bins, so these are made very fine."""

    def results(arguments):
        return lower_and_upper(*arguments, num_samples=100, num_bins=2**16, alpha=0.1)[:3]

    arguments = jnp.array([1.5, 1.0, 0.8, 0.5])
    moves = 0.02 * jnp.eye(4)
    compiled = jax.jit(results)
    differences = [(compiled(arguments + move) - compiled(arguments - move)) for move in moves]
    found = jax.jit(jax.jacrev(results))(arguments)
    np.testing.assert_allclose(found.T, np.array(differences) / 0.04, atol=0.001)


@pytest.mark.slow
def test_a_bad_input_leaves_the_gradient_of_a_module_finite():
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    @nnx.jit
    @nnx.grad
    def gradient(layer, x):
        return certified(lambda x: nnx.sigmoid(layer(x)), x, num_bins=64).lower.sum()

    found = gradient(layer, column(1, np.nan))
    assert all(0.05 < leaf.item() < 0.5 for leaf in jax.tree.leaves(found))


@pytest.mark.slow
@pytest.mark.parametrize("axis", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_gives_the_same_gradient(axis):
    def gradients(mesh):
        def lower(weight, x):
            return certified(lambda v: ndtr(weight * v), x, num_bins=32, mesh=mesh).lower.sum()

        return np.hstack(jax.jit(jax.grad(lower, (0, 1)))(1.0, jnp.ones(2)))

    mesh = Mesh(jax.devices("cpu"), "devices", axis_types=(axis,))
    np.testing.assert_allclose(gradients(mesh), gradients(None), rtol=1e-3)


@pytest.mark.slow
def test_a_gradient_in_the_radius_alone_needs_no_jit():
    """Nothing that the engine gets is then traced, though `jax.grad` encloses it."""
    slope = jax.grad(lambda radius: certified(ndtr, jnp.ones(1), radius=radius).lower[0])(0.25)
    nearer, further = certified(ndtr, jnp.ones(1)).at([0.24, 0.26]).lower[:, 0].tolist()
    assert slope == pytest.approx((further - nearer) / 0.02, rel=0.01)


def test_no_inputs_give_no_bounds():
    gradient = jax.grad(lambda x: certified(ndtr, x, num_bins=4).lower.sum())
    assert jax.eval_shape(gradient, jnp.ones((0, 2))).shape == (0, 2)


@pytest.mark.slow
def test_a_model_without_a_gradient_needs_the_other_way():
    def outside_jax(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.pure_callback(lambda x: np.float32(x > 0), shape, x)

    def lower(x, model, **options):
        return certified(model, x, num_bins=1, num_samples=20_000, **options).lower[0]

    x = jnp.array([0.25])
    for model in (outside_jax, lambda x: x > 0):
        assert jax.jit(lower, static_argnums=1)(x, model) == pytest.approx(0.49, abs=0.01)
        with pytest.raises(TypeError, match="through_model=False"):
            jax.grad(lower)(x, model)
    # At the boundary, the probability rises by the normal density over sigma.
    slope = jax.grad(lower)(x, outside_jax, through_model=False)
    assert slope[0] == pytest.approx(stats.norm.pdf(0) / 0.5, rel=0.04)


def test_only_a_first_derivative_is_given():
    def lower(x):
        return certified(ndtr, x[None], num_bins=4).lower[0]

    with pytest.raises(TypeError, match="only a first derivative"):
        jax.eval_shape(jax.grad(jax.grad(lower)), 1.0)


@pytest.mark.slow
def test_the_samples_run_once_unless_a_gradient_is_taken():
    model = Counted(ndtr)
    jax.vmap(lambda x: certified(model, x[None], num_bins=4, batch_size=100).lower)(jnp.ones(1))
    assert 1000 <= model.take_rows() < 1500  # The check of the model's rows takes a few more.


def test_the_memory_does_not_grow_with_the_samples():
    def largest_array(transform, num_samples):
        def lower(x):
            return certified(ndtr, x, num_samples=num_samples, batch_size=1000).lower.sum()

        code = jax.jit(transform(lower)).lower(jnp.ones(2)).as_text()
        shapes = re.findall(r"tensor<((?:\d+x)+)", code)
        return max(np.prod([int(size) for size in shape.split("x")[:-1]]) for shape in shapes)

    largest = largest_array(lambda function: function, 10**4)
    assert largest_array(lambda function: function, 10**9) == largest
    # A backward pass keeps a counter for each call of the model, which is far less here.
    assert largest_array(jax.grad, 10**7) == largest
