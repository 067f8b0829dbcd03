"""The results of certifying a data set, and the figures that papers quote from them."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.scipy.special import ndtr

from smoothjax._bounds.binomial import lower_score
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.statistics import describe_shortfall
from smoothjax._display import format_radius, preview_html, preview_text
from smoothjax._noise.base import Noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._validation import Numbers, check_positive


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Run:
    """A certified data set: NumPy arrays with an entry for each input, and how they came about.

    Attributes:
        name: What tables and plots call it.
        index: Each input's position in the data set.
        label: The true class.
        prediction: The class of the smoothed classifier, or `ABSTAIN`.
        radius: The certified radius of the prediction, right or wrong.
        time: The seconds spent.
        count: The votes for the chosen class. None for a published log, as are the next two.
        runner_up_count: The most votes of any other class.
        num_samples: The estimation samples used.
        norm: The norm of the radii.
        noise: The noise, if it is known.
        settings: Everything stored with the log. Empty for a published one.
    """

    name: str
    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    radius: np.ndarray
    time: np.ndarray
    count: np.ndarray | None = None
    runner_up_count: np.ndarray | None = None
    num_samples: np.ndarray | None = None
    norm: float = 2
    noise: Noise | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def correct(self) -> np.ndarray:
        """Whether each prediction is the label. An abstention never is."""
        return (self.prediction == self.label) & (self.prediction != ABSTAIN)

    def certified_accuracy(self, radii: Numbers) -> np.ndarray:
        """The share of inputs that are correct with a radius of at least `r`, for each `r`.

        It warns of a radius that the run could not have certified, or did not try to.
        """
        self._warn_of(radii)
        return self._hits(radii) / self._size

    def accuracy_interval(
        self, radii: Numbers, *, confidence: float = 0.95
    ) -> tuple[np.ndarray, np.ndarray]:
        """Clopper-Pearson bounds on the certified accuracy of all inputs like these."""
        if not 0.8 <= confidence <= 1 - 1e-9:
            raise ValueError(f"`confidence` must be at least 0.8 and below 1, not {confidence}.")
        hits = self._hits(radii)
        counts = np.stack([hits, len(self) - hits]).astype(np.int32)
        lower, rest = np.asarray(ndtr(lower_score(counts, len(self), (1 - confidence) / 2)), float)
        return lower, 1 - rest

    def average_radius(self) -> float:
        """The mean certified radius, where wrong answers and abstentions count as 0.

        It rewards giving up on hard inputs (Sun et al., 2025), so quote the curve beside it.
        """
        self._warn_of(None)
        return float(self._earned.sum() / self._size)

    def abstention_rate(self) -> float:
        """The share of inputs without an answer."""
        return float(np.sum(self.prediction == ABSTAIN) / self._size)

    def top_probability(self) -> np.ndarray:
        """The share of the votes that each input's chosen class got.

        A published log has no votes. It gives the lower bound behind each radius instead, and NaN
        for an abstention, if it was read with `sigma=`.
        """
        if self.count is not None and self.num_samples is not None:
            return self.count / np.maximum(self.num_samples, 1)
        if not isinstance(self.noise, Gaussian):
            raise ValueError(
                f"The log of {self.name!r} holds no votes. Read it with its sigma, and they are "
                "worked out from the radii: `read_run(path, sigma=...)`, or `--sigma`."
            )
        bound = np.asarray(ndtr(self.radius / self.noise.checked_scale.min()), float)
        return np.where(self.prediction == ABSTAIN, np.nan, bound)

    def select(self, indices: Numbers) -> "Run":
        """The run on the inputs with these data set indices, to compare like with like."""
        if len(missing := np.setdiff1d(indices, self.index)):
            raise ValueError(f"{self.name!r} lacks {len(missing)} of the indices: {missing[:5]}.")
        kept = np.isin(self.index, indices)
        columns: dict[str, Any] = {
            name: value[kept] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return dataclasses.replace(self, **columns)

    @property
    def _size(self) -> float:
        """NaN for an empty run, whose shares and means are undefined."""
        return len(self) or np.nan

    @property
    def _earned(self) -> np.ndarray:
        return np.where(self.correct, self.radius, 0)

    def _hits(self, radii: Numbers) -> np.ndarray:
        check_positive("radii", radii, or_zero=True)
        ordered = np.sort(self.radius[self.correct])
        return len(ordered) - np.searchsorted(ordered, np.asarray(radii, float))

    def _warn_of(self, radii: Numbers | None) -> None:
        """Warns where the settings hold down a figure: these radii, or the average for None."""
        asked = np.ravel([np.nan] if radii is None else radii)
        targets = (self.settings.get("stop") or {}).get("radii")
        if targets is not None and not np.isclose(asked[:, None], [0, *targets]).any(1).all():
            listed = ", ".join(f"{radius:g}" for radius in targets)
            warnings.warn(
                f"{self.name}: sampling stopped at the radii {listed}, so other radii and the "
                "average radius are understated.",
                stacklevel=3,
            )
        if radii is not None and asked.size and self.settings and self.noise is not None:
            samples, alpha = self.settings["num_samples"], self.settings["alpha"]
            runner_up = self.settings["bound"] == "runner_up"
            if reason := describe_shortfall(asked.max(), samples, self.noise, alpha, runner_up):
                warnings.warn(f"{self.name}: {reason}", stacklevel=3)

    def __repr__(self) -> str:
        return preview_text(*self._preview())

    def _repr_html_(self) -> str:
        return preview_html(*self._preview())

    def _preview(self) -> tuple[str, list[str], int, Callable[[int], list[Any]]]:
        title = (
            f"Run {self.name!r}: {len(self):,} inputs, {self.correct.sum():,} correct, "
            f"{np.sum(self.prediction == ABSTAIN):,} abstained"
        )

        def row(i: int) -> list[Any]:
            answer = "abstain" if self.prediction[i] == ABSTAIN else self.prediction[i]
            return [self.index[i], self.label[i], answer, format_radius(self.radius[i])]

        return title, ["index", "label", "prediction", f"l{self.norm:g} radius"], len(self), row
