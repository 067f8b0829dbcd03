"""PyTorch modules in half precision. Each new shape of module costs seconds of compiling."""

import copy

import jax
import numpy as np
import pytest
from flax import nnx

import smoothjax as sj
from smoothjax._program.fingerprint import fingerprints
from smoothjax._program.tracing import trace_model
from smoothjax._torch.precision import lower_precision, runs_in_pytorch
from tests.helpers import KEY
from tests.models.oracles import images, scrambled

torch = pytest.importorskip("torch")
nn = torch.nn

NOISE = sj.Gaussian(0.25)
IMAGES = images(4, 8, 6, 3)


def convnet():
    """In training mode, as a new module is."""
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), nn.Flatten()
    return scrambled(nn.Sequential(*layers, nn.Linear(16 * 24, 5))).train()


def wrapped(module):
    return sj.from_torch(module, channels_last=True, call=lambda module, x: module(2 * x - 1))


def is_near(found, expected):
    """bfloat16 has 8 bits, so two layers stay within a few parts in 256."""
    return np.abs(found - expected).max() < 0.03 * np.abs(expected).max()


@pytest.fixture(scope="module")
def pair():
    module = convnet()
    return module, lower_precision(wrapped(module), "bfloat16")


@pytest.mark.slow
def test_it_computes_nearly_the_same_and_compiles_once(pair):
    module, fast = pair
    expected = wrapped(module)(IMAGES)
    assert is_near(fast(IMAGES), expected)
    assert not np.allclose(fast(IMAGES), expected, rtol=1e-4)

    compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for rows in (1, 3):
        assert is_near(fast(IMAGES[:rows]), expected[:rows])
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compilations > 0

    def gradient(model):
        return jax.grad(lambda x: model(x)[:, 0].sum())(IMAGES)

    cosine = np.corrcoef(gradient(fast).ravel(), gradient(wrapped(module)).ravel())[0, 1]
    assert cosine > 0.98


@pytest.mark.slow
def test_a_nan_never_becomes_a_vote(pair):
    _, fast = pair
    spoiled = IMAGES.copy()
    spoiled[0, 3, 3, 0] = np.nan
    assert np.isnan(fast(spoiled)).all(1).tolist() == [True, False, False, False]


@pytest.mark.slow
def test_each_copy_keeps_the_weights_that_it_was_made_with(pair):
    first_module, first = pair
    before = first(IMAGES)
    module = copy.deepcopy(first_module)
    with torch.no_grad():
        module[-1].weight.neg_()
    expected = wrapped(module)(IMAGES)
    second = lower_precision(wrapped(module), "bfloat16")
    with torch.no_grad():
        module[-1].weight.zero_()
    assert is_near(second(IMAGES), expected)
    assert (first(IMAGES) == before).all()


@pytest.mark.slow
def test_the_audit_passes_it_and_the_votes_agree(pair):
    module, fast = pair
    ours, theirs = (
        sj.sample_counts(KEY, model, IMAGES, NOISE, num_samples=200)
        for model in (fast, wrapped(module))
    )
    assert np.abs(ours - theirs).max() <= 6  # Only a near tie changes its vote.


def test_an_overflow_of_float16_never_becomes_a_vote():
    module = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 2, bias=False))
    module[0].weight.data = torch.tensor([[1000.0]])
    module[1].weight.data = torch.tensor([[0.001], [-0.001]])
    fast = lower_precision(sj.from_torch(module), "float16")
    with torch.compiler.set_stance("force_eager"):
        logits = np.asarray(fast(np.float32([[60], [70]])))
    assert np.isnan(logits).tolist() == [[False, False], [True, True]]


def test_a_module_that_mixes_its_rows_is_still_refused():
    module = convnet()
    module[1] = nn.BatchNorm2d(16, track_running_stats=False)
    fast = lower_precision(wrapped(module), "bfloat16")
    unlike = np.concatenate([IMAGES[:1], 5 + IMAGES[:1]])
    with torch.compiler.set_stance("force_eager"), pytest.raises(ValueError, match="other rows"):
        sj.sample_counts(KEY, fast, unlike, NOISE, num_samples=64)


def test_the_module_stays_as_it_was_and_a_log_tells_the_precisions_apart():
    module = convnet().requires_grad_()
    before = copy.deepcopy(module.state_dict())
    original = nnx.Sequential(lambda x: x, wrapped(module))
    models = [original, *(lower_precision(original, each) for each in ("bfloat16", "float16"))]
    digests = {fingerprints(trace_model(model, IMAGES, 2))["weights"] for model in models}
    assert len(digests) == 3
    assert original.layers[1]._module is module
    assert module.training and all(weight.requires_grad for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_it_knows_what_pytorch_runs():
    module = convnet()
    assert runs_in_pytorch(module) and runs_in_pytorch(nnx.Sequential(wrapped(module)))
    assert not runs_in_pytorch(sj.models.MLP(3, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r'"bfloat16".*not "int8".*load_resnet'):
        lower_precision(module, "int8")
