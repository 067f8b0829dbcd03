"""An image classifier from Hugging Face, with its normalisation, its resizing and its classes.

The preparation of images is read first, and is the same on every route. The network is then a port
in JAX if there is one for these settings, and otherwise the original in PyTorch.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.classes import Classes
from smoothjax._data.intake import PIXELS, intake_of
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
from smoothjax._networks.network import Normalize, check_pixels, check_shape
from smoothjax._torch.model import from_torch
from smoothjax._validation import import_extra

_Logits = Callable[[jax.Array], jax.Array]

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"  # It lists weights that are in several files.
# The ports read one file of plain weights.
_PORTED: dict[str, list] = {
    "model_type": ["resnet", "vit", "dinov2"],
    "quantization_config": [None],
    "transformers_weights": [None, _WEIGHTS],
}


class Classifier(nnx.Module):
    """What `from_transformers` returns.

    Attributes:
        network: It takes images in [0, 1] of the size that it was trained on.
    """

    def __init__(self, network: _Logits, preparation: Preparation, classes: Classes | None) -> None:
        self.network = network
        self.intake = dataclasses.replace(PIXELS, classes=classes, images=preparation.for_folders())
        self._channels = preparation.channels
        self._geometry = preparation.geometry
        self._reverses_channels = preparation.reverses_channels

    @property
    def classes(self) -> Classes | None:
        """The names of the classes in the order of the logits, if the model has any."""
        return intake_of(self).classes

    def __call__(self, x: jax.Array) -> jax.Array:
        if x.ndim == 4 and x.shape[3] == 1:
            x = jnp.repeat(x, self._channels, axis=3)
        check_shape(x, (None, None, self._channels))
        check_pixels(x)
        x = self._geometry.apply(x)
        if self._reverses_channels:
            x = x[..., ::-1]
        return self.network(x)


def from_transformers(
    name_or_folder: PathLike, *, revision: str | None = None, dtype: DTypeLike | None = None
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
        revision: The repository's branch, tag or commit. By default, a copy that was fetched
            earlier is used, or else the newest.
        dtype: The type to multiply in, such as `jnp.bfloat16`.
    """
    check_dtype(dtype)
    source = Repository(name_or_folder, revision)
    path = source.find("config.json")
    config = read_model_config(path)
    _check_is_classifier(config, path)
    if is_timm(config):
        preparation = read_timm_preparation(config, path)
    else:
        preparation = read_preparation(source, config)
    try:
        network = _in_jax(source, config, preparation, dtype)
    except NotPorted:
        network = _in_pytorch(source, config, preparation, dtype)
    return Classifier(network, preparation, _class_names(config, path))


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
        f"{path} describes {found}, not an image classifier. For a ViT or a DINOv2 without a "
        "head, train one on `sj.models.pretrained_vit(name, num_classes=...)`."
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
    source: Repository, config: dict[str, Any], preparation: Preparation, dtype: DTypeLike | None
) -> _Logits:
    if is_timm(config):
        return read_timm_resnet(source, dtype)
    path = source.find("config.json")
    check_implemented({"model_type": None} | config, _PORTED, path)
    if source.find(_WEIGHTS, _INDEX).name == _INDEX:
        raise NotPorted(f"The weights of {source} are in several files.")
    if config["model_type"] == "resnet":
        return read_transformers_resnet(source, config, preparation, dtype)
    side = square_side(preparation.geometry.final_size, "size", preparation.path)
    settings = vit_settings(config, path) | {"image_size": side, "dtype": dtype}
    return read_vit(source, settings, preparation)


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
