"""Folders that stand in for the repositories of Hugging Face, with small random networks."""

import pytest

from tests.models.oracles import scrambled, write_config

MEAN = [0.4, 0.5, 0.6]
STD = [0.2, 0.3, 0.25]
_RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_TRANSFORMER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "image_size": 16,
    "patch_size": 4,
}


def save_backbone(folder, kind, **settings):
    """Saves a model of this class of Transformers, for images of 16 pixels, and returns it."""
    architecture = getattr(pytest.importorskip("transformers"), kind)
    pytest.importorskip("torch").manual_seed(0)
    sizes = _RESNET_18 if kind.startswith("ResNet") else _TRANSFORMER
    twin = scrambled(architecture(architecture.config_class(**sizes, **settings)))
    twin.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": 16}
    write_config(folder / "preprocessor_config.json", **processor, image_mean=MEAN, image_std=STD)
    return twin
