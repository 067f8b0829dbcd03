"""What `train` chooses and what it refuses. Most tests stop it where it would call `fit`."""

import dataclasses
import json
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from safetensors.numpy import save_file

import smoothjax as sj
from smoothjax._autotrain import picking, train
from smoothjax._autotrain.picking import architecture_for
from smoothjax._backend.tuning import ACCELERATOR, CPU
from tests.helpers import KEY

NOISE = sj.Gaussian(0.25)
SIDE = 16  # All images have one shape, so the probe is compiled once.
# Shapes of 7 by 7 pixels. The mirror image of the first is the second, and the rest are symmetric.
SLASH = np.eye(7)[::-1]
BACKSLASH = np.eye(7)
CROSS = np.maximum(SLASH, BACKSLASH)
BAR = np.outer(np.arange(7) == 3, np.ones(7))
FRAME = np.pad(np.zeros((5, 5)), 1, constant_values=1)
WITH_BFLOAT16 = dataclasses.replace(CPU, matrix_options=(("any", True),))
WITHOUT_BFLOAT16 = dataclasses.replace(CPU, matrix_options=())


def black_and_white(*shape):
    return np.stack([np.zeros(shape, np.float32), np.ones(shape, np.float32)])


def drawn(shapes, counts, rows=None):
    """Each class is a shape at random places. With `rows`, each class has a height of its own."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(shapes)), counts)
    images = 0.1 * random.random((len(labels), SIDE, SIDE, 3), np.float32)
    for image, label in zip(images, labels, strict=True):
        top, left = random.integers(0, SIDE - 6, 2)
        top = top if rows is None else rows[label]
        image[top : top + 7, left : left + 7] += 0.9 * shapes[label][..., None]
    # A class that is brighter makes the mean images differ, in a way that a mirror keeps.
    images[labels == labels.max()] += 0.1
    return images, labels


@pytest.fixture(autouse=True)
def _on_any_machine_the_same_choice(monkeypatch):
    monkeypatch.setattr(picking, "tuning_for", lambda _: WITH_BFLOAT16)


@pytest.fixture
def fit(monkeypatch):
    stand_in = mock.Mock(side_effect=lambda key, network, *_, **__: network)
    monkeypatch.setattr(train, "fit", stand_in)
    return stand_in


@pytest.fixture
def moves(fit):
    """The longest shift that `train` chooses, and whether it mirrors."""

    def chosen(images, labels, **options):
        sj.train(KEY, images, labels, NOISE, **options)
        augment = fit.call_args.kwargs["augment"]
        return (augment.keywords["padding"], augment.keywords["flip"]) if augment else (0, False)

    return chosen


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((30,), "mlp"),
        ((8, 8, 1), "mlp"),
        ((20, 20, 20), "mlp"),
        ((28, 28, 1), "bandnet"),
        ((1, 28, 28), "bandnet"),
        ((32, 32, 3), "deepnet-small"),
        ((3, 64, 48), "deepnet-small"),
        ((96, 96, 1), "deepnet-small"),
    ],
)
def test_the_network_suits_the_shape(shape, name):
    assert architecture_for(black_and_white(*shape), NOISE) == name


@pytest.mark.parametrize(
    ("device", "sigma", "side", "effort", "name"),
    [
        (WITH_BFLOAT16, 2.0, 32, 1, "deepnet-small"),  # The pixels' deviation is 0.5.
        (WITH_BFLOAT16, 4.0, 32, 1, "fastnet"),
        (WITH_BFLOAT16, 4.0, 64, 1, "deepnet-small"),  # More pixels average more of the noise.
        (WITH_BFLOAT16, 4.0, 32, 2, "deepnet-small"),
        (WITHOUT_BFLOAT16, 2.0, 32, 1, "fastnet"),
        (ACCELERATOR, 4.0, 32, 1, "deepnet-small"),
        (ACCELERATOR, 4.0, 32, 3, "deepnet"),
        (ACCELERATOR, 4.0, 32, 16, "deepnet-large"),
    ],
)
def test_the_network_suits_the_noise_and_the_device(monkeypatch, device, sigma, side, effort, name):
    monkeypatch.setattr(picking, "tuning_for", lambda _: device)
    images = black_and_white(side, side, 3)
    assert architecture_for(images, sj.Gaussian(sigma), effort=effort) == name


@pytest.mark.slow
def test_a_training_resumes_with_its_network_on_another_device(monkeypatch, tmp_path):
    def resume(**options):
        data = black_and_white(32, 32, 3), [0, 1]
        fixed = {"epochs": 2, "augment": None, "state_path": tmp_path / "state"}
        return sj.train(KEY, *data, sj.Gaussian(4.0), **fixed, **options)

    with pytest.raises(KeyboardInterrupt):
        resume(on_epoch=mock.Mock(side_effect=KeyboardInterrupt))
    monkeypatch.setattr(picking, "tuning_for", lambda _: ACCELERATOR)
    assert isinstance(resume(), sj.models.FastNet)


def test_effort_lengthens_a_training_and_a_trained_network_skips_the_cheap_steps(fit):
    data = black_and_white(32, 32, 3), [0, 1]
    model = sj.train(KEY, *data, NOISE, augment=None)
    usual = fit.call_args.kwargs
    sj.train(KEY, *data, NOISE, augment=None, effort=0.25)
    assert fit.call_args.kwargs["epochs"] == usual["epochs"] / 4
    assert usual["cheap_share"] > 0
    sj.train(KEY, *data, NOISE, augment=None, model=model)
    assert "cheap_share" not in fit.call_args.kwargs
    with pytest.raises(ValueError, match="`effort` must be"):
        sj.train(KEY, *data, NOISE, effort=0)


# The bold shifts are 3/32 of the side, which rounds to 2 pixels.
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(drawn([CROSS, BAR, FRAME], 100), (2, True), id="symmetric"),
        pytest.param(drawn([SLASH, BACKSLASH, FRAME], 100), (2, False), id="mirror images"),
        pytest.param(
            drawn([SLASH, BACKSLASH, CROSS, BAR, FRAME], [12, 12, 300, 300, 300]),
            (2, False),
            id="rare mirror images",
        ),
        pytest.param(drawn([BAR, BAR, FRAME], 100, rows=[3, 5, 4]), (0, True), id="heights"),
        pytest.param(drawn([BAR, BAR, FRAME], 100), (0, False), id="classes never told apart"),
    ],
)
def test_only_moves_that_keep_the_classes_distinct_are_made(moves, data, expected):
    assert moves(*data) == expected


def test_centred_images_that_face_one_way_get_a_few_small_shifts(fit, capsys):
    images, labels = drawn([CROSS, FRAME], 100)
    images[labels == 1, :, :4] += 0.3
    sj.train(KEY, images, labels, NOISE, epochs=3, loss=sj.gaussian_loss)
    said = "Training deepnet-small for 3 epochs, with Muon, a few small shifts.\n"
    assert capsys.readouterr().out == said
    options = fit.call_args.kwargs
    assert not options["augment"].keywords["flip"] and "target_radius" not in options


@pytest.mark.parametrize(("release", "mirrors"), [("0.3.0", True), (sj.__version__, False)])
def test_a_training_resumes_with_the_moves_that_it_began_with(moves, tmp_path, release, mirrors):
    header = {"format": "smoothjax training state", "format_version": 3, "epochs_done": 1}
    header["versions"] = {"smoothjax": release}
    save_file({}, tmp_path / "state", {"smoothjax": json.dumps(header)})
    data = drawn([SLASH, BACKSLASH, FRAME], 100)
    assert moves(*data, state_path=tmp_path / "state") == (2, mirrors)


@pytest.mark.slow
def test_classes_that_are_mirror_images_are_learned_from_bytes():
    images, labels = drawn([SLASH, BACKSLASH, FRAME], 200)
    pixels = np.uint8(200 * images)
    model = sj.train(KEY, pixels[::2], labels[::2], NOISE, epochs=15)
    assert isinstance(model, sj.models.DeepNet)
    right = nnx.jit(lambda model, x: model(x))(model, pixels[1::2] / 255).argmax(1) == labels[1::2]
    # With mirrored images, the first two classes could share only 100% between them.
    assert right.reshape(3, -1).mean(1).min() > 0.8


def test_a_column_too_large_for_the_noise_is_named_before_training(fit):
    # In float32, the limit is 16,384 times sigma: here 4,096.
    table = pd.DataFrame({"age": [30.0, 50.0], "debt": [-5000.0, 0.0], "rooms": [2.0, 4000.0]})
    with pytest.raises(ValueError, match=r"column 'debt' reaches -5e\+03, which is too large"):
        sj.train(KEY, table, [0, 1], NOISE)
    with pytest.raises(ValueError, match="Column 1 reaches"):
        sj.train(KEY, table.to_numpy(), [0, 1], NOISE)
    assert not fit.called
    sj.train(KEY, table, [0, 1], sj.Gaussian([0.25, 0.5, 0.25]))
    assert fit.called


def test_images_are_refused_if_they_are_too_large_after_pooling(fit):
    images = np.zeros((2, 96, 96, 3), np.float32)
    images[1, 4, 5, 2] = 3000  # Pooling squares of 2 by 2 can double it, to over 4,096.
    with pytest.raises(ValueError, match=r"entry at \(4, 5, 2\) reaches 3e\+03"):
        sj.train(KEY, images, [0, 1], NOISE)


def test_the_chosen_batch_can_be_split_between_the_devices(fit):
    mesh = jax.sharding.Mesh(jax.devices()[:2], "devices")
    images = np.tile(black_and_white(SIDE, SIDE, 1), (272, 1, 1, 1))
    sj.train(KEY, images, np.arange(544) % 2, NOISE, mesh=mesh, augment=None)
    assert fit.call_args.kwargs["batch_size"] == 18  # One device would get 544 / 32 = 17.
