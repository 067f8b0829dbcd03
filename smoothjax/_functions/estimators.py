"""Estimators with the methods of scikit-learn, among them those of XGBoost and LightGBM.

A classifier votes by its own `predict`. Its highest probability may be for another class, as in
`SVC` or with a tuned threshold, and the certificate must be for the model that is in use.
"""

import dataclasses
import inspect
from typing import Any, Self

import numpy as np

from smoothjax._data.intake import Intake
from smoothjax._functions.adapter import Adapter, as_votes, refuse_context
from smoothjax._functions.boosters import real_titles
from smoothjax._functions.framing import Framing
from smoothjax._functions.learned import learned_digest
from smoothjax._program.foreign import is_estimator, is_instance_of
from smoothjax._validation import Context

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
        framing = Framing(columns) if columns else None  # A pipeline may choose columns by name.
        return cls(method, tuple(np.asarray(classes).tolist()), columns, framing=framing)

    @property
    def _votes(self) -> bool:
        return bool(self.classes) and self.function.__name__ == "predict"

    def outputs(self, batch: np.ndarray, context: Context) -> Any:
        refuse_context(context)
        if not self._votes:  # A vote is looked up by its class, but a score only has its place.
            self._check_same_classes()
        # Most estimators are fitted in float64. A scaler in float32 would round otherwise, and
        # could move a value without noise across a tree's threshold. This is also the copy.
        answers = self.function(self.framed(batch.astype(np.float64)))
        return as_votes(answers, self.classes) if self._votes else answers

    def _check_same_classes(self) -> None:
        now = np.asarray(getattr(self.function.__self__, "classes_", ())).tolist()
        if tuple(now) != self.classes:
            raise ValueError(
                f"The estimator was fitted again, and now has the classes {now!s:.200} in place of "
                f"{list(self.classes)!s:.200}. Pass it to `from_function` again."
            )

    def known_row_shape(self) -> tuple[int, ...] | None:
        has_scores = bool(self.classes) and self.function.__name__ in _SCORE_FOR_EACH_CLASS
        return (len(self.classes),) if self._votes or has_scores else None

    def intake(self) -> Intake:
        return Intake(classes=tuple(map(str, self.classes)) or None, columns=self.columns)

    def digest(self) -> bytes:
        return self.function.__name__.encode() + learned_digest(self.function.__self__)
