"""The results of certifying a data set, and the figures that papers quote from them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax.scipy.special import ndtr

from smoothjax._bounds.binomial import lower_score
from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.certify import certification
from smoothjax._certification.statistics import describe_shortfall
from smoothjax._certification.top_k import top_k_level
from smoothjax._display import counted, format_radius, preview_html, preview_text
from smoothjax._noise.base import Noise
from smoothjax._noise.gaussian import Gaussian
from smoothjax._runs.proofs import PATCH, proved, run_ceiling
from smoothjax._validation import Numbers, check_positive, warn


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
        candidate: The class that the selection samples chose, even if the run then abstained. Logs
            of release 0.1.0 do not keep it for abstentions, and give -1 there. This and the next
            three are None for a published log, which is one in the format of Cohen et al. (2019).
        count: The votes for that class.
        runner_up_count: The most votes of any other class.
        num_samples: The estimation samples used.
        norm: The norm of the radii.
        task: None for the usual certificate. With `top_k=3` it is `"top-3"`, and `prediction` is
            the label wherever that is certified to stay in the top 3. With `Bands` it is `"patch"`,
            and `radius` is the side of the largest certified patch.
        noise: The noise, if it is known.
        settings: Everything stored with the log. Empty for a published one.
    """

    name: str
    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    radius: np.ndarray
    time: np.ndarray
    candidate: np.ndarray | None = None
    count: np.ndarray | None = None
    runner_up_count: np.ndarray | None = None
    num_samples: np.ndarray | None = None
    norm: float = 2
    task: str | None = None
    noise: Noise | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The counts at the look that gave the radius. They are 0 where that is not known.
    _look_count: np.ndarray | None = None
    _look_runner_up_count: np.ndarray | None = None
    _look_samples: np.ndarray | None = None
    _votes: np.ndarray | None = None  # A dict from classes to votes. It is empty if not known.

    def __len__(self) -> int:
        return len(self.index)

    @property
    def correct(self) -> np.ndarray:
        """Whether each prediction is the label. An abstention never is."""
        return (self.prediction == self.label) & (self.prediction != ABSTAIN)

    def certified_accuracy(self, radii: Numbers) -> np.ndarray:
        """The share of inputs that are correct with a radius of at least `r`, for each `r`.

        It warns if a radius is more than the run's settings can certify, or is not one of the radii
        that `StopAtRadii` was given.
        """
        self._warn_of(radii)
        return self._hits(radii) / self._size

    def accuracy_interval(
        self, radii: Numbers, *, confidence: float = 0.95
    ) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of a Clopper-Pearson interval for `certified_accuracy`.

        It treats the inputs as a random sample from a larger population.
        """
        if not 0.8 <= confidence <= 1 - 1e-9:
            raise ValueError(f"`confidence` must be at least 0.8 and below 1, not {confidence}.")
        hits = self._hits(radii)
        counts = np.stack([hits, len(self) - hits]).astype(np.int32)
        lower, rest = np.asarray(ndtr(lower_score(counts, len(self), (1 - confidence) / 2)), float)
        return lower, 1 - rest

    def average_radius(self) -> float:
        """The mean certified radius, where wrong answers and abstentions count as 0.

        A model can raise it by giving up on hard inputs (Sun et al., 2025), so report the certified
        accuracy too.
        """
        self._warn_of(None)
        return float(self._earned.sum() / self._size)

    def abstention_rate(self) -> float:
        """The share of inputs without an answer."""
        return float(np.sum(self.prediction == ABSTAIN) / self._size)

    def top_probability(self) -> np.ndarray:
        """The share of the votes that each input's chosen class got.

        A published log has no votes. If it was read with `sigma=`, this returns instead the lower
        bound on the probability that each radius implies, and NaN for an abstention.
        """
        if self.task not in (None, PATCH):
            raise ValueError(
                f"{self.name!r} certifies the {self.task}, so a correct answer need not be the "
                "class with the most votes. Use a run without `top_k`."
            )
        if self.count is not None and self.num_samples is not None:
            return self.count / np.maximum(self.num_samples, 1)
        if not isinstance(self.noise, Gaussian):
            raise ValueError(
                f"The log of {self.name!r} holds no votes. To work out the probabilities from its "
                "radii, give its sigma with `read_run(path, sigma=...)` or `--sigma`."
            )
        bound = np.asarray(ndtr(self.radius / self.noise.checked_scale.min()), float)
        return np.where(self.prediction == ABSTAIN, np.nan, bound)

    def select(self, indices: Numbers) -> "Run":
        """The run on the inputs with these data set indices, to compare like with like.

        The rows keep the run's own order, and not that of `indices`. To pair the rows of two runs,
        match their `index`.
        """
        if len(missing := np.setdiff1d(indices, self.index)):
            raise ValueError(f"{self.name!r} lacks {len(missing)} of the indices: {missing[:5]}.")
        return take(self, np.isin(self.index, indices))

    def reanalyze(
        self,
        *,
        alpha: float | None = None,
        bound: Literal["one_vs_rest", "runner_up"] | None = None,
    ) -> "Run":
        """The run that another `alpha` or `bound` would have given. It needs no model.

        The run must not have stopped early, since both options decide where sampling stops.

        Guarantee:
            That of `certify`, if the options are chosen without looking at the results. If you
            keep the better of two analyses, the failure probability is up to the sum of their
            alphas.
        """
        if not self.settings or self.candidate is None:
            raise ValueError(
                f"{self.name!r} has no votes or no settings. Only a log of `certify_dataset`, with "
                "its .json file beside it, can be reanalyzed."
            )
        if self.settings["stop"] is not None:
            raise ValueError(
                f"{self.name!r} stopped early, and with another alpha or bound it would have "
                "stopped elsewhere. Only a run without `stop` can be reanalyzed."
            )
        if self.task == PATCH:
            raise ValueError(f"{self.name!r} is exact, and has no alpha or bound to change.")
        if self.noise is None:
            kind = self.settings["noise"]["kind"]
            raise ValueError(
                f"The noise of {self.name!r} could not be rebuilt. Import the noise family {kind}, "
                "as it was when the log was written, and read the log again."
            )
        alpha = self.settings["alpha"] if alpha is None else alpha
        bound, samples = bound or self.settings["bound"], self.settings["num_samples"]
        certification(self.noise, samples, 1, alpha, bound, None)  # It checks the options.
        settings = {**self.settings, "alpha": float(alpha), "bound": bound}
        check_top_k(self.noise, settings)
        settings["ceiling"] = run_ceiling(self.noise, settings)
        run = proved(dataclasses.replace(self, settings=settings), last_look(self))
        if len(lost := self.index[(run.radius > 0) & (run.prediction == ABSTAIN)]):
            raise ValueError(
                f"{len(lost)} inputs of {self.name!r} would no longer abstain, but a log of "
                "version 1 does not keep the class of an abstention. Certify them again, with "
                f"`indices={lost.tolist()!s:.200}`."
            )
        return run

    @property
    def _unit(self) -> str:
        """What the radii measure, in words."""
        if self.task == PATCH:
            return "patch size"
        return f"l{self.norm:g} radius" + (f" ({self.task})" if self.task else "")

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
        """Warns if the settings limit the accuracy at these radii, or for None the mean radius."""
        asked = np.ravel([np.nan] if radii is None else radii)
        targets = (self.settings.get("stop") or {}).get("radii")
        if targets is not None and not np.isclose(asked[:, None], targets).any(1).all():
            listed = ", ".join(f"{radius:g}" for radius in targets)
            warn(
                f"{self.name}: sampling stopped at the radii {listed}, so other radii and the "
                "average radius are understated.",
            )
        if radii is None or not asked.size or not self.settings:
            return
        if self.task and asked.max() > (most := self.settings["ceiling"]):
            warn(f"{self.name}: its settings certify at most {most:.4g}.")
        if self.noise and not self.task:
            samples, alpha = self.settings["num_samples"], self.settings["alpha"]
            runner_up = self.settings["bound"] == "runner_up"
            if reason := describe_shortfall(asked.max(), samples, self.noise, alpha, runner_up):
                warn(f"{self.name}: {reason}")

    def __repr__(self) -> str:
        return preview_text(*self._preview())

    def _repr_html_(self) -> str:
        return preview_html(*self._preview())

    def _preview(self) -> tuple[str, list[str], int, Callable[[int], list[Any]]]:
        title = (
            f"Run {self.name!r}: {counted(len(self), 'input')}, {self.correct.sum():,} correct, "
            f"{np.sum(self.prediction == ABSTAIN):,} abstained"
        )

        def row(i: int) -> list[Any]:
            answer = "abstain" if self.prediction[i] == ABSTAIN else self.prediction[i]
            return [self.index[i], self.label[i], answer, format_radius(self.radius[i])]

        return title, ["index", "label", "prediction", self._unit], len(self), row


def check_top_k(noise: Noise, settings: Mapping[str, Any]) -> None:
    """Refuses the options that a run with `top_k` has no proof for."""
    if settings.get("top_k") is None:
        return
    top_k_level(noise, settings["top_k"], settings["alpha"])
    if settings["stop"] is not None or settings["bound"] != "one_vs_rest":
        raise ValueError(
            "`top_k` has a bound of its own, and cannot stop early. Leave out `bound` and `stop`."
        )


def last_look(run: Run) -> np.ndarray:
    """The votes, the rival's votes and the samples of each row, as `[3, rows]`."""
    rival = np.zeros(len(run), int) if run.runner_up_count is None else run.runner_up_count
    return np.array([run.count, rival, run.num_samples])


def best_look(run: Run) -> np.ndarray:
    """Like `last_look`, but at the look that gave the radius, which may be an earlier one."""
    return np.array([run._look_count, run._look_runner_up_count, run._look_samples])


def restored(run: Run) -> Run:
    """Recomputes the radii from the counts, in case a spreadsheet has rounded them."""
    if run.noise is None:
        return run
    proven = proved(run, best_look(run)).radius
    known = (proven > 0) & (run.prediction != ABSTAIN)
    return dataclasses.replace(run, radius=np.where(known, proven, run.radius))


def take(run: Run, rows: np.ndarray) -> Run:
    """Some rows of a run, by a mask or by their positions."""
    return _with_columns(run, lambda name: getattr(run, name)[rows])


def at_indices(run: Run, indices: np.ndarray) -> Run:
    """The rows of these data set indices, in their order. The run must have them all."""
    order = np.argsort(run.index)
    return take(run, order[np.searchsorted(run.index, indices, sorter=order)])


def joined(runs: Sequence[Run]) -> Run:
    """The rows of several runs, with the name and the settings of the first."""
    return _with_columns(runs[0], lambda name: np.concatenate([getattr(r, name) for r in runs]))


def _with_columns(run: Run, column: Callable[[str], Any]) -> Run:
    names = [name for name, value in vars(run).items() if isinstance(value, np.ndarray)]
    return dataclasses.replace(run, **{name: column(name) for name in names})
