"""ViT and DINOv2 from weights in the layout of Transformers.

The settings become the arguments of `ViT`, and the tensors are renamed to its layers. For another
image size, the embeddings of the positions are interpolated as Transformers does it.
"""

import math
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import BICUBIC, BILINEAR, PIXELS
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_tensors
from smoothjax._hub.porting import (
    blank_head,
    check_dtype,
    check_implemented,
    check_picks_one_class,
    fill,
    picks_one_class,
    read_model_config,
    renamer,
    square_side,
)
from smoothjax._hub.preparation import Preparation, read_preparation
from smoothjax._hub.repository import Repository
from smoothjax._networks.network import Normalize
from smoothjax._networks.vit import ViT
from smoothjax._validation import check_count

_MODEL: dict[str, list] = {
    "model_type": ["vit", "dinov2"],
    "hidden_act": ["gelu"],
    "qkv_bias": [True],
    "use_swiglu_ffn": [False],
}
_PROCESSOR: dict[str, list] = {"resample": [BILINEAR, BICUBIC], "do_flip_channel_order": [False]}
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
        num_classes: The number of logits. A stored head for so many classes is kept. Otherwise the
            head is new: it starts at zero, and is refused for certifying until it is trained.
            Weights without such a head, as DINOv2's are, require it.
        image_size: The side that images are resized to, a multiple of the patch size. By default,
            the preprocessor's. Half the side costs about a quarter as much.
        dtype: The type to multiply in, such as `jnp.bfloat16`.
    """
    check_dtype(dtype)
    if num_classes is not None:
        check_count("num_classes", num_classes, minimum=2)
    source = Repository(name_or_folder, revision)
    path = source.find("config.json")
    config = read_model_config(path)
    if num_classes is None:
        check_picks_one_class(config, path)
    settings = vit_settings(config, path)
    preparation = read_preparation(source, config)
    geometry = preparation.geometry
    found = {"resample": geometry.resample, "do_flip_channel_order": preparation.reverses_channels}
    check_implemented(found, _PROCESSOR, preparation.path)
    if image_size is None:
        image_size = square_side(geometry.final_size, "size", preparation.path)
    settings |= {"image_size": image_size, "dtype": dtype}
    return read_vit(source, settings, preparation, num_classes, keeps_head=picks_one_class(config))


def vit_settings(config: dict[str, Any], path: PathLike) -> dict[str, Any]:
    """The arguments of `ViT`. Where the file is silent, they are what Transformers assumes."""
    check_implemented({"model_type": None} | config, _MODEL, path)
    square_side(config.get("image_size", 224), "image_size", path)  # As the positions must be.
    dinov2 = config["model_type"] == "dinov2"
    width = config.get("hidden_size", 768)
    if dinov2:
        hidden = int(width * config.get("mlp_ratio", 4))
    else:
        hidden = config.get("intermediate_size", 3072)
    patch_size = config.get("patch_size", 14 if dinov2 else 16)
    return {
        "dinov2": dinov2,
        "width": width,
        "hidden": hidden,
        "depth": config.get("num_hidden_layers", 12),
        "heads": config.get("num_attention_heads", 12),
        "channels": config.get("num_channels", 3),
        "epsilon": config.get("layer_norm_eps", 1e-6 if dinov2 else 1e-12),
        "patch_size": square_side(patch_size, "patch_size", path),
    }


def read_vit(
    source: Repository,
    settings: dict[str, Any],
    preparation: Preparation,
    num_classes: int | None,
    *,
    keeps_head: bool,
) -> ViT:
    """Builds `ViT(**settings)`, and fills it with the stored weights.

    Args:
        keeps_head: Whether a stored head may be used, if it has the number of classes.
    """
    path = source.find("model.safetensors")
    tensors = _read_renamed(path)
    stored_classes = tensors["head.bias"].size if "head.bias" in tensors and keeps_head else None
    classes = num_classes or stored_classes
    if classes is None:
        raise ValueError(f"{source} has no head. Pass `num_classes=` to get a new one.")
    bicubic = preparation.geometry.resample == BICUBIC
    model = nnx.eval_shape(lambda: ViT(classes, **settings, bicubic=bicubic, rngs=nnx.Rngs(0)))
    if classes != stored_classes:
        tensors |= blank_head("head", model.head)
    # A tensor that is missing is left for `fill` to name.
    if "patches.weight" in tensors:  # Theirs is a convolution, and ours a dense layer.
        kernel = np.moveaxis(tensors["patches.weight"], 1, -1)
        tensors["patches.weight"] = kernel.reshape(len(kernel), -1)
    if "positions" in tensors:
        side = settings["image_size"] // settings["patch_size"]
        tensors["positions"] = _resize_positions(tensors["positions"], side)
    fill(model, tensors, lambda name: name, path)
    model.normalize = Normalize(preparation.mean, preparation.std, (preparation.channels,))
    model.intake = PIXELS
    model.eval()
    return model


def _read_renamed(path: PathLike) -> dict[str, np.ndarray]:
    stored, _ = read_tensors(path)
    rename = renamer(_RENAMES)
    tensors = {rename(name): tensor for name, tensor in stored.items()}
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}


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
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    distance = np.abs(centres - taps)
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    weights = np.select([distance <= 1, distance < 2], [near, far])
    return weights @ np.eye(old)[np.clip(taps, 0, old - 1)]
