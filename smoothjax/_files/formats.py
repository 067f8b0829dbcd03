"""Files that carry a format version, and the settings that a resumed one must match.

Everything that the library stores is JSON with a `Format`'s stamp, alone or in the header of a
safetensors file. Nothing is pickled, so opening a file runs no code.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
import safetensors
import safetensors.numpy

from smoothjax._files.atomic import PathLike, write_atomically
from smoothjax._version import __version__

_SMALL_SEEDS = 10**6  # Anyone could guess these, so there is nothing to hide.
_MOST_PROBLEMS = 5  # That one message lists.


class Format(NamedTuple):
    """A kind of file, and the newest version of it. Every earlier version must stay readable.

    Attributes:
        required: The keys that a file of any version must have, or a dict from them to their types.
    """

    name: str
    version: int
    required: Collection[str] | Mapping[str, type] = ()

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **content}

    def parse(self, text: str | bytes, path: PathLike) -> dict[str, Any]:
        """Reads stamped JSON."""
        try:
            content = json.loads(text)
            known = content["format"] == self.name
            newer = content["format_version"] > self.version
        except (KeyError, TypeError, ValueError):
            known = False
        if not known:
            raise ValueError(f"{path} is not a {self.name} file.")
        if newer:
            raise ValueError(
                f"{path} has format version {content['format_version']}, but this release reads "
                f"up to {self.version}. Upgrade smoothjax."
            )
        problems = self._problems(content)
        if problems:
            raise ValueError(f"{path} is a damaged {self.name} file: {'; '.join(problems)}.")
        return content

    def _problems(self, content: Mapping[str, Any]) -> list[str]:
        problems = [f"`{key}` is missing" for key in self.required if key not in content]
        if not isinstance(self.required, Mapping):
            return problems
        for key, kind in self.required.items():
            if key in content and not isinstance(content[key], kind):
                name = getattr(kind, "__name__", kind)  # A union of types has no name.
                problems.append(f"`{key}` must be of type {name}, not {content[key]!r:.40}")
        return problems


def read_text(path: PathLike) -> str:
    """A user's text file, in whichever encoding it was saved. It is empty if it holds no text."""
    data = Path(path).expanduser().read_bytes()
    with contextlib.suppress(UnicodeDecodeError):  # Short UTF-8 could pass for another encoding.
        if b"\0" not in data[:4]:  # UTF-16 without a mark can be valid UTF-8.
            return data.decode("utf-8-sig")
    return str(charset_normalizer.from_bytes(data).best() or "")


def write_tensors(
    path: PathLike, tensors: Mapping[str, Any], kind: Format, content: Mapping[str, Any]
) -> None:
    """Writes safetensors, with stamped JSON in its metadata."""
    # Safetensors takes the memory as it lies, and would scramble a transposed array.
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    header = {"smoothjax": json.dumps(kind.stamp(content))}
    write_atomically(path, safetensors.numpy.save(arrays, header))


def read_tensors(path: PathLike) -> tuple[dict[str, np.ndarray], str]:
    """The arrays of any safetensors file, and the JSON that `write_tensors` put there, if any."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            header = file.metadata() or {}
            return tensors, header.get("smoothjax", "")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Pickles, such as .pt and .pth "
            "files, are never read: export with `safetensors.torch.save_file`."
        ) from error


def check_tensors(found: Mapping[str, Any], wanted: Mapping[str, Any], path: PathLike) -> None:
    """Requires exactly the wanted names and shapes."""
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [
        f"{name} has shape {found[name].shape}, not {tensor.shape}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    problems += [f"{name} is not expected" for name in found if name not in wanted]
    if len(problems) > _MOST_PROBLEMS:
        problems = [*problems[:_MOST_PROBLEMS], f"and {len(problems) - _MOST_PROBLEMS} more"]
    if problems:
        raise ValueError(f"{path} does not fit the model: {'; '.join(problems)}.")


def describe(value: Any) -> dict[str, Any] | None:
    """A noise family or a stopping rule, as JSON."""
    if value is None:
        return None

    def plain(name: str) -> Any:
        array = np.asarray(getattr(value, name))
        if array.dtype.kind == "f":
            # Going through text gives the shortest number that is still the same float32.
            array = array.astype(str).astype(float)
        return array.tolist()

    names = [field.name for field in dataclasses.fields(value) if field.init]
    return {"kind": type(value).__name__, **{name: plain(name) for name in names}}


def describe_seed(seed: int) -> int | str:
    """A small seed as it is. Any other may be secret, so it gives a slow fingerprint."""
    if 0 <= seed < _SMALL_SEEDS:
        return seed
    fingerprint = hashlib.pbkdf2_hmac(
        "sha256", str(seed).encode(), salt=b"smoothjax", iterations=100_000, dklen=8
    )
    return fingerprint.hex()


def versions() -> dict[str, str]:
    """The releases that decide how a model is traced."""
    others = {name: metadata.version(name) for name in ("jax", "flax", "optax")}
    return {"smoothjax": __version__, **others}


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: Iterable[str]) -> str:
    """Lists the named settings that differ. It is empty if none does."""
    return "; ".join(
        f"{name} (was {first.get(name)!s:.80}, now {second.get(name)!s:.80})"
        for name in names
        if first.get(name) != second.get(name)
    )
