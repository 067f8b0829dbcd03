"""Ported ResNets against PyTorch. These need torch, and some need Hugging Face."""

import json

import numpy as np
import pytest
from flax import nnx
from sklearn.datasets import load_sample_images

import smoothjax as sj
from tests.helpers import KEY

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
twins = pytest.importorskip("benchmarks.torch_models")

PHOTOS = np.stack(load_sample_images().images)[:, :426:2, 107:533:2] / np.float32(255)


def assert_like_torch(model, twin, images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    normalised = (images - mean) / std
    with torch.no_grad():
        expected = twin.eval()(torch.tensor(normalised, dtype=torch.float32).permute(0, 3, 1, 2))
    np.testing.assert_allclose(nnx.jit(lambda m, x: m(x))(model, images), expected, atol=1e-3)


def test_a_state_dict_loads_and_its_faults_are_named(tmp_path):
    torch.manual_seed(0)
    twin, path = twins.resnet(18, 7), tmp_path / "weights"
    twin(torch.randn(2, 3, 64, 64))  # Moves the batch statistics.
    safetensors.save_file(weights := twin.state_dict(), path)
    with pytest.raises(ValueError, match="Pass both `mean` and `std`"):
        sj.models.load_resnet(path, 18)
    model = sj.models.load_resnet(path, 18, mean=[0.5] * 3, std=[0.3] * 3)
    assert_like_torch(model, twin, PHOTOS[:, :64, :64], 0.5, 0.3)
    del weights["layer2.0.downsample.1.running_var"]
    safetensors.save_file(weights | {"conv1.weight": torch.zeros(64, 3, 3, 3)}, path)
    with pytest.raises(
        ValueError, match=r"downsample\.1\.running_var is missing; conv1\.weight has"
    ):
        sj.models.load_resnet(path, 18)


@pytest.mark.parametrize("prefix", ["1.module.", "_orig_mod."])
def test_a_cifar_resnet_loads_behind_a_prefix(tmp_path, prefix):
    torch.manual_seed(0)
    twin, path = twins.resnet(20, 10), tmp_path / "weights"
    twin(torch.randn(2, 3, 32, 32))
    safetensors.save_file({prefix + name: x for name, x in twin.state_dict().items()}, path)
    cohen = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
    assert_like_torch(sj.models.load_resnet(path, 20), twin, PHOTOS[:, :32, :32], *cohen)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_args": {"act_layer": "gelu"}}, "`act_layer` to 'gelu'"),
        ({"model_args": {"aa_layer": "blur"}}, "`aa_layer` to 'blur'"),
        ({"model_args": {"block_args": {"attn_layer": "eca"}}}, "`block_args`"),
        ({"global_pool": "max"}, "`global_pool` to 'max'"),
        ({"architecture": "resnet26"}, "plain ResNet"),
        ({"model_args": {"drop_rate": 0.1, "act_layer": "relu"}}, "has no model.safetensors"),
    ],
)
def test_only_timm_settings_that_change_the_function_are_refused(tmp_path, change, message):
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        sj.models.pretrained_resnet(tmp_path)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("depth", [18, 50])
def test_timm_weights_match_pytorch(depth):
    from huggingface_hub import hf_hub_download

    name, twin = f"timm/resnet{depth}.a1_in1k", twins.resnet(depth, 1000)
    twin.load_state_dict(safetensors.load_file(hf_hub_download(name, "model.safetensors")))
    assert_like_torch(sj.models.pretrained_resnet(name), twin, PHOTOS)


@pytest.mark.slow
@pytest.mark.hub
def test_a_pretrained_resnet_is_certified_on_photographs():
    model = sj.models.pretrained_resnet("timm/resnet18.a1_in1k")
    cert = sj.certify(
        KEY, model, PHOTOS, sj.Gaussian(0.02), num_samples=24, num_selection_samples=4
    )
    assert cert.prediction[1] == nnx.jit(lambda m, x: m(x))(model, PHOTOS)[1].argmax()
    assert cert.radius[1] > 0.01
