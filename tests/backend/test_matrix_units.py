"""oneDNN gets products in bfloat16 one at a time, and computes what XLA does.

On a processor without matrix units, these compare the usual code with itself.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._backend.compilation import Compilation
from smoothjax._backend.tuning import CPU
from smoothjax._passes.cpu.convolutions import put_channels_last
from smoothjax._passes.cpu.matrix_units import isolate_products, suits_matrix_units
from smoothjax._planning import steps as planning
from smoothjax._program.tracing import trace_model

EYE = np.eye(4, dtype="bfloat16")


def on_matrix_units(model, x):
    """The outputs, and what oneDNN was given."""
    program, options = trace_model(model, x, len(x)), dict(CPU.options + CPU.matrix_options)
    run = jax.jit(Compilation((put_channels_last, isolate_products)).run, compiler_options=options)
    compiled = run.lower(program, x).compile()
    assert suits_matrix_units(program)
    assert not re.search(r'"ops":\["', compiled.as_text())
    return np.float32(compiled(program, x)), set(
        re.findall(r"onednn\$([a-z]+)", compiled.as_text())
    )


def test_which_models_suit_them():
    def program(model, dtype="bfloat16"):
        return trace_model(model, np.ones((1, 4), dtype), 2)

    solved = functools.partial(jax.lax.custom_linear_solve, lambda v: v, solve=lambda _, v: v @ EYE)
    assert suits_matrix_units(program(lambda x: jax.lax.map(lambda row: row @ EYE, x)))
    assert not suits_matrix_units(program(lambda x: x @ EYE, "float32"))
    assert not suits_matrix_units(program(lambda x: jnp.int8(x @ EYE) @ np.int8(EYE) + x))
    assert not suits_matrix_units(program(lambda x: x @ EYE + jax.nn.relu(solved(EYE))[:1]))


@pytest.mark.parametrize("name", ["FastNet", "ResNet", "ViT"])
def test_a_network_computes_the_same_and_keeps_a_nan(name):
    sizes = {"image_size": 16, "patch_size": 4, "width": 64, "depth": 1, "heads": 2, "hidden": 64}
    build = {
        "FastNet": functools.partial(sj.models.FastNet, (16, 16, 3), 5, blocks=1),
        "ResNet": functools.partial(sj.models.ResNet, 8, 5),
        "ViT": functools.partial(sj.models.ViT, 5, **sizes),
    }
    model = build[name](dtype="bfloat16", rngs=nnx.Rngs(0))
    model.eval()
    x = np.random.default_rng(0).standard_normal((32, 16, 16, 3), np.float32)
    x[3, 5, 5, 0] = np.nan
    (found, given), plain = on_matrix_units(model, x), nnx.jit(lambda m, x: m(x))(model, x)
    assert given <= {"matmul", "convolution"} and bool(given) == bool(CPU.matrix_options)
    assert np.isnan(found).any(1).tolist() == [row == 3 for row in range(32)]
    np.testing.assert_allclose(found[4:], plain[4:], atol=0.03 * np.abs(plain[4:]).max())


def whole_numbers(rng, shape):
    """So small that their products and sums are exact in bfloat16."""
    return jnp.asarray(rng.integers(-1, 2, shape), "bfloat16")


@pytest.mark.parametrize("seed", range(20))
def test_any_convolution_is_exact(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4), rng.choice([1, 1, 2, 16])
    strides, sides, *dilations = rng.choice([1, 1, 2, 3], (4, rank)).tolist()
    x = whole_numbers(rng, (4, 16, *rng.integers(9, 13, rank)))
    kernel = whole_numbers(rng, (32, 16 // groups, *sides))
    padding = rng.integers(-1 if seed % 4 == 0 else 0, 3, (rank, 2)).tolist()

    def model(x):
        y = jax.lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            strides,
            padding,
            dilations[0] if seed % 3 == 0 else None,
            dilations[1],
            feature_group_count=int(groups),
        )
        return jax.nn.relu(y + 1).reshape(4, -1)

    np.testing.assert_array_equal(on_matrix_units(model, x)[0], jax.jit(model)(np.float32(x)))


@pytest.mark.parametrize("seed", range(20))
def test_any_product_is_exact(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("bhikmo", [8, *rng.choice([1, 8, 8, 12], 5)], strict=True))
    both = list(rng.choice(["k", "km", "hk", "bk", "bhk"]))
    left = "b" + "".join(rng.permutation([axis for axis in ["i", *both] if axis != "b"]))
    right = "".join(rng.permutation(["o", *both]))
    result = "b" + "".join(rng.permutation([a for a in "hio" if a in left + right]))
    x, weights = (whole_numbers(rng, [sizes[axis] for axis in axes]) for axes in (left, right))

    def model(x):
        y = jnp.einsum(f"{left},{right}->{result}", x, weights.astype(x.dtype))
        return jax.nn.relu(y + 1).reshape(8, -1)

    np.testing.assert_array_equal(on_matrix_units(model, x)[0], jax.jit(model)(np.float32(x)))


def test_certify_isolates_whatever_it_gives_them(monkeypatch):
    jobs, make = [], planning.Job
    monkeypatch.setattr(
        planning, "Job", lambda *parts, **named: jobs.append(make(*parts)) or jobs[-1]
    )
    weights, x = jnp.ones((64, 64), "bfloat16"), np.float32([[1] * 64, [-1] * 64])

    def model(x):
        return jax.nn.relu(jnp.sqrt(x).astype("bfloat16") @ weights)[:, :2] + jnp.arange(2)

    found = sj.certify(jax.random.key(0), model, x, sj.Gaussian(0.1), num_samples=200)
    assert found.prediction.tolist() == [1, sj.ABSTAIN]
    assert (isolate_products in jobs[0].compilation.passes) == bool(CPU.matrix_options)
    assert set(CPU.matrix_options) <= set(jobs[0].compilation.options)
