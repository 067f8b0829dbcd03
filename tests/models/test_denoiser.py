"""The denoiser against its formula, and against diffusers where that is installed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from tests.helpers import KEY
from tests.models.oracles import assert_close, forward, images, scrambled, write_config

SIGNALS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype(np.float32)
TINY = {
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
}


@pytest.fixture
def folder(tmp_path):
    write_config(tmp_path / "scheduler_config.json", _class_name="DDPMScheduler")
    return tmp_path


def perfect(clean, x, timesteps):
    """The noise that the diffusion added, if it started from the pixel value `clean`."""
    signal = jnp.asarray(SIGNALS)[timesteps][:, None, None, None]
    return (x - jnp.sqrt(signal) * (2 * clean - 1)) / jnp.sqrt(1 - signal)


def one_step(unet, scheduler, noisy, timestep):
    """The estimate of the clean image that the original scheduler makes."""
    import torch

    x = scheduler.alphas_cumprod[timestep].sqrt() * torch.tensor(2 * noisy - 1).permute(0, 3, 1, 2)
    with torch.no_grad():
        noise = unet(x, timestep).sample
    clean = scheduler.step(noise, timestep, x).pred_original_sample
    return (clean.permute(0, 2, 3, 1) + 1) / 2


@pytest.mark.parametrize(("sigma", "timestep"), [(0.25, 145), (0.5, 259), (1.0, 396)])
def test_a_perfect_predictor_gives_the_clean_image(folder, sigma, timestep):
    predictor = jax.tree_util.Partial(perfect, jnp.float32(0.3))
    denoiser = sj.models.pretrained_denoiser(folder, sigma, predictor=predictor)
    assert denoiser.timestep == timestep
    np.testing.assert_allclose(forward(denoiser, 4 * images(2, 4, 4, 3) - 2), 0.3, atol=1e-5)


def test_a_predictor_behind_a_callback_is_certified(folder):
    def predictor(x, timesteps):  # It predicts no noise, and a variance that must be ignored.
        shape = jax.ShapeDtypeStruct((*x.shape[:3], 2), x.dtype)
        return jax.pure_callback(lambda x: np.concatenate([0 * x, 9 + x], -1), shape, x)

    denoiser = sj.models.pretrained_denoiser(folder, 0.25, predictor=predictor)
    model = nnx.Sequential(denoiser, lambda x: jnp.hstack([1 - x[:, 0, 0], x[:, 0, 0]]))
    cert = sj.certify(KEY, model, jnp.full((1, 1, 1, 1), 0.75), sj.Gaussian(0.25), num_samples=4000)
    assert cert.prediction == 1 and 0.22 < cert.radius[0] <= 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "schedule"),
    [
        ({"out_channels": 6}, {"variance_type": "learned_range", "beta_schedule": "scaled_linear"}),
        (
            {
                "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
                "attention_head_dim": None,
                "downsample_padding": 0,
                "flip_sin_to_cos": False,
                "freq_shift": 1,
                "norm_eps": 0.1,
            },
            {"beta_schedule": "squaredcos_cap_v2", "num_train_timesteps": 400},
        ),
    ],
)
def test_a_saved_pipeline_matches_diffusers(tmp_path, changes, schedule, strict):
    diffusers = pytest.importorskip("diffusers")
    unet = scrambled(diffusers.UNet2DModel(**TINY | changes))
    scheduler = diffusers.DDPMScheduler(**schedule)
    unet.save_pretrained(tmp_path / "unet")
    scheduler.save_pretrained(tmp_path / "scheduler")
    denoiser, noisy = sj.models.pretrained_denoiser(tmp_path, 0.25), images(2, 8, 12, 3)
    timestep = int((1 / scheduler.alphas_cumprod - 1 < 0.5**2).sum())
    assert_close(forward(denoiser, noisy), one_step(unet, scheduler, noisy, timestep))
    with pytest.raises(ValueError, match="multiples of 2, not 7 and 12"):
        denoiser(noisy[:, :7])


@pytest.mark.slow
@pytest.mark.hub
def test_the_cifar10_model_matches_diffusers():
    diffusers, name = pytest.importorskip("diffusers"), "google/ddpm-cifar10-32"
    # A small image compiles quickly. `test_convolution.py` covers the path that large ones take.
    unet = diffusers.UNet2DModel.from_pretrained(name, use_safetensors=True)
    scheduler, noisy = diffusers.DDPMScheduler.from_pretrained(name), images(1, 8, 8, 3)
    denoised = forward(sj.models.pretrained_denoiser(name, 0.25), noisy)
    assert_close(denoised, one_step(unet, scheduler, noisy, 145))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "_class_name", "UNet2DConditionModel"),
        ("config.json", "act_fn", "mish"),
        ("config.json", "center_input_sample", True),
        ("config.json", "mid_block_scale_factor", 1.4),
        ("config.json", "down_block_types", ["DownBlock2D", "SkipDownBlock2D"]),
        ("config.json", "a_later_invention", 3),
        ("scheduler_config.json", "prediction_type", "v_prediction"),
        ("scheduler_config.json", "beta_schedule", "sigmoid"),
        ("scheduler_config.json", "rescale_betas_zero_snr", True),
        ("scheduler_config.json", "diffusion_steps", 4000),
    ],
)
def test_another_function_is_refused(folder, file, name, value):
    write_config(folder / file, **{name: value})
    with pytest.raises(ValueError, match=f"{file} sets `{name}`"):
        sj.models.pretrained_denoiser(folder, 0.25)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sigma": 0}, ValueError, "`sigma` must be positive"),
        ({"sigma": 128}, ValueError, r"schedule ends at 78\.7"),
        ({"sigma": [0.25, 0.5]}, TypeError, "one concrete number"),
        ({"sigma": sj.Gaussian(128.0)}, ValueError, "`sigma` is 128"),
        ({"sigma": sj.Laplace(0.25)}, TypeError, "`sigma` must be"),
        ({"dtype": jnp.int8}, TypeError, "`dtype` must be floating point"),
        ({"predictor": "unet"}, TypeError, "`predictor` must be a function"),
        ({"predictor": perfect, "dtype": jnp.bfloat16}, ValueError, "pass only one"),
        ({"name_or_folder": "./absent"}, FileNotFoundError, "neither a folder nor a name"),
        ({}, FileNotFoundError, "has no config.json or unet/config.json"),
    ],
)
def test_bad_arguments_are_named(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        sj.models.pretrained_denoiser(**{"name_or_folder": folder, "sigma": 0.25} | arguments)


@pytest.mark.parametrize("noise", [sj.Gaussian(0.5), sj.Laplace(0.25), sj.Ablation(0.25)])
def test_another_noise_is_refused_only_by_the_denoiser_that_is_called(folder, noise):
    def shapes(model, noise):
        return jax.eval_shape(lambda: sj.certify(KEY, model, images(1, 1, 1, 2), noise))

    zoo = {
        sigma: sj.models.pretrained_denoiser(folder, sigma, predictor=lambda x, t: x)
        for sigma in (0.25, 1.0)
    }
    model = jax.jit(lambda x: zoo[0.25](x)[:, 0, 0])
    shapes(model, sj.Gaussian(0.25))
    with pytest.raises(ValueError, match=r"denoiser is for sigma 0\.25"):
        shapes(model, noise)
    zoo[0.25].sigma = None
    shapes(model, sj.Gaussian(0.5))


def test_a_latent_pipeline_is_refused(folder):
    write_config(folder / "model_index.json", unet=[], vqvae=[])
    with pytest.raises(ValueError, match="latent"):
        sj.models.pretrained_denoiser(folder, 0.25)


def test_a_predictor_with_channels_first_is_refused(folder):
    denoiser = sj.models.pretrained_denoiser(folder, 0.25, predictor=lambda x, t: x.swapaxes(1, 3))
    with pytest.raises(ValueError, match=r"`predictor` must return .* \(1, 3, 8, 8\)"):
        denoiser(images(1, 8, 8, 3))
