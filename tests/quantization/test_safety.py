"""No NaN and no overflow becomes a vote, and what must be refused is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._guards.demands import SigmaDemand, demand
from tests.helpers import KEY
from tests.quantization.helpers import (
    DTYPES,
    IMAGES,
    NOISE,
    convnet,
    convolve,
    error,
    quantized,
    quantized_convnet,
    weights,
)

VECTORS = np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)


def dense(x):
    return jax.nn.relu(x @ weights(0, 128, 128))


def convnet_of_any_size(x):
    x = jax.nn.relu(convolve(x, weights(1, 3, 3, 32, 64)))
    return (convolve(x, weights(2, 3, 3, 64, 64)) + x).mean((1, 2))


def void_rows(outputs):
    """Those that are all NaN. The others must be all numbers."""
    is_void = np.isnan(outputs).all(1)
    assert np.isfinite(outputs[~is_void]).all()
    return np.flatnonzero(is_void).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_entry_voids_its_own_row_alone(dtype):
    x = IMAGES.copy()
    x[1:5, 2, 3, 4] = [np.nan, np.inf, -np.inf, -1e30]
    assert void_rows(quantized_convnet(dtype)(x)) == [1, 2, 3, 4]


def test_inputs_far_outside_the_calibration_are_void_only_where_scales_are_fixed():
    assert void_rows(quantized_convnet("int8")(255 * IMAGES)) == list(range(6))
    fast = quantized(dense, VECTORS)
    assert error(fast(1e6 * VECTORS), dense(1e6 * VECTORS)) < 0.03
    x = VECTORS.copy()
    x[:3, 7] = [np.nan, np.inf, -np.inf]
    assert void_rows(fast(x)) == [0, 1, 2]


def test_a_convolution_of_few_pixels_takes_its_scale_from_each_row():
    fast = quantized(convnet_of_any_size, IMAGES[:, :3, :3])
    x = IMAGES[:, :3, :3].copy()
    x[1] *= 1000
    assert fast.lowered_layers == 2
    assert max(map(error, fast(x), convnet_of_any_size(x))) < 0.03
    x[2:4, 1, 1, 5] = [np.nan, -np.inf]
    assert void_rows(fast(x)) == [2, 3]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_between_two_layers_is_no_vote(dtype):
    def model(x):
        hidden = convolve(x, weights(0, 3, 3, 32, 32))
        return convnet(hidden + jnp.sqrt(x + 2))  # NaN where an entry is below -2.

    fast = quantized(model, dtype=dtype)
    x = IMAGES[:2].copy()
    x[1, 0, 0, 0] = -5
    found = jax.jit(lambda x: sj.certify(KEY, fast, x, NOISE, num_samples=50))(x)
    assert found.reason[0] != found.reason[1] == sj.Reason.BAD_MODEL


@pytest.mark.parametrize("statistic", [jnp.std, jnp.median])
def test_a_nan_that_is_never_chosen_costs_no_vote(statistic):
    def model(x):
        return dense(x - statistic(x, axis=1, keepdims=True))

    counts = sj.sample_counts(KEY, quantized(model, VECTORS), VECTORS, NOISE, num_samples=20)
    assert counts.sum(1).tolist() == [20] * len(VECTORS)


def test_an_overflow_of_float16_between_two_layers_is_no_vote():
    fast = quantized(lambda x: convnet(x, first=100 * weights(1, 3, 3, 32, 64)), dtype="float16")
    assert fast.lowered_layers == 3
    x = IMAGES.copy()
    x[2] *= 1000  # Float16 holds this, but not the 100,000 that the first layer makes of it.
    assert void_rows(fast(x)) == [2]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_weight_is_refused_and_a_bad_scale_voids_every_row(bad):
    kernel = weights(1, 3, 3, 32, 64).at[0, 0, 0, 0].set(bad)
    with pytest.raises(ValueError, match="among its weights"):
        quantized(lambda x: convnet(x, first=kernel))
    leaves, structure = jax.tree.flatten(quantized_convnet("int8"))
    scales = [n for n, leaf in enumerate(leaves) if leaf.size == leaf.shape[-1]]
    assert len(scales) >= 9  # Three layers, each with one for its input and two for its output.
    for number in scales:
        spoiled = [*leaves[:number], leaves[number] + bad, *leaves[number + 1 :]]
        assert np.isnan(jax.tree.unflatten(structure, spoiled)(IMAGES)).all()


def test_a_layer_whose_sums_could_wrap_is_left_alone(monkeypatch):
    """With 140,000 inputs and weights of 127, a sum could pass 2^31. With 130,000 it could not."""
    monkeypatch.setattr("smoothjax._quantization.observing._BUDGET", 0)  # For the fewest copies.

    def lowered(size):
        kernel = np.ones((size, 48), np.float32)
        x = np.linspace(-9, 9, 4, dtype=np.float32)[:, None]
        return quantized(lambda x: jnp.tile(x, (1, size)) @ kernel, x).lowered_layers

    assert lowered(130_000) == 1
    with pytest.warns(UserWarning, match="all are left as they are"):
        assert lowered(140_000) == 0


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_that_rounding_would_ruin_is_left_alone(dtype):
    """Its two halves of inputs are large and nearly equal, and it takes their difference."""
    half = weights(0, 128, 128)

    def model(x):
        common = 3000 * jnp.sin(x[:, ::-1])
        return dense(jnp.hstack([common + x, common]) @ jnp.vstack([half, -half]))

    fast = quantized(model, VECTORS, dtype=dtype)
    assert (fast.lowered_layers, fast.layers) == (1, 2)
    assert error(fast(VECTORS), model(VECTORS)) < 0.03


def test_what_certify_refuses_is_not_hidden():
    with pytest.raises(ValueError, match="rows"):
        quantized(lambda x: dense(x - x.mean(0)), VECTORS)
    sizes = {"image_size": 4, "patch_size": 4, "width": 8, "depth": 1, "heads": 1, "hidden": 8}
    vit = sj.models.ViT(3, **sizes, rngs=nnx.Rngs(0))
    vit.head.kernel[...] *= 0
    with pytest.raises(ValueError, match="head is all zeros"):
        quantized(vit, IMAGES[..., :3])


def test_a_demand_on_the_noise_outlives_quantising_and_saving(tmp_path):
    def denoised(x):
        demand(SigmaDemand(0.25))
        return dense(x)

    fast = quantized(denoised, VECTORS)
    sj.models.save(tmp_path / "fast", fast, NOISE)
    for model in fast, sj.models.load(tmp_path / "fast").model:
        with pytest.raises(ValueError, match=r"for sigma 0\.25"):
            sj.certify(KEY, model, VECTORS, sj.Gaussian(1.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "int4"}, "`dtype` must be"),
        ({"dtype": None}, "`dtype` must be"),
        ({"inputs": VECTORS[:0]}, "empty"),
        ({"inputs": np.where(np.arange(6)[:, None] == 4, np.nan, VECTORS)}, r"inputs\[4\]"),
        ({"inputs": VECTORS[0]}, "add a batch axis"),
        ({"num_samples": -1}, "num_samples"),
        ({"model": lambda x: dense(jnp.log(x))}, "computes a NaN"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantized(**{"model": dense, "inputs": VECTORS} | change)


def test_it_is_not_done_twice_nor_under_jit():
    with pytest.raises(ValueError, match="quantised already"):
        quantized(quantized_convnet("int8"))
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda x: quantized(dense, x))(VECTORS)
