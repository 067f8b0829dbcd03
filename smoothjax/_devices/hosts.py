"""Arrays on the host, and agreement between the processes of one job.

In a job on several hosts, every process runs the same Python. Whatever they exchange is a
collective operation: one that a process skips leaves the others waiting for ever. The exchanges
run under no ambient mesh, since JAX's helpers make a mesh of their own.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from smoothjax._validation import from_tensor, is_key

Result = TypeVar("Result")
_PIECE = 2**24  # The most bytes that go from one process to the others at once.


def to_numpy(array: object) -> np.ndarray:
    """Any array or tensor on the host, and a typed key as its words.

    One that is split between processes is gathered, so all of them must ask for it together.
    """
    if isinstance(array, jax.Array):
        words = jax.random.key_data(array) if is_key(array) else array
        if not (words.is_fully_addressable or words.is_fully_replicated):
            return multihost_utils.process_allgather(words, tiled=True)
        array = words
    elif isinstance(array, list | tuple) and array and hasattr(array[0], "__dlpack__"):
        array = list(map(from_tensor, array))  # NumPy cannot stack tensors that are on a GPU.
    return np.asarray(from_tensor(array))


def broadcast_array(array: np.ndarray) -> np.ndarray:
    """Gives every JAX process the first one's array. All pass one of its shape and type.

    It travels as bytes, so that no bit changes. Each is widened to int32, since a broadcast of
    uint8 can hang between CPU processes on JAX 0.12. `tests/training/test_devices.py` runs it
    between real processes.
    """
    data = array.ravel().view(np.uint8)
    with jax.set_mesh(None):
        pieces = [
            np.asarray(multihost_utils.broadcast_one_to_all(piece.astype(np.int32)), np.uint8)
            for piece in np.array_split(data, len(data) // _PIECE + 1)
        ]
    return np.concatenate(pieces).view(array.dtype).reshape(array.shape)


def broadcast(value: Result) -> Result:
    """Gives every JAX process the first one's value, which must suit JSON."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    # The others must first learn its size, to pass an array of the same shape.
    size = int(broadcast_array(np.array(len(data), np.int64)))
    return json.loads(broadcast_array(np.resize(data, size)).tobytes())


def on_first_process(action: Callable[[], Result]) -> Result | None:
    """Runs the action on the first JAX process. The others must call this too, and get None.

    An error is raised on every process, or the others would wait for ever.
    """
    if jax.process_count() == 1:
        return action()
    result = None
    failure = None
    try:
        if jax.process_index() == 0:
            result = action()
    except Exception as error:
        failure = error

    report = None
    if failure is not None:
        report = {"from_disk": isinstance(failure, OSError), "message": str(failure)}
    report = broadcast(report)
    if failure is not None:
        raise failure
    if report is not None:
        kind = OSError if report["from_disk"] else ValueError
        raise kind(report["message"])
    return result


def from_first_process(read: Callable[[], Result]) -> Result:
    """Like `on_first_process`, but every process gets the result, which must suit JSON."""
    if jax.process_count() == 1:
        return read()
    return cast(Result, broadcast(on_first_process(read)))


def digest(arrays: Iterable[object]) -> str:
    """A fingerprint of arrays, with their shapes and types."""
    hasher = hashlib.sha256()
    for array in map(to_numpy, arrays):
        hasher.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    return hasher.hexdigest()[:16]


def spans_processes(mesh: object) -> bool:
    """Whether there are several JAX processes, and all of them have devices in the mesh."""
    if not isinstance(mesh, Mesh) or jax.process_count() == 1:
        return False
    processes = {device.process_index for device in mesh.devices.flat}
    return len(processes) == jax.process_count()


def check_same_everywhere(mesh: object, **arrays: object) -> None:
    """Requires that all processes passed the same arrays. They exchange digests once."""
    if not spans_processes(mesh):
        return

    def held_here(tree: object) -> list[object]:
        """An array that is split between the processes is one array, and cannot differ."""
        leaves = jax.tree.leaves(tree)
        return [leaf for leaf in leaves if getattr(leaf, "is_fully_addressable", True)]

    text = "".join(digest(held_here(tree)) for tree in arrays.values())
    with jax.set_mesh(None):
        found = multihost_utils.process_allgather(np.frombuffer(text.encode(), np.uint8))
    digests = found.reshape(len(found), len(arrays), -1)  # [processes, arrays, characters]
    same = (digests == digests[0]).all(axis=(0, 2))
    if not same.all():
        names = ", ".join(f"`{name}`" for name, ok in zip(arrays, same, strict=True) if not ok)
        raise ValueError(
            f"The processes differ in {names}. Every process must make the same call, with all "
            "of the data, because smoothjax divides the work between them itself."
        )
