"""A `Result` with its radii in another unit. It asks the original for every figure."""

import dataclasses
from typing import Any, Self

import numpy as np

from smoothjax._reports.results import Result
from smoothjax._runs.units import Conversion, Unit


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ConvertedResult(Result):
    """Every radius that it takes or gives is `conversion.factor` times that of the `original`."""

    original: Result
    conversion: Conversion

    @classmethod
    def of(cls, original: Result, unit: Unit) -> Self:
        conversion = original.ruler.conversion(unit)
        factor = conversion.factor
        stopped_at = original.stopped_at
        shared = {field.name: getattr(original, field.name) for field in dataclasses.fields(Result)}
        own: dict[str, Any] = {
            "unit": f"{conversion.label} ({original.task})" if original.task else conversion.label,
            "ceiling": original.ceiling * factor,
            "largest_radius": original.largest_radius * factor,
            "stopped_at": None if stopped_at is None else _tidy(stopped_at, factor),
        }
        return cls(original=original, conversion=conversion, **shared | own)

    @property
    def is_estimate(self) -> bool:
        return self.original.is_estimate

    @property
    def unit_mark(self) -> str:
        return f" ({self.conversion.mark})"

    @property
    def best_radii(self) -> list[float]:
        return self.conversion.round_radii(self.original.best_radii)

    def abstained(self) -> np.ndarray:
        return self.original.abstained()

    def earned_radius(self) -> np.ndarray:
        return self.original.earned_radius() * self.conversion.factor

    def certified(self, radii: np.ndarray) -> np.ndarray:
        return self.original.certified(self._back(radii))

    def confident(self, levels: np.ndarray) -> np.ndarray:
        return self.original.confident(levels)

    def unseen_variances(self, radii: np.ndarray) -> np.ndarray:
        of_radius, *of_accuracies = self.original.unseen_variances(self._back(radii))
        return np.array([of_radius * self.conversion.factor**2, *of_accuracies])

    def measures_radii(self, radii: np.ndarray) -> np.ndarray:
        # A radius at the ceiling may come back one bit above the original's.
        back = np.minimum(self._back(radii), self.original.ceiling)
        measured = self.original.measures_radii(back) & (radii <= self.ceiling)
        if self.stopped_at is None:
            return measured
        return measured | super().measures_radii(radii)

    def measures_levels(self, levels: np.ndarray) -> np.ndarray:
        return self.original.measures_levels(levels)

    def shortfall(self, radii: np.ndarray) -> str | None:
        reason = self.original.shortfall(self._back(radii))
        if reason is None:
            return None
        return (
            f"{reason} These radii are in the units of the inputs: multiply them by "
            f"{self.conversion.factor:.6g} for the {self.conversion.label}."
        )

    def accuracy_interval(self, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.original.accuracy_interval(self._back(radii))

    def procedure(self) -> dict[str, object]:
        return self.original.procedure()

    def without_votes(self) -> Self:
        original = self.original.without_votes()
        return dataclasses.replace(self, original=original, has_votes=original.has_votes)

    def weighed_on(self, indices: np.ndarray) -> Self:
        original = self.original.weighed_on(indices)
        return dataclasses.replace(
            self, original=original, index=original.index, label=original.label, time=original.time
        )

    def capped(self, ceiling: float) -> Self:
        original = self.original.capped(ceiling / self.conversion.factor)
        return dataclasses.replace(super().capped(ceiling), original=original)

    def _back(self, radii: np.ndarray) -> np.ndarray:
        return radii / self.conversion.factor


def _tidy(radii: list[float], factor: float) -> list[float]:
    """Converts radii to show figures at. Those figures are then taken at the rounded ones."""
    return [float(f"{radius * factor:.6g}") for radius in radii]
