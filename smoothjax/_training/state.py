"""The file from which an interrupted `fit` resumes."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from smoothjax._storage import (
    Format,
    PathLike,
    broadcast,
    check_tensors,
    check_unchanged,
    digest,
    read_tensors,
    to_numpy,
    versions,
    write_tensors,
)
from smoothjax._training.placement import is_key, put_like

Result = TypeVar("Result")

_FORMAT = Format("smoothjax training state", 1)
_PIECE = 2**24  # The most bytes that go from one process to the others at once.


class StateFile:
    """The weights and the optimiser's state after some epochs, with all that decides them.

    Of several JAX processes, the first writes. If they train `together`, it alone reads too, and
    all of them must call each method.
    """

    def __init__(
        self,
        path: PathLike,
        settings: Mapping[str, object],
        initial: list[jax.Array],
        step_text: str,
        together: bool,
    ) -> None:
        self._path, self._settings, self._together = Path(path), dict(settings), together
        self._initial = initial
        # Another release may initialise and compile the same call differently.
        with jax.set_mesh(None):
            self._traced = {
                "first weights": digest(initial),
                "loss, attack or optimizer": hashlib.sha256(step_text.encode()).hexdigest()[:16],
            }
            words = [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in initial]
        self._wanted = {str(place): jax.typeof(leaf) for place, leaf in enumerate(words)}

    def restore(self) -> tuple[int, list[jax.Array]]:
        """The epochs that are done, and the state after them, placed like the initial one."""
        epochs_done, tensors = self._on_first(self._read) or (0, {})
        if self._together:
            kinds = {name: tensor.dtype.name for name, tensor in tensors.items()}
            epochs_done, kinds = broadcast([epochs_done, kinds])
            for name, kind in kinds.items():
                blank = np.zeros(self._wanted[name].shape, kind)
                tensors[name] = _broadcast_array(tensors.get(name, blank))
        # The initial state is let go, since it is as large as the one in training.
        initial, self._initial = self._initial, []
        if not epochs_done:
            return 0, initial
        return epochs_done, [put_like(old, tensors[str(i)]) for i, old in enumerate(initial)]

    def save(self, epochs_done: int, state: list[jax.Array]) -> None:
        with jax.set_mesh(None):
            tensors = {str(place): to_numpy(array) for place, array in enumerate(state)}
        content = {"epochs_done": epochs_done, "versions": versions()}
        content |= self._settings | self._traced
        if self._together or jax.process_index() == 0:
            self._on_first(lambda: write_tensors(self._path, tensors, _FORMAT, content))

    def _read(self) -> tuple[int, dict[str, np.ndarray]]:
        if not self._path.exists():
            return 0, {}
        tensors, header = read_tensors(self._path)
        stored = _FORMAT.parse(header, self._path)
        wanted = self._settings | (self._traced if stored["versions"] == versions() else {})
        check_unchanged(stored, wanted, wanted, self._path)
        check_tensors(tensors, self._wanted, self._path)
        return stored["epochs_done"], tensors

    def _on_first(self, action: Callable[[], Result]) -> Result | None:
        """Uses the disk. An error is raised on every process, or the others would wait for ever."""
        if not self._together:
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


def _broadcast_array(array: np.ndarray) -> np.ndarray:
    """Gives every process the first one's array. It travels as bytes, so that no bit changes."""
    data = array.ravel().view(np.uint8)
    # Each byte is widened, since a broadcast of uint8 can hang between CPU processes on JAX 0.12.
    with jax.set_mesh(None):
        pieces = [
            np.asarray(multihost_utils.broadcast_one_to_all(piece.astype(np.int32)), np.uint8)
            for piece in np.array_split(data, len(data) // _PIECE + 1)
        ]
    return np.concatenate(pieces).view(array.dtype).reshape(array.shape)
