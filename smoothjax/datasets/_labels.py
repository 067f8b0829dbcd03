"""Labels from subfolders, from a column or from a file. Those that are in doubt are refused."""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from smoothjax._data.classes import (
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
)
from smoothjax._validation import warn
from smoothjax.datasets._text import SEPARATORS, TITLE_ROWS, cells_of, text_of

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "<na>"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_TITLES = {"label", "labels", "class", "classid", "class id", "target", "category"}
_BOXES = "predictionstring"  # ImageNet's title for a class, followed by the corners of boxes.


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
    names, by_text = tuple(files), _is_sorted(classes)
    if classes is None and _is_imagenet(names, stored):
        by_text = True
    if by_text or (classes is None and not set(names) <= set(stored or ())):
        _check_not_splits(folder, files)
    known = names if by_text else stored if classes is None else check_classes(classes)
    if guessed := known is None:
        _check_sorting(folder, files)
    each = [name for name, group in files.items() for _ in group]
    return Labelling(find_labels(each, known or names, folder), known or names, guessed)


def label_cells(
    cells: Mapping[str, str], classes: ClassesLike | None, stored: Classes | None, source: Path
) -> Labelling:
    """Labels the cells of a column, which are keyed by their places, such as `line 7`.

    Numbers are the labels themselves, unless the classes are named by numbers too.
    """
    each, by_text = list(cells.values()), _is_sorted(classes)
    known = None if by_text else stored if classes is None else check_classes(classes)
    numbers = {name: whole_number(name) for name in each}
    _check_cells(cells, numbers, known, source)
    indices = all(number is not None and number >= 0 for number in numbers.values())
    if indices and not by_text and all(whole_number(name) is None for name in known or ()):
        return Labelling(np.array([numbers[name] for name in each], np.int64), known)
    if known is not None:
        if classes is None and _is_imagenet(sorted(numbers), known):
            known = tuple(sorted(numbers))
        return Labelling(find_labels(each, known, source), known)
    spellings: dict[str, str] = {}
    for name in (names := tuple(sorted(numbers))):
        if (other := spellings.setdefault(plain_name(name), name)) != name:
            raise ValueError(
                f"{source} has the labels {other!r} and {name!r}. Spell them alike if they are one "
                "class, or list the classes with `classes=` or `--classes`."
            )
    return Labelling(find_labels(each, names, source), names, not by_text)


def read_label_file(
    path: Path, column: str | None, folder: Path, images: Sequence[Path]
) -> dict[Path, tuple[str, str]]:
    """For each image that the file lists, in their order, the place of its row and its label."""
    index, text = _by_names(folder, images), text_of(path)

    def image(cell: str) -> Path | None:
        parts = PurePosixPath(cell.replace("\\", "/")).parts
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((index[tail] for tail in tails if tail in index), None)

    def named(separator: str) -> tuple[int, int]:
        """The most images that a column names, and that column."""
        rows = [row for _, row in cells_of(text, separator) if len(row) > 1]
        columns = itertools.zip_longest(*rows, fillvalue="")
        counts = [len(set(map(image, cells)) - {None}) for cells in columns] or [0]
        return max(counts), counts.index(max(counts))

    start = "\n".join(text.split("\n", TITLE_ROWS)[:TITLE_ROWS])
    found = {mark: named(mark) for mark in SEPARATORS if mark in start}
    if not any(count for count, _ in found.values()):
        raise ValueError(
            f"{path} names none of the images in {folder}, such as {images[0].name}. Each row "
            "needs a file's name and its label."
        )
    separator = max(found, key=lambda mark: found[mark][0])
    files = found[separator][1]
    rows = [(line, row) for line, row in cells_of(text, separator) if any(row)]
    width = max(len(row) for _, row in rows)
    rows = [(line, row + [""] * (width - len(row))) for line, row in rows]
    first = next(i for i, (_, row) in enumerate(rows) if image(row[files]))
    header, place = _label_column(path, [row for _, row in rows], first, files, column)
    titles = rows[header][1] if header >= 0 else []
    listed, absent = dict[Path, tuple[str, str]](), []
    for line, row in rows[header + 1 :]:
        label = row[place]
        if titles and plain_name(titles[place]) == _BOXES:
            label = label.partition(" ")[0]
        if (file := image(row[files])) is None:
            absent += [f"{row[files]!r} on line {line}"] * (row != titles)
        elif titles and any(
            cell and not title for title, cell in zip(titles[1:], row[1:], strict=True)
        ):
            raise ValueError(f"{path} has more cells on line {line} than its header has titles.")
        elif listed.setdefault(file, (f"line {line}", label))[1] != label:
            raise ValueError(f"{path} gives {file.name} a second label on line {line}.")
    _check_listed(path, absent, [file.name for file in images if file not in listed])
    return {file: listed[file] for file in images if file in listed}


def _by_names(folder: Path, images: Sequence[Path]) -> dict[str, Path]:
    """The images by their paths in the folder and by their names, with and without a suffix."""
    found = collections.defaultdict(set)
    for file in images:
        within = file.relative_to(folder)
        for name in (within.as_posix(), within.with_suffix("").as_posix(), file.name, file.stem):
            found[name].add(file)
    return {name: min(files) for name, files in found.items() if len(files) == 1}


def _label_column(
    path: Path, rows: list[list[str]], first: int, files: int, column: str | None
) -> tuple[int, int]:
    """The row of the header, or -1 if there is none, and the labels' column.

    Args:
        first: The first row that names an image, in the column `files`.
    """
    wanted = {*_TITLES, _BOXES} if column is None else {plain_name(column)}
    by_position = column is not None and column.isdecimal()
    for header, titles in enumerate([] if by_position else rows[:first]):
        places = [i for i, title in enumerate(titles) if plain_name(title) in wanted and i != files]
        if len(places) == 1 and titles[files]:
            return header, places[0]
    others = [i for i in range(len(rows[0])) if i != files and any(row[i] for row in rows[first:])]
    if column is not None:
        others = [i for i in others if str(i + 1) == column]
    # A first row that names no image is a header, unless it has the look of a file's name.
    headed = first > 0 and not re.search(r"\d|\.\w{3,4}$", rows[0][files])
    if len(others) != 1 or (headed and column is None):
        raise ValueError(
            f"It is unclear which column of {path} holds the labels: it starts with "
            f"{rows[0][:9]}. Give its title, or its number from 1, as `label_column=` or "
            "`--label-column`."
        )
    return 0 if headed else -1, others[0]


def _check_listed(path: Path, absent: list[str], unlisted: list[str]) -> None:
    """A file may list a part of the folder, or the reverse. Both at once suggest a misspelling."""
    rows = f"{len(absent):,} rows name no image, such as {absent[0]}" if absent else ""
    images = f"no row names {some_names(unlisted)}" if unlisted else ""
    if rows and images:
        raise ValueError(f"In {path}, {rows}, and {images}. Correct or remove those rows.")
    if rows or images:
        warn(f"In {path}, {rows or images}. Those are left out.")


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
    splits = [name for name in files if _SPLITS & set(re.findall("[a-z]+", name.lower()))]
    nested = [n for n in splits if files[n] and all(f.parent != folder / n for f in files[n])]
    exact = [name for name in splits if name.lower() in _SPLITS]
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
    if misplaced := misplaced_number(tuple(files)):
        raise ValueError(
            f"The labels of {folder} are in doubt: sorted as text, {misplaced[0]!r} gets the label "
            f"{misplaced[1]}. If the numbers are the labels, pass {as_numbers(list(files))}. "
            f"{by_text} Otherwise list the model's classes there."
        )
    if empty := [name for name, group in files.items() if not group]:
        raise ValueError(
            f"The labels of {folder} are in doubt: there are no images in {some_names(empty)}. If "
            f"that is no class, remove it, or list the classes with `classes=` or `--classes`. "
            f"{by_text}"
        )


def _check_cells(
    cells: Mapping[str, str], numbers: Mapping[str, int | None], known: Classes | None, source: Path
) -> None:
    """Refuses what is no class: a gap, a measurement, a row of totals, or a word among numbers."""
    words = [name for name, number in numbers.items() if number is None]
    counts, last = collections.Counter(cells.values()), list(cells.values())[-1]
    for name in (name for name in words if name not in (known or ())):
        if name.casefold() in _MISSING:
            problem = "is missing. Fill it in, or remove the row"
        elif re.fullmatch(r"[+-]?\d*[.,]\d+(e[+-]?\d+)?", name, re.IGNORECASE):
            problem = "is no whole number. Name the column that holds the classes"
        elif name == last and counts[name] == 1 and plain_name(name).strip(":") in _SUMMARIES:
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
