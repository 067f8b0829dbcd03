"""The settings of a run, as they are stored beside its log."""

import json
import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from smoothjax._files.atomic import write_atomically
from smoothjax._files.formats import Format, describe_seed, differences
from smoothjax._guards.rounding import gap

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
RUN_FORMAT = Format("smoothjax run", 3, _TYPES)

BEHAVIOUR_ROWS = 128
# Other hardware may multiply in bfloat16. That moves a typical output by less than the first share
# of its size, and hardly any by the second.
ROUNDING, _JUMP = 0.03, 0.1


def settings_path(log: Path) -> Path:
    """`run.tsv` keeps its settings in `run.tsv.json`."""
    return log.with_name(log.name + ".json")


def read_settings(log: Path) -> dict[str, Any]:
    """The settings of a log, or nothing if it has none."""
    path = settings_path(log)
    return parse_settings(path.read_bytes(), path) if path.exists() else {}


def parse_settings(text: str | bytes, path: Path) -> dict[str, Any]:
    settings = RUN_FORMAT.parse(text, path)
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
        "behaviour": _is_behaviour(settings.get("behaviour")),
    }
    for name in (name for name in valid if not valid[name]):
        raise ValueError(f"{path} is damaged: `{name}` cannot be {settings[name]!r:.80}.")
    seed = settings["seed"]  # Versions 1 and 2 hold any key in the clear.
    return settings | {"seed": describe_seed(seed) if isinstance(seed, int) else seed}


def _is_behaviour(rows: Any) -> bool:
    try:
        return not rows or np.array(rows, float).shape == (BEHAVIOUR_ROWS, 3)
    except (TypeError, ValueError):
        return False


def write_settings(log: Path, settings: Mapping[str, Any]) -> None:
    stamped = RUN_FORMAT.stamp(settings) | RUN_FORMAT.stamp({})
    entries = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in stamped.items())
    write_atomically(settings_path(log), f"{{\n{entries}\n}}\n".encode())


def shard_of(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Which shard a run is, and of how many. One that is not split is 0 of 1."""
    number, count = settings.get("shard") or (0, 1)
    return number, count


def expected_rows(settings: Mapping[str, Any]) -> int:
    """The rows of the finished log."""
    number, count = shard_of(settings)
    return len(range(number, settings["num_inputs"], count))


def changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> str:
    """Lists what differs, of the named settings and of those that tell models apart."""
    # Another release may trace the same model into other operations.
    tracers = ("smoothjax", "jax", "flax")
    traced_alike = not differences(old["versions"], new["versions"], tracers)
    if found := differences(old, new, [*names, *["operations"] * traced_alike]):
        return found
    if not _nearly_equal(old["logits"], new["logits"]):
        return differences(old, new, ["logits"])
    if old.get("behaviour") and new.get("behaviour"):
        return _other_behaviour(np.array(old["behaviour"]), np.array(new["behaviour"]))
    return ""


def _other_behaviour(old: np.ndarray, new: np.ndarray) -> str:
    flipped = old[:, 0] != new[:, 0]
    # Two classes that trade places have moved by little only if they were nearly tied.
    outputs = np.where(flipped[:, None], new[:, :0:-1], new[:, 1:])
    with jax.set_mesh(None):
        gaps = np.asarray(jax.jit(gap)(old[:, 1:], outputs))
    if np.median(gaps) <= ROUNDING and np.mean(gaps > _JUMP) <= 1 / 32 and flipped.mean() <= 1 / 2:
        return ""
    moved = np.sum((gaps > ROUNDING) | flipped)
    return f"the model's behaviour (it has other outputs on {moved} of {len(old)} noisy inputs)"


def _nearly_equal(old: list[float], new: list[float]) -> bool:
    """Allows for the rounding of another device, which may multiply in bfloat16."""
    return len(old) == len(new) and np.allclose(old, new, rtol=0, atol=ROUNDING * max(np.abs(old)))
