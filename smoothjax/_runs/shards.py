"""How the shards of a run fit together, whatever their rows hold.

`plan_merge` sees only each shard's name, settings and indices. It checks that the shards are of one
run, that each is finished and given once, and that none is missing. Then it says in which order
their rows go, and what the settings of the whole are.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from smoothjax._devices.hosts import digest
from smoothjax._runs.settings import Settings

_MISSING_NAMED = 20  # A message counts, and does not list, the missing shards after about so many.


class GivenShard(NamedTuple):
    """A shard's log, without its results. `indices` has the data set index of each row."""

    name: str
    settings: Settings
    indices: np.ndarray


class MergePlan(NamedTuple):
    """How to make one log of the shards.

    Attributes:
        shard_order: Where shard 0, shard 1 and so on are among the given ones.
        row_order: With the shards laid end to end in that order, the rows in the order of the run.
        settings: Those of the whole run.
    """

    shard_order: list[int]
    row_order: np.ndarray
    settings: Settings


def plan_merge(given: Sequence[GivenShard]) -> MergePlan:
    """Orders one or more shards. It raises unless they are exactly the parts of one run."""
    _check_one_run(given)
    _check_comparable(given)
    _check_complete(given)
    shard_order = sorted(range(len(given)), key=lambda place: given[place].settings.part)
    shards = [given[place] for place in shard_order]
    return MergePlan(shard_order, _row_order(shards), _whole_settings(shards))


def _check_one_run(given: Sequence[GivenShard]) -> None:
    """Raises if two shards are of different runs, or are the same part of one."""
    # Operations can be compared only between shards that ran on the same releases. So each shard
    # is compared with the first of every set of releases.
    first_by_releases: dict[str, GivenShard] = {}
    name_by_number: dict[int, str] = {}
    for shard in given:
        first_by_releases.setdefault(str(shard.settings.versions), shard)
        for other in first_by_releases.values():
            _check_alike(other, shard)
        number, _ = shard.settings.part
        if number in name_by_number:
            raise ValueError(f"Both {name_by_number[number]} and {shard.name} are shard {number}.")
        name_by_number[number] = shard.name


def _check_alike(first: GivenShard, second: GivenShard) -> None:
    if differ := first.settings.changes(second.settings, "shard"):
        raise ValueError(
            f"{first.name} and {second.name} are not shards of one run, because these differ: "
            f"{differ}."
        )
    for old, new in [(first, second), (second, first)]:
        if old.settings.may_be_wider_than(new.settings):
            raise ValueError(
                f"{new.name} ran in {new.settings.precision}, but {old.name} records no precision, "
                "and its logits are not the same. Certify that shard anew."
            )
    _, first_count = first.settings.part
    _, second_count = second.settings.part
    if first_count != second_count:
        raise ValueError(
            f"{first.name} is one of {first_count} shards, {second.name} of {second_count}."
        )


def _check_comparable(given: Sequence[GivenShard]) -> None:
    """Where the operations differ, only the recorded behaviour shows that the model is the same."""
    unrecorded = [shard.name for shard in given if not shard.settings.behaviour]
    operations = {shard.settings.operations for shard in given}
    if unrecorded and len(operations) > 1:
        raise ValueError(
            "The shards ran under different releases, and these hold nothing by which their models "
            f"could be compared: {', '.join(unrecorded)}. Repeat the call that made each. It "
            "checks the finished log against the model, and adds what is missing."
        )


def _check_complete(given: Sequence[GivenShard]) -> None:
    """Raises one error for all the shards that are missing or unfinished."""
    _, count = given[0].settings.part
    problems = []
    if len(given) < count:
        present = {shard.settings.part[0] for shard in given}
        problems.append(f"these are missing: {_list_missing(present, count)}")
    for shard in given:
        number, _ = shard.settings.part
        found = len(shard.indices)
        expected = shard.settings.num_rows
        if found != expected:
            problems.append(f"shard {number} ({shard.name}) has {found:,} of its {expected:,} rows")
    if problems:
        raise ValueError(f"Of the shards 0 to {count - 1}, {'; '.join(problems)}.")


def _list_missing(present: Collection[int], count: int) -> str:
    """Names the first missing shards. The count comes from a file, and may be huge."""
    searched = range(min(count, len(present) + _MISSING_NAMED))
    named = [str(number) for number in searched if number not in present]
    text = ", ".join(named)
    unnamed = count - len(present) - len(named)
    if unnamed:
        text += f" and {unnamed:,} more"
    return text


def _row_order(shards: Sequence[GivenShard]) -> np.ndarray:
    # Shard k holds the chosen inputs k, k + count, k + 2 count and so on.
    count = len(shards)
    places = [number + count * np.arange(len(shard.indices)) for number, shard in enumerate(shards)]
    order = np.argsort(np.concatenate(places))
    indices = np.concatenate([shard.indices for shard in shards])
    if digest([indices[order]]) != shards[0].settings.indices:
        raise ValueError(
            "The shards do not hold the inputs that their settings name, in that order. Was one of "
            "them sorted or edited, or put beside another shard's .json file?"
        )
    return order


def _whole_settings(shards: Sequence[GivenShard]) -> Settings:
    """Those of shard 0, less any claim that does not hold for every shard."""
    whole = dataclasses.replace(shards[0].settings, shard=None)
    for shard in shards:
        # Shards from before version 4 may lack radius 0 among those at which they stopped.
        stop = shard.settings.stop
        if stop is not None and 0 not in stop.get("radii", ()):
            whole = dataclasses.replace(whole, stop=stop)
            break
    if not all(shard.settings.behaviour for shard in shards):
        whole = dataclasses.replace(whole, behaviour=[])  # No shard vouches for another.
    return whole
