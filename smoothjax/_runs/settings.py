"""The settings of a run, as they are stored beside its log, and how those of two runs compare."""

import dataclasses
import json
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from smoothjax._files.atomic import write_atomically
from smoothjax._files.formats import Format, describe_seed, differences
from smoothjax._guards.rounding import gap

STATISTICS = ("num_samples", "alpha", "bound", "stop", "top_k")  # What is done with the votes.
_MAY_DIFFER = ("ceiling", "operations", "logits", "behaviour", "versions")  # For the same run.
_TRACERS = ("smoothjax", "jax", "flax")
BEHAVIOUR_ROWS = 128
# Other hardware may multiply in bfloat16. That moves a typical output by less than the first share
# of its size, and hardly any by the second.
ROUNDING, _JUMP = 0.03, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `certify_dataset` that decide a certificate, with objects as JSON."""

    noise: dict
    num_samples: int
    num_selection_samples: int
    alpha: float
    bound: str
    share_noise: bool | int | None
    stop: dict | None
    top_k: int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """All that a log's .json file holds. The manual's page on file formats explains each entry."""

    seed: int | str | None
    ceiling: float
    num_inputs: int
    indices: str
    inputs: str
    context: str | None = None
    labels: str
    weights: str
    operations: str
    logits: list
    behaviour: list = dataclasses.field(default_factory=list)
    versions: dict
    shard: list | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{f.name: stored[f.name] for f in dataclasses.fields(cls) if f.name in stored})

    def stored(self) -> dict[str, Any]:
        """As JSON has it, and as `Run.settings` shows it."""
        return {k: v for k, v in vars(self).items() if v is not None or k not in ("top_k", "shard")}

    @property
    def part(self) -> tuple[int, int]:
        """Which shard the run is, and of how many. One that is not split is 0 of 1."""
        number, count = self.shard or (0, 1)
        return number, count

    @property
    def num_rows(self) -> int:
        """Of the finished log."""
        return len(range(self.part[0], self.num_inputs, self.part[1]))

    @property
    def stop_text(self) -> str:
        """The stopping rule as a log's column gives it: `none`, `within 0.1` or `at 0 0.25`."""
        if self.stop is None:
            return "none"
        word, key = ("at", "radii") if "radii" in self.stop else ("within", "tolerance")
        return " ".join([word, *(f"{value:.9g}" for value in np.ravel(self.stop[key]))])

    def changes(self, new: Self, *free: str) -> str:
        """Lists how the runs or their models differ, other than in the `free` settings."""
        names = [name for name in vars(self) if name not in (*_MAY_DIFFER, *free)]
        # Another release may trace the same model into other operations.
        names += ["operations"] * (not differences(self.versions, new.versions, _TRACERS))
        if found := differences(self._comparable(), new._comparable(), names):
            return found
        old, now = np.array(self.logits), np.array(new.logits)
        if old.shape != now.shape or np.abs(old - now).max() > ROUNDING * np.abs(old).max():
            return differences(vars(self), vars(new), ["logits"])
        if self.behaviour and new.behaviour:
            return _other_behaviour(np.array(self.behaviour), np.array(new.behaviour))
        return ""

    def other_statistics(self, new: Self) -> str:
        """Lists how the runs differ in what they do with their votes."""
        return differences(self._comparable(), new._comparable(), STATISTICS)

    def _comparable(self) -> dict[str, Any]:
        """Before version 4, the same call of `StopAtRadii` did not add radius 0."""
        radii = (self.stop or {}).get("radii")
        return vars(self) | ({"stop": f"at {sorted({0.0, *radii})}"} if radii else {})


_REQUIRED: dict[str, Any] = {
    field.name: numbers.Real if field.type is float else field.type
    for field in dataclasses.fields(Settings)
    if field.default is field.default_factory  # Both are missing.
}
RUN_FORMAT = Format("smoothjax run", 4, _REQUIRED)


def settings_path(log: Path) -> Path:
    """`run.tsv` keeps its settings in `run.tsv.json`."""
    return log.with_name(log.name + ".json")


def read_settings(log: Path) -> dict[str, Any]:
    """The settings of a log, or nothing if it has none."""
    if not (path := settings_path(log)).exists():
        return {}
    stored = RUN_FORMAT.parse(path.read_bytes(), path)
    s = Settings.of(stored)
    valid = {
        "noise": isinstance(s.noise.get("kind"), str),
        "num_samples": s.num_samples > 0,
        "alpha": 0 < s.alpha < 1 or s.alpha == s.num_selection_samples == 0,
        "top_k": s.top_k is None or s.top_k in range(1, 10**6),
        "bound": s.bound in ("one_vs_rest", "runner_up"),
        "stop": s.stop is None or _is_rule(s.stop),
        "shard": s.shard is None or (_has_shape(s.shard, 2) and 0 <= s.shard[0] < s.shard[1]),
        "behaviour": s.behaviour == [] or _has_shape(s.behaviour, BEHAVIOUR_ROWS, 3),
    }
    for name in (name for name in valid if not valid[name]):
        raise ValueError(f"{path} is damaged: `{name}` cannot be {stored[name]!r:.80}.")
    # Versions 1 and 2 hold any key in the clear.
    return stored | {"seed": describe_seed(s.seed) if isinstance(s.seed, int) else s.seed}


def write_settings(log: Path, settings: Settings) -> None:
    stamped = RUN_FORMAT.stamp(settings.stored())
    entries = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in stamped.items())
    write_atomically(settings_path(log), f"{{\n{entries}\n}}\n".encode())


def _is_rule(stop: dict) -> bool:
    values = stop.get("radii", [stop.get("tolerance")])
    return isinstance(values, list) and all(isinstance(value, int | float) for value in values)


def _has_shape(value: object, *shape: int) -> bool:
    """Whether it is an array of numbers. One with a single axis must hold integers."""
    array, kind = np.array(value, object), int if len(shape) == 1 else int | float
    return array.shape == shape and all(isinstance(entry, kind) for entry in array.flat)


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
