"""Text files as people and spreadsheets save them: rows of cells, and lists of classes."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from smoothjax._data.classes import SORTED, WORDNET_ID, Classes, check_classes
from smoothjax._files.formats import read_text

SEPARATORS = ",;\t| "
TITLE_ROWS = 50  # A table's header and its separator must show within so many rows.


def text_of(path: Path) -> str:
    """The text of a file in any encoding, with `\\n` between its lines."""
    if not (text := read_text(path)).strip():
        raise ValueError(f"{path} is empty, or is not text. Save it as plain text, in UTF-8.")
    return re.sub(r"\r+\n?", "\n", text)


def cells_of(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The line on which each row ends, and its cells. A row that is not CSV ends them."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error:
        return


def read_classes(text: str) -> Classes | str:
    """Parses `--classes`: a file, `ant,bee,cat`, `0..119` or `sorted`."""
    if span := re.fullmatch(r"(\d+)\.\.(\d+)", text):
        return check_classes(range(int(span[1]), int(span[2]) + 1))
    if text == SORTED:
        return text
    path = Path(os.path.expanduser(text))
    try:
        if "," in text and not os.path.isfile(path):
            names = text.split(",")
        elif path.suffix.lower() == ".json":
            return _classes_in(json.loads(text_of(path), object_pairs_hook=_without_repeats))
        else:
            names = text_of(path).rstrip().split("\n")
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{text} cannot be read as classes: {error}") from error
    names = [name.strip() for name in names]
    if "" in names:
        raise ValueError(f"Entry {names.index('') + 1} of {text} is blank. Name it or remove it.")
    return check_classes(names)


def _classes_in(content: object) -> Classes:
    """The classes in JSON: a list, or a map in either direction."""
    match content:
        case {"id2label": dict(names)}:
            return _classes_in(names)
        case dict() if all(k.isdecimal() and isinstance(v, str | list) for k, v in content.items()):
            names = {int(label): _name(entry) for label, entry in content.items()}
            if len(set(names.values())) == len(names):
                return {name: label for label, name in names.items()}
            if sorted(names) != list(range(len(names))):
                raise ValueError("It has a name twice, and so must list every label from 0 up.")
            return tuple(names[label] for label in range(len(names)))
        case dict():
            return check_classes(content)
        case list() if all(isinstance(name, str | int) for name in content):
            return check_classes(content)
    raise ValueError("It must hold a list of names, or a map between names and labels.")


def _name(entry: str | list) -> str:
    """`imagenet_class_index.json` has an ID and a name for each class."""
    if isinstance(entry, str):
        return entry
    parts = list(map(str, entry))
    return " ".join(parts if parts and WORDNET_ID.match(parts[0]) else parts[:1])


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content: dict[str, object] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise ValueError(f"It gives {key!r} both {content[key]!r} and {value!r}.")
    return content
