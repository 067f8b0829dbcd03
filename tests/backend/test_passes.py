"""Each pass leaves a program computing the same, and so does oneDNN where it is allowed."""

import functools
import warnings

import jax
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend import tuning
from smoothjax._backend.compilation import Compilation
from smoothjax._backend.tuning import CPU
from smoothjax._passes.channels import pad_channels
from smoothjax._passes.cpu import releases
from smoothjax._passes.cpu.convolutions import pair_pixels, put_channels_last
from smoothjax._passes.cpu.onednn import suits_onednn
from smoothjax._passes.folding import fold
from smoothjax._program.interpreter import apply_step, run_program
from smoothjax._program.primitives import Kind
from smoothjax._program.rewriting import rewrite
from smoothjax._program.tracing import trace_model

SIZE = 4  # Of every axis, so that any may be mistaken for another.


def random_network(seed):
    """Each layer may take any earlier value, so that many values have several users."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32) / 2

    def convolve(x, _):
        kernel, layout = normal(*[rng.choice([1, 3])] * 2, SIZE, SIZE), ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    layers = [
        convolve,
        lambda x, _: convolve(x, _) + normal(SIZE),
        lambda x, _: (convolve(x, _) - normal(SIZE)) * normal(SIZE) + normal(SIZE),
        lambda x, _: x @ normal(SIZE, SIZE),
        *[lambda x, _: jax.nn.relu(x), lambda x, y: x + y] * 2,
        lambda x, y: y - x,
        jax.numpy.maximum,
        lambda x, _: jax.numpy.maximum(x[..., :2], x[..., 2:]) @ normal(2, SIZE),
        lambda x, _: jax.nn.relu(x[..., 1:3] + normal(2)) @ normal(2, SIZE),
        lambda x, _: x + normal(SIZE),
        lambda x, _: normal(SIZE) - x,
        lambda x, _: normal(SIZE) * x,
        lambda x, _: x / 3 + 0.5,
        lambda x, _: jax.numpy.maximum(x, 0.25),
        lambda x, _: nnx.max_pool(x, (3, 3), padding="SAME"),
        lambda x, _: (x.reshape(SIZE, -1) + normal(SIZE**3)).reshape(x.shape),
    ]

    def network(x):
        values = [x, convolve(x, None)]
        for _ in range(24):
            x, y = values[-rng.choice([1, 1, 2])], values[rng.integers(len(values))]
            values.append(layers[rng.integers(len(layers))](x, y))
        return (values[-1] + values[-2] + values[rng.integers(len(values))]).reshape(SIZE, -1)

    return network


@pytest.mark.parametrize("seed", range(12))
def test_random_networks(seed):
    x = np.random.default_rng(seed).standard_normal((SIZE,) * 4, np.float32)
    program = trace_model(random_network(seed), x, SIZE)
    assert suits_onednn(program)
    options = dict(CPU.options + CPU.folding_options)  # Without oneDNN, this still tests `fold`.
    folded = jax.jit(lambda p, x: run_program(fold(p), x), compiler_options=options)(program, x)
    plain = jax.jit(run_program)(program, x)
    np.testing.assert_allclose(folded, plain, atol=1e-4 * np.abs(plain).max())


def test_onednn_is_used_on_the_tested_release_alone():
    assert bool(CPU.folding_options) == (jax.__version__ == "0.12.1")


@pytest.mark.parametrize("axes", [("NCHW", "OIHW", "NCHW"), ("HCNW", "WIOH", "CWHN")])
def test_a_convolution_is_the_same_with_its_channels_last(axes):
    sizes, random = {"N": 2, "C": 4, "H": 5, "W": 6}, np.random.default_rng(0)
    x = random.random([sizes[axis] for axis in axes[0]], np.float32)
    kernel = random.random([{"O": 6, "I": 2, "H": 2, "W": 3}[axis] for axis in axes[1]], np.float32)

    def model(x):
        options = {"dimension_numbers": axes, "feature_group_count": 2, "rhs_dilation": (2, 1)}
        return jax.lax.conv_general_dilated(x, kernel, (1, 2), [(1, 0), (0, 2)], **options)

    run = functools.partial(Compilation((put_channels_last,)).run, trace_model(model, x, len(x)))
    np.testing.assert_allclose(run(x), model(x), rtol=1e-6)
    assert "lhs_spec=(0, 3, 1, 2), rhs_spec=(3, 2, 0, 1)" in str(jax.make_jaxpr(run)(x))


@pytest.mark.parametrize(
    ("dtype", "groups", "channels"), [("float32", 1, 4), ("bfloat16", 1, 8), ("float32", 3, 3)]
)
def test_a_stem_is_the_same_with_sixteen_bytes_of_channels(dtype, groups, channels):
    random = np.random.default_rng(0)
    # Small whole numbers add up exactly, in any order.
    x = jax.numpy.asarray(random.integers(-2, 3, (2, 3, 5, 5)), dtype)
    kernel = jax.numpy.asarray(random.integers(-2, 3, (6, 3 // groups, 3, 3)), dtype)

    def model(x):
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)

    padded = pad_channels(trace_model(model, x, len(x)))
    assert padded.body.operations[-1].operand_types[0].shape[1] == channels
    np.testing.assert_array_equal(run_program(padded, x), model(x))


@pytest.mark.parametrize(
    ("width", "channels", "paired"), [(6, 16, True), (5, 16, False), (6, 32, False)]
)
def test_pairing_pixels_changes_no_bit(width, channels, paired):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 4, width, 16), np.float32)
    kernel = random.standard_normal((3, 3, 16, channels), np.float32)

    def model(x):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)

    program = trace_model(model, x, len(x))
    run = jax.jit(run_program, compiler_options=dict(CPU.options))
    assert (pair_pixels(program).body != program.body) == paired
    np.testing.assert_array_equal(run(pair_pixels(program), x), run(program, x))


def test_a_rule_reaches_into_control_flow_and_may_capture_arrays():
    x = np.float32([[1, 2]])
    extra = np.float32([10, 20])

    def model(x):
        doubled, _ = jax.lax.scan(lambda h, _: (h * 2, None), x, length=2)
        return jax.lax.cond(x[0, 0] > 0, lambda h: h * 3, lambda h: h, doubled)

    def adding_to_products(editor, step):
        if step.kind is not Kind.MULTIPLY:
            return editor.keep(step)
        operands = editor.operands(step)
        return editor.call(lambda *both: apply_step(step, *both)[0] + extra[None], *operands)

    program = trace_model(model, x, 1)
    first, second = (rewrite(program, adding_to_products) for _ in range(2))
    assert first.body == second.body != program.body
    assert rewrite(program, lambda editor, step: editor.keep(step)).body == program.body
    expected = ((x * 2 + extra) * 2 + extra) * 3 + extra
    np.testing.assert_array_equal(jax.jit(run_program)(first, x), expected)


def test_a_user_of_an_untested_release_is_told_once(monkeypatch):
    monkeypatch.setattr(tuning, "IS_TESTED", False)
    releases.tell_of_slower_path.cache_clear()

    def trace_a_call(model):
        def counts(x):
            return sj.sample_counts(jax.random.key(0), model, x, sj.Gaussian(1.0), num_samples=4)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jax.eval_shape(counts, np.zeros((1, 2), np.float32))
        return sum("slower path" in str(warning.message) for warning in caught)

    # Only a model with a maximum is slower for it.
    assert [trace_a_call(model) for model in (jax.numpy.sin, jax.nn.relu, jax.nn.relu)] == [0, 1, 0]
