"""`quantize` takes any model, and gives one that works wherever a model does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import smoothjax as sj
from smoothjax._backend.compilation import choose_compilation
from smoothjax._backend.tuning import tuning_for
from smoothjax._guards.independence import is_independent
from smoothjax._passes.cpu.options import ONEDNN
from smoothjax._pooling import split_pooling
from smoothjax._program.tracing import trace_model
from tests.helpers import KEY
from tests.quantization.helpers import (
    DTYPES,
    IMAGES,
    NOISE,
    convnet,
    error,
    quantized,
    quantized_convnet,
    weights,
)

VECTORS = np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32)


class Sequences(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(64, (5,))(x)))
        return linen.DenseGeneral((4, 32), axis=(1, 2))(x).mean(1)


def linen_model():
    x = IMAGES[:, 0]
    return jax.tree_util.Partial(Sequences().apply, jax.jit(Sequences().init)(KEY, x)), x, 2


def equinox_model():
    """It multiplies with the weights on the left, one input at a time."""
    return jax.vmap(eqx.nn.MLP(128, 5, 256, depth=2, key=KEY)), VECTORS, 2


def scanned_model():
    def model(x):
        stack = weights(0, 3, 128, 128) * 3
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack, reverse=True)[0]

    return model, VECTORS, 3


def transformer():
    sizes = {"image_size": 8, "patch_size": 4, "width": 128, "depth": 1, "heads": 2, "hidden": 128}
    return sj.models.ViT(5, **sizes, rngs=nnx.Rngs(0)), IMAGES[..., :3], 7


@pytest.mark.parametrize("make", [linen_model, equinox_model, scanned_model, transformer])
def test_each_kind_of_model_is_quantised_proved_and_saved(make, tmp_path):
    model, x, lowered = make()
    fast = quantized(model, x)
    assert fast.lowered_layers == lowered
    assert error(fast(x), jax.jit(lambda x: model(x))(x)) < 0.05
    assert is_independent(trace_model(fast, x, 4))
    sj.models.save(tmp_path / "fast.safetensors", fast, NOISE)
    np.testing.assert_array_equal(sj.models.load(tmp_path / "fast.safetensors").model(x), fast(x))


def test_a_model_with_context(tmp_path):
    def model(x, context):
        x = x + weights(0, 3, 128)[context["kind"]]
        return (x * context["gain"][:, None]) @ weights(1, 128, 128)

    context = {"kind": np.arange(6) % 3, "gain": np.linspace(1, 2, 6, dtype=np.float32)}
    sj.models.save(tmp_path / "fast", quantized(model, VECTORS, context=context), NOISE)
    fast = sj.models.load(tmp_path / "fast").model
    assert 0 < error(fast(VECTORS, context), model(VECTORS, context)) < 0.03
    for other in (None, (context["gain"], context["kind"])):
        with pytest.raises(ValueError, match=r"quantised with `context\['gain'\]`, `context"):
            fast(VECTORS, other)
    narrow = quantized(model, VECTORS, context=context | {"kind": context["kind"].astype("u1")})
    with pytest.raises(TypeError, match="for uint8, not int32"):
        narrow(VECTORS, context)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_votes_are_the_same_under_a_callers_jit(dtype):
    def counts(model):
        return sj.sample_counts(KEY, model, IMAGES, NOISE, num_samples=100)

    fast = quantized_convnet(dtype)
    outside = counts(fast)
    # Other libraries multiply there, so a close vote may round the other way.
    assert np.abs(jax.jit(counts)(fast) - outside).max() <= 3
    assert np.abs(counts(convnet) - outside).max() <= 6
    assert error(jax.jit(fast)(IMAGES), convnet(IMAGES)) < 0.05


def test_any_batch_size_also_when_exported():
    fast = quantized_convnet("int8")
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6, 6, 32"), jnp.float32)
    exported = jax.export.export(jax.jit(fast), platforms=["cpu", "cuda"])(shape)
    restored = jax.export.deserialize(exported.serialize())
    np.testing.assert_allclose(restored.call(IMAGES[:1]), fast(IMAGES)[:1], atol=1e-4)
    assert fast(IMAGES[:0]).shape == (0, 5)
    with pytest.raises(ValueError, match=r"shaped \[batch, 6, 6, 32\]"):
        fast(IMAGES[:, :5])
    with pytest.raises(TypeError, match="not uint8"):
        fast(IMAGES.astype(np.uint8))


def test_int8_never_gets_onednn_and_bfloat16_gets_the_matrix_units():
    def options(*dtypes):
        programs = [trace_model(quantized_convnet(dtype), IMAGES, 4) for dtype in dtypes]
        tuning = tuning_for()
        return choose_compilation(programs, tuning, alone=True, largest_input=np.float32(9)).options

    assert ONEDNN not in options("int8") + options("bfloat16", "int8")
    assert set(tuning_for().integer_options) <= set(options("int8"))
    assert set(tuning_for().matrix_options) <= set(options("bfloat16"))


def test_a_cascade_keeps_its_pooling_its_intake_and_its_margins(tmp_path):
    saved = sj.models.pretrained("cifar10-0.5")
    x = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
    sj.models.save(tmp_path / "fast", quantized(saved.model, x, saved.noise), saved.noise)
    loaded = sj.models.load(tmp_path / "fast")
    fast = loaded.model
    assert [type(stage) for stage in fast.models] == [sj.Quantized] * 2
    assert fast.margins.tolist() == saved.model.margins.tolist()
    assert loaded.intake == saved.intake and loaded.classes == saved.classes
    assert split_pooling(fast, saved.noise, x.shape[1:]).side == 2
    # With the pooling split off in both, the same key gives them the same noise.
    counts = [
        sj.sample_counts(KEY, m, x, saved.noise, num_samples=200) for m in (fast, saved.model)
    ]
    assert np.abs(counts[0] - counts[1]).max() <= 10


def test_later_changes_to_the_original_do_not_reach_it():
    model = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
    fast = quantized(model, VECTORS)
    before = fast(VECTORS)
    model.bias[...] += 1
    np.testing.assert_array_equal(fast(VECTORS[:3]), before[:3])


@pytest.mark.filterwarnings("ignore:In .* the model is slower")
def test_a_pytorch_module_goes_to_pytorch(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # Which takes long.
    module = torch.nn.Linear(128, 5)
    with pytest.raises(ValueError, match="bfloat16"):
        quantized(module, VECTORS)
    fast = sj.quantize(KEY, module, VECTORS, NOISE, dtype="bfloat16", num_samples=96)
    assert fast.report.agreement > 0.9 and fast.report.copies == 96
    run = sj.certify_dataset(KEY, fast, VECTORS, [0] * 6, NOISE, num_samples=20, progress=False)
    assert run.settings["precision"] == "bfloat16"
