"""The units in which the radii of a log can be given.

A log keeps its radii in the units of the inputs. Sigmas and each column's allowance are fixed
multiples of those (`_certification/allowances.py`), so a `Ruler` turns each `Unit` into a factor.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from smoothjax._certification.allowances import (
    allowances_per_radius,
    column_titles,
    has_unequal_sigmas,
    sigmas_of,
    sigmas_per_radius,
)
from smoothjax._data.classes import some_names
from smoothjax._data.titles import places_of
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Settings
from smoothjax._validation import Numbers, check_positive


@dataclasses.dataclass(frozen=True)
class Allowance:
    """A `unit` for radii: how far one column of a table may move, in that column's own unit.

    Attributes:
        column: Its title. Columns without titles are called `"column 1"` and so on.
        at_once: By default, the column moves alone and all others stay as they are. With
            `at_once`, all the noisy columns move together, each by the same multiple of its sigma.

    Examples:
        >>> model = lambda x: jnp.stack([x[:, 0] - 50_000, 50_000 - x[:, 0]], -1)
        >>> x, noise = jnp.array([[60_000.0, 40.0], [53_000.0, 30.0]]), sj.Gaussian([5000, 2])
        >>> run = sj.certify_dataset(jax.random.key(0), model, x, [0, 0], noise, progress=False)
        >>> print(run.certified_accuracy([2000, 9000], unit=sj.Allowance("column 1")))
        [1.  0.5]
    """

    column: str
    _: dataclasses.KW_ONLY
    at_once: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"`column` must be the title of a column, not {self.column!r}.")


Unit = Literal["inputs", "sigmas"] | Allowance


class Conversion(NamedTuple):
    """From the radii of a log to another unit.

    Attributes:
        factor: What they are multiplied by.
        label: What they then measure, for an axis.
        mark: The same in fewer words, to follow the name of a run.
    """

    factor: float
    label: str
    mark: str

    def round_radii(self, radii: Sequence[float]) -> list[float]:
        """Converts radii to show figures at, to four digits. Take the figures at the results.

        An estimate's own radii were rounded to four digits in the units of the inputs. So one that
        comes within that of a round number, such as half a sigma, becomes that number again.
        """

        def rounded(radius: float) -> float:
            short = float(f"{radius:.2g}")
            return short if math.isclose(short, radius, rel_tol=5e-4) else float(f"{radius:.4g}")

        return [rounded(radius * self.factor) for radius in radii]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ruler:
    """What is known of a run's noise and inputs. Logs before release 0.4.0 have no `shape`."""

    name: str
    noise: Noise | None
    shape: Shape | None = None
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, noise: Noise | None, settings: Settings | None) -> Self:
        if settings is None or settings.shape is None:
            return cls(name=name, noise=noise)
        columns = tuple(settings.columns or ())
        return cls(name=name, noise=noise, shape=tuple(settings.shape), columns=columns)

    @property
    def prefers_sigmas(self) -> bool:
        """Whether the radius in the units of the inputs says little."""
        return has_unequal_sigmas(self.noise, self.shape)

    def factor(self, unit: Unit) -> float:
        return 1.0 if unit == "inputs" else self.conversion(unit).factor

    def from_unit(self, radii: Numbers, unit: Unit) -> np.ndarray:
        """A caller's radii, checked and in the units of the inputs."""
        check_positive("radii", radii, or_zero=True)
        return np.asarray(radii, float) / self.factor(unit)

    def conversion(self, unit: Unit) -> Conversion:
        """To any unit but that of the inputs."""
        if isinstance(unit, Allowance):
            return self._to_allowance(unit)
        if unit != "sigmas":
            raise ValueError(
                f'`unit` must be "inputs", "sigmas" or `sj.Allowance(column)`, not {unit!r}.'
            )
        noise = self.known_noise()
        mark = f"in {scale_word(noise)}s"
        return Conversion(sigmas_per_radius(noise), f"radius {mark}", mark)

    def known_noise(self) -> Noise:
        if self.noise is None:
            raise ValueError(
                f"The noise of {self.name!r} is not known. For a log without settings, give its "
                "sigma with `read_run(path, sigma=...)` or `--sigma`. For a noise family of your "
                "own, import it before you read the log."
            )
        return self.noise

    def titles(self, *, at_once: bool) -> list[str]:
        """Those of the table's columns. It raises unless their allowances are known."""
        sigmas = sigmas_of(self.known_noise())
        if self.shape is not None:
            return column_titles(self.columns, self.shape)
        # The sigmas might be those of an image's channels, each of which has many features.
        if at_once or sigmas.ndim != 1:
            raise ValueError(
                f"The log of {self.name!r} does not say how many columns an input has. Repeat the "
                "call that made it: that draws no new certificate, and adds the columns."
            )
        return column_titles((), sigmas.shape)

    def _to_allowance(self, unit: Allowance) -> Conversion:
        titles = self.titles(at_once=unit.at_once)
        places = places_of(unit.column, titles)
        if len(places) != 1:
            raise ValueError(
                f"{self.name!r} does not have the column {unit.column!r} exactly once. It has "
                f"{some_names(titles)}."
            )
        (place,) = places
        factors = allowances_per_radius(self.known_noise(), (len(titles),), at_once=unit.at_once)
        if factors[place] == 0:
            raise ValueError(f"{titles[place]!r} gets no noise, so it may not change at all.")
        how = "all columns at once" if unit.at_once else "one column at a time"
        mark = f"{titles[place]}, {how}"
        return Conversion(float(factors[place]), f"allowance of {mark}", mark)


def scale_word(noise: Noise) -> str:
    """What a family calls its scale, such as `sigma` or `half width`."""
    return noise.scale_field_name.replace("_", " ")
