"""An image classifier from Hugging Face, with its normalisation, its resizing and its classes.

The preparation of images is read first, and is the same on every route. The network is then a port
in JAX if there is one for these settings, and otherwise the original in PyTorch. Only a port
can be trained, so only a port can be given a new head.
"""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.classes import Classes
from smoothjax._data.intake import PIXELS, ImageOptions, Intake
from smoothjax._files.atomic import PathLike
from smoothjax._hub.porting import (
    NotPorted,
    check_dtype,
    check_implemented,
    check_picks_one_class,
    is_timm,
    read_model_config,
    square_side,
)
from smoothjax._hub.preparation import Preparation, read_preparation, read_timm_preparation
from smoothjax._hub.repository import Repository, read_config
from smoothjax._hub.resnets import read_timm_resnet, read_transformers_resnet
from smoothjax._hub.vits import read_vit, vit_settings
from smoothjax._networks.geometry import Geometry, Size
from smoothjax._networks.network import Normalize
from smoothjax._networks.prepared import Classifier
from smoothjax._torch.model import from_torch
from smoothjax._validation import check_count, import_extra

_Logits = Callable[[jax.Array], jax.Array]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"  # It lists weights that are in several files.
# The ports read one file of plain weights.
_PORTED: dict[str, list] = {
    "model_type": ["resnet", "vit", "dinov2"],
    "quantization_config": [None],
    "transformers_weights": [None, _WEIGHTS],
}


def from_transformers(
    name_or_folder: PathLike,
    *,
    num_classes: int | None = None,
    image_size: int | None = None,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
) -> Classifier:
    """Reads an image classifier of Transformers or timm, for images in [0, 1], channels last.

    Its normalisation is inside the model, after the noise, so radii are in pixel units. An image of
    the size that the network takes goes straight in. Any other is scaled and cropped inside the
    model, as its preprocessor would. `image_folder(path, like=model)` labels a folder by the
    model's `classes`, and scales photographs before the noise.

    ResNet, ViT and DINOv2 run in JAX, as do timm's plain ResNets. Other architectures run in
    PyTorch, and need the `transformers` extra. Only safetensors are read, and none of a
    repository's code is run. A head for several labels or for regression is refused, as is a
    preprocessor whose results we do not reproduce.

    Args:
        name_or_folder: A repository on Hugging Face, such as `"microsoft/resnet-50"`, which needs
            the `hub` extra. Or a folder to which a model and its image processor were saved.
        num_classes: Gives the network a new head for so many classes, in place of any that it
            has, for `train(..., model=)` to fine-tune. The head starts at zero, and is refused
            for certifying until it is trained. The network must be one that runs in JAX.
        image_size: With a new head, the side of the square at which the network runs, and to
            which `image_folder(path, like=model)` scales photographs. By default, the size that it
            was trained on. Half the side costs about a quarter as much.
        revision: The repository's branch, tag or commit. By default, a copy that was fetched
            earlier is used, or else the newest.
        dtype: The type to multiply in, such as `jnp.bfloat16`.
    """
    check_dtype(dtype)
    if num_classes is not None:
        check_count("num_classes", num_classes, minimum=2)
        return Backbone(name_or_folder, revision, image_size).with_head(num_classes, dtype)
    if image_size is not None:
        raise ValueError("`image_size` is for fine-tuning, so it needs `num_classes`.")

    source = Repository(name_or_folder, revision)
    path = source.find("config.json")
    config = read_model_config(path)
    _check_is_classifier(config, path)
    preparation = _preparation_of(source, config)
    try:
        network = _in_jax(source, config, preparation, dtype)
    except NotPorted:
        network = _in_pytorch(source, config, preparation, dtype)
    classes = _class_names(config, path)
    intake = dataclasses.replace(PIXELS, classes=classes, images=preparation.for_folders())
    return _prepared(network, preparation, intake)


class Backbone:
    """A pretrained network that is to get a new head. Its weights are not read until then.

    So data can be read `like` it first, and then say how many classes there are.

    Attributes:
        intake: How photographs are read for it.
    """

    def __init__(self, name: PathLike, revision: str | None, image_size: int | None) -> None:
        if image_size is not None:
            image_size = check_count("image_size", image_size)
        self._source = Repository(name, revision)
        self._config = read_model_config(self._source.find("config.json"))
        preparation = _preparation_of(self._source, self._config)
        images = preparation.for_folders()
        if image_size is not None:
            square = Geometry(
                shorter_side=image_size,
                crop=Size(image_size, image_size),
                resample=preparation.geometry.resample,
            )
            preparation = dataclasses.replace(preparation, geometry=square)
            images = ImageOptions(image_size=image_size, channels=preparation.channels)
        # timm ignores a camera's orientation, but a user's own photographs should not lie sideways.
        images["upright"] = True
        self._preparation = preparation
        self.intake = dataclasses.replace(PIXELS, images=images)

    def with_head(self, num_classes: int, dtype: DTypeLike | None) -> Classifier:
        """The pretrained network, with a head of zeros."""
        try:
            network = _in_jax(self._source, self._config, self._preparation, dtype, num_classes)
        except NotPorted as error:
            raise ValueError(
                f"{self._source} cannot be fine-tuned here, as only ResNet-18 to 152, ViT and "
                f"DINOv2 can, such as timm/resnet18.a1_in1k or facebook/dinov2-small. {error}"
            ) from error
        return _prepared(network, self._preparation, self.intake)


def _preparation_of(source: Repository, config: dict[str, Any]) -> Preparation:
    if is_timm(config):
        return read_timm_preparation(config, source.find("config.json"))
    return read_preparation(source, config)


def _prepared(network: _Logits, preparation: Preparation, intake: Intake) -> Classifier:
    model = Classifier(
        network,
        preparation.geometry,
        channels=preparation.channels,
        reverses_channels=preparation.reverses_channels,
    )
    model.intake = intake
    return model


def _check_is_classifier(config: dict[str, Any], path: Path) -> None:
    check_picks_one_class(config, path)
    architectures = config.get("architectures") or ["ImageClassification"]
    if config.get("num_classes") == 0:  # That is how timm saves a network without its head.
        found = "a network without a head"
    elif not any("ImageClassification" in name for name in architectures):
        found = f"a {architectures[0]}"
    else:
        return
    raise ValueError(
        f"{path} describes {found}, not an image classifier. To train a head for it, use "
        "`smoothjax train --model`, or `sj.from_transformers(name, num_classes=...)`."
    )


def _class_names(config: dict[str, Any], path: Path) -> Classes | None:
    """None for the names that Transformers makes up, such as `LABEL_0`."""
    entry = "label_names" if is_timm(config) else "id2label"
    names = config.get(entry) or []
    if isinstance(names, dict):
        labels = [str(label) for label in range(len(names))]
        if set(names) != set(labels):
            raise ValueError(f"`{entry}` in {path} must name each label from 0 up.")
        names = [names[label] for label in labels]
    if all(name == f"LABEL_{label}" for label, name in enumerate(names)):
        return None
    return tuple(map(str, names))


def _in_jax(
    source: Repository,
    config: dict[str, Any],
    preparation: Preparation,
    dtype: DTypeLike | None,
    num_classes: int | None = None,
) -> _Logits:
    """The port. With `num_classes`, its head is new."""
    if is_timm(config):
        return read_timm_resnet(source, dtype, num_classes)
    path = source.find("config.json")
    check_implemented({"model_type": None} | config, _PORTED, path)
    if source.find(_WEIGHTS, _INDEX).name == _INDEX:
        raise NotPorted(f"The weights of {source} are in several files.")
    if config["model_type"] == "resnet":
        return read_transformers_resnet(source, config, preparation, dtype, num_classes)
    side = square_side(preparation.geometry.final_size, "size", preparation.path)
    settings = vit_settings(config, path)
    if num_classes is not None:  # The network enlarges an image to a whole number of patches.
        side = math.ceil(side / settings["patch_size"]) * settings["patch_size"]
    settings |= {"image_size": side, "dtype": dtype}
    return read_vit(source, settings, preparation, num_classes, keeps_head=num_classes is None)


def _in_pytorch(
    source: Repository, config: dict[str, Any], preparation: Preparation, dtype: DTypeLike | None
) -> _Logits:
    if is_timm(config):
        module = _timm_module(source, dtype)
    else:
        module = _transformers_module(source, config, dtype)
    if jax.default_backend() == "gpu" and import_extra("torch", "transformers").cuda.is_available():
        module.cuda()
    normalize = Normalize(preparation.mean, preparation.std, (preparation.channels,))
    return nnx.Sequential(normalize, from_torch(module, channels_last=True))


def _timm_module(source: Repository, dtype: DTypeLike | None) -> Any:
    # In a folder, timm prefers this file to any pickle.
    folder = source.find(_WEIGHTS).parent
    timm = import_extra("timm", "transformers")
    try:
        module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"timm cannot build {source} from its files: {error}") from error
    return module.eval().to(_torch_type(dtype))


def _transformers_module(
    source: Repository, config: dict[str, Any], dtype: DTypeLike | None
) -> Any:
    weights = source.find(_WEIGHTS, _INDEX)
    files = [config.get("transformers_weights") or _WEIGHTS]
    if weights.name == _INDEX:
        files.extend(read_config(weights).get("weight_map", {}).values())
    if not all(file.endswith(".safetensors") for file in files):
        raise ValueError(f"{source} names weights that are not safetensors, which are never read.")
    library = import_extra("transformers", "transformers")
    module, loading = library.AutoModelForImageClassification.from_pretrained(
        str(source),
        revision=source.revision,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
        dtype=_torch_type(dtype),
    )
    missing = sorted(loading["missing_keys"])
    if missing:
        raise ValueError(f"{source} lacks the weights {missing[:3]}, which would be random.")
    return module


def _torch_type(dtype: DTypeLike | None) -> Any:
    return getattr(import_extra("torch", "transformers"), jnp.dtype(dtype or "float32").name)
