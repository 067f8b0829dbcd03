"""ResNets from weights in the layout of torchvision and timm."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_tensors
from smoothjax.models._base import Normalize
from smoothjax.models._porting import check_implemented, check_known, fill, find_file, read_config
from smoothjax.models._resnet import IMAGENET_LAYOUTS, ResNet

# Means and standard deviations. CIFAR-10's are those that Cohen et al. (2019) trained with.
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)
_DEPTHS = {f"resnet{depth}": depth for depth in IMAGENET_LAYOUTS}
# The arguments of timm's constructor that may be given, at the values of a plain ResNet.
_PLAIN: dict[str, list] = {
    "aa_layer": [None],
    "act_layer": ["relu"],
    "avg_down": [False],
    "base_width": [64],
    "cardinality": [1],
    "global_pool": ["avg"],
    "in_chans": [3],
    "output_stride": [32],
    "replace_stem_pool": [False],
    "stem_type": [""],
}
_WITHOUT_EFFECT = {
    "drop_block_rate", "drop_path_rate", "drop_rate", "num_classes", "zero_init_last",
}  # fmt: skip


def load_resnet(
    path: PathLike,
    depth: int,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    dtype: DTypeLike | None = None,
) -> ResNet:
    """Reads a ResNet of torchvision, of timm or of Cohen et al. (2019) from safetensors.

    The network takes images in [0, 1], shaped `[batch, height, width, 3]`, and is in evaluation
    mode. A prefix that all names share, such as `1.module.` or `_orig_mod.`, is dropped. Tensors
    that are missing, misshapen or left over are named in the error.

    Some variants do not show in the weights: anti-aliased downsampling, an activation other than
    ReLU, dilation, other pooling, or a bottleneck that strides in its first layer. Such a network
    can load without an error and then give different logits. Compare them with the original's once,
    or run the original with `from_torch`.

    Args:
        path: The file, as from `safetensors.torch.save_file(model.state_dict(), path)`.
        depth: 18, 34, 50, 101 or 152 for ImageNet. Any other `6 n + 2`, such as 20 or 110, for
            the CIFAR networks whose shortcuts are 1x1 convolutions where the width changes.
        mean: The mean of each channel, to normalise with. By default it is ImageNet's, or for a
            CIFAR network the one that Cohen et al. use on CIFAR-10.
        std: The standard deviation of each channel, with a default like that of `mean`.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    stored = read_tensors(path)[0]
    prefix = _shared_prefix(list(stored))
    tensors = {
        name.removeprefix(prefix).removeprefix("module."): tensor
        for name, tensor in stored.items()
        if not name.endswith("num_batches_tracked")
    }
    classes = tensors["fc.bias"].size if "fc.bias" in tensors else 1000
    model = nnx.eval_shape(lambda: ResNet(depth, classes, dtype=dtype, rngs=nnx.Rngs(0)))
    fill(model, tensors, _torch_name, path)
    usual_mean, usual_std = _IMAGENET if depth in IMAGENET_LAYOUTS else _CIFAR10
    mean, std = usual_mean if mean is None else mean, usual_std if std is None else std
    model.normalize = Normalize(jnp.array(mean), jnp.array(std), (3,))
    model.eval()
    return model


def pretrained_resnet(name: PathLike, *, dtype: DTypeLike | None = None) -> ResNet:
    """Reads a plain ResNet of timm, with its normalisation.

    It raises a `ValueError` that names any setting in `model_args` that is not implemented.

    Args:
        name: A repository on Hugging Face, such as `"timm/resnet18.a1_in1k"`, which needs the
            `hub` extra. Or a folder with its `config.json` and `model.safetensors`.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    config = read_config(path := find_file(name, "config.json"))
    if config.get("architecture") not in _DEPTHS:
        raise ValueError(
            f"`name` must be a plain ResNet in timm's layout, which {name} is not. Load it in "
            "PyTorch, and pass it to `from_torch`."
        )
    arguments = config.get("model_args") or {}
    for settings in (config, arguments):
        check_implemented(settings, _PLAIN, path)
    check_known(arguments, _PLAIN.keys() | _WITHOUT_EFFECT, path)
    mean, std = (config["pretrained_cfg"][part] for part in ("mean", "std"))
    weights = find_file(name, "model.safetensors")
    return load_resnet(weights, _DEPTHS[config["architecture"]], mean=mean, std=std, dtype=dtype)


def _shared_prefix(names: Sequence[str]) -> str:
    """The modules that all the tensors are inside, each with its dot."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, levels)
    return "".join(f"{level[0]}." for level in shared)


def _torch_name(module: str) -> str:
    """`stages.0.1.layers.0.norm` is `layer1.1.bn1`."""
    match module.replace("norm", "bn").split("."):
        case ["stem", kind]:
            return f"{kind}1"
        case ["stages", stage, block, "layers", number, kind]:
            return f"layer{int(stage) + 1}.{block}.{kind}{int(number) + 1}"
        case ["stages", stage, block, "shortcut", kind]:
            return f"layer{int(stage) + 1}.{block}.downsample.{int(kind == 'bn')}"
        case _:
            return "fc"
