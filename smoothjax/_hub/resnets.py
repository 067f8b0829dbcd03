"""ResNets from weights in the layout of torchvision, timm and Transformers.

Each library names the same layers in its own way, so a loader is a check of the settings and a
function from our names to theirs.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from smoothjax._data.intake import PIXELS
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import read_tensors
from smoothjax._hub.porting import (
    NotPorted,
    blank_head,
    check_implemented,
    check_known,
    fill,
    renamer,
)
from smoothjax._hub.preparation import Preparation
from smoothjax._hub.repository import Repository, read_config
from smoothjax._networks.network import Normalize
from smoothjax._networks.resnet import IMAGENET_LAYOUTS, ResNet


class _Usual(NamedTuple):
    """How the images of a well-known data set are normalised."""

    num_classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


_IMAGENET = _Usual(1000, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# As Cohen et al. (2019) trained.
_CIFAR10 = _Usual(10, mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.2010))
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
    "drop_block_rate",
    "drop_path_rate",
    "drop_rate",
    "num_classes",
    "zero_init_last",
}
_TRANSFORMERS: dict[str, list] = {
    "downsample_in_bottleneck": [False],
    "downsample_in_first_stage": [False],
    "embedding_size": [64],
    "hidden_act": ["relu"],
    "num_channels": [3],
}
# Our names for layers, and those of Transformers. A classifier has `resnet.` before its body's.
_RENAMES = {
    r"^stem": "embedder.embedder",
    r"^stages\.(\d+)\.(\d+)\.(layer|shortcut)s?": r"encoder.stages.\1.layers.\2.\3",
    r"conv$": "convolution",
    r"norm$": "normalization",
    r"^head": "classifier.1",
}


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
        mean: The mean of each channel, to normalise with. The file does not hold it. It is
            ImageNet's by default for 1,000 classes, and for a CIFAR network of 10 the one that
            Cohen et al. use. Any other network needs it.
        std: The standard deviation of each channel, with a default like that of `mean`.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    path = Path(path).expanduser()
    model = _filled_resnet(depth, _without_prefix(path), _torch_name, dtype, path)
    usual = _IMAGENET if depth in IMAGENET_LAYOUTS else _CIFAR10
    if mean is None and std is None and model.head.out_features == usual.num_classes:
        mean = usual.mean
        std = usual.std
    if mean is None or std is None:
        raise ValueError(
            f"{path} does not say how its {model.head.out_features} classes' images were "
            f"normalised. Pass both `mean` and `std`, as in training. The usual ones for this "
            f"depth are `mean={usual.mean}, std={usual.std}`."
        )
    model.normalize = Normalize(mean, std, (3,))
    return model


def pretrained_resnet(
    name: PathLike, *, revision: str | None = None, dtype: DTypeLike | None = None
) -> ResNet:
    """Reads a plain ResNet of timm, with its normalisation.

    It raises a `ValueError` that names any setting in `model_args` that is not implemented.

    Args:
        name: A repository on Hugging Face, such as `"timm/resnet18.a1_in1k"`, which needs the
            `hub` extra. Or a folder with its `config.json` and `model.safetensors`.
        revision: The repository's branch, tag or commit.
        dtype: The type to compute in, such as `jnp.bfloat16`.
    """
    return read_timm_resnet(Repository(name, revision), dtype)


def read_timm_resnet(
    source: Repository, dtype: DTypeLike | None, num_classes: int | None = None
) -> ResNet:
    """`pretrained_resnet`, from a repository. With `num_classes`, its head is new."""
    path = source.find("config.json")
    config = read_config(path)
    if config.get("architecture") not in _DEPTHS:
        raise NotPorted(
            f"{source} is not a plain ResNet in timm's layout. `from_transformers` reads the other "
            "classifiers of timm and of Transformers."
        )
    arguments = config.get("model_args") or {}
    for settings in (config, arguments):
        check_implemented(settings, _PLAIN, path)
    check_known(arguments, _PLAIN.keys() | _WITHOUT_EFFECT, path)
    images = config["pretrained_cfg"]
    check_implemented({"in_chans": images.get("input_size", [3])[0]}, _PLAIN, path)
    weights = source.find("model.safetensors")
    depth = _DEPTHS[config["architecture"]]
    tensors = _without_prefix(weights)
    model = _filled_resnet(depth, tensors, _torch_name, dtype, weights, num_classes)
    model.normalize = Normalize(images["mean"], images["std"], (3,))
    return model


def read_transformers_resnet(
    source: Repository,
    config: dict[str, Any],
    preparation: Preparation,
    dtype: DTypeLike | None,
    num_classes: int | None,
) -> ResNet:
    """A ResNet in one of the usual five depths. With `num_classes`, its head is new."""
    check_implemented(config, _TRANSFORMERS, source.find("config.json"))
    bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    layout = (tuple(config.get("depths", (3, 4, 6, 3))), bottleneck)
    depths = [depth for depth, known in IMAGENET_LAYOUTS.items() if known == layout]
    widths = [256, 512, 1024, 2048] if bottleneck else [64, 128, 256, 512]
    if not depths or config.get("hidden_sizes", [256, 512, 1024, 2048]) != widths:
        raise NotPorted(f"{source} has other depths or widths than ResNet-18 to 152.")
    path = source.find("model.safetensors")
    stored, _ = read_tensors(path)
    tensors = {name.removeprefix("resnet."): tensor for name, tensor in stored.items()}
    model = _filled_resnet(depths[0], tensors, renamer(_RENAMES), dtype, path, num_classes)
    model.normalize = Normalize(preparation.mean, preparation.std, (3,))
    return model


def _filled_resnet(
    depth: int,
    stored: dict[str, np.ndarray],
    rename: Callable[[str], str],
    dtype: DTypeLike | None,
    path: PathLike,
    num_classes: int | None = None,
) -> ResNet:
    """The network in evaluation mode. Its normalisation is left to the caller.

    Args:
        num_classes: Those of a new head of zeros, which takes the place of any stored one.
    """
    tensors = {
        name: tensor for name, tensor in stored.items() if not name.endswith("num_batches_tracked")
    }
    head = rename("head")
    bias = tensors.get(f"{head}.bias")
    stored_classes = 1000 if bias is None else bias.size  # `fill` reports a missing head.
    classes = num_classes or stored_classes
    model = nnx.eval_shape(lambda: ResNet(depth, classes, dtype=dtype, rngs=nnx.Rngs(0)))
    if num_classes is not None:
        tensors |= blank_head(head, model.head)
    fill(model, tensors, rename, path)
    model.intake = PIXELS
    model.eval()
    return model


def _without_prefix(path: Path) -> dict[str, np.ndarray]:
    """A file's tensors, named as if no other module had wrapped the network."""
    stored, _ = read_tensors(path)
    prefix = _shared_prefix(list(stored))
    return {
        name.removeprefix(prefix).removeprefix("module."): tensor for name, tensor in stored.items()
    }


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
        case ["stages", group, block, "layers", number, kind]:
            return f"layer{int(group) + 1}.{block}.{kind}{int(number) + 1}"
        case ["stages", group, block, "shortcut", kind]:
            place = 1 if kind == "bn" else 0
            return f"layer{int(group) + 1}.{block}.downsample.{place}"
        case _:
            return "fc"
