"""The common entry of `certify` and its kin."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._devices.hosts import check_same_everywhere
from smoothjax._display import progress_bar
from smoothjax._noise.base import Noise
from smoothjax._planning.steps import make_batch, make_job
from smoothjax._program.modules import Model
from smoothjax._sampling.driver import Driver
from smoothjax._sampling.enclosed import run_enclosed
from smoothjax._sampling.engine import first_state
from smoothjax._sampling.question import Answer, Question
from smoothjax._validation import Context, is_enclosed


def ask(
    question: Question[Answer],
    key: jax.Array,
    model: Model,
    inputs: ArrayLike,
    noise: Noise,
    *,
    context: Context,
    batch_size: int | None,
    share_noise: bool = False,
    mesh: Mesh | None,
    progress: bool,
    on_slice: Callable[[float], None] = lambda _: None,
) -> Answer:
    """Answers a question. `on_slice` gets the share of the work that is done, and may raise."""
    batch = make_batch(key, inputs, context, noise, share_noise)
    job = make_job(
        question, model, batch, noise, batch_size=batch_size, share_noise=share_noise, mesh=mesh
    )
    size, each = len(batch.inputs), int(question.stretches.ends[-1])
    if is_enclosed(job, batch):
        return run_enclosed(job, batch)
    weights = [(member.program.weights, member.margin) for member in job.members]
    check_same_everywhere(
        job.layout.mesh, key=batch.keys, inputs=batch[:2], model=weights, noise=noise
    )
    driver = Driver(job, batch, first_state(job, size, size))
    done = np.zeros(size, bool)
    with progress_bar(progress, "sample", size * each, 0, scaled=True) as bar:
        while not done.all():
            while driver.is_ready:
                driver.start()
            done, position = (report := driver.wait()).done, report.position
            samples = int(np.where(done, each, position).sum(dtype=np.int64))
            bar.update(samples - bar.n)
            on_slice(samples / (size * each))
    return driver.answer()
