"""The file from which an interrupted `fit` resumes."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import (
    Format,
    check_tensors,
    check_unchanged,
    read_tensors,
    versions,
    write_tensors,
)
from smoothjax._files.locks import locked
from smoothjax._training.placement import put_like
from smoothjax._validation import is_key

_FORMAT = Format("smoothjax training state", 2, {"epochs_done": int, "versions": dict})
# A reader of version 1 would pass over these, and resume another training than the one stored.
_SINCE_VERSION_2 = (
    *("target_radius", "average", "learning_rate", "frozen weights"),
    *("sample_weights", "steps_per_epoch", "num_inputs"),
)


class StateFile(contextlib.ExitStack):
    """The weights and the optimiser's state after some epochs, with all that decides them.

    Of several JAX processes, the first writes. If they train `together`, it alone reads too, and
    all of them must call each method. `restore` keeps out other writers until the `with` ends.
    """

    def __init__(
        self,
        path: PathLike,
        settings: Mapping[str, Any],
        initial: list[jax.Array],
        step_text: str,
        together: bool,
    ) -> None:
        super().__init__()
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
        epochs_done, tensors = self._on_first(self._lock_and_read) or (0, {})
        if self._together:
            kinds = {name: tensor.dtype.name for name, tensor in tensors.items()}
            epochs_done, kinds = broadcast([epochs_done, kinds])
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
        content = {"epochs_done": epochs_done, "versions": versions()}
        content |= self._settings | self._traced
        kind = _FORMAT
        if all(content.get(name) is None for name in _SINCE_VERSION_2):
            kind = kind._replace(version=1)
            content = {name: content[name] for name in content if name not in _SINCE_VERSION_2}
        if self._together or jax.process_index() == 0:
            self._on_first(lambda: write_tensors(self._path, tensors, kind, content))

    def _lock_and_read(self) -> tuple[int, dict[str, np.ndarray]]:
        try:
            if jax.process_index() == 0:
                self.enter_context(locked(self._path))
        except OSError:
            # A finished training writes nothing, so its folder may be read-only.
            if (found := self._read())[0] < self._settings["epochs"]:
                raise
            return found
        return self._read()

    def _read(self) -> tuple[int, dict[str, np.ndarray]]:
        if not self._path.exists():
            return 0, {}
        tensors, header = read_tensors(self._path)
        stored = _FORMAT.parse(header, self._path)
        wanted = self._settings | (self._traced if stored["versions"] == versions() else {})
        check_unchanged(stored, wanted, wanted, self._path)
        check_tensors(tensors, self._wanted, self._path)
        done, epochs = stored["epochs_done"], self._settings["epochs"]
        if not 0 < done <= epochs:
            raise ValueError(f"{self._path} is damaged: `epochs_done` is {done}, of {epochs}.")
        return done, tensors

    def _on_first(self, action: Callable[[], Result]) -> Result | None:
        return on_first_process(action) if self._together else action()
