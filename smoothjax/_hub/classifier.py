"""An image classifier from Hugging Face, with its normalisation, its resizing and its classes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.classes import Classes
from smoothjax._data.intake import BICUBIC, BILINEAR, PIXELS, ImageOptions, intake_of, scaled_size
from smoothjax._files.atomic import PathLike
from smoothjax._hub.porting import (
    NotPorted,
    Repository,
    check_dtype,
    check_implemented,
    read_config,
    read_normalisation,
    square_side,
)
from smoothjax._hub.resnets import read_timm_resnet, read_transformers_resnet
from smoothjax._hub.vits import read_vit
from smoothjax._networks.network import Normalize, check_pixels, check_shape
from smoothjax._torch.model import from_torch
from smoothjax._validation import import_extra

_Logits = Callable[[jax.Array], jax.Array]

# What each preprocessor that is read without Transformers assumes where its file is silent.
_PREPROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": BILINEAR},
    "ConvNext": {"size": 384, "resample": BICUBIC, "crop_pct": 0.875},
    "Bit": {"size": 224, "resample": BICUBIC, "do_center_crop": True, "crop_size": 224},
}
_USUAL_PREPROCESSOR = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}
_UNCROPPED = 384  # From this side up, ConvNeXT's preprocessor scales the whole image.
_INDEX = "model.safetensors.index.json"


class Classifier(nnx.Module):
    """What `from_transformers` returns.

    Attributes:
        network: It takes images in [0, 1] of the size that it was trained on.
    """

    def __init__(self, network: _Logits, images: ImageOptions, classes: Classes | None) -> None:
        self.network = network
        self.intake = dataclasses.replace(PIXELS, classes=classes, images=images)
        self._sizes = dataclasses.replace(PIXELS, images=images)  # The caller may drop `intake`.

    @property
    def classes(self) -> Classes | None:
        """The names of the classes in the order of the logits, if the model has any."""
        return intake_of(self).classes

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.network(_prepare(x, self._sizes.images))


def from_transformers(
    name_or_folder: PathLike, *, revision: str | None = None, dtype: DTypeLike | None = None
) -> Classifier:
    """Reads an image classifier of Transformers, as a model of images in [0, 1], channels last.

    Its normalisation is inside the model, after the noise, so radii are in pixel units. An image of
    the size that the network takes goes straight in. Any other is scaled and cropped inside the
    model, as its preprocessor would. `image_folder(path, like=model)` labels a folder by the
    model's `classes`, and scales photographs before the noise.

    ResNet, ViT and DINOv2 run in JAX, as do timm's plain ResNets. Other architectures run in
    PyTorch, and need the `transformers` extra. Only safetensors are read, and none of a
    repository's code is run.

    Args:
        name_or_folder: A repository on Hugging Face, such as `"microsoft/resnet-50"`, which needs
            the `hub` extra. Or a folder to which a model and its image processor were saved.
        revision: The repository's branch, tag or commit. By default, a copy that was fetched
            earlier is used, or else the newest.
        dtype: The type to multiply in, such as `jnp.bfloat16`.
    """
    check_dtype(dtype)
    source = Repository(name_or_folder, revision)
    config = read_config(path := source.find("config.json"))
    if "pretrained_cfg" in config:
        names = config.get("label_names")
        network: _Logits = read_timm_resnet(source, dtype)
        return Classifier(network, _timm_sizes(config, path), tuple(names) if names else None)
    architectures = config.get("architectures") or ["ImageClassification"]
    if not any("ImageClassification" in name for name in architectures):
        raise ValueError(
            f"{source} is a {architectures[0]}, not an image classifier. For a ViT or a DINOv2 "
            "without a head, train one on `sj.models.pretrained_vit(name, num_classes=...)`."
        )
    try:
        network, images = _in_jax(source, config, dtype)
    except NotPorted:
        network, images = _in_pytorch(source, config, dtype)
    images["channels"] = config.get("num_channels", 3)
    return Classifier(network, images, _class_names(config, path))


def _class_names(config: dict[str, Any], path: PathLike) -> Classes | None:
    """None for the names that Transformers makes up, such as `LABEL_0`."""
    named = config.get("id2label") or {}
    if set(named) != set(map(str, range(len(named)))):
        raise ValueError(f"`id2label` in {path} must name each label from 0 up.")
    names = tuple(str(named[str(label)]) for label in range(len(named)))
    return None if all(name == f"LABEL_{i}" for i, name in enumerate(names)) else names


def _in_jax(
    source: Repository, config: dict[str, Any], dtype: DTypeLike | None
) -> tuple[_Logits, ImageOptions]:
    stored = read_config(path := source.find("preprocessor_config.json"))
    name = stored.get("image_processor_type") or stored.get("feature_extractor_type") or ""
    usual = _USUAL_PREPROCESSOR.get(config.get("model_type", ""))
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0] or usual
    if usual is None or kind not in _PREPROCESSORS:
        raise NotPorted(f"{source} is no ResNet, ViT or DINOv2 with its usual preprocessor.")
    if source.find("model.safetensors", _INDEX).name == _INDEX:
        raise NotPorted(f"The weights of {source} are in several files.")
    settings = _PREPROCESSORS[kind] | {k: v for k, v in stored.items() if v is not None}
    if isinstance(settings["size"], int) and kind != "ViT":
        settings["size"] = {"shortest_edge": settings["size"]}
    images = _sizes(settings, kind == "ConvNext", path)
    if config["model_type"] == "resnet":
        return read_transformers_resnet(source, *read_normalisation(stored, path), dtype), images
    side = images.get("crop") or square_side(images["resize"], "size", path)
    return read_vit(source, None, side, dtype), images


def _in_pytorch(
    source: Repository, config: dict[str, Any], dtype: DTypeLike | None
) -> tuple[_Logits, ImageOptions]:
    """Transformers builds the network. Our reading of its preprocessor is compared with its own."""
    weights = source.find("model.safetensors", _INDEX)
    files = read_config(weights).get("weight_map", {}).values() if weights.name == _INDEX else ()
    if not all(
        f.endswith(".safetensors")
        for f in [*files, config.get("transformers_weights", weights.name)]
    ):
        raise ValueError(f"{source} names weights that are not safetensors, which are never read.")
    torch, library = (import_extra(name, "transformers") for name in ("torch", "transformers"))
    path = source.find("preprocessor_config.json")
    options = {"revision": source.revision, "trust_remote_code": False}
    processor = library.AutoImageProcessor.from_pretrained(str(source), backend="pil", **options)
    settings = {k: v for k, v in processor.to_dict().items() if v is not None}
    images = _sizes(settings, type(processor).__name__.startswith("ConvNext"), path)
    images["channels"] = config.get("num_channels", 3)
    normalize = Normalize(*read_normalisation(settings, path), (images["channels"],))
    _compare_with(processor, images, normalize, path)
    module, loading = library.AutoModelForImageClassification.from_pretrained(
        str(source), use_safetensors=True, output_loading_info=True,
        dtype=getattr(torch, jnp.dtype(dtype or "float32").name), **options,
    )  # fmt: skip
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"{source} lacks the weights {missing[:3]}, which would be random.")
    if jax.default_backend() == "gpu" and torch.cuda.is_available():
        module.cuda()
    return nnx.Sequential(normalize, from_torch(module, channels_last=True)), images


def _sizes(settings: dict[str, Any], convnext: bool, path: PathLike) -> ImageOptions:
    """How a preprocessor scales and crops."""
    check_implemented(settings, {"do_resize": [True], "resample": [BILINEAR, BICUBIC]}, path)
    side = square_side(size := settings.get("size"), "size", path)
    images = ImageOptions(resize=[side, side], resample=int(settings.get("resample", BILINEAR)))
    images["upright"] = True
    if convnext and side < _UNCROPPED:
        images["resize"], images["crop"] = int(side / settings["crop_pct"]), side
    elif not convnext and isinstance(size, dict) and size.get("shortest_edge"):
        check_implemented({"do_center_crop": False} | settings, {"do_center_crop": [True]}, path)
        images["resize"] = side
    if settings.get("do_center_crop"):
        images["crop"] = square_side(settings.get("crop_size"), "crop_size", path)
    if images.get("crop", 0) > np.min(images["resize"]):
        raise NotPorted(f"{path} pads its images. Run this model with `sj.from_torch`.")
    return images


def _timm_sizes(config: dict[str, Any], path: PathLike) -> ImageOptions:
    settings, filters = config["pretrained_cfg"], {"bilinear": BILINEAR, "bicubic": BICUBIC}
    check_implemented(settings, {"crop_mode": ["center"], "interpolation": list(filters)}, path)
    side = square_side(settings.get("input_size", [3, 224])[1:], "input_size", path)
    return ImageOptions(
        resize=int(side / settings.get("crop_pct", 0.875)),
        crop=side,
        resample=filters[settings.get("interpolation", "bilinear")],
        channels=3,
    )


def _compare_with(
    processor: Callable, images: ImageOptions, normalize: Normalize, path: PathLike
) -> None:
    """Each channel of the trial image is another ramp, which shows any other crop or order."""
    down, across = np.mgrid[:1:240j, :1:320j]
    ramps = (255 * np.stack([down, across, 1 - down][: images["channels"]], -1)).astype(np.uint8)
    theirs = processor(ramps, input_data_format="channels_last", return_tensors="np")
    theirs = np.moveaxis(theirs["pixel_values"], 1, -1) * np.asarray(normalize.std[...])
    ours = _prepare(jnp.asarray(ramps[None] / np.float32(255)), images) - normalize.mean[...]
    if ours.shape != theirs.shape or np.abs(ours - theirs).max() > 0.02:
        raise ValueError(
            f"{path} prepares images in a way that smoothjax does not implement. Run this model "
            "with `sj.from_torch`, and normalise in its `call`."
        )


def _prepare(x: jax.Array, images: ImageOptions) -> jax.Array:
    """Gives noisy images the network's size and channels."""
    channels, crop = images["channels"], images.get("crop")
    if x.ndim == 4 and x.shape[3] == 1:
        x = jnp.repeat(x, channels, axis=3)
    check_shape(x, (None, None, channels))
    check_pixels(x)
    if x.shape[1:3] == (crop, crop):
        return x
    height, width = scaled_size(x.shape[1], x.shape[2], images["resize"])
    method = "bicubic" if images["resample"] == BICUBIC else "bilinear"
    x = jax.image.resize(x, (len(x), height, width, channels), method)
    if crop is None:
        return x
    top, left = (height - crop) // 2, (width - crop) // 2
    return x[:, top : top + crop, left : left + crop]
