"""Files that are written whole or not at all, and that carry a format version."""

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock
import jax
import numpy as np
import safetensors
import safetensors.numpy
from jax.experimental import multihost_utils

from smoothjax._validation import is_key
from smoothjax._version import __version__

PathLike = str | os.PathLike
Result = TypeVar("Result")

_PIECE = 2**24  # The most bytes that go from one process to the others at once.
_IDLE_SECONDS = 600  # After this, a partial file without a lock counts as abandoned.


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
        kinds = self.required if isinstance(self.required, Mapping) else {}
        problems = [f"`{key}` is missing" for key in self.required if key not in content]
        problems += [
            f"`{key}` must be of type {kind.__name__}, not {content[key]!r:.40}"
            for key, kind in kinds.items()
            if key in content and not isinstance(content[key], kind)
        ]
        if problems:
            raise ValueError(f"{path} is a damaged {self.name} file: {'; '.join(problems)}.")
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
    with writing(path, "Any earlier file of that name is intact."):
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_partials(path)
        while not _try_to_replace(path, data):
            pass


def _try_to_replace(path: Path, data: bytes) -> bool:
    """False if another writer cleared the partial file, as one that cannot see its lock may."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    partial.touch(exist_ok=False)
    try:
        with open(partial, "r+b") as file:
            with contextlib.suppress(OSError):  # Not every file system has locks.
                filelock.lock_descriptor(file.fileno(), blocking=False)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE) and not partial.exists():
            return False
        raise
    finally:
        partial.unlink(missing_ok=True)
    return True


def clear_partials(path: Path) -> None:
    """Deletes what killed writers of this file left behind. What cannot be deleted stays."""
    # Release 0.1.0 puts its process number in the name, and takes no lock.
    pattern = re.compile(rf"\.{re.escape(path.name)}\.(?:(?P<locks>[0-9a-f]{{16}})|\d+)\.partial")
    for partial in path.parent.glob(".*.partial"):
        if match := pattern.fullmatch(partial.name):
            with contextlib.suppress(OSError):
                if _is_abandoned(partial, locks=bool(match["locks"])):
                    partial.unlink()


def _is_abandoned(partial: Path, locks: bool) -> bool:
    if locks:
        with contextlib.suppress(OSError), open(partial, "r+b") as file:
            return filelock.lock_descriptor(file.fileno(), blocking=False)
    return time.time() - partial.stat().st_mtime > _IDLE_SECONDS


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
    if is_key(array):
        array = jax.random.key_data(array)
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def broadcast_array(array: np.ndarray) -> np.ndarray:
    """Gives every JAX process the first one's array. All pass one of its shape and type.

    It travels as bytes, so that no bit changes. Each is widened to int32, since a broadcast of
    uint8 can hang between CPU processes on JAX 0.12.
    """
    data = array.ravel().view(np.uint8)
    with jax.set_mesh(None):
        pieces = [
            np.asarray(multihost_utils.broadcast_one_to_all(piece.astype(np.int32)), np.uint8)
            for piece in np.array_split(data, len(data) // _PIECE + 1)
        ]
    return np.concatenate(pieces).view(array.dtype).reshape(array.shape)


def broadcast(value: Any) -> Any:
    """Gives every JAX process the first one's value, which must suit JSON."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(broadcast_array(np.array(len(data), np.int64)))
    return json.loads(broadcast_array(np.resize(data, size)).tobytes())


def on_first_process(action: Callable[[], Result]) -> Result | None:
    """Runs the action on the first JAX process. The others must call this too, and get None.

    An error is raised on every process, or the others would wait for ever.
    """
    if jax.process_count() == 1:
        return action()
    result, failure = None, None
    try:
        result = action() if jax.process_index() == 0 else None
    except Exception as error:
        failure = error
    if report := broadcast(failure and [isinstance(failure, OSError), str(failure)]):
        from_disk, message = report
        raise failure or (OSError if from_disk else ValueError)(message)
    return result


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


def differences(first: Mapping[str, Any], second: Mapping[str, Any], names: Iterable[str]) -> str:
    """Lists the named settings that differ. It is empty if none does."""
    return "; ".join(
        f"{name} (was {first.get(name)!s:.80}, now {second.get(name)!s:.80})"
        for name in names
        if first.get(name) != second.get(name)
    )


def check_unchanged(
    stored: Mapping[str, Any],
    wanted: Mapping[str, Any],
    names: Iterable[str],
    path: PathLike,
    hint: str = "",
) -> None:
    """Refuses to resume a file whose named settings differ."""
    if changes := differences(stored, wanted, names):
        raise ValueError(
            f"{path} cannot be resumed, because these differ: {changes}. "
            f"Repeat the first call, or choose another path.{hint}"
        )
