"""The settings of a run, as they are stored beside its log."""

import json
import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._files.atomic import write_atomically
from smoothjax._files.formats import Format
from smoothjax._validation import warn

# What decides the votes of a sample, what is done with the votes, and which data they are of.
SAMPLING = ("noise", "num_selection_samples", "share_noise", "seed", "weights")
STATISTICS = ("num_samples", "alpha", "bound", "stop", "top_k")
DATA = ("num_inputs", "indices", "inputs", "context", "labels")

_TYPES = {
    "noise": dict, "num_samples": int, "num_selection_samples": int, "alpha": float, "bound": str,
    "share_noise": object, "stop": object, "ceiling": numbers.Real, "seed": object,
    "num_inputs": int, "indices": str, "inputs": str, "labels": str, "weights": str,
    "operations": str, "logits": list, "versions": dict,
}  # fmt: skip
_MOST_K = 10**6
RUN_FORMAT = Format("smoothjax run", 2, _TYPES)


def settings_path(log: Path) -> Path:
    """`run.tsv` keeps its settings in `run.tsv.json`."""
    return log.with_name(log.name + ".json")


def read_settings(log: Path) -> dict[str, Any]:
    """The settings of a log, or nothing if it has none."""
    path = settings_path(log)
    if not path.exists():
        return {}
    settings = RUN_FORMAT.parse(path.read_bytes(), path)
    match settings.get("shard", [0, 1]):
        case [int(number), int(count)]:
            is_shard = 0 <= number < count
        case _:
            is_shard = False
    valid = {
        "noise": isinstance(settings["noise"].get("kind"), str),
        "num_samples": settings["num_samples"] > 0,
        "alpha": 0 < settings["alpha"] < 1 or settings["noise"].get("kind") == "Bands",
        "top_k": settings.get("top_k", 1) in range(1, _MOST_K),
        "bound": settings["bound"] in ("one_vs_rest", "runner_up"),
        "stop": isinstance(settings["stop"], dict | None),
        "shard": is_shard,
    }
    for name in (name for name in valid if not valid[name]):
        raise ValueError(f"{path} is damaged: `{name}` cannot be {settings[name]!r:.80}.")
    return settings


def write_settings(log: Path, settings: Mapping[str, Any]) -> None:
    stamped = RUN_FORMAT.stamp(settings) | RUN_FORMAT.stamp({})
    write_atomically(settings_path(log), (json.dumps(stamped, indent=2) + "\n").encode())


def shard_of(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Which shard a run is, and of how many. One that is not split is 0 of 1."""
    number, count = settings.get("shard") or (0, 1)
    return number, count


def expected_rows(settings: Mapping[str, Any]) -> int:
    """The rows of the finished log."""
    number, count = shard_of(settings)
    return len(range(number, settings["num_inputs"], count))


def with_model(names: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The names to compare, with those that can tell the two runs' models apart."""
    # Another release may trace the same model into other operations.
    traced_alike = old["versions"] == new["versions"]
    moved = not _nearly_equal(old["logits"], new["logits"])
    return [*names, *["operations"] * traced_alike, *["logits"] * moved]


def warn_of_other_code(old: Mapping[str, Any], new: Mapping[str, Any], both: str) -> None:
    """Warns if the operations differ. Call it after comparing the names from `with_model`."""
    if old["operations"] != new["operations"]:
        warn(
            f"{both} were traced under different releases, so a change in the model's code would "
            "go unseen. Its weights and its logits on one input agree. Make sure that it is the "
            "same model.",
        )


def _nearly_equal(old: list[float], new: list[float]) -> bool:
    """Allows for the rounding of another device, which may multiply in bfloat16."""
    return len(old) == len(new) and np.allclose(old, new, rtol=0, atol=0.03 * np.abs(old).max())
