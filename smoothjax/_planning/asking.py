"""The common entry of `certify` and its kin: check the arguments, plan a job, and run it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._data.admitting import admitted
from smoothjax._data.exact_values import TakesExactValues, with_exact_values
from smoothjax._data.large_values import check_clean_values, check_context_values
from smoothjax._data.suiting import check_suited
from smoothjax._devices.hosts import check_same_everywhere
from smoothjax._display import progress_bar
from smoothjax._noise.base import Noise, check_noise
from smoothjax._planning.any_number import has_symbolic_size, one_by_one
from smoothjax._planning.steps import make_job
from smoothjax._program.enclosing import is_enclosed
from smoothjax._program.foreign import may_take_float64
from smoothjax._program.modules import Model
from smoothjax._sampling.driver import Driver, Slots
from smoothjax._sampling.enclosed import run_enclosed
from smoothjax._sampling.engine import first_state
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import input_keys
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Answer, Question
from smoothjax._validation import Context, check_context, check_inputs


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
    """Answers a question. `on_slice` gets the share of the work that is done, and may raise.

    It needs the caller's own inputs and context, to keep or refuse what float32 would change.
    """
    if has_symbolic_size(inputs):

        def of_some(keys: jax.Array, some: jax.Array, their_context: Context) -> Answer:
            return ask(
                question,
                keys,
                model,
                some,
                noise,
                context=their_context,
                batch_size=batch_size,
                mesh=mesh,
                progress=False,
            )

        return one_by_one(of_some, key, inputs, context, share_noise)

    inputs = admitted(model, inputs)
    batch = make_batch(key, inputs, context, noise, share_noise)
    check_suited(model, inputs, noise, context)
    if isinstance(model, TakesExactValues):
        exact = with_exact_values(inputs, check_context(context, len(batch.inputs)), noise)
        batch = batch._replace(context=jax.tree.map(jnp.asarray, exact))
    job = make_job(
        question, model, batch, noise, batch_size=batch_size, share_noise=share_noise, mesh=mesh
    )
    if may_take_float64(job.voter.programs):
        check_clean_values(model, inputs, noise)
        check_context_values(model, check_context(context, len(batch.inputs)))
    if is_enclosed(job, batch):
        return run_enclosed(job, batch)
    check_same_everywhere(
        job.layout.mesh,
        key=batch.keys,
        inputs=(batch.inputs, batch.context),
        model=job.voter,
        noise=noise,
    )
    return run_in_slices(job, batch, progress, on_slice)


def make_batch(
    key: jax.Array, inputs: ArrayLike, context: Context, noise: Noise, share_noise: bool
) -> Batch:
    """Checks the inputs and their context, and derives their keys."""
    check_noise(noise)
    array = check_inputs(inputs, integers=noise.accepts_integer_inputs)
    size = len(array)
    context = jax.tree.map(jnp.asarray, check_context(context, size))
    return Batch(array, context, input_keys(key, size, share_noise))


def run_in_slices(
    job: Job[Answer],
    batch: Batch,
    progress: bool = False,
    on_slice: Callable[[float], None] = lambda _: None,
) -> Answer:
    """Runs a job from Python, to its end."""
    size = len(batch.inputs)
    each = int(job.question.stretches.ends[-1])
    driver = Driver(job, Slots(batch, first_state(job, size, size)))
    done = np.zeros(size, bool)
    with progress_bar(progress, "sample", size * each, 0, scaled=True) as bar:
        while not done.all():
            while driver.is_ready:
                driver.start()
            end = driver.wait()
            done = end.done
            # An input that has stopped early counts as if it had had all of its samples.
            samples = int(np.where(done, each, end.position).sum(dtype=np.int64))
            bar.update(samples - bar.n)
            on_slice(samples / (size * each))
    return driver.answer()
