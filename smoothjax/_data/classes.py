"""The names of classes, and the labels that they stand for.

Classes are names in the order of the logits, or a map from names to labels. People spell a name in
many ways, so one in the data is looked up by ever looser readings, until one finds it.
"""

import collections
import decimal
import itertools
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Classes = tuple[str, ...] | dict[str, int]  # Names in the order of the logits, or their labels.
ClassesLike = Iterable[str | int] | Mapping[str, int]

SORTED = "sorted"  # In place of classes: the names that the data have, sorted as text.
WORDNET_ID = re.compile(r"n\d{8}(?=$|[\s_,-])")  # What ImageNet calls a class.
DAMAGE = re.compile("[\x00-\x1f\N{REPLACEMENT CHARACTER}]")  # No name has these characters.
_MOST_CLASSES = 10**7
_WHOLE = re.compile(r"([+-]?\d{1,18})(\.0*|,00?)?")  # `1,000` may be a thousand.
_WITH_EXPONENT = re.compile(r"[+-]?\d(\.\d+)?e[+-]0\d", re.IGNORECASE)  # As NumPy and R write.


def check_classes(classes: ClassesLike) -> Classes:
    """Requires names in an order, or a map from names to labels. Two classes may share a name."""
    if isinstance(classes, str | bytes | set | frozenset) or not isinstance(classes, Iterable):
        raise TypeError(
            "`classes` must be a list of names in the order of the logits, or a dict from names "
            f"to labels, not a {type(classes).__name__}."
        )
    if isinstance(classes, Mapping):
        for name, label in classes.items():
            if not isinstance(label, numbers.Integral) or label < 0:
                raise ValueError(
                    f"`classes` must map names to labels from 0 up, but maps {name!r} to {label!r}."
                )
        return {str(name): int(label) for name, label in classes.items()}
    if isinstance(classes, range) and classes[_MOST_CLASSES:]:
        raise ValueError(f"A range can name at most {_MOST_CLASSES:,} classes, unlike {classes}.")
    names = tuple(map(str, classes))
    if not names:
        raise ValueError("`classes` is empty.")
    return names


def class_pairs(classes: Classes) -> Iterable[tuple[str, int]]:
    """Each name with its label."""
    return classes.items() if isinstance(classes, dict) else zip(classes, itertools.count())


def names_by_label(classes: Classes) -> dict[int, str]:
    """The name of each label. If several names have one label, it is the first."""
    names: dict[int, str] = {}
    for name, label in class_pairs(classes):
        names.setdefault(label, name)
    return names


def count_logits(classes: Classes) -> int:
    """The fewest logits that a model of these classes has."""
    return max(classes.values(), default=-1) + 1 if isinstance(classes, dict) else len(classes)


def whole_number(name: str) -> int | None:
    """The value of a name such as `007`, `7.0` or `7.000e+00`."""
    match = _WHOLE.fullmatch(name)
    if match:
        return int(match[1])
    if _WITH_EXPONENT.fullmatch(name):
        value = decimal.Decimal(name)
        return int(value) if value == int(value) else None
    return None


def wordnet_id(name: str) -> str:
    """The ID of ImageNet's with which a name starts. It is empty if there is none."""
    match = WORDNET_ID.match(name)
    return match[0] if match else ""


def misplaced_number(classes: Classes) -> tuple[str, int] | None:
    """If most names are numbers, the first that is not its own label, with that label."""
    numbered = [pair for pair in class_pairs(classes) if whole_number(pair[0]) is not None]
    if len(numbered) <= len(classes) / 2:
        return None
    return next(((name, label) for name, label in numbered if whole_number(name) != label), None)


class _Reading(NamedTuple):
    """A way to compare names. One in the data fits a class if its key is among the class's."""

    key_of_name: Callable[[str], str]
    keys_of_class: Callable[[str], list[str]]


def candidate_labels(names: Iterable[str], classes: Classes) -> dict[str, set[int]]:
    """The labels that each name may stand for, by the strictest reading that finds any.

    The readings: as written, by ImageNet's ID, as the first of a class's names, and as any of its
    names in any case. A class has several names if they have commas between, as in ImageNet.
    """
    readings = [
        _Reading(str, lambda name: [name]),
        _Reading(wordnet_id, lambda name: [wordnet_id(name)]),
        _Reading(_words, lambda name: [_words(name.partition(",")[0])]),
        _Reading(plain_name, lambda name: [plain_name(part) for part in (name, *name.split(","))]),
    ]
    found: dict[str, set[int]] = {name: set() for name in names}
    for reading in readings:
        unmatched = collections.defaultdict(list)
        for name, labels in found.items():
            if not labels:
                unmatched[reading.key_of_name(name)].append(name)
        if not unmatched:
            break
        for known, label in class_pairs(classes):
            for key in filter(None, reading.keys_of_class(known)):
                for name in unmatched.get(key, ()):
                    found[name].add(label)
    return found


def find_labels(names: Sequence[str], classes: Classes, source: object) -> np.ndarray:
    """The label of each name. `source` says where the names are from, for an error."""
    found = candidate_labels(names, classes)
    unknown = [name for name, labels in found.items() if not labels]
    if unknown:
        known = [name for name, _ in itertools.islice(class_pairs(classes), 4)]
        number = whole_number(unknown[0])
        example = ""
        if wordnet_id(unknown[0]):
            example = " or `imagenet_class_index.json`"
        elif number is not None and number >= 0:
            example = f". If the numbers are the labels, pass {as_numbers(list(found))}"
        raise ValueError(
            f"{source} has {some_names(unknown)}, but the classes are "
            f"{some_names(known, len(classes))}. Give every name a label with `classes=` or "
            f"`--classes`, which takes a list, a map{example}."
        )
    for name, labels in found.items():
        if len(labels) > 1:
            raise ValueError(
                f"{source} has {name!r}, which the classes have more than once, with the labels "
                f"{sorted(labels)}. Choose with a map from names to labels, as `classes=` or as a "
                ".json file for `--classes`."
            )
    return np.array([min(found[name]) for name in names], np.int64)


def as_numbers(names: Sequence[str]) -> str:
    """The options that make numbered names their own labels."""
    last = max(whole_number(name) or 0 for name in names)
    return f"`classes=range({last + 1})` or `--classes 0..{last}`"


def plain_name(name: str) -> str:
    """A name without what people vary in writing it: case, separators and leading zeros."""
    return _words(name).casefold()


def _words(name: str) -> str:
    """A name with single spaces between its words, and without an ID of ImageNet's."""
    number = whole_number(name.strip())
    if number is not None:
        return str(number)
    name = unicodedata.normalize("NFKC", name.removeprefix(wordnet_id(name)))
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", name).strip().rstrip(".")


def some_names(names: Sequence[str], total: int | None = None) -> str:
    """The first few of `total` names, for a message."""
    more = (len(names) if total is None else total) - 3
    shown = ", ".join(map(repr, names[:3]))
    if more > 0:
        return f"{shown} and {more:,} more"
    return shown or "none"
