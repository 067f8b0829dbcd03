"""The examples that `fit` trains on."""

from typing import NamedTuple, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from smoothjax._storage import digest, to_numpy
from smoothjax._training.placement import is_key, local
from smoothjax._validation import (
    Context,
    check_batch,
    check_context,
    check_labels,
    check_one_array,
)


class Examples(NamedTuple):
    """Inputs, each with its label and its context. They stay on the host."""

    inputs: np.ndarray
    labels: np.ndarray
    context: Context

    @classmethod
    def of(cls, inputs: ArrayLike, labels: ArrayLike, context: Context) -> Self:
        """Checks shapes and types. Sharded arrays are gathered here, once."""
        check_one_array(inputs)
        with jax.set_mesh(None):
            x, y = to_numpy(inputs), to_numpy(labels)
            check_batch(x)
            context = check_context(context, len(x))
            return cls(x, y, jax.tree.map(lambda a: (local if is_key(a) else to_numpy)(a), context))

    def check_values(self, num_classes: int) -> None:
        x = self.inputs
        check_labels(self.labels, len(x), num_classes)
        if x.size and not (np.isfinite(x.min()) and np.isfinite(x.max())):
            raise ValueError("`inputs` holds NaN or infinity. Fill in or drop those rows.")

    def take(self, rows: np.ndarray) -> Self:
        return jax.tree.map(lambda array: array[rows], self)

    def in_pieces(self) -> dict[str, list[np.ndarray]]:
        """Each argument in pieces, so that hashing it needs no second copy of the whole."""
        count = len(self.inputs) // 1024 + 1
        context = map(to_numpy, jax.tree.leaves(self.context))
        return {
            "inputs": np.array_split(self.inputs, count),
            "labels": [self.labels.astype(np.int64)],
            "context": [piece for array in context for piece in np.array_split(array, count)],
        }

    def fingerprints(self) -> dict[str, str | None]:
        return {name: digest(parts) if parts else None for name, parts in self.in_pieces().items()}
