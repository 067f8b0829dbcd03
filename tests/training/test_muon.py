"""Muon takes the kernels of convolutions, unless the training began when it did not."""

import shutil

import numpy as np
import optax
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._training.optimizers import muon
from tests.helpers import FILES, KEY
from tests.training.helpers import NOISE, interrupt, weights


class Net(nnx.Module):
    def __init__(self):
        self.conv = nnx.Conv(1, 4, (2, 2), kernel_init=counting, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(4, 2, kernel_init=counting, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.head(nnx.silu(self.conv(x)).mean((1, 2)))


def counting(key, shape, dtype):
    return np.cos(np.arange(np.prod(shape)) ** 2, dtype=dtype).reshape(shape)


def fit(**options):
    """`training-v3-muon.state` is its first epoch under release 0.3.0."""
    images = counting(None, (8, 3, 3, 1), np.float32)
    fields = {"optimizer": "muon", "loss": sj.gaussian_loss, "epochs": 3, "batch_size": 4}
    return sj.fit(KEY, Net(), images, np.arange(8) % 2, NOISE, progress=False, **fields, **options)


@pytest.mark.parametrize(
    ("shape", "matrix"), [((3, 3, 4, 8), (36, 8)), ((8, 4, 3, 3), (8, 36)), ((3, 4, 8), (12, 8))]
)
def test_the_update_of_a_kernel_is_nearly_orthogonal(shape, matrix):
    rng = np.random.default_rng(0)
    # Its singular values are far apart. Adam would make every entry 1 or -1.
    left, _, right = np.linalg.svd(rng.standard_normal(matrix), full_matrices=False)
    gradient = ((left * np.geomspace(1, 30, 8)) @ right).reshape(shape).astype(np.float32)
    optimizer = muon(optax.constant_schedule, peak=1.0, weight_decay=None)
    kernel = np.zeros(shape, np.float32)
    update, _ = optimizer.update(gradient, optimizer.init(kernel), kernel)
    values = np.linalg.svd(update.reshape(matrix), compute_uv=False)
    assert 0.6 < values.min() < values.max() < 1.3  # Five steps of Newton-Schulz come this near.


def test_a_training_of_0_3_0_resumes_to_the_weights_of_its_release(tmp_path):
    path = shutil.copy(FILES / "training-v3-muon.state", tmp_path)
    with pytest.raises(KeyboardInterrupt):  # After this epoch, the file is of the newest format.
        fit(state_path=path, on_epoch=interrupt)
    resumed = weights(fit(state_path=path).conv)
    np.testing.assert_allclose(resumed[4:8], [0.93975, 0.4815, -0.60295, -0.8658], atol=2e-4)
    assert np.abs(weights(fit().conv) - resumed).max() > 0.01
