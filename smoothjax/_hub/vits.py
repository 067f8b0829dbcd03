"""ViT and DINOv2 from weights in the layout of Transformers."""

import math
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import BICUBIC, BILINEAR, PIXELS
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_tensors
from smoothjax._hub.porting import (
    Repository,
    check_dtype,
    check_implemented,
    fill,
    read_config,
    read_normalisation,
    renamer,
    square_side,
)
from smoothjax._networks.network import Normalize
from smoothjax._networks.vit import ViT
from smoothjax._validation import check_count

_MODEL: dict[str, list] = {
    "model_type": ["vit", "dinov2"],
    "hidden_act": ["gelu"],
    "qkv_bias": [True],
    "use_swiglu_ffn": [False],
}
# Their names for tensors, and ours. Only the last part, such as `weight`, stays theirs.
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "token",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.patch_embeddings\.projection": "patches",
    r"^encoder\.layer": "blocks",
    r"attention\.attention": "attention",
    r"attention\.output\.dense": "attention.out",
    r"intermediate\.dense|mlp\.fc1": "fc1",
    r"output\.dense|mlp\.fc2": "fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"gain\1",
    r"^layernorm": "norm",
    r"^classifier": "head",
}
_UNUSED = ("embeddings.mask_token", "pooler.")  # No classifier reads them.


def pretrained_vit(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    num_classes: int | None = None,
    image_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> ViT:
    """Reads a ViT or a DINOv2 of Transformers, with its normalisation and without PyTorch.

    The network takes images in [0, 1], shaped `[batch, height, width, channels]`, and resizes
    them whole. `from_transformers` also crops as the original preprocessor does. It raises a
    `ValueError` that names any setting that is not implemented.

    Args:
        name_or_folder: A repository on Hugging Face, such as `"google/vit-base-patch16-224"` or
            `"facebook/dinov2-small"`, which needs the `hub` extra. Or a folder with its
            `config.json`, `preprocessor_config.json` and `model.safetensors`.
        revision: The repository's branch, tag or commit.
        num_classes: The number of logits. A stored head of that size is kept. Otherwise the head is
            new: it starts at zero, and is refused for certifying until it is trained. Weights
            without a head, such as DINOv2's, require it.
        image_size: The side that images are resized to, a multiple of the patch size. By default,
            the preprocessor's. Half the side costs about a quarter as much.
        dtype: The type to multiply in, such as `jnp.bfloat16`.
    """
    check_dtype(dtype)
    if num_classes is not None:
        check_count("num_classes", num_classes, minimum=2)
    return read_vit(Repository(name_or_folder, revision), num_classes, image_size, dtype)


def read_vit(
    source: Repository, num_classes: int | None, image_size: int | None, dtype: DTypeLike | None
) -> ViT:
    """`pretrained_vit`, with its arguments checked."""
    settings = _architecture(source)
    mean, std, resizing = _preprocessing(source, settings["dinov2"], image_size)
    settings |= resizing

    path, rename = source.find("model.safetensors"), renamer(_RENAMES)
    tensors = {rename(name): tensor for name, tensor in read_tensors(path)[0].items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    if num_classes is None and "head.bias" not in tensors:
        raise ValueError(f"{source} has no head. Pass `num_classes=` to get a new one.")
    classes = num_classes or tensors["head.bias"].size
    model = nnx.eval_shape(lambda: ViT(classes, **settings, dtype=dtype, rngs=nnx.Rngs(0)))
    if np.shape(tensors.get("head.bias", 0)) != (classes,):
        tensors["head.weight"] = np.zeros((classes, model.head.in_features))
        tensors["head.bias"] = np.zeros(classes)
    if "patches.weight" in tensors:
        kernel = np.moveaxis(tensors["patches.weight"], 1, -1)
        tensors["patches.weight"] = kernel.reshape(len(kernel), -1)
    if "positions" in tensors:
        tensors["positions"] = _resize_positions(tensors["positions"], model._side)
    fill(model, tensors, lambda name: name, path)
    model.normalize = Normalize(mean, std, (settings["channels"],))
    model.intake = PIXELS
    model.eval()
    return model


def _architecture(source: Repository) -> dict[str, Any]:
    """The arguments of `ViT`. Where the file is silent, they are what Transformers assumes."""
    config = read_config(path := source.find("config.json"))
    check_implemented({"model_type": None} | config, _MODEL, path)
    square_side(config.get("image_size", 224), "image_size", path)  # As the positions must be.
    dinov2, width = config["model_type"] == "dinov2", config.get("hidden_size", 768)
    hidden = width * config.get("mlp_ratio", 4) if dinov2 else config.get("intermediate_size", 3072)
    return {
        "dinov2": dinov2,
        "width": width,
        "hidden": int(hidden),
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "channels": config.get("num_channels", 3),
        "epsilon": config.get("layer_norm_eps", 1e-6 if dinov2 else 1e-12),
        "patch_size": square_side(
            config.get("patch_size", 14 if dinov2 else 16), "patch_size", path
        ),
    }


def _preprocessing(source: Repository, dinov2: bool, size: int | None) -> tuple[Any, Any, dict]:
    """The mean and the standard deviation for pixels in [0, 1], and how to resize."""
    config = read_config(path := source.find("preprocessor_config.json"))
    check_implemented(config, {"resample": [BILINEAR, BICUBIC]}, path)
    if size is None:
        check_implemented(config, {"do_resize": [True]}, path)
        name = "crop_size" if config.get("do_center_crop") else "size"
        size = square_side(config.get(name, 224), name, path)
    resample = config.get("resample", BICUBIC if dinov2 else BILINEAR)
    resizing = {"image_size": size, "bicubic": resample == BICUBIC}
    return *read_normalisation(config, path), resizing


def _resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
    """Fits the patches' embeddings to a new grid. The class token's is first, and is kept."""
    token, grid = np.split(positions.astype(np.float32), [1], axis=1)
    old = math.isqrt(grid.shape[1])
    weights = _cubic_weights(old, side)
    grid = np.einsum("ai,bj,ijc->abc", weights, weights, grid.reshape(old, old, -1), optimize=True)
    return np.concatenate([token, grid.reshape(1, side**2, -1)], axis=1)


def _cubic_weights(old: int, new: int) -> np.ndarray:
    """The matrix of PyTorch's bicubic interpolation, which differs from `jax.image.resize`.

    It has the kernel of Keys (1981) at a = -0.75, repeats the edges, and does not antialias.
    """
    taps = np.arange(-2, old + 2)
    d = np.abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - taps)
    near, far = (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2
    return np.select([d <= 1, d < 2], [near, far]) @ np.eye(old)[np.clip(taps, 0, old - 1)]
