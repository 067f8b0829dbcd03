"""A PyTorch module on a GPU, where its kernels share a stream with XLA's."""

import jax
import numpy as np
import pytest

import smoothjax as sj
from tests.helpers import KEY

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    jax.default_backend() != "gpu" or not torch.cuda.is_available(), reason="needs CUDA in both"
)

NOISE, X = sj.Gaussian(1.0), np.random.default_rng(0).normal(size=(3, 16)).astype(np.float32)


class Late(torch.nn.Module):
    """Scales its input, but only after a wait, so that a kernel on another stream comes first."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(16, device="cuda"))

    def forward(self, x):
        torch.cuda._sleep(2_000_000)
        return x * self.scale


def votes(model):
    return np.asarray(sj.sample_counts(KEY, model, X, NOISE, num_samples=4096, batch_size=512))


def test_the_votes_are_those_of_jax_although_the_kernels_are_late():
    model, expected = sj.from_torch(Late()), votes(lambda x: x)
    np.testing.assert_array_equal(votes(model), expected)
    np.testing.assert_array_equal(jax.jit(lambda x: model(x + 1) * 2)(X), (X + 1) * 2)


def test_a_change_of_the_weights_that_is_still_queued_is_seen():
    module, expected = Late(), votes(lambda x: -x)
    votes(model := sj.from_torch(module))
    with torch.no_grad():
        torch.cuda._sleep(2_000_000_000)
        module.scale.neg_()
    np.testing.assert_array_equal(votes(model), expected)


def test_gradients_reach_the_inputs():
    model = sj.from_torch(Late())
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: (model(x) ** 2).sum()))(X), 2 * X)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_frozen_module_runs_where_its_weights_are(device):
    module = torch.nn.Linear(16, 3).eval().to(device)
    model = sj.from_torch(torch.jit.freeze(torch.jit.script(module)))
    expected = module(torch.tensor(X, device=device)).detach().cpu()
    np.testing.assert_allclose(model(X), expected, atol=1e-5)
