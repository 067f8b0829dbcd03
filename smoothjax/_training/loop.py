"""The epochs of one call of `fit`.

Each epoch runs its steps, stores the state and reports. The loop ends after the last epoch, or once
the held-out figure has stopped rising.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Generic

import jax
import numpy as np
from tqdm import tqdm

from smoothjax._data.labelled import Minibatch
from smoothjax._devices.hosts import digest
from smoothjax._files.atomic import PathLike
from smoothjax._noise.base import Shape
from smoothjax._training.best import BestEpoch
from smoothjax._training.feed import Feed
from smoothjax._training.held_out import HeldOut
from smoothjax._training.progress import Progress
from smoothjax._training.protocols import Metrics
from smoothjax._training.state import StateFile
from smoothjax._training.trainer import Module, Trainer

OnStep = Callable[[dict[str, float]], None]


@dataclasses.dataclass
class Loop(Generic[Module]):
    """A trainer with its batches, and all that is told of each step and epoch."""

    trainer: Trainer[Module]
    feed: Feed
    logits_shape: Shape
    held_out: HeldOut | None
    best: BestEpoch | None
    on_step: OnStep | None
    on_epoch: Callable[[Module, dict[str, float]], None] | None
    file: StateFile | None = None

    def keep_state(
        self, path: PathLike, epochs: int, settings: dict[str, object], together: bool
    ) -> StateFile:
        """Gives the loop its file, which is told all that a resuming call must match."""
        trainer = self.trainer
        with jax.set_mesh(None):
            frozen_digest = digest(trainer.frozen) if trainer.frozen else None
        step_digest = trainer.step_digest(self.feed.known.take(np.arange(self.feed.size)))
        settings = settings | {"frozen weights": frozen_digest, "keep_best": None}
        if self.best is not None and self.held_out is not None:
            # The stored figure will be compared with new ones, so they must be measured alike.
            settings["keep_best"] = self.best.criterion
            for name, value in self.held_out.describe().items():
                settings[f"validation {name}"] = value
        self.file = StateFile(
            path, epochs, settings, trainer.state, step_digest, together, self.best
        )
        return self.file

    def run(self, remaining: range, progress: bool) -> Module:
        """Trains through these epochs, which are counted from 0. Returns the model to keep."""
        best = self.best
        steps = self.feed.steps
        batches = self.feed.batches(remaining, self.logits_shape)
        epochs_done = remaining.start
        with Progress(progress, self.trainer.recipe, epochs_done * steps) as bar:
            for epoch in remaining:
                if best is not None and best.is_out_of_patience(best.peak, epochs_done):
                    break
                summary = self._take_steps(batches, epoch, bar.tick)
                epochs_done += 1
                summary |= self._store_and_validate(epochs_done)
                bar.show(summary)
                if self.on_epoch is not None:
                    self.on_epoch(self.trainer.model(), summary)

        model = self.trainer.model()
        if best is not None:
            best.put_into(model)
            if progress:
                tqdm.write(
                    f"Keeping epoch {best.peak.epoch} of {epochs_done}, whose {best.criterion} is "
                    f"{best.peak.figure:.3f}."
                )
        return model

    def _take_steps(
        self, batches: Iterator[Minibatch], epoch: int, tick: Callable[[], object]
    ) -> dict[str, float]:
        """Those of one epoch. Returns the mean of each metric."""
        steps = self.feed.steps
        totals: dict[str, float] = {"loss": 0.0}

        def report(number: int, metrics: Metrics) -> None:
            values = {name: float(value) for name, value in metrics.items()}
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + value
            if self.on_step is not None:
                self.on_step({"step": number + 1, "epoch": epoch + 1} | values)
            if not math.isfinite(totals["loss"]):
                raise FloatingPointError(
                    f"The loss became {totals['loss']} in epoch {epoch + 1}. Lower the learning "
                    "rate, clip the gradients, or normalise the inputs inside the model."
                )

        # Each step is reported only once the next has begun, which lets the device run ahead.
        numbers = range(epoch * steps, (epoch + 1) * steps)
        behind: Metrics = {}
        for number in numbers:
            metrics = self.trainer.step(number, next(batches))
            if number > numbers.start:
                report(number - 1, behind)
            behind = metrics
            tick()
        report(numbers[-1], behind)
        means = {name: total / steps for name, total in totals.items()}
        return {"epoch": epoch + 1} | means

    def _store_and_validate(self, epochs_done: int) -> dict[str, float]:
        """Returns the held-out figures. The state is stored as early as it can be."""
        if self.best is None or self.held_out is None:
            self._store(epochs_done)
            return {} if self.held_out is None else self.held_out.metrics(self.trainer.model())
        model = self.trainer.model()
        figures = self.held_out.metrics(model)
        self.best.consider(epochs_done, model, figures)
        self._store(epochs_done)
        return figures | {"best_epoch": self.best.peak.epoch}

    def _store(self, epochs_done: int) -> None:
        if self.file is not None:
            self.file.save(epochs_done, self.trainer.state)
