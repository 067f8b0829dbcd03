"""Reading other libraries' models: their files, their settings and their weights."""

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
from smoothjax._validation import import_extra
from smoothjax.models._base import variables

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}  # By rank: our axes in PyTorch's order.


def find_file(source: PathLike, *names: str) -> Path:
    """The first of these files that exists in `source`, a folder or a Hugging Face repository."""
    if Path(source).is_dir():
        for name in names:
            if (path := Path(source, name)).is_file():
                return path
    elif isinstance(source, str) and _REPOSITORY.fullmatch(source) and not Path(source).exists():
        hub = import_extra("huggingface_hub", "hub")
        # Cached files come first, so that a model that was fetched once loads offline.
        cached = [n for n in names if isinstance(hub.try_to_load_from_cache(source, n), str)]
        for name in cached or names:
            try:
                return Path(hub.hf_hub_download(source, name))
            except hub.errors.LocalEntryNotFoundError:
                raise  # The hub is out of reach, so the file may well exist.
            except hub.errors.EntryNotFoundError:
                continue
    else:
        raise FileNotFoundError(f"{source} is neither a folder nor a name on Hugging Face.")
    hint = " Pickles and sharded weights are not read." * names[0].endswith(".safetensors")
    raise FileNotFoundError(f"{source} has no {' or '.join(names)}.{hint}")


def read_config(path: Path) -> dict[str, Any]:
    """Reads a JSON object."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(config).__name__}.")
    return config


def check_implemented(
    config: Mapping[str, Any], implemented: Mapping[str, Collection], source: PathLike
) -> None:
    """Refuses a setting with which the original would compute something that our port does not."""
    for name, allowed in implemented.items():
        if name in config and config[name] not in allowed:
            raise ValueError(
                f"{source} sets `{name}` to {config[name]!r}, but smoothjax implements only "
                f"{' or '.join(map(repr, allowed))}. Run this model with `sj.from_torch`."
            )


def check_known(config: Mapping[str, Any], known: Collection[str], source: PathLike) -> None:
    """Refuses a setting whose effect we do not know. Names like `_version` are only metadata."""
    for name, value in config.items():
        if name not in known and not name.startswith("_"):
            raise ValueError(
                f"{source} sets `{name}` to {value!r}, a setting that smoothjax does not "
                "implement. Run this model with `sj.from_torch`."
            )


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
            slots[f"{rename(module)}.{_LEAVES.get(leaf, leaf)}".lstrip(".")] = slot
    axes = {name: _TORCH_AXES.get(slot.ndim, range(slot.ndim)) for name, slot in slots.items()}
    wanted = {
        name: jax.ShapeDtypeStruct([slot.shape[axis] for axis in axes[name]], "float32")
        for name, slot in slots.items()
    }
    check_tensors(tensors, wanted, path)
    for name, slot in slots.items():
        tensor = np.transpose(tensors[name], np.argsort(axes[name]))
        slot.set_value(jax.device_put(np.ascontiguousarray(tensor, np.float32)))


def renamer(rules: Mapping[str, str]) -> Callable[[str], str]:
    """A function that replaces each regular expression in turn."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return rename
