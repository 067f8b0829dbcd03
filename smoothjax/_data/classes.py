"""The names of classes, and the labels that they stand for."""

import collections
import itertools
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

Classes = tuple[str, ...] | dict[str, int]  # Names in the order of the logits, or their labels.
ClassesLike = Iterable[str | int] | Mapping[str, int]

SORTED = "sorted"  # In place of classes: the names that the data have, sorted as text.
WORDNET_ID = re.compile(r"n\d{8}(?=$|[\s_,-])")  # What ImageNet calls a class.
_MOST_CLASSES = 10**7
_WHOLE = re.compile(r"([+-]?\d{1,18})(\.0*)?")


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
    if not (names := tuple(map(str, classes))):
        raise ValueError("`classes` is empty.")
    return names


def class_pairs(classes: Classes) -> Iterable[tuple[str, int]]:
    """Each name with its label."""
    return classes.items() if isinstance(classes, dict) else zip(classes, itertools.count())


def count_logits(classes: Classes) -> int:
    """The fewest logits that a model of these classes has."""
    return max(classes.values(), default=-1) + 1 if isinstance(classes, dict) else len(classes)


def whole_number(name: str) -> int | None:
    """The value of a name such as `007` or `7.0`."""
    return int(match[1]) if (match := _WHOLE.fullmatch(name)) else None


def misplaced_number(classes: Classes) -> tuple[str, int] | None:
    """If most names are numbers, the first that is not its own label, with that label."""
    numbered = [pair for pair in class_pairs(classes) if whole_number(pair[0]) is not None]
    misplaced = (pair for pair in numbered if whole_number(pair[0]) != pair[1])
    return next(misplaced, None) if len(numbered) > len(classes) / 2 else None


def candidate_labels(names: Iterable[str], classes: Classes) -> dict[str, set[int]]:
    """The labels that each name may stand for, by the strictest reading that finds any.

    The readings: as written, by ImageNet's ID, as the first of a class's names, and as any of its
    names in any case. A class has several names if they have commas between, as in ImageNet.
    """
    readings: list[tuple[Callable[[str], str], Callable[[str], list[str]]]] = [
        (str, lambda name: [name]),
        (lambda name: name[:9], lambda name: [name[:9]] if WORDNET_ID.match(name) else []),
        (_words, lambda name: [_words(name.partition(",")[0])]),
        (plain_name, lambda name: [plain_name(part) for part in (name, *name.split(","))]),
    ]
    found: dict[str, set[int]] = {name: set() for name in names}
    for key_of_name, keys_of_class in readings:
        open_names = collections.defaultdict(list)
        for name in (name for name, labels in found.items() if not labels):
            open_names[key_of_name(name)].append(name)
        for known, label in class_pairs(classes) if open_names else ():
            for key in filter(None, keys_of_class(known)):
                for name in open_names.get(key, ()):
                    found[name].add(label)
    return found


def find_labels(names: Sequence[str], classes: Classes, source: object) -> np.ndarray:
    """The label of each name. `source` says where the names are from, for an error."""
    found = candidate_labels(names, classes)
    if unknown := [name for name, labels in found.items() if not labels]:
        known = [name for name, _ in itertools.islice(class_pairs(classes), 4)]
        example = " or `imagenet_class_index.json`" * bool(WORDNET_ID.match(unknown[0]))
        if (number := whole_number(unknown[0])) is not None and number >= 0:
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
    if (number := whole_number(name.strip())) is not None:
        return str(number)
    name = unicodedata.normalize("NFKC", name[9:] if WORDNET_ID.match(name) else name)
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", name).strip().rstrip(".")


def some_names(names: Sequence[str], total: int | None = None) -> str:
    """The first few of `total` names, for a message."""
    more = (len(names) if total is None else total) - 3
    return ", ".join(map(repr, names[:3])) + f" and {more:,} more" * (more > 0) or "none"
