"""One step of a diffusion model as a denoiser (Carlini et al., 2023).

A diffusion model predicts the noise in an image at any step of its schedule. We find the step whose
noise matches sigma, scale the noisy image as that step would, and subtract the prediction.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import PIXELS
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_tensors
from smoothjax._guards.demands import SigmaDemand, demand
from smoothjax._hub.porting import check_dtype, check_implemented, check_known, fill, renamer
from smoothjax._hub.repository import Repository, read_config
from smoothjax._networks.network import check_pixels
from smoothjax._networks.unet import UNet, UNetConfig
from smoothjax._noise.gaussian import Gaussian
from smoothjax._validation import check_positive, is_traced

Predictor = Callable[[jax.Array, jax.Array], jax.Array]

_SCHEDULER: dict[str, list] = {
    "_class_name": ["DDPMScheduler", "DDIMScheduler"],
    "beta_schedule": ["linear", "scaled_linear", "squaredcos_cap_v2"],
    "prediction_type": ["epsilon"],
    "predict_epsilon": [True],
    "rescale_betas_zero_snr": [False],
    "thresholding": [False],
    "clip_sample_range": [1],
}
_SCHEDULE = {"num_train_timesteps", "beta_start", "beta_end", "trained_betas"}
# These steer the many steps of sampling, which a denoiser does not take.
_SAMPLER = {
    "clip_sample",
    "dynamic_thresholding_ratio",
    "sample_max_value",
    "set_alpha_to_one",
    "steps_offset",
    "tensor_format",
    "timestep_spacing",
    "timestep_values",
    "variance_type",
}
_UNET: dict[str, list] = {
    "_class_name": ["UNet2DModel"],
    "act_fn": ["silu", "swish"],
    "add_attention": [True],
    "attn_norm_num_groups": [None],
    "center_input_sample": [False],
    "class_embed_type": [None],
    "downsample_padding": [0, 1],
    "downsample_type": ["conv"],
    "mid_block_scale_factor": [1],
    "mid_block_type": ["UNetMidBlock2D"],
    "num_class_embeds": [None],
    "resnet_time_scale_shift": ["default"],
    "time_embedding_dim": [None],
    "time_embedding_type": ["positional"],
    "upsample_type": ["conv"],
}
_BLOCKS = {
    "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["UpBlock2D", "AttnUpBlock2D"],
}
_WITHOUT_EFFECT = {"dropout", "num_train_timesteps", "sample_size"}
# Our names for layers, and those of diffusers. Early releases named attention's layers otherwise.
_RENAMES = {
    r"^linear": "time_embedding.linear",
    r"^(down|up)(.*)resample$": r"\1\2\1samplers.0.conv",
}
_ATTENTION = {r"\.(q|k|v)(uery|ey|alue)$": r".to_\1", r"\.out$": ".to_out.0"}
_EARLY_ATTENTION = {r"\.out$": ".proj_attn"}


class Denoiser(nnx.Module):
    """Scales a noisy image to a timestep of the diffusion, and removes the predicted noise."""

    def __init__(self, predictor: Predictor, sigma: float, timestep: int, signal: float) -> None:
        # NNX must be told of arrays that are not inside one of its modules.
        has_arrays = any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(predictor))
        self.predictor = nnx.data(predictor) if has_arrays else predictor
        self.timestep = timestep
        self._signal = signal  # The share of the variance at that step which is the image's.
        self.sigma: float | None = sigma
        self.intake = PIXELS

    def __call__(self, noisy: jax.Array) -> jax.Array:
        if noisy.ndim != 4:
            raise ValueError(
                f"A denoiser takes images [batch, height, width, channels], not {noisy.shape}."
            )
        check_pixels(noisy)
        if self.sigma is not None:
            demand(SigmaDemand(float(self.sigma)))
        centred = 2 * noisy - 1
        channels = noisy.shape[-1]
        timesteps = jnp.full(len(noisy), self.timestep, jnp.int32)
        noise = self.predictor(math.sqrt(self._signal) * centred, timesteps)
        # A model that learns its variance returns that too, after the noise.
        if getattr(noise, "shape", None) not in (noisy.shape, (*noisy.shape[:3], 2 * channels)):
            raise ValueError(
                f"`predictor` must return one array with its input's shape, {noisy.shape}, or "
                f"twice the channels, but returns {jax.tree.map(jnp.shape, noise)}."
            )
        noise = noise[..., :channels].astype(centred.dtype)
        denoised = centred - math.sqrt(1 / self._signal - 1) * noise
        return (jnp.clip(denoised, -1, 1) + 1) / 2


def pretrained_denoiser(
    name_or_folder: PathLike,
    sigma: float | Gaussian,
    *,
    revision: str | None = None,
    predictor: Predictor | None = None,
    dtype: DTypeLike | None = None,
) -> Denoiser:
    """Reads a diffusion model of diffusers as a one-step denoiser (Carlini et al., 2023).

    The result is an NNX module. It takes noisy images `[batch, height, width, channels]` whose
    clean pixels are in [0, 1], and returns images in [0, 1]. `nnx.Sequential(denoiser, classifier)`
    is then a model like any other. The denoiser's `timestep` attribute is the first step of the
    diffusion whose noise is at least `sigma`.

    It reads a `UNet2DModel` that predicts noise, and its DDPM or DDIM schedule, without PyTorch.
    It raises a `ValueError` that names any setting that is not implemented.

    Args:
        name_or_folder: A repository on Hugging Face, such as `"google/ddpm-cifar10-32"`, which
            needs the `hub` extra. Or a folder, as a pipeline's `save_pretrained` writes it.
        sigma: The standard deviation of the Gaussian noise, in pixel units, or that noise
            itself. Certifying with another is refused, unless you set the result's `sigma` to None.
        revision: The repository's branch, tag or commit.
        predictor: A function to use instead of the UNet, so that only the schedule is read. It is
            called as `predictor(x, timesteps)`, with images in the diffusion's scale and an integer
            timestep for each. It returns the predicted noise. Both have their channels last.
        dtype: The type that the UNet multiplies in, such as `jnp.bfloat16`.
    """
    sigma = sigma.scale_as_given if isinstance(sigma, Gaussian) else sigma
    if is_traced(sigma) or np.ndim(sigma):
        raise TypeError(f"`sigma` must be one concrete number, to choose a timestep, not {sigma}.")
    check_positive("sigma", sigma)
    check_dtype(dtype)
    if predictor is not None and not callable(predictor):
        raise TypeError(
            f"`predictor` must be a function of images and timesteps, not {predictor!r}."
        )
    if predictor is not None and dtype is not None:
        raise ValueError("`dtype` is for the UNet, which `predictor` replaces, so pass only one.")
    source = Repository(name_or_folder, revision)
    signals = np.cumprod(1 - _read_betas(source))
    sigmas = np.sqrt(1 / signals - 1) / 2  # The diffusion's pixels span [-1, 1], twice our range.
    if sigma > sigmas[-1]:
        raise ValueError(
            f"`sigma` is {sigma}, but the noise of this schedule ends at {sigmas[-1]:.3g}."
        )
    timestep = int(np.searchsorted(sigmas, sigma))
    if predictor is None:
        predictor = _read_unet(source, dtype)
    return Denoiser(predictor, float(sigma), timestep, float(signals[timestep]))


def _read_betas(source: Repository) -> np.ndarray:
    """The variance that each step of the diffusion adds."""
    path = source.find("scheduler_config.json", "scheduler/scheduler_config.json")
    config = read_config(path)
    check_implemented(config, _SCHEDULER, path)
    check_known(config, _SCHEDULER.keys() | _SCHEDULE | _SAMPLER, path)
    steps = config.get("num_train_timesteps", 1000)
    first = np.float64(config.get("beta_start", 1e-4))
    last = np.float64(config.get("beta_end", 0.02))
    if config.get("trained_betas") is not None:
        betas = np.array(config["trained_betas"], float)
    elif config.get("beta_schedule") == "squaredcos_cap_v2":  # Nichol and Dhariwal (2021).
        signals = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - signals[1:] / signals[:-1], 0.999)
    else:
        power = 2 if config.get("beta_schedule") == "scaled_linear" else 1
        betas = np.linspace(first ** (1 / power), last ** (1 / power), steps) ** power
    if betas.ndim != 1 or not betas.size or not np.all((betas >= 0) & (betas < 1)):
        raise ValueError(f"{path} must give a list of betas, each at least 0 and below 1.")
    return betas


def _read_unet(source: Repository, dtype: DTypeLike | None) -> UNet:
    with contextlib.suppress(FileNotFoundError):
        if {"vae", "vqvae"} & read_config(source.find("model_index.json")).keys():
            raise ValueError(f"{source} is a latent diffusion model, which cannot denoise pixels.")
    path = source.find("config.json", "unet/config.json")
    config = _unet_config(read_config(path), dtype, path)
    model = nnx.eval_shape(lambda: UNet(config, nnx.Rngs(0)))
    weights = "diffusion_pytorch_model.safetensors"
    path = source.find(weights, f"unet/{weights}")
    stored, _ = read_tensors(path)
    tensors = {  # A 1x1 convolution is a dense layer.
        name: tensor[:, :, 0, 0] if tensor.shape[2:] == (1, 1) else tensor
        for name, tensor in stored.items()
    }
    is_early = any("proj_attn" in name for name in tensors)
    attention = _EARLY_ATTENTION if is_early else _ATTENTION
    fill(model, tensors, renamer(_RENAMES | attention), path)
    return model


def _unet_config(stored: dict[str, Any], dtype: DTypeLike | None, path: PathLike) -> UNetConfig:
    check_implemented(stored, _UNET, path)
    for name, kinds in _BLOCKS.items():
        for kind in stored.get(name, ()):
            check_implemented({name: kind}, {name: kinds}, path)
    fields = {field.name for field in dataclasses.fields(UNetConfig)} - {"dtype"}
    check_known(stored, fields | _UNET.keys() | _WITHOUT_EFFECT, path)
    given = {name: value for name, value in stored.items() if name in fields}
    # The settings are a static part of the module, so they must be hashable.
    given |= {name: tuple(value) for name, value in given.items() if isinstance(value, list)}
    return UNetConfig(**given, dtype=dtype)
