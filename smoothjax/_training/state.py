"""The file from which an interrupted `fit` resumes."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from smoothjax._devices.hosts import (
    Result,
    broadcast,
    broadcast_array,
    digest,
    on_first_process,
    to_numpy,
)
from smoothjax._devices.placing import put_like
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import (
    Format,
    check_tensors,
    differences,
    read_tensors,
    versions,
    write_tensors,
)
from smoothjax._files.locks import locked
from smoothjax._validation import is_key

_FORMAT = Format("smoothjax training state", 3, {"epochs_done": int, "versions": dict})


def stored_version(path: Path) -> int | None:
    """The format version of a state file, if there is one."""
    return _FORMAT.parse(read_tensors(path)[1], path)["format_version"] if path.exists() else None


class StateFile(contextlib.ExitStack):
    """The weights and the optimiser's state after some epochs, with all that decides them.

    Of several JAX processes, the first writes. If they train `together`, it alone reads too, and
    all of them must call each method. `restore` keeps out other writers until the `with` ends.
    """

    def __init__(
        self,
        path: PathLike,
        epochs: int,
        settings: Mapping[str, object],
        initial: list[jax.Array],
        step_digest: str,
        together: bool,
    ) -> None:
        super().__init__()
        self._path, self._settings = Path(path).expanduser(), dict(settings)
        self._epochs, self._initial, self._together = epochs, initial, together
        # Another release may initialise and compile the same call differently.
        with jax.set_mesh(None):
            self._traced = {
                "first weights": digest(initial),
                "loss, attack or optimizer": step_digest,
            }
            self._keys = {str(i): to_numpy(leaf) for i, leaf in enumerate(initial) if is_key(leaf)}
        self._wanted = {
            str(i): self._keys.get(str(i), jax.typeof(x)) for i, x in enumerate(initial)
        }

    def restore(self) -> tuple[int, list[jax.Array]]:
        """The epochs that are done, and the state after them, placed like the initial one."""
        epochs_done, tensors = self._on_first(self._lock_and_read) or (0, {})
        if self._together:
            kinds = {name: tensor.dtype.name for name, tensor in tensors.items()}
            epochs_done, kinds = broadcast((epochs_done, kinds))
            for name, kind in kinds.items():
                blank = np.zeros(self._wanted[name].shape, kind)
                tensors[name] = broadcast_array(tensors.get(name, blank))
        # The initial state is let go, since it is as large as the one in training.
        initial, self._initial = self._initial, []
        if not epochs_done:
            return 0, initial
        return epochs_done, [put_like(old, tensors[str(i)]) for i, old in enumerate(initial)]

    def save(self, epochs_done: int, state: list[jax.Array]) -> None:
        with jax.set_mesh(None):
            tensors = {str(place): to_numpy(array) for place, array in enumerate(state)}
        for name, first in self._keys.items():
            if np.array_equal(tensors[name], first):  # The model may hold the caller's secret key.
                del tensors[name]
        content = {"epochs_done": epochs_done, "versions": versions()}
        content |= self._settings | self._traced
        if self._together or jax.process_index() == 0:
            self._on_first(lambda: write_tensors(self._path, tensors, _FORMAT, content))

    def _lock_and_read(self) -> tuple[int, dict[str, np.ndarray]]:
        try:
            if jax.process_index() == 0:
                self.enter_context(locked(self._path))
        except OSError:
            # A finished training writes nothing, so its folder may be read-only.
            if (found := self._read())[0] < self._epochs:
                raise
            return found
        return self._read()

    def _read(self) -> tuple[int, dict[str, np.ndarray]]:
        if not self._path.exists():
            return 0, {}
        tensors, header = read_tensors(self._path)
        stored = _FORMAT.parse(header, self._path)
        wanted = self._settings | (self._traced if stored["versions"] == versions() else {})
        if changes := differences(stored, wanted, wanted):
            raise ValueError(
                f"{self._path} cannot be resumed, because these differ: {changes}. "
                "Repeat the first call, or choose another path."
            )
        tensors = self._keys | tensors
        check_tensors(tensors, self._wanted, self._path)
        done, epochs = stored["epochs_done"], self._epochs
        if not 0 < done <= epochs:
            raise ValueError(f"{self._path} is damaged: `epochs_done` is {done}, of {epochs}.")
        return done, tensors

    def _on_first(self, action: Callable[[], Result]) -> Result | None:
        return on_first_process(action) if self._together else action()
