"""Reading how a pretrained network wants its images: their size, their range and their colours.

Where the model's own library is installed, it reads the settings, and our result is then compared
with its image processor on trial images. So a setting that we overlook is refused, not ignored.
Without Transformers, only the three processors of the ported networks are read.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._data.intake import BICUBIC, BILINEAR, ImageOptions
from smoothjax._hub.porting import NotPorted, check_implemented, is_installed
from smoothjax._hub.repository import Repository, read_config
from smoothjax._networks.geometry import FILTERS, Geometry, Size
from smoothjax._validation import import_extra

# From 8-bit pixels to what the network takes, both shaped `[height, width, channels]`.
Processor = Callable[[np.ndarray], np.ndarray]

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# What each processor that is read without Transformers assumes where its file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": BILINEAR, "default_to_square": True, **_HALVES},
    "ConvNext": {"size": 384, "resample": BICUBIC, "crop_pct": 0.875, **_HALVES},
    "Bit": {"size": 224, "resample": BICUBIC, "do_center_crop": True, "crop_size": 224, **_CLIP},
}
_USUAL_PROCESSOR = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}
_UNCROPPED = 384  # From this side up, ConvNeXT's processor scales the whole image.
_TIMM_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": BILINEAR, "bicubic": BICUBIC}

# A wide and a tall image, whose long sides are prime so that the sizes have to be rounded.
_TRIAL_SIZES = (Size(240, 331), Size(317, 200))
_TOLERANCE = 1e-3  # A quarter of a step of 8-bit pixels.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preparation:
    """All that happens to pixels in [0, 1] before the network's first layer, in this order.

    Attributes:
        reverses_channels: Whether the network takes blue first.
        mean: Subtracted from each channel, in the network's order. `std` then divides it.
        turns_upright: Whether a photograph is turned as its orientation tag says.
        path: The file of the settings, for error messages.
    """

    channels: int
    geometry: Geometry
    reverses_channels: bool = False
    mean: np.ndarray
    std: np.ndarray
    turns_upright: bool = False
    path: Path

    def for_folders(self) -> ImageOptions:
        """The options with which `image_folder` reads photographs for this network."""
        options = self.geometry.for_folders()
        options["channels"] = self.channels
        if self.turns_upright:
            options["upright"] = True
        return options


def read_preparation(source: Repository, config: Mapping[str, Any]) -> Preparation:
    """That of a model of Transformers, whose `config.json` is given."""
    path, stored = _find_settings(source)
    channels = config.get("num_channels", 3)
    if not is_installed("transformers", "PIL"):
        kind = _kind_of(stored) or _USUAL_PROCESSOR.get(config.get("model_type", ""))
        if kind not in _DEFAULTS:
            raise NotPorted(f"{path} can be read only with the `transformers` extra.")
        check_implemented(stored, {"do_pad": [None, False]}, path)
        return _as_stated(kind, _DEFAULTS[kind] | _without_blanks(stored), channels, path)

    library = import_extra("transformers", "transformers")
    theirs = library.AutoImageProcessor.from_pretrained(
        path.parent, backend="pil", trust_remote_code=False
    )

    def processor(image: np.ndarray) -> np.ndarray:
        prepared = theirs(image, input_data_format="channels_last", return_tensors="np")
        if set(prepared) != {"pixel_values"} or prepared["pixel_values"].ndim != 4:
            raise _not_implemented(path)
        return np.moveaxis(prepared["pixel_values"][0], 0, -1)

    settings = _without_blanks(theirs.to_dict())
    stated = _as_stated(_kind_of(settings), settings, channels, path)
    preparation = _with_measured_range(stated, processor)
    _compare_with(processor, preparation)
    return preparation


def read_timm_preparation(config: Mapping[str, Any], path: Path) -> Preparation:
    """That of a model of timm, whose `config.json` is given."""
    settings = _without_blanks(config["pretrained_cfg"])
    implemented = {"crop_mode": ["center", "squash"], "interpolation": list(_TIMM_FILTERS)}
    check_implemented(settings, implemented, path)
    channels, height, width = settings.get("input_size", (3, 224, 224))
    share = settings.get("crop_pct", 0.875)
    geometry = Geometry(
        crop=Size(height, width),
        resample=_TIMM_FILTERS[settings.get("interpolation", "bicubic")],
        rounds_to_even=True,
    )
    enlarged = Size(math.floor(height / share), math.floor(width / share))
    if settings.get("crop_mode") == "squash":
        geometry = dataclasses.replace(geometry, exactly=enlarged)
    elif height == width:
        geometry = dataclasses.replace(geometry, shorter_side=enlarged.height)
    else:
        raise _not_implemented(path)
    preparation = Preparation(
        channels=channels,
        geometry=geometry,
        mean=np.asarray(settings["mean"]),
        std=np.asarray(settings["std"]),
        path=path,
    )
    if is_installed("timm"):
        data = import_extra("timm.data", "transformers")
        transform = data.create_transform(**data.resolve_data_config(pretrained_cfg=settings))
        _compare_with(lambda x: np.moveaxis(transform(_as_image(x)).numpy(), 0, -1), preparation)
    return preparation


def _find_settings(source: Repository) -> tuple[Path, dict[str, Any]]:
    """The settings of the image processor and their file. Transformers looks in the same order."""
    # Most models lack this file. Offline that cannot be confirmed, and the cached copy must do.
    with contextlib.suppress(OSError):
        path = source.find("processor_config.json")
        nested = read_config(path)
        if "image_processor" in nested:
            return path, nested["image_processor"]
    path = source.find("preprocessor_config.json")
    return path, read_config(path)


def _kind_of(settings: Mapping[str, Any]) -> str:
    """Such as "ViT" for a `ViTImageProcessor`. It is empty if the settings do not say."""
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    return name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]


def _without_blanks(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _as_stated(kind: str, settings: dict[str, Any], channels: int, path: Path) -> Preparation:
    """What the settings of a processor of Transformers say."""
    mean = np.zeros(channels)
    std = np.ones(channels)
    if settings.get("do_normalize", True):
        mean = np.asarray(settings.get("image_mean", mean))
        std = np.asarray(settings.get("image_std", std))
    brightest = 255.0  # What the processor makes of a white pixel before it normalises.
    if settings.get("do_rescale", True):
        brightest *= settings.get("rescale_factor", 1 / 255)
    return Preparation(
        channels=channels,
        geometry=_stated_geometry(kind, settings, path),
        reverses_channels=kind.startswith("MobileViT") and settings["do_flip_channel_order"],
        mean=mean / brightest,
        std=std / brightest,
        turns_upright=True,
        path=path,
    )


def _stated_geometry(kind: str, settings: dict[str, Any], path: Path) -> Geometry:
    check_implemented(settings, {"resample": list(FILTERS)}, path)
    geometry = Geometry(resample=int(settings.get("resample", BILINEAR)))
    if settings.get("do_resize", True):
        geometry = dataclasses.replace(geometry, **_scaling(kind, settings, path))
    if settings.get("do_center_crop"):
        crop = _as_dict(settings.get("crop_size"), square=True)
        if crop.keys() != {"height", "width"}:
            raise _not_implemented(path)
        geometry = dataclasses.replace(geometry, crop=Size(**crop))
    return geometry


def _scaling(kind: str, settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """The fields of a `Geometry` that follow from `size`. Some processors first enlarge it."""
    size = _as_dict(settings.get("size"), square=settings.get("default_to_square", False))
    if size.keys() == {"max_height", "max_width"}:
        return {"within": Size(size["max_height"], size["max_width"])}
    if size.keys() == {"height", "width"}:
        if kind == "PoolFormer" and "crop_pct" in settings:
            return {"shorter_side": int(size["height"] / settings["crop_pct"])}
        return {"exactly": Size(**size)}
    if size.keys() != {"shortest_edge"}:
        raise NotPorted(
            f"{path} sets `size` to {size}, which smoothjax does not implement. Run this model "
            "with `sj.from_torch`."
        )
    side = size["shortest_edge"]
    if kind == "ConvNext" and side >= _UNCROPPED:
        return {"exactly": Size(side, side)}
    if kind == "ConvNext":
        return {"shorter_side": int(side / settings["crop_pct"]), "crop": Size(side, side)}
    if kind == "PoolFormer":
        return {"shorter_side": int(side / settings.get("crop_pct", 1))}
    if kind == "Levit":
        return {"shorter_side": int(256 / 224 * side)}
    return {"shorter_side": side}


def _as_dict(size: Any, *, square: bool) -> dict[str, int]:
    """A size, which older files give as one number or as a height and a width."""
    if isinstance(size, int) and not square:
        return {"shortest_edge": size}
    if isinstance(size, int | list):
        height, width = np.broadcast_to(size, 2).tolist()
        return {"height": height, "width": width}
    return _without_blanks(size or {})


def _with_measured_range(stated: Preparation, processor: Processor) -> Preparation:
    """Takes the mean and the deviation from what becomes of a black and of a white image.

    Processors have their own ways: EfficientNet's divides twice, and MobileViT's never does.
    """

    def centre_of(brightness: int) -> np.ndarray:
        prepared = processor(np.full((*_TRIAL_SIZES[0], stated.channels), brightness, np.uint8))
        height, width, _ = prepared.shape
        return prepared[height // 2, width // 2].astype(np.float64)

    black = centre_of(0)
    contrast = centre_of(255) - black
    if not np.all(contrast > 0):
        raise _not_implemented(stated.path)
    std = 1 / contrast
    mean = -black * std
    # The stated numbers are free of rounding, and a log knows its model by their exact bits.
    if np.allclose(mean, stated.mean, atol=1e-5) and np.allclose(std, stated.std):
        return stated
    return dataclasses.replace(stated, mean=mean, std=std)


def _compare_with(processor: Processor, preparation: Preparation) -> None:
    """The trial images are random, so another filter shows, as does a crop one pixel off."""
    random = np.random.default_rng(0)
    for size in _TRIAL_SIZES:
        image = random.integers(0, 256, (*size, preparation.channels), np.uint8)
        ours = _scaled_and_cropped(image, preparation.geometry) / 255
        if preparation.reverses_channels:
            ours = ours[..., ::-1]
        theirs = processor(image) * preparation.std + preparation.mean
        if ours.shape != theirs.shape or not np.abs(ours - theirs).max() <= _TOLERANCE:
            raise _not_implemented(preparation.path)


def _scaled_and_cropped(pixels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """`geometry.apply` through Pillow, which rounds to 8 bits as the processors do."""
    height, width = geometry.scaled(Size(*pixels.shape[:2]))
    image = _as_image(pixels).resize((width, height), geometry.resample)
    if geometry.crop is not None:
        top = geometry.margin(height, geometry.crop.height)
        left = geometry.margin(width, geometry.crop.width)
        image = image.crop((left, top, left + geometry.crop.width, top + geometry.crop.height))
    return np.atleast_3d(np.asarray(image))


def _as_image(pixels: np.ndarray) -> Any:
    is_grey = pixels.shape[2] == 1
    pillow = import_extra("PIL.Image", "transformers")
    return pillow.fromarray(pixels[..., 0] if is_grey else pixels)


def _not_implemented(path: Path) -> NotPorted:
    return NotPorted(
        f"{path} prepares images in a way that smoothjax does not implement. Run this model with "
        "`sj.from_torch`, and normalise in its `call`."
    )
