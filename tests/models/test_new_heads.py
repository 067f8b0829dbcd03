"""Pretrained networks with a new head, and the checkpoints that keep them whole."""

import json

import numpy as np
import pytest
from PIL import Image

import smoothjax as sj
from smoothjax._checkpoints.checkpoint import _FORMAT
from smoothjax._files.formats import read_tensors, write_tensors
from tests.helpers import FILES, KEY
from tests.models.oracles import assert_close, forward, images, scrambled, write_config
from tests.models.pretrained import MEAN, STD, save_backbone

NOISE = sj.Gaussian(0.25)
STORED = FILES / "checkpoint-v5-classifier.safetensors"


def as_torch(x):
    import torch

    return torch.tensor((x - MEAN) / STD, dtype=torch.float32).permute(0, 3, 1, 2)


def features_of(model, x):
    """For a new head with as many classes as features."""
    head = model.network.head
    assert not head.kernel[...].any() and not head.bias[...].any()
    head.kernel[...] += np.eye(head.in_features)
    return forward(model, x)


def test_a_resnet_without_a_head_keeps_its_body_and_runs_at_any_size(tmp_path):
    twin = save_backbone(tmp_path, "ResNetModel")
    with pytest.raises(ValueError, match=r"not an image classifier.*num_classes="):
        sj.from_transformers(tmp_path)
    model = sj.from_transformers(tmp_path, num_classes=512, image_size=8)
    x = images(2, 8, 8, 3)
    with pytest.raises(ValueError, match="head is all zeros"):
        sj.certify(KEY, model, x, NOISE)
    assert_close(features_of(model, x), twin(as_torch(x)).pooler_output[:, :, 0, 0])

    sj.models.save(tmp_path / "saved", model, NOISE)
    loaded = sj.models.load(tmp_path / "saved").model
    np.testing.assert_array_equal(forward(loaded, x), forward(model, x))


@pytest.mark.parametrize("stored_classes", [0, 512])
def test_a_resnet_of_timm_gets_a_new_head_whatever_it_had(tmp_path, stored_classes):
    timm = pytest.importorskip("timm")
    twin = scrambled(timm.create_model("resnet18", num_classes=stored_classes))
    twin.pretrained_cfg |= {"mean": MEAN, "std": STD}
    timm.models._hub.save_for_hf(twin, tmp_path, safe_serialization=True)
    model = sj.from_transformers(tmp_path, num_classes=512, image_size=8)
    x = images(2, 8, 8, 3)
    assert_close(features_of(model, x), twin.forward_features(as_torch(x)).mean((2, 3)))

    # This photograph is stored lying on its side, with its white half to the left.
    photo = Image.fromarray(np.uint8(np.tile(np.repeat([255, 0], 150), (300, 1))))
    exif = Image.Exif()
    exif[274] = 6
    (tmp_path / "photos" / "a").mkdir(parents=True)
    photo.save(tmp_path / "photos" / "a" / "1.jpg", exif=exif)
    usual = sj.from_transformers(tmp_path, num_classes=2)
    pixels = sj.datasets.image_folder(tmp_path / "photos", like=usual).inputs[0]
    assert pixels.shape == (224, 224, 3) and pixels[:100].min() > 0.9


def test_a_stored_head_goes_with_its_names_even_if_it_has_the_size(tmp_path):
    names = {"id2label": dict(enumerate("abcdefgh")), "problem_type": "regression"}
    twin = save_backbone(tmp_path, "ViTForImageClassification", **names)
    model = sj.from_transformers(tmp_path, num_classes=8)
    x = images(2, 16, 16, 3)
    assert model.classes is None
    assert_close(features_of(model, x), twin.vit(as_torch(x))[0][:, 0])


def test_a_checkpoint_keeps_the_preparation_and_takes_another_type(tmp_path):
    save_backbone(tmp_path, "Dinov2Model")
    model = sj.from_transformers(tmp_path, num_classes=16, image_size=10)  # Patches have 4 pixels.
    x = images(2, 9, 14, 1)
    expected = features_of(model, x)
    sj.models.save(tmp_path / "saved", model, NOISE, classes=list("abcdefghijklmnop"))
    loaded = sj.models.load(tmp_path / "saved")
    assert loaded.model.classes[-1] == "p" and loaded.intake.images["image_size"] == 10
    np.testing.assert_array_equal(forward(loaded.model, x), expected)
    filled = sj.models.load(tmp_path / "saved", model=model).model
    np.testing.assert_array_equal(forward(filled, x), expected)
    rounded = forward(sj.models.load(tmp_path / "saved", dtype="bfloat16").model, x)
    assert np.any(rounded != expected)
    assert_close(rounded, expected, 0.05)


def test_a_classifier_of_format_5_opens():
    stored = sj.models.load(STORED)
    assert stored.classes == ("ant", "bee")
    # What the model gave when it was saved.
    assert_close(forward(stored.model, images(1, 9, 14, 3)), [[0.800992, 1.015222]])


@pytest.mark.parametrize(
    "change",
    [{"crop": [8]}, {"crop": [8, 10**9]}, {"shorter_side": -1}, {"resample": 9}],
)
def test_a_damaged_preparation_is_named(tmp_path, change):
    tensors, header = read_tensors(STORED)
    content = json.loads(header)
    content["settings"]["geometry"] |= change
    write_tensors(tmp_path / "damaged", tensors, _FORMAT, content)
    with pytest.raises(ValueError, match=r"`settings` in .*damaged cannot be used"):
        sj.models.load(tmp_path / "damaged")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_classes": 1}, "`num_classes`"),
        ({"image_size": 8}, "needs `num_classes`"),
        ({"num_classes": 2, "image_size": 0}, "`image_size`"),
        ({"num_classes": 2}, "cannot be fine-tuned here.*`hidden_act`"),
    ],
)
def test_what_cannot_have_a_new_head_is_named(tmp_path, options, message):
    write_config(tmp_path / "config.json", model_type="vit", hidden_act="relu")
    write_config(tmp_path / "preprocessor_config.json", size=16)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ValueError, match=message):
        sj.from_transformers(tmp_path, **options)
