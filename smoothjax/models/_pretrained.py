"""ImageNet ResNets from weights in the layout of torchvision and timm."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._storage import PathLike, check_tensors, read_tensors
from smoothjax._validation import import_extra
from smoothjax.models._base import Normalize, variables
from smoothjax.models._resnet import IMAGENET_LAYOUTS, ResNet

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}  # By rank: where ours go in their layout.


def load_resnet(
    path: PathLike,
    depth: int,
    *,
    mean: Sequence[float] = _MEAN,
    std: Sequence[float] = _STD,
    dtype: DTypeLike | None = None,
) -> ResNet:
    """Reads a torchvision or timm ResNet from safetensors.

    The network takes images in [0, 1], shaped `[batch, height, width, 3]`, and is in evaluation
    mode. Tensors that are missing, misshapen or left over are named in the error.

    Args:
        path: The file, as from `safetensors.torch.save_file(model.state_dict(), path)`.
        depth: 18, 34, 50, 101 or 152.
        mean: The normalisation that the weights expect. By default, ImageNet's.
        std: Likewise.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    if depth not in IMAGENET_LAYOUTS:
        raise ValueError(f"`depth` must be one of {list(IMAGENET_LAYOUTS)}, not {depth}.")
    tensors = {
        name.removeprefix("module."): tensor
        for name, tensor in read_tensors(path)[0].items()
        if not name.endswith("num_batches_tracked")
    }
    classes = tensors["fc.bias"].size if "fc.bias" in tensors else 1000
    model = nnx.eval_shape(lambda: ResNet(depth, classes, dtype=dtype, rngs=nnx.Rngs(0)))
    slots = {_torch_name(n): v for n, v in variables(model).items() if "normalize" not in n}
    wanted = {
        name: jax.ShapeDtypeStruct([slot.shape[axis] for axis in _TORCH_AXES[slot.ndim]], "float32")
        for name, slot in slots.items()
    }
    check_tensors(tensors, wanted, path)
    for name, slot in slots.items():
        tensor = jnp.asarray(tensors[name], jnp.float32)
        slot.set_value(jnp.moveaxis(tensor, range(tensor.ndim), _TORCH_AXES[tensor.ndim]))
    model.normalize = Normalize(jnp.array(mean), jnp.array(std), (3,))
    model.eval()
    return model


def pretrained_resnet(name: str, *, dtype: DTypeLike | None = None) -> ResNet:
    """Fetches a timm ResNet from Hugging Face, with its normalisation. It needs the `hub` extra.

    Args:
        name: The repository, such as `"timm/resnet18.a1_in1k"`.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    download = import_extra("huggingface_hub", "hub").hf_hub_download
    config = json.loads(Path(download(name, "config.json")).read_bytes())
    if not (match := re.fullmatch(r"resnet(\d+)", config.get("architecture", ""))):
        raise ValueError(f"`name` must be a plain ResNet in timm's layout, which {name} is not.")
    mean, std = (config["pretrained_cfg"][part] for part in ("mean", "std"))
    weights = download(name, "model.safetensors")
    return load_resnet(weights, int(match[1]), mean=mean, std=std, dtype=dtype)


def _torch_name(name: str) -> str:
    """`stages.0.1.layers.0.norm.scale` is `layer1.1.bn1.weight`."""
    *place, leaf = name.replace("norm", "bn").split(".")
    match place:
        case ["stem", kind]:
            module = f"{kind}1"
        case ["stages", stage, block, "layers", number, kind]:
            module = f"layer{int(stage) + 1}.{block}.{kind}{int(number) + 1}"
        case ["stages", stage, block, "shortcut", kind]:
            module = f"layer{int(stage) + 1}.{block}.downsample.{int(kind == 'bn')}"
        case _:
            module = "fc"
    return f"{module}.{_LEAVES.get(leaf, leaf)}"
