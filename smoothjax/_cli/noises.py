"""From the options of the noise to a `Noise`, which may build on that of a checkpoint."""

import dataclasses
import itertools
import textwrap
from typing import Any

import numpy as np

from smoothjax._cli.naming import import_object
from smoothjax._cli.options import take
from smoothjax._cli.telling import flag_of, say
from smoothjax._data.intake import Intake
from smoothjax._noise.ablation import Ablation
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, families
from smoothjax._noise.gaussian import Gaussian

# The options that set a field of some noise families, each with what chooses such a family.
_NOISE_FIELDS = {
    "levels": "--noise quantized-gaussian",
    "fill": "--keep or --band",
    "channel_axis": "--keep",
}


def take_noise_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes the options that `make_noise` reads from a command's."""
    return take(options, ["sigma", "sigma_share", "family", "keep", "band", *_NOISE_FIELDS])


def make_noise(given: dict[str, Any], stored: Noise | None = None) -> Noise:
    """The noise that the options ask for. What they leave out comes from `stored`.

    For a table, `for_table` must follow, since only that knows the columns.
    """
    kind, scale = _kind_and_scale(given, stored)
    if scale is None:
        # A share of kept features, or the width of a band, is no scale for another family.
        if stored is None or (stored.norm == 0 and kind is not type(stored)):
            raise ValueError(
                "--sigma is needed, unless a checkpoint supplies it. For a table, --sigma-share "
                "does too. To certify weights from `smoothjax train --model`, pass them as "
                "--checkpoint."
            )
        scale = stored.scale_as_given

    _, *other_fields = [field.name for field in dataclasses.fields(kind) if field.init]
    values = {name: getattr(stored, name) for name in other_fields if hasattr(stored, name)}
    for name in given.keys() & _NOISE_FIELDS.keys():
        if name not in other_fields:
            raise ValueError(f"{flag_of(name)} needs {_NOISE_FIELDS[name]}.")
        values[name] = given[name]
    return kind(scale, **values)


def for_table(noise: Noise, given: dict[str, Any], table: Intake) -> Noise:
    """The noise with --sigma-share of each column's spread, and with none on categorical columns.

    --sigma may give one number, one for each column, or one for each numeric column.
    """
    share = given.get("sigma_share")
    if share is not None and not table.spread:
        raise ValueError("--sigma-share needs a table as --data, such as a .csv file. Use --sigma.")
    if share is None and (not table.categories or noise.norm == 0):
        return noise
    is_numeric = ~table.is_categorical
    if not is_numeric.any() or (share is not None and not any(table.spread)):
        raise ValueError(
            "The table has no numeric column that varies, and so none to add noise to. To certify "
            "that some categories may change, hide columns at random, as with --keep 0.5."
        )
    if not noise.scale_per_feature:
        raise ValueError(
            f"{type(noise).__name__} has one scale for all columns. For --sigma-share or for "
            "categorical columns, use --noise gaussian, laplace or uniform."
        )

    scale = np.zeros(len(table.columns))
    if share is not None:
        scale = share * np.array(table.spread)
    elif np.size(noise.scale_as_given) in (1, is_numeric.sum()):
        scale[is_numeric] = noise.scale_as_given
    else:
        _check_sigma_for_each(np.ravel(noise.scale_as_given), table)
        return noise
    family: Any = noise  # Every family is a dataclass, though their base class is not.
    return dataclasses.replace(family, **{noise.scale_field_name: scale})


def _check_sigma_for_each(sigmas: np.ndarray, table: Intake) -> None:
    if len(sigmas) != len(table.columns) or sigmas[table.is_categorical].any():
        numeric = list(itertools.compress(table.columns, ~table.is_categorical))
        raise ValueError(
            f"Categorical columns get no noise. Give --sigma one number, or one for each of the "
            f"{len(numeric)} numeric columns, {numeric!s:.300}, or use --sigma-share."
        )


def explain_sigmas(noise: Noise, table: Intake) -> None:
    """Names the sigma of each column, if they have their own."""
    if not table.columns or np.shape(noise.scale_as_given) != (len(table.columns),):
        return
    sigmas = dict(zip(table.columns, noise.scale_as_given, strict=True))
    noisy = ", ".join(f"{title!r} {sigma:g}" for title, sigma in sigmas.items() if sigma)
    clean = ", ".join(repr(title) for title, sigma in sigmas.items() if not sigma)
    say(f"The {noise.scale_field_name} of each column: {_cut(noisy)}.")
    if clean:
        say(f"These get no noise, so no certificate lets them change: {_cut(clean)}.")


def _cut(text: str) -> str:
    return textwrap.shorten(text, 500, placeholder=" and more")


def _kind_and_scale(given: dict[str, Any], stored: Noise | None) -> tuple[Any, Any]:
    """The family, and its first argument if an option gives that."""
    if "family" in given:
        kind = _family(given["family"])
    else:
        kind = Gaussian if stored is None else type(stored)
    if "sigma" in given and "sigma_share" in given:
        raise ValueError("Pass --sigma or --sigma-share, not both.")
    scale = np.squeeze(given["sigma"]) if "sigma" in given else given.get("sigma_share")

    # These two families have an option of their own in place of --sigma.
    for name, family in {"keep": Ablation, "band": Bands}.items():
        if name in given:
            if scale is not None or ("family" in given and kind is not family):
                raise ValueError(f"--{name} chooses the noise. Pass no --sigma or other noise too.")
            kind = family
            scale = given[name]
        elif kind is family and (scale is not None or type(stored) is not family):
            raise ValueError(f"{family.__name__} takes --{name}. For another noise, name --noise.")
    return kind, scale


def _family(name: str) -> type:
    if ":" in name:
        found = import_object("--noise", name)
    else:
        known = {title.lower(): family for title, family in families().items()}
        found = known.get(name.replace("-", "").lower())
    if not (isinstance(found, type) and issubclass(found, Noise)):
        raise ValueError(
            f"--noise {name} is no noise family. Use gaussian, laplace, uniform, "
            "quantized-gaussian, or module:Class for your own."
        )
    return found
