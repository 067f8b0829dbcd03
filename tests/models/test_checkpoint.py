import json
import os
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from PIL import Image

import smoothjax as sj
from smoothjax._checkpoints.checkpoint import _FORMAT
from smoothjax._data.admitting import check_data
from smoothjax._files.formats import read_tensors, write_tensors
from tests.datasets.helpers import put
from tests.helpers import FILES, KEY, assert_same
from tests.models.oracles import forward

SHAPE = (16, 16, 2)
PIXELS = np.linspace(0, 1, 128, dtype=np.float32).reshape(2, 8, 8, 1)
NETWORKS = {
    "mlp": lambda **k: sj.models.MLP(SHAPE, 3, hidden=[4], dtype=jnp.bfloat16, **k),
    "lenet": lambda **k: sj.models.LeNet(SHAPE, 3, **k),
    "bandnet": lambda **k: sj.models.BandNet(SHAPE, 3, band=4, features=2, hidden=(), **k),
    "convnet": lambda **k: sj.models.ConvNet(SHAPE, 3, features=(2, 3), hidden=(4,), **k),
    "resnet": lambda **k: sj.models.ResNet(8, 3, channels=2, **k),
}
NOISES = [
    sj.Gaussian([0.1, 0.2]),
    sj.Laplace(0.3),
    sj.Uniform(0.3),
    sj.Gaussian(0.5),
    sj.QuantizedGaussian(0.3, levels=17),
]


def tiny():
    return sj.models.MLP(2, 2, hidden=(3,), rngs=nnx.Rngs(0))


@pytest.mark.parametrize("name, noise", list(zip(NETWORKS, NOISES, strict=True)))
def test_round_trip(tmp_path, name, noise):
    x, call = jax.random.normal(KEY, (4, *SHAPE)), nnx.jit(lambda model, x: model(x))
    model = NETWORKS[name](mean=[0.1, 0.7], std=[2, 3], rngs=nnx.Rngs(1))
    call(model, x)  # Moves any batch statistics.
    model.eval()
    sj.models.save(tmp_path / "model", model, noise)
    loaded = sj.models.load(tmp_path / "model")
    assert_same(call(loaded.model, x), call(model, x))
    assert repr(loaded.noise) == repr(noise)


def test_a_transposed_array_is_not_scrambled(tmp_path):
    model, kernel = tiny(), np.arange(6, dtype=np.float32).reshape(3, 2).T
    model.layers[0].kernel.set_value(kernel)
    sj.models.save(tmp_path / "model", model, sj.Gaussian(1))
    assert_same(sj.models.load(tmp_path / "model").model.layers[0].kernel[...], kernel)


def test_a_checkpoint_of_format_1_opens():
    checkpoint = sj.models.load(FILES / "checkpoint-v1.safetensors")
    assert checkpoint.noise.sigma == 0.25
    assert checkpoint.model(jnp.array([[0.1, 0.1], [0.9, 0.9]])).argmax(1).tolist() == [0, 1]
    assert checkpoint.model.normalize.mean[...].tolist() == [0.5, 0.5]


def test_a_checkpoint_of_format_2_opens():
    assert sj.models.load(FILES / "checkpoint-v2.safetensors").classes == ("dark", "light")


def test_a_checkpoint_of_format_4_reads_a_folder_as_in_training(tmp_path):
    saved = sj.models.load(FILES / "checkpoint-v4.safetensors")
    put(tmp_path / "light/1.png", Image.fromarray(np.pad(np.full((2, 2), 255, np.uint8), 1)))
    inputs, labels = sj.datasets.image_folder(tmp_path, like=saved)
    assert inputs[0].ravel().tolist() == [1] * 4 and labels.tolist() == [1]
    assert saved.model(inputs[:]).argmax() == 1
    assert sj.datasets.image_folder(tmp_path, like=saved, image_size=3).inputs.shape[1] == 3
    forgotten = sj.datasets.image_folder(tmp_path, classes=saved.classes)
    with pytest.raises(ValueError, match="read with `resize`, `crop`, but these are not"):
        check_data(saved.model, forgotten.inputs, None, 2)


@pytest.mark.parametrize(
    "trained, given, message",
    [
        (PIXELS, 255 * PIXELS, "from 0 to 1, but these run from 0 to 255"),
        (255 * PIXELS, PIXELS, "from 0 to 255, but these run from 0 to 1"),
        (255 * PIXELS, np.uint8(255 * PIXELS), "from 0 to 255, but these run from 0 to 1"),
        (PIXELS.reshape(2, 64), pd.DataFrame(255 * PIXELS.reshape(2, 64)), "from 0 to 255"),
        (4 * PIXELS - 2, PIXELS, "from -2 to 2"),
        (PIXELS, PIXELS[:, :4, :4], r"shape \(8, 8, 1\), but these have \(4, 4, 1\)"),
    ],
)
def test_data_of_another_scale_or_size_are_refused(tmp_path, trained, given, message):
    sj.models.save(tmp_path / "model", tiny(), sj.Gaussian(1), inputs=trained)
    model = sj.models.load(tmp_path / "model").model
    check_data(model, 1.2 * trained, None, 2)
    with pytest.raises(ValueError, match=message):
        check_data(model, given, None, 2)
    model.intake = None
    check_data(model, given, None, 2)


@pytest.mark.parametrize("classes", [None, ("b", "a"), {"a": 1, "b": 1, "c": 0}])
def test_classes_are_kept_in_the_newest_version(tmp_path, classes):
    sj.models.save(path := tmp_path / "model", tiny(), sj.Gaussian(1), classes=classes)
    assert sj.models.load(path).classes == classes
    assert f'"format_version": {_FORMAT.version}' in read_tensors(path)[1]


@pytest.mark.parametrize("classes", [["a"], ["a", "b", "c"], {"a": 2}])
def test_classes_must_fit_the_logits(tmp_path, classes):
    with pytest.raises(ValueError, match="the model has 2"):
        sj.models.save(tmp_path / "model", tiny(), sj.Gaussian(1), classes=classes)


def test_another_sigma_warns():
    with pytest.warns(UserWarning, match=r"trained for Gaussian\(sigma=0.25\)"):
        assert (
            sj.models.load(FILES / "checkpoint-v1.safetensors", noise=sj.Gaussian(1)).noise.sigma
            == 1
        )


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    sj.models.save(path := tmp_path / "model", tiny(), sj.Gaussian(1))
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="intact"):
        sj.models.save(path, tiny(), sj.Gaussian(2))
    assert sj.models.load(path).noise.sigma == 1 and list(tmp_path.iterdir()) == [path]


def test_other_files_and_models_are_refused(tmp_path):
    whole = (FILES / "checkpoint-v1.safetensors").read_bytes()
    for data in (pickle.dumps({"weights": 1}), whole[:-4], b""):
        (tmp_path / "model.pt").write_bytes(data)
        with pytest.raises(ValueError, match="not a whole safetensors file"):
            sj.models.load(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a smoothjax checkpoint"):
        sj.models.load(FILES / "training-v1.state")
    with pytest.raises(TypeError, match="Orbax"):
        sj.models.save(tmp_path / "model", jnp.sin, sj.Gaussian(1))


def edited(folder, **changes):
    tensors, header = read_tensors(FILES / "checkpoint-v1.safetensors")
    content = {k: v for k, v in (json.loads(header) | changes).items() if v is not None}
    write_tensors(folder / "edited", tensors, _FORMAT, content)
    return folder / "edited"


@pytest.mark.parametrize(
    "key, value",
    [
        *[(key, value) for key in ("architecture", "settings", "noise") for value in (None, [1])],
        ("noise", {"sigma": 1}),
        ("noise", {"kind": "Gaussian"}),
        ("noise", {"kind": "Gaussian", "sigma": "wide"}),
        ("settings", {"input_shape": 2}),
        ("settings", {"input_shape": 2, "num_classes": "two"}),
        ("intake", {"low": [0]}),
        ("intake", {"images": {"zoom": 2}}),
        ("classes", 2),
        ("classes", ["only"]),
    ],
)
def test_a_damaged_entry_is_named_with_the_file(tmp_path, key, value):
    with pytest.raises(ValueError, match=f"edited is .*`{key}`|`{key}` in .*edited"):
        sj.models.load(edited(tmp_path, **{key: value}))


def test_no_default_fills_a_gap(tmp_path):
    with warnings.catch_warnings(action="error"):
        for path in FILES.glob("*.safetensors"):
            own = nnx.Linear(2, 2, rngs=nnx.Rngs(0)) if "v3" in path.name else None
            sj.models.load(path, model=own)
    with pytest.raises(ValueError, match="damaged: it lacks levels"):
        sj.models.load(edited(tmp_path, noise={"kind": "QuantizedGaussian", "sigma": 0.25}))


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("ResNet", {"depth": 6_000_002}),
        ("ResNet", {"channels": 10**10, "depth": 2}),
        ("ViT", {"depth": 10**6}),
        ("MLP", {"hidden": [1] * 10**4, "input_shape": 2}),
        ("MLP", {"input_shape": [10**5, 10**5]}),
        ("LeNet", {"input_shape": [16, 16, 10**10]}),
        ("BandNet", {"input_shape": [10**10, 1, 1]}),
    ],
)
def test_sizes_beyond_the_tensors_are_refused_unbuilt(
    tmp_path, monkeypatch, architecture, settings
):
    monkeypatch.setattr(nnx, "eval_shape", lambda _: pytest.fail("It was built."))
    path = edited(tmp_path, architecture=architecture, settings=settings | {"num_classes": 2})
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}` is .*more weights"):
        sj.models.load(path)


def test_a_tall_network_with_few_weights_is_not_taken_for_damaged(tmp_path):
    model = nnx.eval_shape(
        lambda: sj.models.BandNet((1000, 1, 1), 2, band=50, features=1, hidden=(), rngs=nnx.Rngs(0))
    )
    nnx.update(model, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), nnx.state(model)))
    sj.models.save(tmp_path / "model", model, sj.Gaussian(1))
    assert sj.models.load(tmp_path / "model").model.input_shape == (1000, 1, 1)


def test_a_kernel_in_float16_is_stored_so_and_read_as_float32(tmp_path):
    model = sj.models.MLP(3, 2, hidden=(4,), rngs=nnx.Rngs(0))
    model.layers[0].kernel.set_value(half := model.layers[0].kernel[...].astype("float16"))
    sj.models.save(tmp_path / "half", model, sj.Gaussian(1.0))
    assert read_tensors(tmp_path / "half")[0]["layers.0.kernel"].dtype == "float16"
    kernel = sj.models.load(tmp_path / "half").model.layers[0].kernel[...]
    assert kernel.dtype == "float32" and (kernel == half).all()


def small_fastnet():
    return sj.models.FastNet(SHAPE, 3, features=(), hidden=(), rngs=nnx.Rngs(0))


def small_mlp():
    return sj.models.MLP(SHAPE, 3, hidden=(3,), rngs=nnx.Rngs(0))


def small_vit():
    sizes = {"image_size": 4, "patch_size": 4, "width": 4, "depth": 2, "heads": 2, "hidden": 4}
    return sj.models.ViT(3, **sizes, channels=2, rngs=nnx.Rngs(0))


def linear(inputs, outputs, **options):
    return nnx.Linear(inputs, outputs, **options, rngs=nnx.Rngs(1))


def assert_compute_the_same(first, second):
    x = np.random.default_rng(0).random((2, *SHAPE), np.float32)
    assert_same(forward(first, x), forward(second, x))


@pytest.mark.parametrize(
    ("build", "change"),
    [
        pytest.param(small_fastnet, lambda m: setattr(m, "mirror", True), id="mirror"),
        pytest.param(small_vit, lambda m: setattr(m, "head", linear(4, 5)), id="head"),
        pytest.param(small_vit, lambda m: m.blocks.pop(), id="fewer blocks"),
        pytest.param(small_mlp, lambda m: m.layers.append(linear(3, 2)), id="another layer"),
    ],
)
def test_a_changed_network_loads_as_it_was_saved(tmp_path, build, change):
    model = build()
    change(model)
    sj.models.save(tmp_path / "model", model, sj.Gaussian(1))
    assert_compute_the_same(sj.models.load(tmp_path / "model").model, model)


@pytest.mark.parametrize(
    ("build", "change"),
    [
        pytest.param(small_vit, lambda m: setattr(m.norm, "epsilon", 0.5), id="epsilon"),
        pytest.param(small_vit, lambda m: setattr(m.blocks[0].attention, "heads", 1), id="heads"),
        pytest.param(small_mlp, lambda m: setattr(m.layers[0], "dtype", "bfloat16"), id="dtype"),
        pytest.param(small_mlp, lambda m: m.layers.append(m.layers[1]), id="tied layers"),
        pytest.param(
            small_mlp,
            lambda m: m.layers.append(nnx.Sequential(jnp.tanh, linear(3, 2, use_bias=False))),
            id="another kind of head",
        ),
    ],
)
def test_a_network_that_cannot_be_rebuilt_keeps_its_weights(tmp_path, build, change):
    model = build()
    change(model)
    with pytest.warns(UserWarning, match="holds only its weights"):
        sj.models.save(tmp_path / "model", model, sj.Gaussian(1))
    with pytest.raises(ValueError, match=r"load\(path, model=network\)"):
        sj.models.load(tmp_path / "model")
    blank = nnx.clone(model)
    nnx.update(blank, jax.tree.map(np.zeros_like, nnx.state(blank)))
    assert_compute_the_same(sj.models.load(tmp_path / "model", model=blank).model, model)


def test_a_new_head_does_not_inherit_the_classes_of_the_old(tmp_path):
    model = sj.models.load(FILES / "checkpoint-v2.safetensors").model
    model.layers[1] = linear(8, 3)
    for classes in (None, ("a", "b", "c")):
        sj.models.save(tmp_path / "model", model, sj.Gaussian(1), classes=classes)
        assert sj.models.load(tmp_path / "model").classes == classes


def test_a_layer_may_be_named_intake(tmp_path):
    network = nnx.Dict(intake=nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    sj.models.save(tmp_path / "model", network, sj.Gaussian(1), classes=["a", "b"])
    loaded = sj.models.load(tmp_path / "model", model=network)
    np.testing.assert_array_equal(loaded.model.intake.kernel[...], network.intake.kernel[...])
    assert loaded.classes == ("a", "b")
