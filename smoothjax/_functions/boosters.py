"""The `Booster` of XGBoost and that of LightGBM, whose objective says what their outputs mean.

A binary objective gives one number for each row, from which the scores of two classes are made.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from smoothjax._data.intake import Intake
from smoothjax._functions.adapter import Adapter, refuse_context
from smoothjax._program.foreign import is_instance_of
from smoothjax._validation import Context

# The binary objectives of both libraries, and the output above which they mean class 1.
_THRESHOLDS = {"binary:logistic": 0.5, "binary:hinge": 0.5, "binary:logitraw": 0.0, "binary": 0.5}


@dataclasses.dataclass(frozen=True, eq=False)
class BoosterAdapter(Adapter):
    """A booster's method for a NumPy array.

    Attributes:
        objective: Its name, as the library has it.
        columns: The titles of the table that it was trained on, if they are known.
    """

    function: Any
    objective: str
    columns: tuple[str, ...]

    def outputs(self, batch: np.ndarray, context: Context) -> Any:
        refuse_context(context)
        rows = self.framed(batch)
        if self.objective == "multi:softmax":  # It answers with the class of its highest margin.
            return self.function(rows, predict_type="margin")
        scores = self.function(rows)
        if self.objective not in _THRESHOLDS:
            return scores
        if scores.ndim != 1:
            raise ValueError(
                f"The booster has {scores.shape[1]} targets, but a certificate is for one. Pass "
                "`from_function` a function that picks it, and returns a score for each class."
            )
        mirrored = 2 * _THRESHOLDS[self.objective] - scores  # For a probability, that is 1 - p.
        return np.stack([mirrored, scores], axis=1)

    def known_row_shape(self) -> tuple[int, ...] | None:
        return (2,) if self.objective in _THRESHOLDS else None

    def intake(self) -> Intake:
        return Intake(columns=self.columns)

    def digest(self) -> bytes:
        return hashlib.sha256(stored_trees(self.function.__self__) or b"").digest()


def booster_adapter(value: Any) -> BoosterAdapter | None:
    """None for whatever is no booster."""
    if is_instance_of(value, "xgboost", "Booster"):
        objective = json.loads(value.save_config())["learner"]["objective"]["name"]
        return BoosterAdapter(value.inplace_predict, objective, real_titles(value.feature_names))
    if is_instance_of(value, "lightgbm", "Booster"):
        # Its `params` may use any of several aliases. A custom objective has no such line.
        line = re.search(r"^objective=(\S+)", value.model_to_string(num_iteration=1), re.MULTILINE)
        objective = line[1] if line else "custom"
        return BoosterAdapter(value.predict, objective, real_titles(value.feature_name()))
    return None


def has_codes_of_its_own(value: Any) -> bool:
    """Whether it is a booster that was trained on a DataFrame with categories.

    Given an array, it would take the numbers for its own codes, and raise nothing.
    """
    if is_instance_of(value, "xgboost", "Booster"):
        return bool(value.feature_names) and "c" in (value.feature_types or ())
    return is_instance_of(value, "lightgbm", "Booster") and bool(value.pandas_categorical)


def stored_trees(value: Any) -> bytes | None:
    """A booster's trees, without settings such as its threads. None for any other value."""
    if is_instance_of(value, "xgboost", "Booster"):
        return bytes(value.save_raw())
    if is_instance_of(value, "lightgbm", "Booster"):
        trees, _, _ = value.model_to_string().partition("end of trees")
        return trees.encode()
    return None


def real_titles(names: Iterable[object] | None) -> tuple[str, ...]:
    """The titles of the columns, unless they are those that LightGBM makes up for an array."""
    titles = () if names is None else tuple(map(str, names))
    made_up = tuple(f"Column_{number}" for number in range(len(titles)))
    return () if titles == made_up else titles
