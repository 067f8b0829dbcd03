"""The usual certificate, that of `certify`: the top class stays on top."""

import dataclasses

import jax
import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.certify import certification
from smoothjax._certification.statistics import ceiling, describe_shortfall, unchecked_radius
from smoothjax._certification.stopping import Stop, looks_up_to
from smoothjax._display import format_radius
from smoothjax._files.formats import describe
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.task import DIGITS, Chosen, Evidence, LookCounts, Proven, Task, in_blocks
from smoothjax._sampling.question import Findings, Question


class ClassTask(Task):
    """It certifies the class that the selection samples chose, at the best of its looks."""

    pattern = ""
    unit = "l{norm:g} radius"

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return True

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        options = self.options
        question = certification(
            self.noise,
            options.num_samples,
            options.num_selection_samples,
            options.alpha,
            options.bound,
            stop,
        )
        return question, dataclasses.replace(options, stop=describe(stop))

    def choose(self, findings: Findings) -> Chosen:
        notes = findings.notes
        return Chosen(notes.candidate, LookCounts(*notes.best_look.T))

    def prove(self, evidence: Evidence, slack: float) -> Proven:
        options = self.options
        look = evidence.look
        noise = jax.device_get(self.noise)  # Its arrays must not pull the proof to their device.
        planned, shares = looks_up_to(options.num_samples, options.stop is not None)
        # Each look has its own share of alpha.
        alpha_by_look = options.alpha * np.array(shares, np.float32)
        alphas = alpha_by_look.take(np.searchsorted(planned, look.samples), mode="clip")

        def radii_of(rows: np.ndarray) -> jax.Array:
            top = look.top[rows].astype(np.int32)
            samples = look.samples[rows].astype(np.int32)
            rival = look.rival[rows].astype(np.int32) if options.bound == "runner_up" else None
            return unchecked_radius(top, samples, rival, noise, alphas[rows], slack)

        radii = in_blocks(radii_of, len(look.samples))
        return where_certified(evidence.candidate, np.where(_is_possible(look, planned), radii, 0))

    def most(self) -> float:
        return ceiling(self.options.num_samples, self.noise, self.options.alpha)

    def shortfall(self, radius: float) -> str | None:
        options = self.options
        runner_up = options.bound == "runner_up"
        return describe_shortfall(radius, options.num_samples, self.noise, options.alpha, runner_up)


def _is_possible(look: LookCounts, planned: list[int]) -> np.ndarray:
    """Whether a run with these looks could give each row's counts. A damaged row proves nothing."""
    is_planned = np.isin(look.samples, planned)
    are_counts = (look.top >= 0) & (look.rival >= 0)
    return is_planned & are_counts & (look.top + look.rival <= look.samples)


def where_certified(classes: np.ndarray, radii: np.ndarray) -> Proven:
    """Rounds the radii down to the digits of a log, and abstains where that leaves nothing."""
    positive = np.where(radii > 0, radii, 0)  # Unlike a maximum, this turns NaN into 0 too.
    rounded = np.array([format_radius(radius, DIGITS) for radius in positive], float)
    return Proven(np.where(rounded > 0, classes, ABSTAIN), rounded)
