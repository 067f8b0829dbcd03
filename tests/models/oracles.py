"""What the comparisons with PyTorch's libraries share."""

import json

import jax
import numpy as np

forward = jax.jit(lambda model, *arguments: model(*arguments))


def images(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def scrambled(module):
    """Moves every weight, since biases of 0 and scales of 1 would hide a mix-up."""
    import torch

    torch.manual_seed(0)
    for weight in module.requires_grad_(False).parameters():
        weight += 0.1 * torch.randn_like(weight)
    return module.eval()


def assert_close(actual, expected, share=1e-4):
    """The largest error is within this share of the largest output."""
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def write_config(path, **settings):
    path.write_text(json.dumps(settings))
