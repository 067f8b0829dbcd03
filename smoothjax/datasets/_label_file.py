"""A table that gives the images of a folder their labels, with a row for each.

The column of files is the one whose cells name the images. Numbers in any column can pass for
names such as `7.png` without their suffix, so that reading is the last resort, and must be unique.
"""

import collections
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from smoothjax._data.classes import some_names
from smoothjax._data.titles import (
    ColumnKey,
    column_number,
    find_column,
    numbered_title,
    plain_title,
)
from smoothjax._files.headers import Hints
from smoothjax._files.separators import is_number
from smoothjax._files.sheets import Sheet, read_sheet
from smoothjax._validation import warn
from smoothjax.datasets._images import is_image
from smoothjax.datasets._labels import LABEL_OPTION, plain_cell
from smoothjax.datasets._text import text_of

_BOXES = "predictionstring"  # ImageNet's title for a class, followed by the corners of boxes.
_USUAL_TITLES = {"label", "labels", "class", "classid", "class id", "target", "category", _BOXES}
_FILE_OPTION = "`file_column=` or `--file-column`"


class Listing(NamedTuple):
    """What the file says of one image. The place is that of its row, such as `line 7`."""

    place: str
    label: str


class _ImageNames:
    """The images by their paths in the folder and by their names, with and without a suffix."""

    def __init__(self, folder: Path, images: Sequence[Path]) -> None:
        bearers = collections.defaultdict(set)
        for file in images:
            within = file.relative_to(folder)
            paths = (within.as_posix(), within.with_suffix("").as_posix())
            for name in (*paths, file.name, file.stem):
                bearers[plain_cell(name)].add(file)
        self._images = {name: min(files) for name, files in bearers.items() if len(files) == 1}

    def find(self, cell: str) -> Path | None:
        """The image that the longest end of this path names, if any."""
        parts = PurePosixPath(plain_cell(cell).replace("\\", "/")).parts
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            if tail in self._images:
                return self._images[tail]
        return None


def read_label_file(
    path: Path,
    folder: Path,
    images: Sequence[Path],
    *,
    label_column: ColumnKey | None,
    file_column: ColumnKey | None,
    header: bool | None,
) -> dict[Path, Listing]:
    """The listing of each image that has one, in the order of the images."""
    names = _ImageNames(folder, images)
    sheet = _read_rows(path, names, [label_column, file_column], header)
    titles = [
        title or numbered_title(position)
        for position, title in enumerate(sheet.titles or [""] * sheet.width)
    ]

    if label_column is None:
        label = _usual_label(titles)
    else:
        label = find_column(label_column, titles, path, LABEL_OPTION)
    if file_column is None:
        candidates = [position for position in range(sheet.width) if position != label]
    else:
        candidates = [find_column(file_column, titles, path, _FILE_OPTION)]
    files = _find_files(sheet, titles, candidates, names)
    if files is None:
        raise ValueError(
            f"{path} names none of the images in {folder}, such as {images[0].name}. Each row "
            "needs a file's name and its label."
        )
    if label is None or label == files:
        label = _only_other_column(sheet, files)

    labels = sheet.cells[:, label].tolist()
    if plain_title(titles[label]) == _BOXES:
        labels = [cell.partition(" ")[0] for cell in labels]
    return _list_images(sheet, files, labels, names, images)


def _read_rows(
    path: Path, names: _ImageNames, keys: Sequence[ColumnKey | None], header: bool | None
) -> Sheet:
    given = {
        plain_title(str(key)) for key in keys if key is not None and column_number(key) is None
    }
    wanted = given or _USUAL_TITLES

    def is_value(cell: str) -> bool:
        return is_number(cell) or is_image(Path(cell)) or names.find(cell) is not None

    def is_stray(row: Iterable[str]) -> bool:
        # A key such as "1" is a title if the row is a header, and a column's number if it is not.
        return not any(isinstance(key, str) for key in keys) and not any(map(names.find, row))

    hints = Hints(
        is_title=lambda cell: plain_title(cell) in wanted,
        titles_given=bool(given),
        is_value=is_value,
        header=header,
        is_stray=is_stray,
    )
    return read_sheet(text_of(path), path, hints).accepted()


def _usual_label(titles: Sequence[str]) -> int | None:
    found = [
        position for position, title in enumerate(titles) if plain_title(title) in _USUAL_TITLES
    ]
    return found[0] if len(found) == 1 else None


def _find_files(
    sheet: Sheet, titles: Sequence[str], candidates: Collection[int], names: _ImageNames
) -> int | None:
    """The column that names the images, or None if none does."""
    if sheet.width < 2:
        return None
    columns = {position: sheet.cells[:, position] for position in candidates}
    with_suffixes = {
        position: cells
        for position, cells in columns.items()
        if sum(is_image(Path(cell)) for cell in cells) > len(cells) / 2
    }
    named = {
        position: list(map(names.find, cells))
        for position, cells in (with_suffixes or columns).items()
    }
    counts = {position: len(set(files) - {None}) for position, files in named.items()}
    if sheet.titles is not None:  # An index has no title, and counts only if nothing else fits.
        titled = {position: count for position, count in counts.items() if sheet.titles[position]}
        if max(titled.values(), default=0) > max(counts.values(), default=0) / 2:
            counts = titled
    if not any(counts.values()):
        return None

    best = max(counts, key=lambda position: counts[position])
    for position, count in counts.items():
        if count > counts[best] / 2 and named[position] != named[best]:
            raise ValueError(
                f"In {sheet.path}, both {titles[best]!r} and {titles[position]!r} could name the "
                f"images. Give the title of the right one, or its number from 1, as {_FILE_OPTION}."
            )
    return best


def _only_other_column(sheet: Sheet, files: int) -> int:
    """The labels of a file with two columns and no titles. A title might say that they are none."""
    others = [
        position
        for position in range(sheet.width)
        if position != files and any(sheet.cells[:, position])
    ]
    if len(others) != 1 or sheet.titles is not None:
        first_row = sheet.titles or sheet.cells[0].tolist()
        raise ValueError(
            f"It is unclear which column of {sheet.path} holds the labels: it starts with "
            f"{first_row[:9]}. Give its title, or its number from 1, as {LABEL_OPTION}."
        )
    return others[0]


def _list_images(
    sheet: Sheet, files: int, labels: Sequence[str], names: _ImageNames, images: Sequence[Path]
) -> dict[Path, Listing]:
    listed: dict[Path, Listing] = {}
    absent = []
    for line, name, label in zip(sheet.lines, sheet.cells[:, files], labels, strict=True):
        file = names.find(name)
        if file is None:
            absent.append(f"{name!r} on line {line}")
        elif file not in listed:
            listed[file] = Listing(f"line {line}", label)
        elif listed[file].label != label:
            raise ValueError(f"{sheet.path} gives {file.name} a second label on line {line}.")
    _check_listed(sheet, absent, [file.name for file in images if file not in listed])
    return {file: listed[file] for file in images if file in listed}


def _check_listed(sheet: Sheet, absent: list[str], unlisted: list[str]) -> None:
    """A file may list a part of the folder, or the reverse. Both at once suggest a misspelling."""
    rows = f"{len(absent):,} rows name no image, such as {absent[0]}" if absent else ""
    images = f"no row names {some_names(unlisted)}" if unlisted else ""
    if rows and images:
        raise ValueError(f"In {sheet.path}, {rows}, and {images}. Correct or remove those rows.")
    if rows or images:
        warn(f"In {sheet.path}, {rows or images}. Those are left out.")
