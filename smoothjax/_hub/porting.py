"""Porting another library's model to a network of ours: checking its settings, and its weights.

A port computes the same as its original only at some settings, so each loader lists those, and any
other raises `NotPorted`. The weights are then renamed and transposed into our layers.
"""

import importlib.util
import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import check_tensors
from smoothjax._hub.repository import read_config
from smoothjax._networks.network import variables
from smoothjax._validation import import_extra

# Flax's names for a layer's arrays, and PyTorch's.
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}  # By rank: our axes in PyTorch's order.


class NotPorted(ValueError):
    """A model has a setting that our own networks do not implement."""


def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def read_model_config(path: Path) -> dict[str, Any]:
    """A `config.json`, as Transformers reads it if that is installed and the model is its own."""
    stored = read_config(path)
    if is_timm(stored) or not is_installed("transformers"):
        return stored
    library = import_extra("transformers", "transformers")
    if stored.get("model_type") not in library.CONFIG_MAPPING:
        return stored
    config = library.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    return stored | json.loads(config.to_json_string(use_diff=False))


def is_timm(config: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in config


def picks_one_class(config: Mapping[str, Any]) -> bool:
    """Whether the head was trained for its largest logit to be the answer."""
    return config.get("problem_type") in (None, "single_label_classification")


def check_picks_one_class(config: Mapping[str, Any], path: PathLike) -> None:
    if not picks_one_class(config):
        raise ValueError(
            f"{path} sets `problem_type` to {config['problem_type']!r}, so the top class is not "
            "this model's answer, and a certificate of it would mean nothing. Run the model with "
            "`sj.from_torch`, and bound each of its outputs with `sj.certify_quantile`."
        )


def check_implemented(
    config: Mapping[str, Any], implemented: Mapping[str, Collection], source: PathLike
) -> None:
    """Refuses a setting with which the original would compute something that our port does not."""
    for name, allowed in implemented.items():
        if name in config and config[name] not in allowed:
            raise NotPorted(
                f"{source} sets `{name}` to {config[name]!r}, but smoothjax implements only "
                f"{' or '.join(map(repr, allowed))}. Run this model with `sj.from_torch`."
            )


def check_known(config: Mapping[str, Any], known: Collection[str], source: PathLike) -> None:
    """Refuses a setting whose effect we do not know. Names like `_version` are only metadata."""
    for name, value in config.items():
        if name not in known and not name.startswith("_"):
            raise NotPorted(
                f"{source} sets `{name}` to {value!r}, a setting that smoothjax does not "
                "implement. Run this model with `sj.from_torch`."
            )


def square_side(size: Any, name: str, path: PathLike) -> int:
    """The side of a square, which is given as a number, or as a height and a width."""
    sides = set(np.ravel(size).tolist())
    if len(sides) != 1 or None in sides:
        raise NotPorted(f"{path} sets `{name}` to {size}, but smoothjax implements only squares.")
    return sides.pop()


def check_dtype(dtype: Any) -> None:
    """Requires None or a floating-point type."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dtype` must be floating point, such as `jnp.bfloat16`, not {dtype}.")


def fill(
    model: nnx.Module,
    tensors: Mapping[str, np.ndarray],
    rename: Callable[[str], str],
    path: PathLike,
) -> None:
    """Sets the weights of an abstract model from tensors in PyTorch's layout.

    `rename` gives the file's name for each of our modules. Normalisation is left to the caller.
    """
    slots = {}
    for name, slot in variables(model).items():
        module, _, leaf = name.rpartition(".")
        if module != "normalize":
            their_name = f"{rename(module)}.{_LEAVES.get(leaf, leaf)}".lstrip(".")
            slots[their_name] = slot
    axes = {name: _TORCH_AXES.get(slot.ndim, range(slot.ndim)) for name, slot in slots.items()}
    wanted = {
        name: jax.ShapeDtypeStruct([slot.shape[axis] for axis in axes[name]], "float32")
        for name, slot in slots.items()
    }
    check_tensors(tensors, wanted, path)
    for name, slot in slots.items():
        tensor = np.transpose(tensors[name], np.argsort(axes[name]).tolist())
        slot.set_value(jax.device_put(np.ascontiguousarray(tensor, np.float32)))


def blank_head(name: str, head: nnx.Linear) -> dict[str, np.ndarray]:
    """Zeros for `fill` to put into a new head, which the file calls `name`."""
    return {
        f"{name}.weight": np.zeros((head.out_features, head.in_features)),
        f"{name}.bias": np.zeros(head.out_features),
    }


def renamer(rules: Mapping[str, str]) -> Callable[[str], str]:
    """A function that replaces each regular expression in turn."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return rename
