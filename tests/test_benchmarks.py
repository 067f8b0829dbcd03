"""What the training benchmarks promise of their networks and their tuning."""

import math

import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

from benchmarks.training.cifar_network import SIZES, CifarNet, Mirrored
from benchmarks.training.pooled import pool
from benchmarks.training.tune import ABLATED, SEARCHES


def multiply_adds(jaxpr):
    total = sum(map(multiply_adds, jax.extend.core.subjaxprs(jaxpr)))
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            terms = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            total += step.outvars[0].aval.size * terms
        assert step.primitive.name != "conv_general_dilated"
    return total


@pytest.mark.parametrize("name", SIZES)
def test_a_cifar_network_costs_at_most_five_million_multiply_adds(name):
    def run(x):
        return Mirrored(CifarNet(1.0, **SIZES[name], rngs=nnx.Rngs(0)))(x)

    count = multiply_adds(jax.make_jaxpr(run)(np.zeros((1, 32, 32, 3), np.float32)).jaxpr)
    by_hand = 16 * 96 * 48 + 49 * 48 * 32 + 9 * 288 * 96 + 864 * 256 + 256 * 256 + 256 * 10
    assert count == 2 * by_hand if name == "small" else 2 * by_hand < count <= 5_000_000


def test_mirroring_averages_over_left_and_right():
    images = np.arange(6.0).reshape(1, 2, 3, 1)
    np.testing.assert_array_equal(Mirrored(lambda x: x[:, :, 0, 0])(images), [[1, 4]])


def test_tuning_is_even_handed_and_sees_no_test_image():
    for stage in ("", "-long"):
        rivals = [SEARCHES[method + stage] for method in ABLATED]
        assert len({(len(search.tries), search.start.budget) for search in rivals}) == 1
    for search in SEARCHES.values():
        assert not search.start.final
        assert all(change.keys() <= search.start.settings.keys() for change in search.tries)
        if search.start.data == "cifar10":
            assert {change.get("network", "small") for change in search.tries} <= SIZES.keys()


@pytest.mark.parametrize("shape, side", [((4, 4, 3), 2), ((8, 8, 1), 4)])
def test_pooling_keeps_sigma_and_sums_squares_of_pixels(shape, side):
    size, (height, width, channels) = math.prod(shape), shape
    images = np.eye(size, dtype=np.float32).reshape(size, *shape)
    pooled = np.asarray(pool(images, side))
    squares = images.reshape(size, height // side, side, width // side, side, channels)
    np.testing.assert_array_equal(pooled, squares.sum((2, 4)) / side)
    matrix = pooled.reshape(size, -1)
    np.testing.assert_array_equal(matrix.T @ matrix, np.eye(size // side**2))
