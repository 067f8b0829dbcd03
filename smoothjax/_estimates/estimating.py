"""The public function, which streams the inputs through the engine twice.

First up to a thousand *pilot* inputs get just their selection samples. Those show what effort the
budget pays for. Then every input goes as far as its coin takes it, from wherever its trail ends.
"""

import dataclasses
import functools

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from smoothjax._data.labelled import DataLike
from smoothjax._devices.hosts import to_numpy
from smoothjax._display import progress_bar
from smoothjax._estimates.journal import Journal, open_journal
from smoothjax._estimates.plan import Plan, default_radii
from smoothjax._estimates.result import Estimate
from smoothjax._estimates.thinning import Thinning, going_on, trails_of, with_goals
from smoothjax._estimates.trails import Trails, hurdles_of
from smoothjax._estimates.yardstick import Yardstick
from smoothjax._files.atomic import PathLike
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise
from smoothjax._program.modules import Model
from smoothjax._runs.begun import Begun, open_begun
from smoothjax._runs.behaviour import StoredVotes, replay
from smoothjax._runs.forecast import DEFAULT_BUDGET
from smoothjax._runs.inputs import Data, check_shard, warn_near_chance
from smoothjax._runs.reading import run_name
from smoothjax._runs.settings import Options
from smoothjax._runs.setup import Setup, log_path
from smoothjax._runs.tasks import pose
from smoothjax._sampling.keys import Phase, fold_in, phase_keys
from smoothjax._sampling.stream import Sampled, stream, unsampled
from smoothjax._validation import Context, Numbers, check_count, check_positive

_PILOT_INPUTS = 1000
_REPLAYED_INPUTS = 4  # Of a stored log, to see that its votes are this model's.
# Most inputs take few samples. With many at work, a round is still long, and refills are rare.
_FEWEST_AT_WORK = 256


def estimate(
    key: jax.Array,
    model: Model,
    inputs: DataLike,
    labels: ArrayLike | None,
    noise: Noise,
    *,
    num_samples: int = 100_000,
    budget: int = DEFAULT_BUDGET,
    radii: Numbers | None = None,
    context: Context = None,
    path: PathLike | None = None,
    every: int = 1,
    indices: Numbers | None = None,
    shard: tuple[int, int] | None = None,
    num_selection_samples: int = 100,
    alpha: float = 0.001,
    batch_size: int | None = None,
    share_noise: bool = False,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Estimate:
    """Estimates the table that `certify_dataset` would give, from a small part of its samples.

    Each input stops at random, and sooner if its votes leave little doubt. Those that go on are
    given more weight, to stand in for those that stopped. Arguments that are not listed here are
    those of `certify_dataset`.

    Guarantee:
        An estimate certifies no input. Its figures are unbiased: on average over where the inputs
        stop, each is exactly that of `certify_dataset` with the same key and options. That holds
        for any model. A standard error is itself estimated, and also covers the choice of inputs,
        as if they were a random sample.

    Args:
        num_samples: The estimation samples of the full run, which few inputs will really take.
        budget: The samples to spend on each input on average, its selection samples included. Four
            times as many roughly halve the error that comes from stopping. It is an aim, which
            is set before the inputs stop, and so is met only roughly.
        radii: Where the certified accuracy matters most. Any other radius can be asked for too,
            but has a larger error. By default, every half sigma.
        path: Where to write the log. An existing log is resumed. With a larger `budget`, it keeps
            all of its samples, and gives what a fresh estimate with that budget would.
    """
    part = check_shard(shard)
    file = log_path(path)
    data = Data.of(
        key,
        model,
        inputs,
        labels,
        noise,
        context=context,
        every=every,
        indices=indices,
        share_noise=share_noise,
    )
    options = Options(
        noise=describe(noise) or {},
        num_samples=num_samples,
        num_selection_samples=num_selection_samples,
        alpha=alpha,
        bound="one_vs_rest",
        share_noise=share_noise,
        stop=None,
    )
    task, _ = pose(noise, options, data.inputs.shape[1:], stop=None)
    if task.exact:
        raise ValueError(
            f"{type(noise).__name__} gives exact certificates from {task.options.num_samples} "
            "samples, so there is nothing to estimate. Use `certify_dataset`."
        )
    budget = _checked_budget(budget, num_selection_samples)
    yardstick = Yardstick(task)
    chosen_radii = default_radii(yardstick) if radii is None else _checked_radii(radii)
    plan = Plan.of(yardstick, chosen_radii)
    setup = Setup.of(
        key,
        model,
        data,
        task,
        Thinning.of(plan),
        part,
        batch_size=batch_size,
        mesh=mesh,
        width=None,
    )
    settings = setup.settings_at(data.chosen)
    setup.check_same_everywhere(settings, budget=budget, radii=chosen_radii)

    objection_to = functools.partial(_replay, setup, plan)
    with (
        open_journal(file, settings, chosen_radii, objection_to) as journal,
        open_begun(file, setup, settings.stored()) as begun,
    ):
        sampler = _Sampler(setup, journal, begun)
        pilot = journal.settings["pilot"] or sampler.sample_pilot(progress)
        effort = plan.prospects(np.array(pilot, int)).effort_for(budget)
        sampler.sample(setup.own, effort, progress)
        stored = journal.finish(setup.own, budget=budget, effort=effort, pilot=pilot)

    trails = journal.trails.at(setup.own)
    return Estimate(name=run_name(file), noise=noise, settings=stored, _trails=trails)


def _checked_budget(budget: int, num_selection_samples: int) -> int:
    budget = check_count("budget", budget)
    if budget <= num_selection_samples:
        raise ValueError(
            f"`budget` is {budget:,}, but every input first takes {num_selection_samples:,} "
            "selection samples. Raise `budget`, or lower `num_selection_samples`."
        )
    return budget


def _checked_radii(radii: Numbers) -> list[float]:
    check_positive("radii", radii, or_zero=True)
    return sorted({0.0, *np.ravel(radii).astype(float).tolist()})


def _replay(setup: Setup, plan: Plan, trails: Trails) -> str:
    """Describes stored votes that the model does not give again, if it finds any."""
    stored = []
    for row in np.flatnonzero(trails.lengths > 1)[:_REPLAYED_INPUTS]:
        look = trails.lengths[row] - 1
        samples = plan.looks[look]
        votes = {int(trails.label[row]): samples - int(trails.misses[row, look])}
        stored.append(StoredVotes(trails.indices[row], votes, is_whole=False, num_samples=samples))
    return replay(setup.job, setup.data, stored)


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Takes inputs through the engine, and puts their trails into the journal."""

    setup: Setup
    journal: Journal
    begun: Begun

    def sample_pilot(self, progress: bool) -> list[int]:
        """The `first_misses` of some inputs. All shards take the same ones, and so agree."""
        chosen = self.setup.data.chosen
        # Evenly spaced inputs could all be of one class.
        places = np.random.default_rng(0).permutation(len(chosen))[:_PILOT_INPUTS]
        indices = chosen[np.sort(places)]
        self.sample(indices, effort=0, progress=progress, is_pilot=True)
        trails = self.journal.trails.at(indices)
        warn_near_chance(trails.label, trails.candidate, self.setup.num_logits)
        return trails.first_misses.tolist()

    def sample(
        self, indices: np.ndarray, effort: int, progress: bool, is_pilot: bool = False
    ) -> None:
        """Takes each input as far as its coin goes with this effort."""
        job = self.setup.job
        data = self.setup.data
        known = self.journal.trails
        missing = indices[~np.isin(indices, known.indices[known.is_finished(effort)])]

        def start(numbers: np.ndarray) -> Sampled:
            sampled = going_on(
                unsampled(job, numbers), known, np.asarray(job.question.stretches.ends)
            )
            hurdles = hurdles_of(self._coins[numbers], effort)
            return with_goals(self.begun.resumed(sampled), data.labels[numbers], hurdles)

        bar = progress_bar(progress, "input", len(indices), len(indices) - len(missing))
        if is_pilot:
            bar.leave = False
            bar.set_description("pilot")
        with bar:
            for update in stream(job, data.read, start, missing, fewest_at_work=_FEWEST_AT_WORK):
                if update.finished is not None:
                    numbers = update.finished.numbers
                    self.journal.append(trails_of(update.finished, self._coins[numbers]))
                    bar.update(len(numbers))
                self.begun.follow(update)

    @functools.cached_property
    def _coins(self) -> np.ndarray:
        """One for each input of the data set, from a phase that no noise uses."""
        with jax.set_mesh(None):
            return to_numpy(_toss_coins(self.setup.data.keys)).astype(np.int64)


@jax.jit
def _toss_coins(keys: jax.Array) -> jax.Array:
    # The index goes in too, since inputs that share their noise have the same key.
    indices = np.arange(len(keys), dtype=np.uint32)
    return fold_in(phase_keys(keys, Phase.COIN), indices)[:, 0]
