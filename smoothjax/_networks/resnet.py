"""Residual networks (He et al., 2016), with the blocks and the padding of torchvision."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._backend.folding import FOR_EIGEN
from smoothjax._networks.network import Network, Normalize, as_matrix, check_shape, dense
from smoothjax._validation import Numbers

# Depth: (blocks in each stage, whether they are bottlenecks).
IMAGENET_LAYOUTS = {
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
}


class ResNet(Network):
    """A residual network for images shaped `[batch, height, width, channels]` (He et al., 2016).

    Args:
        depth: 18, 34, 50, 101 or 152 for the ImageNet networks. Any other `6 n + 2`, such as 20
            or 110, for the CIFAR networks.
        num_classes: The number of logits.
        channels: The channels of the images.
        mean: Subtracted from the noisy image: a scalar, or a value for each channel.
        std: Divides the noisy image, like `mean`.
        dtype: The type to multiply in, such as `jnp.bfloat16`. Weights and logits stay in float32.
        rngs: The random keys that initialise the weights.
    """

    def __init__(
        self,
        depth: int,
        num_classes: int,
        *,
        channels: int = 3,
        mean: Numbers = 0.0,
        std: Numbers = 1.0,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._remember(locals())
        self.imagenet = depth in IMAGENET_LAYOUTS
        if not self.imagenet and (depth < 8 or depth % 6 != 2):
            raise ValueError(f"`depth` must be 18, 34, 50, 101, 152 or 6 n + 2, not {depth}.")
        stages, bottleneck = IMAGENET_LAYOUTS.get(depth, ((depth // 6,) * 3, False))
        base, kernel, stride = (64, 7, 2) if self.imagenet else (16, 3, 1)
        self.normalize = Normalize(mean, std, (channels,))
        self.stem = _Layer(channels, base, kernel, stride, dtype, rngs)
        self.stages: nnx.List = nnx.List()
        features = base
        for stage, length in enumerate(stages):
            width, blocks = base * 2**stage, []
            widths = (width, width, 4 * width) if bottleneck else (width, width)
            for position in range(length):
                stride = 2 if stage and not position else 1
                blocks.append(_Block((features, *widths), stride, dtype, rngs))
                features = widths[-1]
            self.stages.append(nnx.List(blocks))
        self.head = dense(features, num_classes, dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        check_shape(x, (None, None, self.stem.conv.in_features))
        x = nnx.relu(self.stem(self.normalize(x)))
        if self.imagenet:
            x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        for block in itertools.chain(*self.stages):
            x = block(x)
        if x.dtype == jnp.bfloat16:  # On a CPU, XLA would fuse the mean with the layers, wrongly.
            x = jax.lax.optimization_barrier(x)
        return self.head(x.mean((1, 2)))


class _Layer(nnx.Module):
    """A convolution and its batch normalisation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int,
        dtype: DTypeLike | None,
        rngs: nnx.Rngs,
    ) -> None:
        narrow = outputs <= 16 and stride == 1
        # Explicit padding: at stride 2, Flax's "SAME" is one pixel off PyTorch's.
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride,
            padding=size // 2, use_bias=False, kernel_init=_HE_NORMAL, dtype=dtype, rngs=rngs,
            conv_general_dilated=_narrow_convolution if narrow else jax.lax.conv_general_dilated,
        )  # fmt: skip
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


_HE_NORMAL = as_matrix(nnx.initializers.variance_scaling(2, "fan_in", "normal"))


def _narrow_convolution(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    """A convolution of stride 1. On a CPU, two neighbouring pixels are computed from one patch.

    With few output channels, gathering the patches costs more than multiplying them.
    """

    def plain(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    def paired(x: jax.Array, kernel: jax.Array) -> jax.Array:
        both = [jnp.pad(kernel, ((0, 0), (j, 1 - j), (0, 0), (0, 0))) for j in (0, 1)]
        y = jax.lax.conv_general_dilated(x, jnp.concatenate(both, -1), (1, 2), padding, **options)
        return y.reshape(*x.shape[:3], kernel.shape[-1])

    if x.shape[2] % 2:
        return plain(x, kernel)
    with jax.named_scope(FOR_EIGEN):
        return jax.lax.platform_dependent(x, kernel, cpu=paired, default=plain)


class _Block(nnx.Module):
    """Two layers, or the three of a bottleneck, beside a shortcut."""

    def __init__(
        self, widths: Sequence[int], stride: int, dtype: DTypeLike | None, rngs: nnx.Rngs
    ) -> None:
        basic = len(widths) == 3
        shapes = ((3, stride), (3, 1)) if basic else ((1, 1), (3, stride), (1, 1))
        self.layers = nnx.List(
            _Layer(*pair, *shape, dtype, rngs)
            for pair, shape in zip(itertools.pairwise(widths), shapes, strict=True)
        )
        projects = stride != 1 or widths[0] != widths[-1]
        self.shortcut = _Layer(widths[0], widths[-1], 1, stride, dtype, rngs) if projects else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return nnx.relu(self.layers[-1](x) + skipped)
