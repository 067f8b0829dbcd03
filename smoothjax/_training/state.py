"""The file from which an interrupted `fit` resumes.

It holds the leaves of the training state, each named by its place in the list, and no structure.
The resuming call builds its own first state, and takes the stored leaves in place of those. The
header holds the settings and digests by which it knows that it is the same call.
"""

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
    if not path.exists():
        return None
    _, header = read_tensors(path)
    return _FORMAT.parse(header, path)["format_version"]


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
        self._path = Path(path).expanduser()
        self._epochs = epochs
        self._settings = dict(settings)
        self._initial = initial
        self._together = together
        self._began_with = versions()["smoothjax"]
        leaves = {str(place): leaf for place, leaf in enumerate(initial)}
        with jax.set_mesh(None):
            # Another release may initialise and compile the same call differently, so these are
            # compared only while the versions are the same.
            self._of_release = {
                "first weights": digest(initial),
                "loss, attack or optimizer": step_digest,
            }
            self._first_keys = {
                name: to_numpy(leaf) for name, leaf in leaves.items() if is_key(leaf)
            }
        # What each stored tensor must be like. A random key is stored as its words.
        self._wanted = {name: jax.typeof(leaf) for name, leaf in leaves.items()} | self._first_keys

    def restore(self) -> tuple[int, list[jax.Array]]:
        """The epochs that are done, and the state after them, placed like the initial one."""
        found = self._on_first(self._lock_and_read)
        epochs_done, tensors = (0, {}) if found is None else found
        if self._together:
            kinds = {name: tensor.dtype.name for name, tensor in tensors.items()}
            epochs_done, kinds = broadcast((epochs_done, kinds))
            for name, kind in kinds.items():
                blank = np.zeros(self._wanted[name].shape, kind)
                tensors[name] = broadcast_array(tensors.get(name, blank))
        # The initial state is let go, since it is as large as the one in training.
        initial = self._initial
        self._initial = []
        if not epochs_done:
            return 0, initial
        return epochs_done, [
            put_like(leaf, tensors[str(place)]) for place, leaf in enumerate(initial)
        ]

    def save(self, epochs_done: int, state: list[jax.Array]) -> None:
        with jax.set_mesh(None):
            tensors = {str(place): to_numpy(array) for place, array in enumerate(state)}
        # The model may hold the caller's secret key, so a key that has not changed is left out.
        for name, first in self._first_keys.items():
            if np.array_equal(tensors[name], first):
                del tensors[name]
        content = {"epochs_done": epochs_done, "versions": versions()}
        content["began_with"] = self._began_with  # `train` goes on with that release's choices.
        content |= self._settings | self._of_release
        if self._together or jax.process_index() == 0:
            self._on_first(lambda: write_tensors(self._path, tensors, _FORMAT, content))

    def _lock_and_read(self) -> tuple[int, dict[str, np.ndarray]]:
        try:
            if jax.process_index() == 0:
                self.enter_context(locked(self._path))
        except OSError:
            # A finished training writes nothing, so its folder may be read-only.
            epochs_done, tensors = self._read()
            if epochs_done < self._epochs:
                raise
            return epochs_done, tensors
        return self._read()

    def _read(self) -> tuple[int, dict[str, np.ndarray]]:
        if not self._path.exists():
            return 0, {}
        tensors, header = read_tensors(self._path)
        stored = _FORMAT.parse(header, self._path)
        self._began_with = stored.get("began_with") or stored["versions"].get("smoothjax", "")
        wanted = dict(self._settings)
        if stored["versions"] == versions():
            wanted |= self._of_release
        changes = differences(stored, wanted, wanted)
        if changes:
            raise ValueError(
                f"{self._path} cannot be resumed, because these differ: {changes}. "
                "Repeat the first call, or choose another path."
            )
        tensors = self._first_keys | tensors  # `save` has left out those that never changed.
        check_tensors(tensors, self._wanted, self._path)
        done = stored["epochs_done"]
        if not 0 < done <= self._epochs:
            raise ValueError(
                f"{self._path} is damaged: `epochs_done` is {done}, of {self._epochs}."
            )
        return done, tensors

    def _on_first(self, action: Callable[[], Result]) -> Result | None:
        return on_first_process(action) if self._together else action()
