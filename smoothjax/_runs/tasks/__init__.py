"""The kinds of certificate that a log can hold. A new one is a file here, and an entry below."""

import re

import numpy as np

from smoothjax._certification.stopping import Stop
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.class_task import ClassTask
from smoothjax._runs.tasks.patch_task import PatchTask
from smoothjax._runs.tasks.task import Task
from smoothjax._runs.tasks.top_k_task import TopKTask
from smoothjax._sampling.question import Question

# `ClassTask` claims every run, so it comes last.
TASKS: tuple[type[Task], ...] = (PatchTask, TopKTask, ClassTask)


def task_for(noise: Noise, options: Options) -> Task:
    """The first task that claims a run."""
    kind = next(kind for kind in TASKS if kind.claims(noise, options))
    return kind(noise, options)


def pose(noise: Noise, given: Options, shape: Shape, stop: Stop | None) -> tuple[Task, Question]:
    """Checks the caller's options, for inputs of this shape. The task has them as a log would."""
    question, options = task_for(noise, given).ask(shape, stop)
    # The caller's numbers may be NumPy's or JAX's, which JSON cannot hold.
    plain = {name: np.asarray(value).item() for name, value in vars(options).items()}
    return task_for(noise, Options(**plain)), question


def task_named(name: str | None) -> type[Task]:
    """The kind behind a `Run.task`, which a log states even without its settings."""
    return next(kind for kind in TASKS if re.fullmatch(kind.pattern, name or ""))
