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
from smoothjax._networks.network import variables
from smoothjax._validation import import_extra

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_TORCH_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}  # By rank: our axes in PyTorch's order.


class NotPorted(ValueError):
    """A model has a setting that our own networks do not implement."""


class Repository:
    """A folder, or a repository on Hugging Face.

    Attributes:
        revision: Once a file has been found, its commit, so that all files are from that one.
    """

    def __init__(self, name: PathLike, revision: str | None) -> None:
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        self._name, self.revision = str(self._folder or name), revision
        if self._folder is None and not (isinstance(name, str) and is_hub_name(name)):
            raise FileNotFoundError(f"{name} is neither a folder nor a name on Hugging Face.")
        if self._folder is not None and revision is not None:
            raise ValueError(f"`revision` is for a name on Hugging Face, but {name} is a folder.")

    def __str__(self) -> str:
        return self._name

    def find(self, *names: str) -> Path:
        """The first of these files that exists."""
        if self._folder is None:
            path = self._fetch(names)
        else:
            path = next(filter(Path.is_file, (self._folder / name for name in names)), None)
        if path is None:
            hint = " Pickles, such as .bin files, are never read." * ("safetensors" in names[0])
            raise FileNotFoundError(f"{self} has no {' or '.join(names)}.{hint}")
        return path

    def _fetch(self, names: tuple[str, ...]) -> Path | None:
        hub, options = import_extra("huggingface_hub", "hub"), {"revision": self.revision}
        # Cached files come first, so that a model that was fetched once loads offline.
        cached = {name: hub.try_to_load_from_cache(self._name, name, **options) for name in names}
        for name in sorted(names, key=lambda name: not isinstance(cached[name], str)):
            try:
                found = cached[name] if isinstance(cached[name], str) else None
                path = Path(found or hub.hf_hub_download(self._name, name, **options))
            except hub.errors.LocalEntryNotFoundError as error:  # The file may well exist.
                raise OSError(
                    f"Cannot fetch {name} of {self}, at {self.revision or 'main'}, from Hugging "
                    "Face. Check the name, the revision and the connection, or pass a folder."
                ) from error
            except hub.errors.EntryNotFoundError:
                continue
            self.revision = path.parents[name.count("/")].name
            return path
        return None


def is_hub_name(name: str) -> bool:
    """Whether it has the form of a repository's name, and no file has it."""
    return bool(_REPOSITORY.fullmatch(name)) and not Path(name).exists()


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


def square_side(size: object, name: str, path: PathLike) -> int:
    """The side of a square, which a file may give as a number, a list or a dictionary."""
    sides = list(size.values()) if isinstance(size, dict) else np.ravel(np.array(size)).tolist()
    if len(distinct := set(sides) - {None}) != 1:
        raise NotPorted(f"{path} sets `{name}` to {size}, but smoothjax implements only squares.")
    return distinct.pop()


def read_normalisation(config: Mapping[str, Any], path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """A preprocessor's mean and standard deviation, for pixels in [0, 1]."""
    check_implemented(config, {"do_rescale": [True]}, path)
    mean, std = 0.0, 1.0
    if config.get("do_normalize", True):
        if not {"image_mean", "image_std"} <= config.keys():
            raise NotPorted(f"{path} must give `image_mean` and `image_std`.")
        mean, std = config["image_mean"], config["image_std"]
    scale = 255 * config.get("rescale_factor", 1 / 255)
    return np.divide(mean, scale), np.divide(std, scale)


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
        tensor = np.transpose(tensors[name], np.argsort(axes[name]).tolist())
        slot.set_value(jax.device_put(np.ascontiguousarray(tensor, np.float32)))


def renamer(rules: Mapping[str, str]) -> Callable[[str], str]:
    """A function that replaces each regular expression in turn."""

    def rename(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return rename
