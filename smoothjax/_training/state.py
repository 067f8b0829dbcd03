"""The file from which an interrupted `fit` resumes.

It holds the leaves of the training state, each named by its place in the list, and no structure.
The resuming call builds its own first state, and takes the stored leaves in place of those. The
header holds the settings and digests by which it knows that it is the same call. If the training
keeps its best epoch, that epoch's arrays are stored in the same way, and its figure in the header.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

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
from smoothjax._training.best import BestEpoch, Peak
from smoothjax._validation import is_key

_FORMAT = Format("smoothjax training state", 4, {"epochs_done": int, "versions": dict})
_BEST = "best."  # It starts the names of the best epoch's arrays.


def stored_version(path: PathLike | None) -> int | None:
    """The format version of a state file, if there is one."""
    return _header(path).get("format_version")


def stored_network(path: PathLike | None) -> str | None:
    """The name of the class of the model in training, if there is a file that says it."""
    return _header(path).get("network")


def began_before_0_4(path: PathLike | None) -> bool:
    """Whether an earlier release began this training. It then resumes with that one's choices."""
    header = _header(path)
    return bool(header) and _first_release(header).startswith(("0.1.", "0.2.", "0.3."))


def _header(path: PathLike | None) -> dict[str, Any]:
    if path is None or not Path(path).expanduser().exists():
        return {}
    path = Path(path).expanduser()
    _, header = read_tensors(path)
    return _FORMAT.parse(header, path)


def _first_release(content: Mapping[str, Any]) -> str:
    return content.get("began_with") or content["versions"].get("smoothjax", "")


class _Stored(NamedTuple):
    """What a file holds. Where there is none, no epoch is done."""

    epochs_done: int
    peak: Peak | None
    tensors: dict[str, np.ndarray]


class StateFile(contextlib.ExitStack):
    """The weights and the optimiser's state after some epochs, with all that decides them.

    Of several JAX processes, the first writes. If they train `together`, it alone reads too, and
    all of them must call each method. `restore` keeps out other writers until the `with` ends.

    Args:
        best: `save` stores what it holds then, and `restore` gives that back to it.
    """

    def __init__(
        self,
        path: PathLike,
        epochs: int,
        settings: Mapping[str, object],
        initial: list[jax.Array],
        step_digest: str,
        together: bool,
        best: BestEpoch | None,
    ) -> None:
        super().__init__()
        self._path = Path(path).expanduser()
        self._epochs = epochs
        self._settings = dict(settings)
        self._initial = initial
        self._together = together
        self._best = best
        self._began_with = versions()["smoothjax"]
        leaves = self._by_name(initial)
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
        stored = self._on_first(self._lock_and_read) or _Stored(0, None, {})
        if self._together:
            stored = self._from_first_process(stored)
        # The initial state is let go, since it is as large as the one in training.
        initial = self._initial
        self._initial = []
        if not stored.epochs_done:
            return 0, initial

        def in_place_of(leaves: list[jax.Array], prefix: str = "") -> list[jax.Array]:
            named = _numbered(leaves, prefix)
            return [put_like(leaf, stored.tensors[name]) for name, leaf in named.items()]

        if self._best is not None and stored.peak is not None:
            self._best.peak = stored.peak
            self._best.arrays = in_place_of(self._best.arrays, _BEST)
        return stored.epochs_done, in_place_of(initial)

    def save(self, epochs_done: int, state: list[jax.Array]) -> None:
        with jax.set_mesh(None):
            tensors = {name: to_numpy(leaf) for name, leaf in self._by_name(state).items()}
        # The model may hold the caller's secret key, so a key that has not changed is left out.
        for name, first in self._first_keys.items():
            if np.array_equal(tensors[name], first):
                del tensors[name]
        content = {"epochs_done": epochs_done, "versions": versions()}
        content["began_with"] = self._began_with  # `train` goes on with that release's choices.
        if self._best is not None:
            content["best_epoch"] = self._best.peak.epoch
            content["best_figure"] = self._best.peak.figure
        content |= self._settings | self._of_release
        if self._together or jax.process_index() == 0:
            self._on_first(lambda: write_tensors(self._path, tensors, _FORMAT, content))

    def _by_name(self, state: list[jax.Array]) -> dict[str, jax.Array]:
        """All the leaves that a file holds."""
        if self._best is None:
            return _numbered(state)
        return _numbered(state) | _numbered(self._best.arrays, _BEST)

    def _from_first_process(self, stored: _Stored) -> _Stored:
        kinds = {name: tensor.dtype.name for name, tensor in stored.tensors.items()}
        epochs_done, peak, kinds = broadcast((stored.epochs_done, stored.peak, kinds))
        tensors = {}
        for name, kind in kinds.items():
            blank = np.zeros(self._wanted[name].shape, kind)
            tensors[name] = broadcast_array(stored.tensors.get(name, blank))
        return _Stored(epochs_done, None if peak is None else Peak(*peak), tensors)

    def _lock_and_read(self) -> _Stored:
        try:
            if jax.process_index() == 0:
                self.enter_context(locked(self._path))
        except OSError:
            # A finished training writes nothing, so its folder may be read-only.
            stored = self._read()
            if not self._is_finished(stored):
                raise
            return stored
        return self._read()

    def _is_finished(self, stored: _Stored) -> bool:
        if stored.epochs_done == self._epochs:
            return True
        if self._best is None or stored.peak is None:
            return False
        return self._best.is_out_of_patience(stored.peak, stored.epochs_done)

    def _read(self) -> _Stored:
        if not self._path.exists():
            return _Stored(0, None, {})
        tensors, header = read_tensors(self._path)
        content = _FORMAT.parse(header, self._path)
        self._began_with = _first_release(content)
        wanted = dict(self._settings)
        wanted.pop("network", None)  # It is only a note for `train`, which older files lack.
        if content["versions"] == versions():
            wanted |= self._of_release
        changes = differences(content, wanted, wanted)
        if changes:
            raise ValueError(
                f"{self._path} cannot be resumed, because these differ: {changes}. "
                "Repeat the first call, or choose another path."
            )
        tensors = self._first_keys | tensors  # `save` has left out those that never changed.
        check_tensors(tensors, self._wanted, self._path)
        done = content["epochs_done"]
        if not 0 < done <= self._epochs:
            raise ValueError(
                f"{self._path} is damaged: `epochs_done` is {done}, of {self._epochs}."
            )
        peak = None if self._best is None else self._read_peak(content)
        return _Stored(done, peak, tensors)

    def _read_peak(self, content: Mapping[str, Any]) -> Peak:
        epoch = content.get("best_epoch")
        figure = content.get("best_figure")
        if not isinstance(epoch, int) or not 0 < epoch <= content["epochs_done"]:
            raise ValueError(f"{self._path} is damaged: `best_epoch` is {epoch!r:.40}.")
        if not isinstance(figure, float) or not math.isfinite(figure):
            raise ValueError(f"{self._path} is damaged: `best_figure` is {figure!r:.40}.")
        return Peak(epoch, figure)

    def _on_first(self, action: Callable[[], Result]) -> Result | None:
        return on_first_process(action) if self._together else action()


def _numbered(leaves: list[jax.Array], prefix: str = "") -> dict[str, jax.Array]:
    return {f"{prefix}{place}": leaf for place, leaf in enumerate(leaves)}
