"""The differentiable routes run a model as safely as `certify` does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.nn import relu

import smoothjax as sj
from smoothjax._data.intake import Intake
from tests.helpers import KEY, assert_same

NOISE = sj.Gaussian(0.5)
POINT = np.float32([[1, 0]])
LABEL = np.array([0])
IMAGES = np.float32(np.random.default_rng(0).normal(size=(2, 8, 8, 32)))

ROUTES = {
    "vote_shares": lambda model: sj.vote_shares(
        KEY, model, POINT, NOISE, num_samples=4, temperature=1.0
    ),
    "attack": lambda model: sj.attack(KEY, model, POINT, LABEL, NOISE, radius=0.5, num_steps=1),
    "boundary_shift": lambda model: sj.boundary_shift(KEY, model, POINT, LABEL, NOISE),
    "noisy_logits": lambda model: sj.noisy_logits(KEY, model, POINT, NOISE, num_samples=4),
    "teacher": lambda model: sj.catrs_loss(
        KEY, lambda x: x + np.float32([9, 0]), POINT, LABEL, NOISE, num_steps=1, teacher=model
    ),
}


def with_rule(function):
    """The same function, whose backward pass calls a compiled function too."""
    backward = jax.jit(lambda x, cotangent: jax.vjp(function, x)[1](cotangent))
    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda x: (function(x), x), backward)
    return ruled


def in_loop(function):
    def turn(x, _):
        return function(x), None

    return lambda x: jax.lax.scan(turn, x, length=1)[0]


WRAPPERS = {
    "jit": jax.jit,
    "inline": functools.partial(jax.jit, inline=True),
    "checkpoint": jax.checkpoint,
    "loop": in_loop,
    "rule": with_rule,
}


def linear():
    net = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    net.kernel[...] = jnp.array([[1.0, -1.0], [0.0, 0.0]])
    return net


@pytest.mark.parametrize(
    ("route", "wrapper"),
    [(route, "jit") for route in ROUTES] + [("attack", name) for name in list(WRAPPERS)[1:]],
)
def test_the_current_weights_are_used(route, wrapper):
    net = linear()
    model = WRAPPERS[wrapper](lambda x: net(x))
    before = ROUTES[route](model)
    net.kernel[...] = -net.kernel[...]
    after = ROUTES[route](model)
    np.testing.assert_allclose(after, ROUTES[route](net), atol=1e-5)
    assert not np.allclose(after, before, atol=0.01)


def test_fit_and_a_compiled_step_use_the_current_teacher():
    teacher, student = linear(), linear()
    compiled = jax.jit(lambda x: teacher(x))
    options = {"loss": sj.gaussian_loss, "optimizer": optax.sgd(0.0)}
    recipe = sj.Recipe(NOISE, steps=1, teacher=teacher, **options)
    step = jax.jit(sj.Recipe.step)

    def divergences():
        found = [step(recipe, KEY, recipe.init(student), POINT, LABEL)[1]["distillation"]]
        sj.fit(
            KEY,
            student,
            POINT,
            LABEL,
            NOISE,
            epochs=1,
            teacher=compiled,
            on_epoch=lambda _, metrics: found.append(metrics["distillation"]),
            progress=False,
            **options,
        )
        return np.array(found)

    assert (abs(divergences()) < 1e-6).all()  # The two are the same network.
    teacher.kernel[...] = -teacher.kernel[...]
    assert (divergences() > 0.3).all()


def pooled(x):
    return relu(relu(x) + 1).max((1, 2))[:, :4]


def in_bfloat16(function):
    return lambda x: function(x.astype("bfloat16")).astype("float32")


@pytest.mark.parametrize("wrapper", ["jit", "checkpoint", "rule"])
def test_bfloat16_gives_the_shares_of_float32(wrapper):
    def shares(model):
        return sj.vote_shares(KEY, model, IMAGES, NOISE, num_samples=8, temperature=1.0)

    found = shares(WRAPPERS[wrapper](in_bfloat16(pooled)))
    np.testing.assert_allclose(found, shares(pooled), atol=0.01)


class Net(nnx.Module):
    def __init__(self, dtype):
        rngs = nnx.Rngs(0)
        self.first = nnx.Conv(32, 32, (3, 3), use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.5, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.scale = nnx.Param(jnp.ones((1, 1, 1, 32)))
        self.head = nnx.Linear(32, 4, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(relu(self.norm(self.first(x))))
        x = relu(x / self.scale[...].astype(x.dtype) + 1)
        return self.head(x.mean((1, 2)).astype("float32"))


def test_bfloat16_gives_the_gradients_and_statistics_of_float32():
    def loss(net):  # The closure hides the module, whose state must change all the same.
        logits = sj.noisy_logits(KEY, lambda x: net(x), IMAGES, NOISE, num_samples=8)
        return sj.gaussian_loss(logits, np.array([0, 1])).mean()

    def train(dtype):
        net = Net(dtype)
        gradients = nnx.jit(nnx.grad(loss))(net)
        assert net.dropout.rngs.count[...] == 1
        return jax.tree.leaves((gradients, net.norm.mean[...], net.norm.var[...]))

    for half, full in zip(train(jnp.bfloat16), train(None), strict=True):
        np.testing.assert_allclose(half, full, atol=0.1 * abs(full).max() + 1e-3)


def test_fit_adds_up_the_gradient_of_a_bias_in_float32():
    """Each pixel gives the bias the same term. A sum in bfloat16 would stop at 256 of them."""

    def bias_after_a_step(dtype):
        layer = nnx.Linear(32, 2, dtype=dtype, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        net = nnx.Sequential(layer, lambda x: x.mean((1, 2)))
        options = {"loss": sj.gaussian_loss, "optimizer": optax.sgd(1.0), "num_samples": 16}
        net = sj.fit(KEY, net, IMAGES, np.array([0, 0]), NOISE, epochs=1, progress=False, **options)
        return net.layers[0].bias[...]

    # Both classes start at a half, and the gradient of the cross-entropy is that less the label.
    np.testing.assert_allclose(bias_after_a_step(jnp.bfloat16), [0.5, -0.5], atol=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_keeps_its_own_rules_for_derivatives(dtype):
    rounded = jax.custom_jvp(lambda x: jnp.round(x))
    rounded.defjvp(lambda values, tangents: (jnp.round(values[0]), 3 * tangents[0]))

    def total(x):
        model = jax.jit(lambda rows: rounded(rows.astype(dtype)).astype("float32"))
        return sj.noisy_logits(KEY, model, x, NOISE, num_samples=1).sum()

    for differentiate in (jax.grad, jax.jacfwd):
        np.testing.assert_array_equal(differentiate(total)(POINT), [[3, 3]])


def test_a_model_in_float32_gets_no_barriers():
    def logits(model, x):
        return sj.noisy_logits(KEY, model, x, NOISE, num_samples=2)

    def barriers(model):
        return str(jax.make_jaxpr(functools.partial(logits, model))(IMAGES)).count("barrier")

    assert barriers(pooled) == barriers(jax.jit(pooled)) == 1  # That is the noise's own.
    assert barriers(in_bfloat16(pooled)) > 1 or jax.default_backend() != "cpu"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="The fault is the CPU's.")
def test_bfloat16_that_no_barrier_can_reach_is_refused():
    model = jax.custom_batching.custom_vmap(in_bfloat16(pooled))
    model.def_vmap(lambda size, batched, x: (jax.lax.map(model, x), True))
    with pytest.raises(ValueError, match="bfloat16 inside"):
        sj.noisy_logits(KEY, model, IMAGES, NOISE, num_samples=1)


def test_a_model_that_needs_values_still_runs_from_python():
    def model(x):
        return x if x.sum() < 100 else -x

    found = sj.noisy_logits(KEY, model, POINT, NOISE, num_samples=4)
    np.testing.assert_array_equal(found, ROUTES["noisy_logits"](lambda x: x))


@pytest.mark.parametrize("wrapper", [nnx.jit, nnx.remat], ids=["jit", "remat"])
def test_statistics_change_once_behind_a_wrapper_of_flax(wrapper):
    norm = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
    call = wrapper(lambda norm, x: norm(x))
    sj.noisy_logits(KEY, lambda x: call(norm, x), POINT, NOISE, num_samples=4)
    copies = ROUTES["noisy_logits"](lambda x: x)
    # The mean starts at 0, and one update takes it half of the way to that of the batch.
    np.testing.assert_allclose(norm.mean[...], copies.mean((0, 1)) / 2, atol=1e-6)


TABLE_ROUTES = {
    "vote_shares": lambda model, x: sj.vote_shares(
        KEY, model, x, NOISE, num_samples=4, temperature=1.0
    ),
    "attack": lambda model, x: sj.attack(KEY, model, x, LABEL, NOISE, radius=0.5, num_steps=1),
    "noisy_logits": lambda model, x: sj.noisy_logits(KEY, model, x, NOISE, num_samples=4),
    "top_k": lambda model, x: sj.certify_top_k(KEY, model, x, LABEL, NOISE, k=1, num_samples=99),
    "fit": lambda model, x: nnx.state(
        sj.fit(KEY, model, x, LABEL, NOISE, epochs=1, loss=sj.gaussian_loss, progress=False)
    ),
}


@pytest.mark.parametrize("route", TABLE_ROUTES)
def test_the_columns_of_a_table_are_matched_by_name(route):
    pandas = pytest.importorskip("pandas")
    model = linear()
    model.intake = Intake(columns=("near", "far"))
    swapped = pandas.DataFrame({"far": POINT[:, 1], "near": POINT[:, 0]})
    assert_same(TABLE_ROUTES[route](model, swapped), TABLE_ROUTES[route](model, POINT))
