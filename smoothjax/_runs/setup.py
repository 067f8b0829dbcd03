"""What comes before the first sample of a data set: its inputs, its job, and their description."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from smoothjax._data.admitting import check_data
from smoothjax._devices.hosts import check_same_everywhere, digest
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe_seed, versions
from smoothjax._planning.steps import make_job
from smoothjax._program.foreign import may_take_float64, rests_on_a_promise
from smoothjax._program.modules import Model
from smoothjax._program.narrowest import precision_of
from smoothjax._runs.behaviour import contradiction, describe_model, first_logits
from smoothjax._runs.inputs import Data, Shard
from smoothjax._runs.run import Run
from smoothjax._runs.settings import BEHAVIOUR_ROWS, Settings
from smoothjax._runs.tasks.task import Task
from smoothjax._runs.twins import OTHER_PRECISION, is_far_nearer, twin_of
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import seed_words
from smoothjax._sampling.question import Question
from smoothjax._validation import check_labels

_EXAMPLES = 8  # Inputs on which a model is tried, if its rows may depend on each other.


@dataclasses.dataclass(frozen=True)
class Setup:
    """A model that is ready to run on the chosen inputs of a data set."""

    key: jax.Array
    model: Model
    data: Data
    task: Task
    shard: Shard
    job: Job
    plan: Callable[..., Job]  # The same job for another `model`, or at another `batch_size`.

    @classmethod
    def of(
        cls,
        key: jax.Array,
        model: Model,
        data: Data,
        task: Task,
        question: Question,
        shard: Shard,
        *,
        batch_size: int | None,
        mesh: Mesh | None,
        width: int | None,
    ) -> Self:
        """Plans the job, and checks that the data suit the model."""
        num_own = len(shard.part_of(data.chosen))
        plan = functools.partial(
            make_job,
            question=question,
            model=model,
            batch=data.read(data.chosen[:_EXAMPLES]),
            noise=task.noise,
            batch_size=batch_size,
            share_noise=bool(task.options.share_noise),
            mesh=mesh,
            num_inputs=min(width or num_own, num_own),
        )
        setup = cls(key, model, data, task, shard, plan(), plan)
        task.check_logits(setup.num_logits)
        check_data(model, data.source, getattr(data.inputs, "classes", None), setup.num_logits)
        check_labels(data.labels, len(data.inputs), setup.num_logits)
        if may_take_float64(setup.job.voter.programs):
            data.check_large_values(model, task.noise)
        return setup

    @property
    def num_logits(self) -> int:
        return self.job.voter.output.shape[1]

    @property
    def own(self) -> np.ndarray:
        """The indices of this shard."""
        return self.shard.part_of(self.data.chosen)

    def settings_at(self, indices: np.ndarray) -> Settings:
        """The settings of a run on these inputs. It reads all of them, and refuses a bad one."""
        data = self.data
        of_inputs = data.describe(indices, self.task.noise, self.job.pooling)
        # Labels that come with the items are known only now.
        check_labels(data.labels, len(data.inputs), self.num_logits)
        return Settings(
            **vars(self.task.options),
            **of_inputs,
            **describe_model(self.model, self._describing_job(), data, indices),
            **data.names(self.model),
            calls_out=any(program.calls_out for program in self.job.voter.programs),
            seed=None if self.task.exact else _describe_key(self.key),
            ceiling=self.task.most(),
            versions=versions(),
            shard=list(self.shard) if self.shard.size > 1 else None,
        )

    def _describing_job(self) -> Job:
        """A description needs few rows, and a function's large batch would cost as many samples."""
        voter = self.job.voter
        if voter.rows > BEHAVIOUR_ROWS and rests_on_a_promise(voter.programs):
            return self.plan(batch_size=BEHAVIOUR_ROWS)
        return self.job

    def objection_to(self, run: Run) -> str:
        """Says how the model shows that some stored rows are not its own, if it does."""
        stored = run._settings
        differ = ""
        if stored is not None and stored.indices == digest([self.data.chosen]):
            differ = self.other_precision(stored, self.data.chosen)
        return differ or contradiction(self.job, self.data, run)

    def other_precision(self, stored: Settings, indices: np.ndarray) -> str:
        """Says so if a log of these indices, which records no precision, was made in another."""
        precision = precision_of(self.job.voter.programs)
        if stored.precision or precision is None or precision not in OTHER_PRECISION:
            return ""
        own = first_logits(self._describing_job(), self.data, indices)
        if stored.has_very_logits(own):
            return ""
        other = OTHER_PRECISION[precision]
        twin = twin_of(self.model, other)
        if twin is None:
            return ""
        twins = first_logits(self.plan(model=twin), self.data, indices)
        if not is_far_nearer(stored.logits, twins, own):
            return ""
        return f"precision (was {other}, as its logits show, now {precision})"

    def check_same_everywhere(self, settings: Settings, **others: object) -> None:
        """Requires that all processes made the same call. Their outputs may differ by rounding."""
        rounded = ("logits", "behaviour")
        exact = {name: value for name, value in vars(settings).items() if name not in rounded}
        texts = {name: repr(value) for name, value in (exact | others).items()}
        check_same_everywhere(self.job.layout.mesh, **texts)


def log_path(path: object, name: str = "path") -> Path | None:
    """The file that an argument names, if any."""
    if path is None:
        return None
    if not isinstance(path, PathLike):
        raise TypeError(f"`{name}` must be the path of a log, not a {type(path).__name__}.")
    return Path(path).expanduser()


def _describe_key(key: jax.Array) -> int | str:
    """The seed of `jax.random.key(seed)` if it is small, or else a fingerprint."""
    words = np.asarray(seed_words(key))
    if words.ndim > 1:
        return digest([words])
    high, low = words.tolist()
    return describe_seed(high << 32 | low)
