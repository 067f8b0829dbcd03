"""The UNet of Ho et al. (2020), with the settings and the layer names of diffusers.

On the way down, each level halves the image, and every layer's output is kept as a *skip*. On the
way up, each layer takes the latest skip beside its input, and each level doubles the image.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._networks.convolution import Convolution
from smoothjax._networks.network import Attention, check_shape, dense


@dataclasses.dataclass(frozen=True, kw_only=True)
class UNetConfig:
    """The settings of `UNet2DModel` that may vary, with the values that it assumes."""

    in_channels: int = 3
    out_channels: int = 3
    block_out_channels: Sequence[int] = (224, 448, 672, 896)
    down_block_types: Sequence[str] = ("DownBlock2D", *["AttnDownBlock2D"] * 3)
    up_block_types: Sequence[str] = (*["AttnUpBlock2D"] * 3, "UpBlock2D")
    layers_per_block: int = 2
    attention_head_dim: int | None = 8  # None stands for a single head.
    downsample_padding: int = 1
    norm_num_groups: int = 32
    norm_eps: float = 1e-5
    flip_sin_to_cos: bool = True
    freq_shift: float = 0
    dtype: DTypeLike | None = None


class UNet(nnx.Module):
    """Predicts the noise in images `[batch, height, width, channels]` at timesteps `[batch]`."""

    def __init__(self, config: UNetConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        dtype = config.dtype
        widths = config.block_out_channels
        layers = config.layers_per_block
        last_level = len(widths) - 1
        width = widths[0]  # Always that of the latest layer.
        self.linear_1 = dense(width, 4 * width, None, rngs)
        self.linear_2 = dense(4 * width, 4 * width, None, rngs)
        self.conv_in = Convolution(config.in_channels, width, dtype, rngs)

        skip_widths = [width]
        down = []
        for level, kind in enumerate(config.down_block_types):
            inputs = [width] + [widths[level]] * (layers - 1)
            width = widths[level]
            block = _Level(inputs, width, "Attn" in kind, config, rngs)
            skip_widths += [width] * layers
            if level < last_level:
                padding = (config.downsample_padding, 1)
                block.resample = Convolution(width, width, dtype, rngs, stride=2, padding=padding)
                skip_widths.append(width)
            down.append(block)
        self.down_blocks = nnx.List(down)

        self.mid_block = _Level([width, width], width, True, config, rngs)
        del self.mid_block.attentions[1]  # It attends only between its two layers.

        up = []
        for level, kind in zip(range(last_level, -1, -1), config.up_block_types, strict=True):
            inputs = [width] + [widths[level]] * layers
            inputs = [own + skip_widths.pop() for own in inputs]
            width = widths[level]
            block = _Level(inputs, width, "Attn" in kind, config, rngs)
            if level > 0:
                block.resample = Convolution(width, width, dtype, rngs)
            up.append(block)
        self.up_blocks = nnx.List(up)

        self.conv_norm_out = _GroupNorm(width, config)
        self.conv_out = Convolution(width, config.out_channels, dtype, rngs)

    def __call__(self, x: jax.Array, timesteps: jax.Array) -> jax.Array:
        check_shape(x, (None, None, self.config.in_channels))
        factor = 2 ** (len(self.down_blocks) - 1)
        if x.shape[1] % factor or x.shape[2] % factor:
            raise ValueError(
                f"This UNet needs a height and a width that are multiples of {factor}, not "
                f"{x.shape[1]} and {x.shape[2]}."
            )
        time = nnx.silu(self.linear_1(self._waves(timesteps)))
        time = nnx.silu(self.linear_2(time))
        x = self.conv_in(x)
        skips = [x]
        for block in self.down_blocks:
            for layer in range(len(block.resnets)):
                x = block(layer, x, time)
                skips.append(x)
            if block.resample is not None:
                x = block.resample(x)
                skips.append(x)
        x = self.mid_block(0, x, time)
        x = self.mid_block(1, x, time)
        for block in self.up_blocks:
            for layer in range(len(block.resnets)):
                x = block(layer, jnp.concatenate([x, skips.pop()], -1), time)
            if block.resample is not None:
                x = block.resample(x.repeat(2, axis=1).repeat(2, axis=2))
        return self.conv_out(nnx.silu(self.conv_norm_out(x)))

    def _waves(self, timesteps: jax.Array) -> jax.Array:
        """The sinusoidal embedding of the timesteps."""
        half = self.linear_1.in_features // 2
        rates = np.exp(-math.log(10_000) * np.arange(half) / (half - self.config.freq_shift))
        angles = jnp.outer(timesteps.astype(jnp.float32), jnp.asarray(rates, jnp.float32))
        waves = [jnp.sin(angles), jnp.cos(angles)]
        return jnp.concatenate(waves[::-1] if self.config.flip_sin_to_cos else waves, -1)


class _Level(nnx.Module):
    """The layers at one resolution, and the convolution that leads to the next."""

    def __init__(
        self, inputs: Sequence[int], width: int, attends: bool, config: UNetConfig, rngs: nnx.Rngs
    ) -> None:
        self.resnets = nnx.List(_Residual(size, width, config, rngs) for size in inputs)
        self.attentions = nnx.List(_PixelAttention(width, config, rngs) for _ in inputs if attends)
        self.resample: Convolution | None = nnx.data(None)  # So that a layer may take its place.

    def __call__(self, layer: int, x: jax.Array, time: jax.Array) -> jax.Array:
        x = self.resnets[layer](x, time)
        return self.attentions[layer](x) if layer < len(self.attentions) else x


class _Residual(nnx.Module):
    """Two convolutions beside a shortcut. The timestep is added between them."""

    def __init__(self, inputs: int, width: int, config: UNetConfig, rngs: nnx.Rngs) -> None:
        self.norm1 = _GroupNorm(inputs, config)
        self.norm2 = _GroupNorm(width, config)
        self.conv1 = Convolution(inputs, width, config.dtype, rngs)
        self.conv2 = Convolution(width, width, config.dtype, rngs)
        self.time_emb_proj = dense(4 * config.block_out_channels[0], width, None, rngs)
        self.conv_shortcut = (
            None if inputs == width else nnx.Linear(inputs, width, dtype=config.dtype, rngs=rngs)
        )

    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        y = self.conv1(nnx.silu(self.norm1(x))) + self.time_emb_proj(time)[:, None, None]
        y = self.conv2(nnx.silu(self.norm2(y)))
        return y + (x if self.conv_shortcut is None else self.conv_shortcut(x))


class _PixelAttention(Attention):
    """Attention between all pixels of an image, beside a shortcut."""

    def __init__(self, width: int, config: UNetConfig, rngs: nnx.Rngs) -> None:
        size = config.attention_head_dim or width
        super().__init__(width, width // size, config.dtype, rngs)
        self.group_norm = _GroupNorm(width, config)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        tokens = self.group_norm(x).reshape(batch, height * width, channels)
        return x + super().__call__(tokens).reshape(x.shape)


class _GroupNorm(nnx.Module):
    """Group normalisation that sums over pixels first, so that a CPU reads memory in order."""

    def __init__(self, width: int, config: UNetConfig) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.groups = config.norm_num_groups
        self.epsilon = config.norm_eps

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x - self._mean(x)
        factor = jax.lax.rsqrt(self._mean(x * x) + self.epsilon) * self.scale[...][None, None, None]
        return x * factor + self.bias[...][None, None, None]

    def _mean(self, x: jax.Array) -> jax.Array:
        """The mean of each channel's group, shaped `[batch, 1, 1, channels]`."""
        batch, height, width, channels = x.shape
        size = channels // self.groups
        parts = math.gcd(height, 8)
        # XLA adds slices several times as fast as it sums over an axis.
        x = x.reshape(batch, parts, height * width // parts, channels)
        partial_sums = sum(x[:, part] for part in range(parts))
        total = jax.lax.optimization_barrier(partial_sums).sum(1)
        group = jnp.arange(channels) // size
        # XLA would merge a second mean with the first, into one that jumps about in memory.
        average = (group[:, None] == group[None]).astype(jnp.float32) / (size * height * width)
        return jnp.matmul(total, average, precision="highest")[:, None, None]
