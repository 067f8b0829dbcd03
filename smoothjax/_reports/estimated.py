"""An `Estimate` as tables and plots see it. Its contributions are weighted, not just 0 or 1."""

import dataclasses
from typing import Self

import numpy as np

from smoothjax._estimates.result import Estimate
from smoothjax._reports.results import NORMAL_95, Result, claim_of
from smoothjax._reports.sigmas import single_sigma
from smoothjax._runs.tasks import task_named


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EstimateResult(Result):
    """It measures the accuracies and the average radius, and nothing else."""

    estimate: Estimate

    @classmethod
    def of(cls, estimate: Estimate) -> Self:
        noise = estimate.noise
        ceiling = estimate._weigher.yardstick.ceiling
        return cls(
            estimate=estimate,
            name=estimate.name,
            index=estimate.index,
            label=estimate.label,
            time=estimate._trails.time,
            settings=estimate._settings,
            sigma=single_sigma(np.asarray(noise.scale_as_given)),
            norm=noise.norm,
            unit=task_named(None).unit.format(norm=noise.norm),
            task=None,
            claim=claim_of(None, noise),
            exact=False,
            ceiling=ceiling,
            largest_radius=ceiling,  # No input has a radius, but any may reach the ceiling.
            stopped_at=None,
            has_votes=True,
            ruler=estimate._ruler,
        )

    @property
    def is_estimate(self) -> bool:
        return True

    @property
    def best_radii(self) -> list[float]:
        return self.estimate.settings["radii"]

    def abstained(self) -> np.ndarray:
        return np.full(len(self), np.nan)  # An input with a wrong class stops before that is known.

    def earned_radius(self) -> np.ndarray:
        return self.estimate._weigher.radius(self.ceiling).contributions[:, 0]

    def certified(self, radii: np.ndarray) -> np.ndarray:
        return self.estimate._accuracies(radii).figures.contributions

    def confident(self, levels: np.ndarray) -> np.ndarray:
        return np.full((len(self), len(levels)), np.nan)

    def unseen_variances(self, radii: np.ndarray) -> np.ndarray:
        of_radius = self.estimate._weigher.radius(self.ceiling).unseen_variance
        of_accuracies = self.estimate._accuracies(radii).figures.unseen_variance
        return np.concatenate([of_radius, of_accuracies])

    def measures_radii(self, radii: np.ndarray) -> np.ndarray:
        return super().measures_radii(radii) & self.estimate._accuracies(radii).is_measured

    def measures_levels(self, levels: np.ndarray) -> np.ndarray:
        return np.zeros(len(levels), bool)

    def shortfall(self, radii: np.ndarray) -> str | None:
        return self.estimate._shortfall(radii)

    def accuracy_interval(self, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        figures = self.estimate._accuracies(radii).figures
        margins = NORMAL_95 * figures.errors
        return np.clip(figures.values - margins, 0, 1), np.clip(figures.values + margins, 0, 1)

    def procedure(self) -> dict[str, object]:
        return {"noise": self.estimate._settings.noise, "task": None}

    def weighed_on(self, indices: np.ndarray) -> Self:
        if len(indices) == len(self):
            return self
        return self.of(self.estimate.select(indices)).capped(self.ceiling)

    def without_votes(self) -> Self:
        return self
