"""What comes before the first sample of a data set: its inputs, its job, and their description."""

import dataclasses
from pathlib import Path
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from smoothjax._data.intake import check_data
from smoothjax._devices.hosts import check_same_everywhere, digest
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe_seed, versions
from smoothjax._planning.steps import make_job
from smoothjax._program.modules import Model
from smoothjax._runs.behaviour import describe_model
from smoothjax._runs.inputs import Data, Shard
from smoothjax._runs.settings import Settings
from smoothjax._runs.tasks.task import Task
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
        job = make_job(
            question,
            model,
            data.read(data.chosen[:_EXAMPLES]),
            task.noise,
            batch_size=batch_size,
            share_noise=bool(task.options.share_noise),
            mesh=mesh,
            num_inputs=min(width or num_own, num_own),
        )
        setup = cls(key, model, data, task, shard, job)
        task.check_logits(setup.num_logits)
        check_data(model, data.source, getattr(data.inputs, "classes", None), setup.num_logits)
        check_labels(data.labels, len(data.inputs), setup.num_logits)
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
            **describe_model(self.model, self.job, data, indices),
            **data.names(self.model),
            calls_out=any(program.calls_out for program in self.job.voter.programs),
            seed=None if self.task.exact else _describe_key(self.key),
            ceiling=self.task.most(),
            versions=versions(),
            shard=list(self.shard) if self.shard.size > 1 else None,
        )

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
