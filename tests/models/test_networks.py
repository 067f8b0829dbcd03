import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY


def test_lenet_is_plain_convolutions_and_pools():
    model = sj.models.LeNet((21, 20, 2), 3, mean=[0.1, 0.2], std=2.0, rngs=nnx.Rngs(0))
    model.conv1.bias[...] = jax.random.normal(KEY, (20,))
    x = jax.random.normal(KEY, (2, 21, 20, 2))
    y = (x - jnp.array([0.1, 0.2])) / 2
    for conv in (model.conv1, model.conv2):
        y = nnx.max_pool(nnx.relu(conv(y)), (2, 2), (2, 2))
    np.testing.assert_allclose(
        model(x), model.head(nnx.relu(model.hidden(y.reshape(2, -1)))), atol=1e-5
    )


@pytest.mark.parametrize("width", [5, 6])
def test_the_narrow_layers_of_a_resnet_are_plain_convolutions(width):
    conv = nnx.eval_shape(lambda: sj.models.ResNet(8, 10, rngs=nnx.Rngs(0))).stem.conv
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(s, np.float32) for s in [(2, 4, width, 3), (3, 3, 3, 16)])
    conv.kernel = nnx.Param(jnp.asarray(kernel))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nhwcij,ijco->nhwo", patches, kernel)
    np.testing.assert_allclose(jax.jit(lambda x: conv(x))(x), expected, atol=1e-5)


@pytest.mark.parametrize("height", [8, 27, 28])
@pytest.mark.parametrize("kind, features", [(sj.models.BandNet, 4), (sj.models.ConvNet, (2, 3))])
def test_every_pixel_is_seen(kind, features, height):
    model = kind((height, 5, 2), 3, features=features, hidden=(), rngs=nnx.Rngs(0))
    assert np.all(jax.jit(jax.grad(lambda x: model(x).sum()))(jnp.ones((1, height, 5, 2))) != 0)


def test_bandnet_costs_what_it_says():
    model = nnx.eval_shape(lambda: sj.models.BandNet((28, 28, 1), 10, rngs=nnx.Rngs(0)))
    sizes = [np.prod(layer.kernel.shape) for layer in (model.bands, *model.layers)]
    assert round(len(model.starts) * sizes[0] + sum(sizes[1:]), -3) == 345_000


def test_convnet_is_dense_layers_on_patches_and_costs_what_it_says():
    model = sj.models.ConvNet((28, 28, 1), 10, mean=0.5, rngs=nnx.Rngs(0))
    model.convolutions[0].bias[...] = np.linspace(-1, 1, 24, dtype=np.float32)
    x = np.random.default_rng(0).random((1, 28, 28, 1), np.float32)
    y, cost = x[0] - 0.5, 0
    for layer, stride in zip([*model.convolutions, *model.layers], [2, 3, 0, 0, 0], strict=True):
        if stride:
            patches = np.lib.stride_tricks.sliding_window_view(y, (4, 4), (0, 1))
            y = np.moveaxis(patches[::stride, ::stride], 2, -1)
        y = y.reshape(*y.shape[:2], -1) if stride else y.ravel()
        logits = y @ np.asarray(layer.kernel[...]) + np.asarray(layer.bias[...])
        y, cost = logits / (1 + np.exp(-logits)), cost + logits.size * layer.in_features
    np.testing.assert_allclose(jax.jit(lambda x: model(x))(x)[0], logits, atol=1e-5)
    assert round(cost, -3) == 694_000


@pytest.mark.parametrize(
    "depth, classes, millions", [(20, 10, 0.27), (110, 10, 1.73), (50, 1000, 25.56)]
)
def test_resnets_have_their_published_sizes(depth, classes, millions):
    model = nnx.eval_shape(lambda: sj.models.ResNet(depth, classes, rngs=nnx.Rngs(0)))
    assert (
        round(sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) / 1e6, 2)
        == millions
    )


@pytest.mark.slow
def test_a_bfloat16_network_certifies():
    model = sj.models.LeNet((16, 16, 1), 3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    x = 5 * jnp.ones((1, 16, 16, 1))
    full = sj.models.LeNet((16, 16, 1), 3, rngs=nnx.Rngs(0))
    assert model(x).dtype == jnp.float32
    assert 1e-4 < jnp.abs(model(x) - full(x)).max() / jnp.abs(full(x)).max() < 0.05
    assert (
        sj.certify(KEY, model, x, sj.Gaussian(0.01), num_samples=100).prediction
        == model(x).argmax()
    )


def test_channels_first_images_are_refused():
    with pytest.raises(ValueError, match=r"\[batch, any, any, 3\]"):
        nnx.eval_shape(lambda: sj.models.ResNet(8, 10, rngs=nnx.Rngs(0)))(jnp.zeros((1, 3, 32, 32)))


def test_a_mirrored_network_averages_an_image_and_its_mirror_image(tmp_path):
    plain, both = (
        sj.models.FastNet((32, 32, 3), 4, mirror=mirror, rngs=nnx.Rngs(0))
        for mirror in (False, True)
    )
    x, call = (
        np.random.default_rng(0).random((2, 32, 32, 3), np.float32),
        jax.jit(lambda f, x: f(x)),
    )
    sj.models.save(tmp_path / "net", both, sj.Gaussian(1.0))
    found = call(sj.models.load(tmp_path / "net").model, x)
    np.testing.assert_allclose(found, (call(plain, x) + call(plain, x[:, :, ::-1])) / 2, atol=1e-5)


@pytest.mark.parametrize("shape", [(17, 22, 1), (100, 130, 3)])
def test_a_deepnet_sees_each_pixel_and_survives_saving(shape, tmp_path):
    model = sj.models.DeepNet(
        shape, 3, features=(4, 8), depths=(1, 0), mirror=True, rngs=nnx.Rngs(0)
    )
    x = np.random.default_rng(0).random((1, *shape), np.float32)
    assert np.all(jax.jit(jax.grad(lambda x: model(x).sum()))(x) != 0)
    sj.models.save(tmp_path / "net", model, sj.Gaussian(0.25))
    call = jax.jit(lambda network, x: network(x))
    loaded = sj.models.load(tmp_path / "net").model
    np.testing.assert_allclose(call(loaded, x[:, :, ::-1]), call(model, x), atol=1e-5)
