"""Residual networks (He et al., 2016), with the blocks and the padding of torchvision.

A stem is followed by groups of blocks. Each group after the first halves the image and doubles the
channels. The attribute that holds them is `stages`, since checkpoints store that name.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.network import Network, Normalize, as_matrix, check_shape, dense
from smoothjax._validation import Numbers

_HE_NORMAL = as_matrix(nnx.initializers.variance_scaling(2, "fan_in", "normal"))


class Blocks(NamedTuple):
    """How many blocks each group has, and whether they are bottlenecks of three layers."""

    lengths: tuple[int, ...]
    bottleneck: bool


IMAGENET_LAYOUTS = {  # By depth.
    18: Blocks((2, 2, 2, 2), bottleneck=False),
    34: Blocks((3, 4, 6, 3), bottleneck=False),
    50: Blocks((3, 4, 6, 3), bottleneck=True),
    101: Blocks((3, 4, 23, 3), bottleneck=True),
    152: Blocks((3, 8, 36, 3), bottleneck=True),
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
        self.normalize = Normalize(mean, std, (channels,))
        if self.imagenet:
            layout = IMAGENET_LAYOUTS[depth]
            self.stem = _Layer(channels, 64, size=7, stride=2, dtype=dtype, rngs=rngs)
        else:
            layout = Blocks((depth // 6,) * 3, bottleneck=False)
            self.stem = _Layer(channels, 16, size=3, stride=1, dtype=dtype, rngs=rngs)

        self.stages: nnx.List = nnx.List()
        features = self.stem.conv.out_features
        for group, length in enumerate(layout.lengths):
            width = self.stem.conv.out_features * 2**group
            widths = (width, width, 4 * width) if layout.bottleneck else (width, width)
            blocks = []
            for position in range(length):
                stride = 2 if group > 0 and position == 0 else 1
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
        if x.dtype == jnp.bfloat16:
            # On a CPU, JAX 0.12.1 would fuse the mean with the layers into garbage. See
            # `_passes/cpu/bfloat16.py`, which does not run when a user calls the network directly.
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
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,  # At stride 2, Flax's "SAME" is one pixel off PyTorch's.
            use_bias=False,
            kernel_init=_HE_NORMAL,
            dtype=dtype,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class _Block(nnx.Module):
    """Two layers, or the three of a bottleneck, beside a shortcut."""

    def __init__(
        self, widths: Sequence[int], stride: int, dtype: DTypeLike | None, rngs: nnx.Rngs
    ) -> None:
        if len(widths) == 3:
            sizes = [3, 3]
            strides = [stride, 1]
        else:  # As in torchvision, a bottleneck has its stride in the middle.
            sizes = [1, 3, 1]
            strides = [1, stride, 1]
        shapes = zip(widths[:-1], widths[1:], sizes, strides, strict=True)
        self.layers = nnx.List(_Layer(*shape, dtype, rngs) for shape in shapes)
        projects = stride != 1 or widths[0] != widths[-1]
        self.shortcut = _Layer(widths[0], widths[-1], 1, stride, dtype, rngs) if projects else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        for layer in self.layers[:-1]:
            x = nnx.relu(layer(x))
        return nnx.relu(self.layers[-1](x) + skipped)
