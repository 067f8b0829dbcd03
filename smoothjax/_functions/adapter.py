"""What `from_function` needs to know of a model, whichever library it is from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from smoothjax._data.classes import some_names
from smoothjax._data.intake import Intake
from smoothjax._functions.framing import Framing
from smoothjax._validation import Context


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A plain function. Each subclass adds what its library can tell.

    It is frozen, so that two adapters of one model are seen to be alike and share compiled code.

    Attributes:
        framing: If it is given, the function takes DataFrames.
    """

    function: Callable[..., Any]
    framing: Framing | None = dataclasses.field(default=None, kw_only=True)

    def outputs(self, batch: np.ndarray, context: Context) -> Any:
        """The arguments are XLA's own memory, so code that may change or keep them gets copies."""
        batch, context = jax.tree.map(np.copy, (batch, context))
        rows = self.framed(batch)
        return self.function(rows) if context is None else self.function(rows, context)

    def framed(self, batch: np.ndarray) -> Any:
        return batch if self.framing is None else self.framing.frame(batch)

    def known_row_shape(self) -> tuple[int, ...] | None:
        """That of one row's output, if it is known without a call."""
        return None

    def intake(self) -> Intake:
        """The classes and columns that it knows by name."""
        return Intake()

    def digest(self) -> bytes:
        """Of its weights, and the same in every process. A plain function has none to show."""
        return b""

    def rounds_its_inputs(self) -> bool:
        """Whether it is known to take floats in 32 bits or fewer."""
        return False


def refuse_context(context: Context) -> None:
    """For the models of libraries, which take just the batch."""
    if context is not None:
        raise TypeError(
            "An estimator, a booster or an ONNX file takes no `context`. Make it a column of the "
            "inputs with a sigma of 0, or pass `from_function` a function of the batch and the "
            "context."
        )


def as_votes(answers: Any, classes: tuple[Any, ...]) -> np.ndarray:
    """For each row, 1 for the class that it was given and 0 for the others."""
    answers = np.asarray(answers)
    if answers.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"The classifier gives each row labels of shape {answers.shape[1:]}, but a certificate "
            "is for one class. Pass `from_function` a function that returns the scores of one task."
        )
    import pandas as pd  # It looks up text much faster than NumPy does.

    places = pd.Index(classes).get_indexer(answers.ravel())
    if (places < 0).any():
        raise ValueError(
            f"The classifier answers {answers.ravel()[places < 0][0]!r}, but its classes were "
            f"{some_names(list(map(str, classes)))} when it was passed to `from_function`."
        )
    votes = np.zeros((len(places), len(classes)), np.float32)
    votes[np.arange(len(places)), places] = 1
    return votes
