"""`from_transformers` against Transformers, from the file of a photograph to the logits."""

import json

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import smoothjax as sj
from smoothjax._cli import main
from tests.datasets.helpers import put
from tests.helpers import KEY
from tests.models.oracles import assert_close, forward, scrambled, write_config

library = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

PHOTO = Image.fromarray(load_sample_images().images[1][:, :633])
NAMES = {"id2label": dict(enumerate(["owl", "daisy, aster", "crane", "crane"]))}
SPREAD = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
VIT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
KINDS = {
    "ViT": (VIT | {"image_size": 16, "patch_size": 8}, "ViT", {"height": 16, "width": 16}),
    "ResNet": (
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        "ConvNext",
        {"shortest_edge": 32},
    ),
    "ConvNext": (
        {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [4, 4]},
        "ConvNext",
        {"shortest_edge": 32},
    ),
}


def saved(folder, kind):
    settings, processor, size = KINDS[kind]
    architecture = getattr(library, f"{kind}ForImageClassification")
    scrambled(architecture(architecture.config_class(**settings, **NAMES))).save_pretrained(folder)
    getattr(library, f"{processor}ImageProcessorPil")(size=size, **SPREAD).save_pretrained(folder)
    return folder


def their_logits(name):
    processor = library.AutoImageProcessor.from_pretrained(name, backend="pil")
    twin = library.AutoModelForImageClassification.from_pretrained(name, use_safetensors=True)
    with torch.no_grad():
        return twin(**processor(PHOTO, return_tensors="pt")).logits


def assert_like_transformers(name, folder, label):
    put(folder / "daisy/1.png", PHOTO, compress_level=0)
    expected = their_logits(name)
    model = sj.from_transformers(name)
    inputs, labels = sj.datasets.image_folder(folder, like=model)
    assert_close(forward(model, inputs[:]), expected)
    assert labels.tolist() == [label]
    return model, expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_classifier_matches_transformers(tmp_path, kind):
    model, expected = assert_like_transformers(saved(tmp_path / "a", kind), tmp_path / "b", 1)
    assert model.classes == ("owl", "daisy, aster", "crane", "crane")
    if kind != "ResNet":  # Scaled inside the model, the pixels are not rounded to 8 bits.
        assert_close(forward(model, np.asarray(PHOTO)[None] / np.float32(255)), expected, 0.01)


SQUARE = {"height": 32, "width": 32}
SHORTER = {"size": {"shortest_edge": 32}, "crop_size": SQUARE}


@pytest.mark.parametrize(
    ("processor", "settings", "fits_a_folder"),
    [
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "resample": 0}, True),
        ("MobileViT", SHORTER, True),
        ("Levit", SHORTER, True),
        ("PoolFormer", SHORTER, True),
        ("ViT", {"size": {"height": 24, "width": 40}, "do_rescale": False, "resample": 1}, True),
        ("Bit", {"size": {"max_height": 60, "max_width": 60}, "crop_size": SQUARE}, False),
        ("MobileViT", {"size": {"shortest_edge": 27}, "crop_size": SQUARE}, False),  # It pads.
    ],
)
def test_each_family_of_processors_is_followed(tmp_path, processor, settings, fits_a_folder):
    folder = saved(tmp_path / "model", "ConvNext")
    getattr(library, f"{processor}ImageProcessorPil")(**settings, **SPREAD).save_pretrained(folder)
    if fits_a_folder:
        model, expected = assert_like_transformers(folder, tmp_path / "data", 1)
    else:
        model = sj.from_transformers(folder)
        expected = their_logits(folder)
    # Scaled inside the model, the pixels are not rounded to 8 bits.
    assert_close(forward(model, np.asarray(PHOTO)[None] / np.float32(255)), expected, 0.01)


@pytest.mark.parametrize("is_installed", [True, False])
def test_settings_in_processor_config_take_precedence(tmp_path, monkeypatch, is_installed):
    folder = saved(tmp_path / "model", "ViT")
    nested = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0, 0, 0]}
    write_config(folder / "processor_config.json", image_processor=nested)
    if not is_installed:
        monkeypatch.setattr("smoothjax._hub.porting.is_installed", lambda *_: False)
        monkeypatch.setattr("smoothjax._hub.preparation.is_installed", lambda *_: False)
    _, expected = assert_like_transformers(folder, tmp_path / "data", 1)
    pixels = np.asarray(PHOTO.resize((16, 16), Image.Resampling.BILINEAR))[None] / np.float32(255)
    assert_close(forward(sj.models.pretrained_vit(folder), pixels), expected)


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_network_of_timm_without_a_port_runs_in_pytorch(tmp_path, crop_mode):
    timm = pytest.importorskip("timm")
    twin = scrambled(timm.create_model("test_convnext", num_classes=3))
    # The photograph is scaled to 37 by 54 or 37 by 37, which leaves margins of half a pixel.
    twin.pretrained_cfg |= {"input_size": (3, 34, 34), "crop_pct": 0.9, "crop_mode": crop_mode}
    names = {"label_names": ["a", "b", "c"]}
    timm.models._hub.save_for_hf(twin, tmp_path, model_config=names, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(twin))
    model = sj.from_transformers(tmp_path)
    found = forward(model, np.asarray(PHOTO)[None] / np.float32(255))
    assert_close(found, twin(transform(PHOTO)[None]), 0.02)  # Pillow rounds to 8 bits.
    assert model.classes == ("a", "b", "c")


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_a_classifier_from_the_hub_matches_transformers(tmp_path, name):
    assert_like_transformers(name, tmp_path, 985)


def test_one_command_certifies_a_folder_in_its_own_pixels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "vit", "ViT")
    put(tmp_path / "data/Aster/1.png"), put(tmp_path / "data/owl/1.png")
    command = "certify --model vit --data data --sigma 0.1 --num-samples 10 --out run.tsv"
    main(command.split())
    assert "2 images of 4 by 4 pixels" in capsys.readouterr().err
    assert sj.read_run("run.tsv").label.tolist() == [1, 0]
    with pytest.raises(ValueError, match="normalise inside the model"):
        normalised = np.linspace(-1, 1, 48, dtype=np.float32).reshape(1, 4, 4, 3)
        sj.certify(KEY, sj.from_transformers("vit"), normalised, sj.Gaussian(0.1))


@pytest.mark.parametrize(
    "file, change, message",
    [
        ("config.json", {"architectures": ["ConvNextModel"]}, "not an image classifier"),
        ("config.json", {"depths": [1, 2]}, "lacks the weights"),
        ("config.json", {"transformers_weights": "adapter_model.bin"}, "not safetensors"),
        ("config.json", {"problem_type": "multi_label_classification"}, "top class is not"),
        ("config.json", {"problem_type": "regression"}, "certify_quantile"),
        (
            "preprocessor_config.json",
            {"image_processor_type": "ViTImageProcessor", "do_pad": True, "pad_size": 400},
            "prepares images in a way",
        ),
    ],
)
def test_what_would_be_another_function_is_refused(tmp_path, file, change, message):
    path = saved(tmp_path, "ConvNext") / file
    write_config(path, **json.loads(path.read_text()) | change)
    with pytest.raises(ValueError, match=message):
        sj.from_transformers(tmp_path)


def test_a_pickle_is_not_read(tmp_path):
    (saved(tmp_path, "ConvNext") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickles"):
        sj.from_transformers(tmp_path)


def test_every_file_is_from_the_commit_of_the_revision(tmp_path, monkeypatch):
    def download(name, file, revision):
        asked.append(revision)
        if not (folder / file).exists():
            raise pytest.importorskip("huggingface_hub").errors.EntryNotFoundError(file)
        return folder / file

    asked, folder = [], saved(tmp_path / "snapshots" / "c0ffee", "ViT")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    sj.from_transformers("some/model", revision="v2")
    assert asked[0] == "v2" and set(asked[1:]) == {"c0ffee"}
    with pytest.raises(ValueError, match="is a folder"):
        sj.from_transformers(folder, revision="v2")
