"""Trails as lines of text, and back. The manual's page on file formats explains each column."""

from pathlib import Path

import numpy as np

from smoothjax._estimates.plan import COINS, estimate_looks
from smoothjax._estimates.trails import UNREACHED, Trails, concatenated
from smoothjax._files.headers import Hints
from smoothjax._files.sheets import Sheet, read_sheet
from smoothjax._runs.settings import Settings

_TITLES = ["idx", "label", "candidate", "coin", "misses", "priorities", "time"]
HEADER = "\t".join(_TITLES) + "\n"
_NO_LOOKS = "none"


def trail_lines(trails: Trails) -> str:
    lines = []
    for trail in map(Trails._make, zip(*trails, strict=True)):
        is_reached = trail.misses != UNREACHED
        cells = [
            *(trail.indices, trail.label, trail.candidate, trail.coin),
            _listed(trail.misses[is_reached]),
            _listed(trail.priorities[is_reached]),
            f"{trail.time:.6f}",
        ]
        lines.append("\t".join(map(str, cells)) + "\n")
    return "".join(lines)


def parse_trails(text: str, path: Path, settings: Settings) -> Trails:
    """The latest trail of each input. A line that no estimate could have written is an error."""
    hints = Hints(is_title=lambda cell: cell in _TITLES, titles_given=True, header=True)
    sheet = read_sheet(text, path, hints).accepted()
    if sheet.titles is None or sorted(sheet.titles) != sorted(_TITLES):
        raise ValueError(f"{path} is no estimate's log, whose columns are {', '.join(_TITLES)}.")
    looks = estimate_looks(settings.num_samples)
    parts = [Trails.none(len(looks))]
    for line, row in zip(sheet.lines, sheet.cells, strict=True):
        try:
            parts.append(_parsed(dict(zip(sheet.titles, row, strict=True)), len(looks)))
        except (OverflowError, ValueError) as error:
            raise ValueError(f"{path}, line {line}, is damaged: {error}.") from error
    trails = concatenated(parts)
    _check(trails, sheet, [settings.num_selection_samples, *looks[1:]])
    return trails.latest()


def _listed(numbers: np.ndarray) -> str:
    return " ".join(map(str, numbers.tolist())) or _NO_LOOKS


def _parsed(cells: dict[str, str], num_looks: int) -> Trails:
    def by_look(title: str, fill: int) -> list[int]:
        numbers = [int(text) for text in cells[title].removeprefix(_NO_LOOKS).split()]
        if len(numbers) > num_looks or min(numbers, default=0) < 0:
            raise ValueError(f"`{title}` cannot be {cells[title]!r}")
        return numbers + [fill] * (num_looks - len(numbers))

    return Trails(
        indices=np.array([int(cells["idx"])], np.int64),
        label=np.array([int(cells["label"])], np.int64),
        candidate=np.array([int(cells["candidate"])], np.int64),
        coin=np.array([int(cells["coin"])], np.int64),
        time=np.array([float(cells["time"].replace(",", "."))]),
        misses=np.array([by_look("misses", UNREACHED)], np.int64),
        priorities=np.array([by_look("priorities", 0)], np.int64),
    )


def _check(trails: Trails, sheet: Sheet, samples: list[int]) -> None:
    """`samples` are those that the misses at each look are among."""
    is_reached = trails.misses != UNREACHED
    new_misses = np.diff(trails.misses[:, 1:], axis=1)
    may_go_on = is_reached & (trails.candidate == trails.label)[:, None]
    may_go_on[:, -1] = False
    misses_never_fall = ((new_misses >= 0) | ~is_reached[:, 2:]).all(1)
    priorities_never_rise = (np.diff(trails.priorities, axis=1) <= 0).all(1)
    checks = {
        "coin": (trails.coin >= 0) & (trails.coin < COINS),
        "misses": (trails.misses <= samples).all(1) & misses_never_fall,
        "priorities": ((trails.priorities > 0) == may_go_on).all(1) & priorities_never_rise,
    }
    for title, is_valid in checks.items():
        if not is_valid.all():
            line = sheet.lines[is_valid.argmin()]
            raise ValueError(f"{sheet.path}, line {line}, is damaged: its `{title}` cannot be so.")
