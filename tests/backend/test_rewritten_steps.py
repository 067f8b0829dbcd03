"""The passes for a training step leave JAX's own gradients as they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend.tuning import CPU
from smoothjax._passes.cpu import convolution_gradients
from smoothjax._passes.cpu.convolution_gradients import RewriteConvolutions
from smoothjax._passes.cpu.convolutions import pad_beforehand
from smoothjax._passes.cpu.pooling_gradients import rewrite_pooling_gradients
from smoothjax._passes.cpu.sums import sum_by_products
from smoothjax._program.interpreter import run_program
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY

LAYOUTS = [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")]


def whole_numbers(rng, *shape):
    """Their sums are exact in any order, so results can be compared bit for bit."""
    return rng.integers(-3, 4, shape).astype(np.float32)


def after(one_pass, function, x):
    """The function's value once it has been rewritten."""
    program = trace_model(function, x, len(x))
    rewritten = one_pass(program)
    assert rewritten.body != program.body
    return jax.jit(run_program)(rewritten, x)


def by_definition(
    x,
    kernel,
    *,
    window_strides,
    padding,
    dimension_numbers,
    lhs_dilation=(1, 1),
    rhs_dilation=(1, 1),
):
    """A convolution as a sum of products, since XLA's own can be wrong on JAX 0.10.2."""
    of_images, of_kernel, _ = dimension_numbers
    x = jnp.einsum(f"{of_images}->NHWC", x)
    kernel = jnp.einsum(f"{of_kernel}->HWIO", kernel)
    spatial = [(*ends, gap - 1) for ends, gap in zip(padding, lhs_dilation, strict=True)]
    x = jax.lax.pad(x, np.float32(0), [(0, 0, 0), *spatial, (0, 0, 0)])

    def under(axis, tap):
        reach = (kernel.shape[axis] - 1) * rhs_dilation[axis]
        start = tap * rhs_dilation[axis]
        return slice(start, start + x.shape[1 + axis] - reach, window_strides[axis])

    taps = np.ndindex(kernel.shape[:2])
    total = sum(x[:, under(0, row), under(1, column)] @ kernel[row, column] for row, column in taps)
    return jnp.einsum(f"NHWC->{of_images}", total)


def value_and_gradients(layer, x, *weights):
    output, pull_back = jax.vjp(layer, x, *weights)
    slopes = whole_numbers(np.random.default_rng(0), *output.shape)
    return jnp.concatenate([array.ravel() for array in (output, *pull_back(slopes))])


@pytest.mark.parametrize("seed", range(16))
def test_any_convolution_keeps_its_gradients(seed, monkeypatch):
    monkeypatch.setattr(convolution_gradients, "_SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(convolution_gradients, "_FEWEST_PATCHES", 20)  # Several groups of images.
    rng = np.random.default_rng(seed)
    layout = LAYOUTS[seed % 2]
    sizes = {"N": 6, "C": 5, "H": rng.integers(7, 10), "W": rng.integers(7, 10)}
    kernel_sizes = {"I": 5, "O": 3, "H": rng.integers(1, 5), "W": rng.integers(1, 5)}
    x = whole_numbers(rng, *(sizes[axis] for axis in layout[0]))
    kernel = whole_numbers(rng, *(kernel_sizes[axis] for axis in layout[1]))
    dilation = {13: "lhs_dilation", 14: "lhs_dilation", 15: "rhs_dilation"}.get(seed)
    layer = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1) if dilation else rng.integers(1, 4, 2).tolist(),
        padding=rng.integers(-1, 4, (2, 2)).tolist(),
        dimension_numbers=layout,
        **({dilation: (2, 2)} if dilation else {}),
    )

    def function(x):
        return value_and_gradients(layer, x, kernel)

    rewritten = after(RewriteConvolutions(in_bfloat16=False), function, x)
    oracle = functools.partial(by_definition, **layer.keywords)
    expected = jax.jit(lambda x: value_and_gradients(oracle, x, kernel))(x)
    np.testing.assert_array_equal(rewritten, expected)


@pytest.mark.parametrize(
    ("channels", "precision", "is_rounded"),
    [(8, None, True), (8, "highest", False), (3, None, False)],
)
def test_bfloat16_spares_the_inputs_and_a_stated_precision(channels, precision, is_rounded):
    x = np.full((2, 1, 1, channels), 1 + 2**-12, np.float32)  # In bfloat16 that is 1.
    kernel = np.eye(channels, dtype=np.float32)[None, None]

    def copy(x):
        options = {"dimension_numbers": LAYOUTS[0], "precision": precision}
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", **options)

    found = after(RewriteConvolutions(in_bfloat16=True), copy, x)
    np.testing.assert_array_equal(found, np.ones_like(x) if is_rounded else x)


@pytest.mark.parametrize(
    ("sides", "size", "padding", "dilation"),
    [
        ((2, 2), (3, 3), [(1, 1), (1, 1)], 1),
        ((1, 5), (3, 3), [(1, 1), (0, 1)], 1),
        ((9, 7), (1, 2), [(-1, 1), (0, -1)], 1),
        ((4, 5), (2, 2), [(-1, 1), (2, -2)], 2),
    ],
)
def test_padding_beforehand_gives_the_same(sides, size, padding, dilation):
    rng = np.random.default_rng(0)
    x = whole_numbers(rng, 6, *sides, 5)
    kernel = whole_numbers(rng, *size, 5, 3)
    settings = {"window_strides": (1, 2), "padding": padding, "lhs_dilation": (dilation,) * 2}

    def layer(x):
        return jax.lax.conv_general_dilated(x, kernel, dimension_numbers=LAYOUTS[0], **settings)

    expected = by_definition(x, kernel, dimension_numbers=LAYOUTS[0], **settings)
    np.testing.assert_array_equal(after(pad_beforehand, layer, x), expected)


@pytest.mark.parametrize("seed", range(6))
def test_a_max_pooling_keeps_its_gradient_also_among_ties(seed):
    rng = np.random.default_rng(seed)
    x = whole_numbers(rng, 2, *rng.integers(6, 10, 2), 3)
    layer = functools.partial(
        nnx.max_pool,
        window_shape=tuple(rng.integers(2, 4, 2).tolist()),
        strides=tuple(rng.integers(1, 4, 2).tolist()),
        padding=tuple(map(tuple, rng.integers(0, 2, (2, 2)).tolist())),
    )
    function = functools.partial(value_and_gradients, layer)
    rewritten = after(rewrite_pooling_gradients, function, x)
    np.testing.assert_array_equal(rewritten, jax.jit(function)(x))


@pytest.mark.parametrize("shape", [(4, 16, 16, 8), (1031, 9)])
def test_a_sum_for_each_channel_stays(shape):
    x = whole_numbers(np.random.default_rng(0), *shape)
    axes = tuple(range(x.ndim - 1))
    np.testing.assert_array_equal(after(sum_by_products, lambda x: x.sum(axes), x), x.sum(axes))


@pytest.mark.skipif(not CPU.folding_options, reason="this release of JAX keeps its own step")
@pytest.mark.optimised
def test_fit_takes_the_step_that_a_plain_loop_takes():
    """With oneDNN, which XLA would also hand the bias, the activation and a shortcut."""

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = nnx.Conv(3, 16, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(16, rngs=rngs)
            self.second = nnx.Conv(16, 16, (3, 3), strides=2, rngs=rngs)
            self.head = nnx.Linear(16, 2, rngs=rngs)

        def __call__(self, x):
            x = nnx.max_pool(nnx.silu(self.norm(self.first(x))), (2, 2), (2, 2))
            x = self.second(x)
            return self.head((x + nnx.silu(x)).mean((1, 2)))

    def weights(model):
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(nnx.state(model))])

    model = Net(nnx.Rngs(0))
    x = np.random.default_rng(0).random((16, 16, 16, 3), np.float32)
    # With so little noise the order of the inputs, which `fit` shuffles, does not matter.
    fields = {"loss": sj.gaussian_loss, "num_samples": 1, "optimizer": optax.sgd(1.0)}
    recipe = sj.Recipe(sj.Gaussian(1e-5), steps=1, **fields)
    labels = np.arange(16) // 12
    state, _ = jax.jit(sj.Recipe.step)(recipe, KEY, recipe.init(model), x, labels)
    fitted = sj.fit(KEY, model, x, labels, recipe, epochs=1, batch_size=16, progress=False)

    change = np.linalg.norm(weights(state.model()) - weights(model))
    difference = np.linalg.norm(weights(fitted) - weights(state.model()))
    assert difference < 0.01 * change  # bfloat16 has 8 bits.
