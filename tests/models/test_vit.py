"""Vision transformers, against Transformers where that is installed."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import smoothjax as sj
from tests.helpers import KEY
from tests.models.oracles import assert_close, forward, images, scrambled, write_config

TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def saved(folder, kind, **processor):
    """A small model of Transformers with random weights, which the folder then holds."""
    transformers = pytest.importorskip("transformers")
    architecture = getattr(transformers, kind)
    config = architecture.config_class(**TINY, image_size=16, intermediate_size=24, num_labels=5)
    (twin := scrambled(architecture(config))).save_pretrained(folder)
    processor = {"image_mean": MEAN, "image_std": STD, "size": 16} | processor
    write_config(folder / "preprocessor_config.json", **processor)
    return twin


def run(twin, x, mean=MEAN, std=STD):
    import torch

    pixels = torch.tensor((x - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)
    with torch.no_grad():
        return twin(pixels, **{"interpolate_pos_encoding": True} if "ViT" in repr(twin) else {})[0]


@pytest.mark.parametrize(
    ("kind", "size", "resample"),
    [("ViT", 16, 2), ("ViT", 24, 3), ("Dinov2", 12, 3)],
)
def test_a_saved_classifier_matches_pillow_and_transformers(tmp_path, kind, size, resample, strict):
    twin = saved(tmp_path, f"{kind}ForImageClassification", resample=resample)
    model = sj.models.pretrained_vit(tmp_path, image_size=None if size == 16 else size)
    x = images(2, 10, 30, 3)
    planes = x.transpose(0, 3, 1, 2).reshape(6, 10, 30)
    resized = [Image.fromarray(plane).resize((size, size), resample) for plane in planes]
    resized = np.reshape(resized, (2, 3, size, size)).transpose(0, 2, 3, 1)
    assert_close(forward(model, x), run(twin, resized))


def test_a_backbone_needs_a_new_head(tmp_path):
    twin, x = saved(tmp_path, "ViTModel"), images(2, 16, 16, 3)
    with pytest.raises(ValueError, match=r"has no head\. Pass `num_classes=`"):
        sj.models.pretrained_vit(tmp_path)
    model = sj.models.pretrained_vit(tmp_path, num_classes=16, dtype=jnp.bfloat16)
    model.head.kernel[...] += jnp.eye(16)
    assert_close(forward(model, x), run(twin, x)[:, 0], 0.03)


def test_a_trained_head_is_kept_and_one_of_zeros_is_refused(tmp_path):
    twin = saved(tmp_path, "ViTForImageClassification")
    kept = sj.models.pretrained_vit(tmp_path, num_classes=5)
    np.testing.assert_array_equal(kept.head.kernel[...].T, twin.classifier.weight)
    new = sj.models.pretrained_vit(tmp_path, num_classes=3)
    for model in (new, lambda x: new(x)):
        with pytest.raises(ValueError, match="head is all zeros"):
            sj.certify(KEY, model, images(1, 16, 16, 3), sj.Gaussian(0.25))


@pytest.mark.hub
def test_dinov2_matches_transformers():
    transformers, name = pytest.importorskip("transformers"), "facebook/dinov2-small"
    model, x = sj.models.pretrained_vit(name, num_classes=768, image_size=56), images(1, 56, 56, 3)
    model.head.kernel[...] += jnp.eye(768)
    twin = transformers.Dinov2Model.from_pretrained(name, use_safetensors=True)
    tokens = run(twin, x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert_close(forward(model, x), np.hstack([tokens[:, 0], tokens[:, 1:].mean(1)]))


def test_a_checkpoint_keeps_the_function(tmp_path):
    sizes = {"image_size": 8, "patch_size": 4, "width": 8, "depth": 1, "heads": 2, "hidden": 8}
    model = sj.models.ViT(3, **sizes, dinov2=True, bicubic=True, std=0.2, rngs=nnx.Rngs(0))
    sj.models.save(tmp_path / "vit", model, sj.Gaussian(0.25))
    loaded, x = sj.models.load(tmp_path / "vit").model, images(2, 5, 5, 3)
    np.testing.assert_array_equal(forward(loaded, x), forward(model, x))
    with pytest.raises(ValueError, match="multiple of the patch size, 4"):
        sj.models.ViT(3, **sizes | {"image_size": 10}, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("config.json", "model_type", "deit"),
        ("config.json", "hidden_act", "gelu_new"),
        ("config.json", "use_swiglu_ffn", True),
        ("config.json", "image_size", [16, 64]),
        ("preprocessor_config.json", "resample", 0),
        ("preprocessor_config.json", "size", {"height": 16, "width": 32}),
    ],
)
def test_another_function_is_refused(tmp_path, file, name, value):
    valid = {"model_type": "vit", "image_mean": MEAN, "image_std": STD}
    write_config(tmp_path / "config.json", **valid)
    write_config(tmp_path / file, **valid | {name: value})
    with pytest.raises(ValueError, match=f"{file} sets `{name}`"):
        sj.models.pretrained_vit(tmp_path)


def test_8_bit_pixels_are_refused():
    sizes = {"image_size": 4, "patch_size": 4, "width": 4, "depth": 0, "heads": 1}
    with pytest.raises(TypeError, match="Divide them by 255"):
        sj.models.ViT(2, **sizes, rngs=nnx.Rngs(0))(np.zeros((1, 4, 4, 3), np.uint8))
