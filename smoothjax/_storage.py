"""Files that are written whole or not at all, and that carry a format version."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from jax.experimental import multihost_utils

from smoothjax._version import __version__

PathLike = str | os.PathLike


class Format(NamedTuple):
    """A kind of file, and the newest version of it. Every earlier version must stay readable."""

    name: str
    version: int

    def stamp(self, content: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "format_version": self.version, **content}

    def parse(self, text: str | bytes, path: PathLike) -> dict[str, Any]:
        """Reads stamped JSON."""
        try:
            content = json.loads(text)
            known, newer = content["format"] == self.name, content["format_version"] > self.version
        except (KeyError, TypeError, ValueError):
            known = False
        if not known:
            raise ValueError(f"{path} is not a {self.name} file.")
        if newer:
            raise ValueError(
                f"{path} has format version {content['format_version']}, but this release reads "
                f"up to {self.version}. Upgrade smoothjax."
            )
        return content


@contextlib.contextmanager
def writing(path: PathLike, comfort: str) -> Iterator[None]:
    """Names the file in an error from the disk, and says what is still safe."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}. {comfort}") from error


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replaces the file in one step, once the data is on the disk."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path, "Any earlier file of that name is intact."):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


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
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, header = file.keys(), file.metadata() or {}
            return {name: file.get_tensor(name) for name in names}, header.get("smoothjax", "")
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
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"{path} does not fit the model: {'; '.join(problems[:5])}{more}.")


def to_numpy(array: Any) -> np.ndarray:
    """Any array on the host, and a typed key as its words.

    One that is split between processes is gathered, so all of them must ask for it together.
    """
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def broadcast(value: Any) -> Any:
    """Gives every JAX process the first one's value, which must suit JSON.

    The bytes travel as int32: as uint8, they hung two CPU processes under JAX 0.12.1.
    """
    data = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int32)
    with jax.set_mesh(None):
        size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
        shared = multihost_utils.broadcast_one_to_all(np.resize(data, size))
    return json.loads(np.asarray(shared, np.uint8).tobytes())


def digest(arrays: Iterable[Any]) -> str:
    """A fingerprint of arrays, with their shapes and types."""
    hasher = hashlib.sha256()
    for array in map(to_numpy, arrays):
        hasher.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:16]


def describe(value: Any) -> dict[str, Any] | None:
    """A noise family or a stopping rule, as JSON."""
    if value is None:
        return None

    def plain(name: str) -> Any:
        array = np.asarray(getattr(value, name))
        # Going through text gives the shortest number that is still the same float32.
        return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()

    names = [field.name for field in dataclasses.fields(value) if field.init]
    return {"kind": type(value).__name__, **{name: plain(name) for name in names}}


def versions() -> dict[str, str]:
    """The releases that decide how a model is traced."""
    others = {name: metadata.version(name) for name in ("jax", "flax", "optax")}
    return {"smoothjax": __version__, **others}


def check_unchanged(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], names: Iterable[str], path: PathLike
) -> None:
    """Refuses to resume a file whose named settings differ."""
    changes = [
        f"{name} (was {stored.get(name)!s:.80}, now {wanted[name]!s:.80})"
        for name in names
        if stored.get(name) != wanted[name]
    ]
    if changes:
        raise ValueError(
            f"{path} cannot be resumed, because these differ: {'; '.join(changes)}. "
            "Repeat the first call, or choose another path."
        )
