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
from smoothjax._runs.tasks.task import DIGITS, Evidence, Task, in_blocks
from smoothjax._sampling.question import Findings, Question


class ClassTask(Task):
    pattern, unit = "", "l{norm:g} radius"

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return True

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        o = self.options
        samples = o.num_samples, o.num_selection_samples
        question = certification(self.noise, *samples, o.alpha, o.bound, stop)
        return question, dataclasses.replace(o, stop=describe(stop))

    def choose(self, findings: Findings) -> tuple[np.ndarray, np.ndarray | None]:
        return findings.notes.candidate, findings.notes.best_look.T

    def prove(self, evidence: Evidence, slack: float) -> tuple[np.ndarray, np.ndarray]:
        o, noise, (top, rival, samples) = self.options, jax.device_get(self.noise), evidence.look
        looks, shares = looks_up_to(o.num_samples, o.stop is not None)
        possible = np.isin(samples, looks) & (evidence.look >= 0).all(0) & (top + rival <= samples)
        levels = o.alpha * np.array(shares, np.float32)
        levels = levels.take(np.searchsorted(looks, samples), mode="clip")
        counts = evidence.look.astype(np.int32)

        def radius(rows: np.ndarray) -> jax.Array:
            top, rival, samples = counts[:, rows]
            rivals = rival if o.bound == "runner_up" else None
            return unchecked_radius(top, samples, rivals, noise, levels[rows], slack)

        return where_certified(
            evidence.candidate, np.where(possible, in_blocks(radius, len(top)), 0)
        )

    def most(self) -> float:
        return ceiling(self.options.num_samples, self.noise, self.options.alpha)

    def shortfall(self, radius: float) -> str | None:
        o, runner_up = self.options, self.options.bound == "runner_up"
        return describe_shortfall(radius, o.num_samples, self.noise, o.alpha, runner_up)


def where_certified(classes: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounds the radii down to the digits of a log, and abstains where that leaves nothing."""
    radii = np.array([format_radius(r, DIGITS) for r in np.where(radii > 0, radii, 0)], float)
    return np.where(radii > 0, classes, ABSTAIN), radii
