"""The settings of a run, as they are stored beside its log, and how those of two runs compare.

A log is resumed, reused or merged only with a run of the same data, noise, options and model. Most
settings must be equal for that. The model's outputs need only agree up to rounding, so that a run
can go on with other hardware or another release.
"""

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
# Reports use these, and no proof does.
FOR_READERS = ("shape", "columns", "categorical", "classes", "calls_out")
# These may differ in two records of one run. `changes` compares most of them in other ways.
_MAY_DIFFER = ("ceiling", "operations", "precision", "logits", "behaviour", "versions")
_STORED_IF_SET = ("top_k", "shard", *FOR_READERS)
_TRACERS = ("smoothjax", "jax", "flax")  # The packages that decide a model's operations.
BEHAVIOUR_ROWS = 128

# Other hardware may multiply in bfloat16. That moves a typical output by less than the first share
# of its size, and hardly any by the second.
ROUNDING = 0.03
_JUMP = 0.1
_LAST_BITS = 2.0**-14  # Less than half precision moves the outputs.
# The shares of the rows that may jump, and that may change their class, for the same model.
_MOST_JUMPED = 1 / 32
_MOST_FLIPPED = 1 / 2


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
    precision: str | None = None
    independent_rows: bool = False  # The user's promise to `from_function`, which nothing checked.
    logits: list
    behaviour: list = dataclasses.field(default_factory=list)
    versions: dict
    shard: list | None = None
    shape: list | None = None
    columns: list | None = None
    categorical: list | None = None
    classes: list | dict | None = None
    calls_out: bool | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """Leaves out the entries that are no settings, such as the format's version."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: stored[name] for name in names if name in stored})

    def stored(self) -> dict[str, Any]:
        """As JSON has it, and as `Run.settings` shows it."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None or name not in _STORED_IF_SET
        }

    @property
    def part(self) -> tuple[int, int]:
        """Which shard the run is, and of how many. One that is not split is 0 of 1."""
        number, count = self.shard or (0, 1)
        return number, count

    @property
    def num_rows(self) -> int:
        """Of the finished log."""
        number, count = self.part
        return len(range(number, self.num_inputs, count))

    @property
    def stop_text(self) -> str:
        """The stopping rule as a log's column gives it: `none`, `within 0.1` or `at 0 0.25`."""
        if self.stop is None:
            return "none"
        if "radii" in self.stop:
            rule = "at"
            values = self.stop["radii"]
        else:
            rule = "within"
            values = self.stop["tolerance"]
        # Nine digits tell any two float32 numbers apart.
        return " ".join([rule, *(f"{value:.9g}" for value in np.ravel(values))])

    def changes(self, new: Self, *free: str) -> str:
        """Lists how the runs or their models differ, other than in the `free` settings."""
        names = [name for name in vars(self) if name not in (*_MAY_DIFFER, *FOR_READERS, *free)]
        # Another release may trace the same model into other operations.
        if not differences(self.versions, new.versions, _TRACERS):
            names.append("operations")
        if self.precision and new.precision:  # Logs before version 5 have none.
            names.insert(0, "precision")
        if found := differences(self._comparable(), new._comparable(), names):
            return found
        if not _same_logits(np.array(self.logits), np.array(new.logits)):
            return differences(vars(self), vars(new), ["logits"])
        if self.behaviour and new.behaviour:
            return _other_behaviour(np.array(self.behaviour), np.array(new.behaviour))
        return ""

    def precision_shown_by(self, new: Self) -> str | None:
        """For a log that does not record its precision: the new run's, if the logits show it.

        A model in half precision passes for its original in `changes`, as other hardware must.
        """
        return new.precision if self.has_very_logits(new.logits) else None

    def has_very_logits(self, logits: list[float]) -> bool:
        """Whether these are its own more closely than another precision would give them."""
        return _same_logits(np.array(self.logits), np.array(logits), _LAST_BITS)

    def may_be_wider_than(self, new: Self) -> bool:
        """Whether this log leaves open that it is in float32, while the new run is not."""
        is_narrow = new.precision not in (None, "float32", "float64")
        return is_narrow and not self.precision and not self.has_very_logits(new.logits)

    def other_statistics(self, new: Self) -> str:
        """Lists how the runs differ in what they do with their votes."""
        return differences(self._comparable(), new._comparable(), STATISTICS)

    def _comparable(self) -> dict[str, Any]:
        """The settings, with 0 among the radii of `StopAtRadii`, as it is since version 4."""
        comparable = dict(vars(self))
        if self.stop is not None and self.stop.get("radii"):
            radii = sorted({0.0, *self.stop["radii"]})
            comparable["stop"] = f"at {radii}"
        return comparable


# The type of each setting that has no default. JSON may hold a float as an integer.
REQUIRED_SETTINGS: dict[str, Any] = {
    field.name: numbers.Real if field.type is float else field.type
    for field in dataclasses.fields(Settings)
    if field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
}
RUN_FORMAT = Format("smoothjax run", 5, REQUIRED_SETTINGS)


def settings_path(log: Path) -> Path:
    """`run.tsv` keeps its settings in `run.tsv.json`."""
    return log.with_name(log.name + ".json")


def read_settings(log: Path, kind: Format = RUN_FORMAT) -> dict[str, Any]:
    """The settings of a log, or nothing if it has none."""
    path = settings_path(log)
    if not path.exists():
        return {}
    stored = kind.parse(path.read_bytes(), path)
    settings = Settings.of(stored)
    for name, is_valid in _validity(settings).items():
        if not is_valid:
            raise ValueError(f"{path} is damaged: `{name}` cannot be {stored[name]!r:.80}.")
    if isinstance(settings.seed, int):  # Versions 1 and 2 hold any key in the clear.
        return stored | {"seed": describe_seed(settings.seed)}
    return stored


def write_settings(log: Path, settings: Settings) -> None:
    write_stamped(log, RUN_FORMAT.stamp(settings.stored()))


def write_stamped(log: Path, stamped: Mapping[str, Any]) -> None:
    """Writes JSON with one setting on each line. Indenting would give each logit a line too."""
    entries = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in stamped.items())
    write_atomically(settings_path(log), f"{{\n{entries}\n}}\n".encode())


def _validity(settings: Settings) -> dict[str, bool]:
    """Whether each setting has a value that a run could have. The format has checked the types."""
    is_exact = settings.alpha == 0 and settings.num_selection_samples == 0
    return {
        "noise": isinstance(settings.noise.get("kind"), str),
        "num_samples": settings.num_samples > 0,
        "alpha": 0 < settings.alpha < 1 or is_exact,
        "top_k": settings.top_k is None or settings.top_k in range(1, 10**6),
        "bound": settings.bound in ("one_vs_rest", "runner_up"),
        "precision": settings.precision is None or _is_name(settings.precision),
        "independent_rows": isinstance(settings.independent_rows, bool),
        "stop": settings.stop is None or _is_rule(settings.stop),
        "shard": settings.shard is None or _is_shard(settings.shard),
        "shape": settings.shape is None or _is_shape(settings.shape),
        "columns": settings.columns is None or _are_columns(settings),
        "categorical": settings.categorical is None or _are_among_columns(settings),
        "classes": settings.classes is None or _are_classes(settings.classes),
        "behaviour": settings.behaviour == [] or _is_behaviour(settings.behaviour),
    }


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()


def _is_rule(stop: dict) -> bool:
    values = stop.get("radii", [stop.get("tolerance")])
    return isinstance(values, list) and all(isinstance(value, int | float) for value in values)


def _is_shard(shard: list) -> bool:
    if not _is_array(shard, (2,), int):
        return False
    number, count = shard
    return 0 <= number < count


def _is_shape(shape: object) -> bool:
    return isinstance(shape, list) and all(isinstance(size, int) and size >= 0 for size in shape)


def _are_columns(settings: Settings) -> bool:
    shape = settings.shape
    is_table = isinstance(shape, list) and len(shape) == 1
    return is_table and _is_array(settings.columns, tuple(shape or ()), str)


def _are_among_columns(settings: Settings) -> bool:
    if not isinstance(settings.categorical, list) or not isinstance(settings.columns, list):
        return False
    return all(title in settings.columns for title in settings.categorical)


def _are_classes(classes: object) -> bool:
    if isinstance(classes, dict):
        return all(isinstance(label, int) for label in classes.values())
    return isinstance(classes, list) and all(isinstance(name, str) for name in classes)


def _is_behaviour(behaviour: list) -> bool:
    return _is_array(behaviour, (BEHAVIOUR_ROWS, 3), int, float)


def _is_array(value: object, shape: tuple[int, ...], *types: type) -> bool:
    """Whether it is nested lists of this shape, with entries of these types."""
    array = np.array(value, object)
    return array.shape == shape and all(isinstance(entry, types) for entry in array.flat)


def _same_logits(old: np.ndarray, new: np.ndarray, share: float = ROUNDING) -> bool:
    if old.shape != new.shape:
        return False
    moved = np.abs(old - new).max() > share * np.abs(old).max()
    return not moved


def _other_behaviour(old: np.ndarray, new: np.ndarray) -> str:
    """Says so if the two differ by more than rounding. A row is a class and the top two logits."""
    flipped = old[:, 0] != new[:, 0]
    old_logits = old[:, 1:]
    new_logits = new[:, 1:]
    # Two classes that trade places have moved by little only if they were nearly tied.
    new_logits = np.where(flipped[:, None], new_logits[:, ::-1], new_logits)
    with jax.set_mesh(None):  # One device does this, whatever mesh the caller has set.
        gaps = np.asarray(jax.jit(gap)(old_logits, new_logits))
    is_rounding = (
        np.median(gaps) <= ROUNDING
        and np.mean(gaps > _JUMP) <= _MOST_JUMPED
        and np.mean(flipped) <= _MOST_FLIPPED
    )
    if is_rounding:
        return ""
    moved = np.sum((gaps > ROUNDING) | flipped)
    return f"the model's behaviour (it has other outputs on {moved} of {len(old)} noisy inputs)"
