"""What each kind of certificate has in common with `certify`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY, assert_same

NOISE = sj.Gaussian(0.5)
SIGNS = np.float32([[1, -1], [-1, 1], [np.nan, 1], [1, -1]])  # The context of each input.
INPUTS = np.full((4, 1, 12), 2, np.float32)
INPUTS[3, 0, 0] = np.inf


def model(x, signs):
    return x.sum((1, 2))[:, None] * signs


def explained(found, prediction=None):
    """The predictions, with 99 where the reason is not the right one."""
    right = found.reason == np.int32([0, 0, sj.Reason.BAD_MODEL, sj.Reason.BAD_INPUT])
    return jnp.where(right, found.prediction if prediction is None else prediction, 99)


def top_k(model, x, **options):
    labels = np.array([0, 1, 0, 0])
    return explained(sj.certify_top_k(KEY, model, x, labels, NOISE, k=1, num_samples=50, **options))


def segmentation(model, x, **options):
    def pixels(*both):
        return jnp.stack([model(*both)] * 3, axis=1)

    found = sj.certify_segmentation(KEY, pixels, x, NOISE, radius=0.1, num_samples=50, **options)
    return explained(found, found.prediction[:, 2])


def sets(model, x, *, context, **options):
    rows = np.arange(40) % 2
    calibration = sj.calibrate_sets(
        KEY, model, x[rows] / 2, rows, NOISE, radius=0.1, context=context[rows], **options
    )
    found = sj.predict_sets(KEY, model, x, calibration, context=context, **options)
    return jnp.where(found.all(1), sj.ABSTAIN, jnp.where(found.any(1), found.argmax(1), 99))


def ablation(model, x, **options):
    return explained(sj.certify(KEY, model, x, sj.Ablation(0.4), num_samples=50, **options))


def patches(model, x, **options):
    return explained(sj.certify_patch(model, x, band=2, **options))


def means(model, x, **options):
    def is_positive(*both):
        return jnp.sign(model(*both))

    with warnings.catch_warnings(action="ignore"):  # One input's outputs are NaN.
        found = sj.certify_mean(
            KEY, is_positive, x, NOISE, bounds=(-1, 1), radius=0.1, num_samples=50, **options
        )
    is_certified = (found.lower > 0).any(1) & ~found.num_nan.any(1)
    return jnp.where(is_certified, found.lower.argmax(1), sj.ABSTAIN)


KINDS = [top_k, segmentation, sets, ablation, patches, means]
EXPECTED = np.array([0, 1, sj.ABSTAIN, sj.ABSTAIN])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_under_jit_on_a_mesh_with_context_and_nan(kind, mesh, strict):
    run = jax.jit(lambda x, signs: kind(model, x, context=signs, mesh=mesh))
    assert_same(run(INPUTS, SIGNS), EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_through_pytorch(kind):
    module = pytest.importorskip("torch").nn.Identity()
    wrapped = sj.from_torch(module, call=lambda _, x, signs: model(x, signs))
    assert_same(kind(wrapped, INPUTS, context=SIGNS), EXPECTED)


@pytest.mark.parametrize("kind", KINDS)
def test_it_exports_to_accelerators_without_float64(kind):
    run = jax.jit(lambda x, signs: kind(model, x, context=signs))
    assert (
        "f64" not in jax.export.export(run, platforms=["cuda", "tpu"])(INPUTS, SIGNS).mlir_module()
    )
