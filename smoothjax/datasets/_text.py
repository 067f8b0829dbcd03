"""A user's text files, and the lists of classes that they or the command line may hold."""

import json
import os
import re
from pathlib import Path

from smoothjax._data.classes import SORTED, WORDNET_ID, Classes, check_classes
from smoothjax._files.formats import read_text


def text_of(path: Path) -> str:
    """The text of a file in any encoding. An empty one is refused."""
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty, or is not text. Save it as plain text, in UTF-8.")
    return text


def read_classes(text: str) -> Classes | str:
    """Parses `--classes`: a file, `ant,bee,cat`, `0..119` or `sorted`."""
    span = re.fullmatch(r"(\d+)\.\.(\d+)", text)
    if span:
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
            names = re.split(r"\r+\n?|\n", text_of(path).rstrip())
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
        case dict() if _maps_labels_to_names(content):
            return _by_label({int(label): _name(entry) for label, entry in content.items()})
        case dict():
            return check_classes(content)
        case list() if all(isinstance(name, str | int) for name in content):
            return check_classes(content)
    raise ValueError("It must hold a list of names, or a map between names and labels.")


def _maps_labels_to_names(content: dict) -> bool:
    return all(key.isdecimal() and isinstance(entry, str | list) for key, entry in content.items())


def _by_label(names: dict[int, str]) -> Classes:
    """A map from names to labels, or a list if that is needed to hold a name twice."""
    if len(set(names.values())) == len(names):
        return {name: label for label, name in names.items()}
    if sorted(names) != list(range(len(names))):
        raise ValueError("It has a name twice, and so must list every label from 0 up.")
    return tuple(names[label] for label in range(len(names)))


def _name(entry: str | list) -> str:
    """`imagenet_class_index.json` has an ID and a name for each class."""
    if isinstance(entry, str):
        return entry
    parts = list(map(str, entry))
    return " ".join(parts if parts and WORDNET_ID.match(parts[0]) else parts[:1])


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A JSON object. By itself, `json` would keep the last of two values for one key."""
    content: dict[str, object] = {}
    for key, value in pairs:
        if content.setdefault(key, value) != value:
            raise ValueError(f"It gives {key!r} both {content[key]!r} and {value!r}.")
    return content
