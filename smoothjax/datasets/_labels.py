"""Labels from the names of subfolders, or from the cells of a column.

A name gets its label from the caller's `classes`, else from the model's, else from its place among
the names sorted as text. That last reading is refused wherever it may well not be the model's.
"""

import collections
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from smoothjax._data.classes import (
    DAMAGE,
    SORTED,
    WORDNET_ID,
    Classes,
    ClassesLike,
    as_numbers,
    check_classes,
    class_pairs,
    find_labels,
    misplaced_number,
    plain_name,
    some_names,
    whole_number,
    wordnet_id,
)
from smoothjax._files.headers import MISSING
from smoothjax._files.separators import is_fraction

LABEL_OPTION = "`label_column=` or `--label-column`"
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}


class Labelling(NamedTuple):
    """Labels, with the `classes` and `guessed` of an `Intake`."""

    labels: np.ndarray
    classes: Classes | None
    guessed: bool = False


def label_subfolders(
    folder: Path,
    files: Mapping[str, Sequence[Path]],
    classes: ClassesLike | None,
    stored: Classes | None,
) -> Labelling:
    """Labels the files of each subfolder, by the caller's `classes` or else the model's."""
    names = tuple(files)
    by_text = _is_sorted(classes) or (classes is None and _is_imagenet(names, stored))
    if by_text or (classes is None and not set(names) <= set(stored or ())):
        _check_not_splits(folder, files)

    known = names if by_text else _given_or_stored(classes, stored)
    guessed = known is None
    if known is None:
        _check_sorting(folder, files)
        known = names
    name_of_each = [name for name, group in files.items() for _ in group]
    return Labelling(find_labels(name_of_each, known, folder), known, guessed)


def label_cells(
    cells: Mapping[str, str], classes: ClassesLike | None, stored: Classes | None, source: object
) -> Labelling:
    """Labels the cells of a column, which are keyed by their places, such as `line 7`.

    Numbers are the labels themselves, unless the classes are named by numbers too.
    """
    by_text = _is_sorted(classes)
    known = None if by_text else _given_or_stored(classes, stored)
    spelled = {cell: plain_cell(cell) for cell in set(cells.values())}
    cells = {place: spelled[cell] for place, cell in cells.items()}
    name_of_each = list(cells.values())
    numbers = {name: whole_number(name) for name in dict.fromkeys(name_of_each)}
    _check_cells(cells, numbers, known, source)

    are_indices = all(number is not None and number >= 0 for number in numbers.values())
    named_by_numbers = any(whole_number(name) is not None for name in known or ())
    if are_indices and not by_text and not named_by_numbers:
        return Labelling(np.array([numbers[name] for name in name_of_each], np.int64), known)

    names = tuple(sorted(numbers))
    guessed = known is None and not by_text
    if guessed:
        _check_spellings(names, source)
    if known is None or (classes is None and _is_imagenet(names, known)):
        known = names
    return Labelling(find_labels(name_of_each, known, source), known, guessed)


def is_summary(name: str) -> bool:
    """Whether a row of totals or means would be called so."""
    return plain_name(name).strip(":") in _SUMMARIES


def _given_or_stored(classes: ClassesLike | None, stored: Classes | None) -> Classes | None:
    return stored if classes is None else check_classes(classes)


def plain_cell(cell: str) -> str:
    """A name without what only its writer added: an exponent, or accents as separate characters.

    `np.savetxt` writes 2 as `2.000000000000000000e+00`, and macOS takes accents apart.
    """
    number = whole_number(cell)
    if number is not None and "e" in cell.lower():
        return str(number)
    return unicodedata.normalize("NFC", cell)


def _is_sorted(classes: ClassesLike | None) -> bool:
    return isinstance(classes, str) and classes == SORTED


def _is_imagenet(names: Sequence[str], stored: Classes | None) -> bool:
    """Whether the names are ImageNet's 1,000 IDs, whose sorted order is that of the model."""
    if stored is None or not len(names) == len(stored) == 1000:
        return False
    ends = {label: name for name, label in class_pairs(stored) if label in (0, 999)}
    usual = ends.get(0, "").startswith("tench") and ends.get(999, "").startswith("toilet")
    return usual and names[0].startswith("n01440764") and all(map(WORDNET_ID.match, names))


def _check_not_splits(folder: Path, files: Mapping[str, Sequence[Path]]) -> None:
    """A class may be called `train` or `test tube`, so one such name alone does not count."""

    def has_only_subfolders(name: str) -> bool:
        return bool(files[name]) and all(file.parent != folder / name for file in files[name])

    splits = [name for name in files if _SPLITS & set(re.findall("[a-z]+", name.lower()))]
    exact = [name for name in splits if name.lower() in _SPLITS]
    nested = any(map(has_only_subfolders, splits))
    if len(splits) == len(files) or len(exact) > 1 or (nested and len(files) <= 5):
        raise ValueError(
            f"The subfolders of {folder} look like splits: {some_names(splits)}. Pass the path of "
            f"one, such as {folder / splits[0]}. If they are classes, list them with `classes=` "
            "or `--classes`."
        )


def _check_sorting(folder: Path, files: Mapping[str, Sequence[Path]]) -> None:
    """Refuses subfolders whose order as text may well not be the model's."""
    by_text = (
        'If smoothjax or torchvision trained the model on these very subfolders, pass `classes="'
        f'{SORTED}"` or `--classes {SORTED}`.'
    )
    misplaced = misplaced_number(tuple(files))
    if misplaced:
        name, label = misplaced
        raise ValueError(
            f"The labels of {folder} are in doubt: sorted as text, {name!r} gets the label "
            f"{label}. If the numbers are the labels, pass {as_numbers(list(files))}. "
            f"{by_text} Otherwise list the model's classes there."
        )
    empty = [name for name, group in files.items() if not group]
    if empty:
        raise ValueError(
            f"The labels of {folder} are in doubt: there are no images in {some_names(empty)}. If "
            f"that is no class, remove it, or list the classes with `classes=` or `--classes`. "
            f"{by_text}"
        )


def _check_spellings(names: Sequence[str], source: object) -> None:
    """Refuses two names that may be one class. ImageNet's IDs tell its two cranes apart."""
    spellings: dict[tuple[str, str], str] = {}
    for name in names:
        other = spellings.setdefault((wordnet_id(name), plain_name(name)), name)
        if other != name:
            raise ValueError(
                f"{source} has the labels {other!r} and {name!r}. Spell them alike if they are one "
                "class, or list the classes with `classes=` or `--classes`."
            )


def _check_cells(
    cells: Mapping[str, str],
    numbers: Mapping[str, int | None],
    known: Classes | None,
    source: object,
) -> None:
    """Refuses what is no class: a gap, a measurement, a row of totals, or a word among numbers."""
    words = [name for name, number in numbers.items() if number is None]
    counts = collections.Counter(cells.values())
    last = list(cells.values())[-1]
    for name in words:
        if name in (known or ()):
            continue
        if name.casefold() in MISSING:
            problem = "is missing. Fill it in, or remove the row"
        elif DAMAGE.search(name):
            problem = "holds a line break or a control character. Remove that"
        elif is_fraction(name):
            problem = "is no whole number. Name the column that holds the classes"
        elif name == last and counts[name] == 1 and is_summary(name):
            problem = "looks like that of a summary. Remove the row"
        elif len(words) < len(numbers) / 2:
            problem = "is not a number, unlike most others. Correct it"
        else:
            continue
        place = next(place for place, cell in cells.items() if cell == name)
        raise ValueError(
            f"{source}, {place}: the label {name!r} {problem}. "
            "If it is a class, list all classes with `classes=` or `--classes`."
        )
