"""Estimators with the methods of scikit-learn, among them those of XGBoost and LightGBM.

A classifier votes by its own `predict`. Its highest probability may be for another class, as in
`SVC` or with a tuned threshold, and the certificate must be for the model that is in use.
"""

import dataclasses
import inspect
from typing import Any, Self

import numpy as np

from smoothjax._data.intake import Intake
from smoothjax._functions.adapter import Adapter, as_votes
from smoothjax._functions.boosters import real_titles
from smoothjax._functions.learned import learned_digest
from smoothjax._program.foreign import is_estimator, is_instance_of

_SCORE_FOR_EACH_CLASS = ("predict_proba", "predict_log_proba")
_METHODS = ("predict", "decision_function", "score_samples", "transform", *_SCORE_FOR_EACH_CLASS)


def is_method_of_estimator(function: object) -> bool:
    """Whether it is like `estimator.predict_proba`."""
    if not inspect.ismethod(function):
        return False
    return is_estimator(function.__self__) and function.__name__ in _METHODS


@dataclasses.dataclass(frozen=True, eq=False)
class EstimatorAdapter(Adapter):
    """A method of a fitted estimator.

    Attributes:
        classes: Those of a classifier, in its own order and types. Others have none.
        columns: The titles of the DataFrame that it was fitted on, if it was.
    """

    function: Any
    classes: tuple[Any, ...]
    columns: tuple[str, ...]

    @classmethod
    def of(cls, method: Any) -> Self:
        estimator = method.__self__
        if is_instance_of(estimator, "sklearn.base", "BaseEstimator"):
            from sklearn.utils.validation import check_is_fitted

            check_is_fitted(estimator)
        classes = getattr(estimator, "classes_", ())
        if any(np.ndim(entry) for entry in classes):
            raise TypeError(
                f"This {type(estimator).__name__} has several targets, but a certificate is for "
                "one. Pass a function that picks it, as `lambda x: model.predict_proba(x)[0]` does."
            )
        columns = real_titles(getattr(estimator, "feature_names_in_", None))
        return cls(method, tuple(np.asarray(classes).tolist()), columns)

    @property
    def _votes(self) -> bool:
        return bool(self.classes) and self.function.__name__ == "predict"

    def outputs(self, *arguments: Any) -> Any:
        if len(arguments) > 1:
            raise TypeError(
                "An estimator takes no `context`. Make it a column of the inputs with a sigma of "
                "0, or pass `from_function` a function of the batch and the context."
            )
        # Most estimators are fitted in float64. A scaler in float32 would round otherwise, and
        # could move a value without noise across a tree's threshold.
        batch = arguments[0].astype(np.float64)
        answers = self.function(self._as_fitted(batch))
        return as_votes(answers, self.classes) if self._votes else answers

    def _as_fitted(self, batch: np.ndarray) -> Any:
        """A pipeline may choose its columns by name."""
        if not self.columns:
            return batch
        if batch.shape[1:] != (len(self.columns),):
            raise ValueError(
                f"The estimator was fitted on {len(self.columns)} columns, {self.columns!s:.200}, "
                f"but each input has shape {batch.shape[1:]}."
            )
        import pandas as pd

        return pd.DataFrame(batch, columns=list(self.columns), copy=False)

    def known_row_shape(self) -> tuple[int, ...] | None:
        has_scores = bool(self.classes) and self.function.__name__ in _SCORE_FOR_EACH_CLASS
        return (len(self.classes),) if self._votes or has_scores else None

    def intake(self) -> Intake:
        return Intake(classes=tuple(map(str, self.classes)) or None, columns=self.columns)

    def digest(self) -> bytes:
        return self.function.__name__.encode() + learned_digest(self.function.__self__)
