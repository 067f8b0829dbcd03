"""The file from which an interrupted `fit` resumes."""

import hashlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._noise.base import Noise
from smoothjax._storage import (
    Format,
    PathLike,
    check_tensors,
    check_unchanged,
    describe,
    digest,
    read_tensors,
    to_numpy,
    versions,
    write_tensors,
)

_FORMAT = Format("smoothjax training state", 1)


class StateFile:
    """The weights and the optimiser's state after some epochs, with all that decides them."""

    def __init__(
        self,
        path: PathLike,
        settings: dict[str, Any],
        noise: Noise,
        seed: jax.Array,
        inputs: np.ndarray,
        labels: np.ndarray,
        initial: list[jax.Array],
        step_text: str,
    ) -> None:
        self._path, self._initial = Path(path), initial
        self._settings = settings | {
            "noise": describe(noise),
            "key": digest([seed]),
            "inputs": digest(np.array_split(inputs, len(inputs) // 1024 + 1)),
            "labels": digest([labels.astype(np.int64)]),
        }
        # Another release may initialise and compile the same call differently.
        self._traced = {
            "first weights": digest(initial),
            "loss, attack or optimizer": hashlib.sha256(step_text.encode()).hexdigest()[:16],
        }

    def restore(self) -> tuple[int, list[jax.Array]]:
        """The epochs that are done, and the state after them."""
        if not self._path.exists():
            return 0, self._initial
        tensors, header = read_tensors(self._path)
        stored = _FORMAT.parse(header, self._path)
        wanted = self._settings | (self._traced if stored["versions"] == versions() else {})
        check_unchanged(stored, wanted, wanted, self._path)
        check_tensors(tensors, _named(self._initial), self._path)
        state = [_like(old, tensors[str(place)]) for place, old in enumerate(self._initial)]
        return stored["epochs_done"], state

    def save(self, epochs_done: int, state: list[jax.Array]) -> None:
        """Of several JAX processes, the first writes."""
        if jax.process_index() == 0:
            content = {"epochs_done": epochs_done, "versions": versions()}
            content |= self._settings | self._traced
            write_tensors(self._path, _named(state), _FORMAT, content)


def _named(state: list[jax.Array]) -> dict[str, np.ndarray]:
    return {str(place): to_numpy(array) for place, array in enumerate(state)}


def _like(old: jax.Array, stored: np.ndarray) -> jax.Array:
    if jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(stored), impl=jax.random.key_impl(old))
    return jnp.asarray(stored)
