"""The certificate of `certify_patch`, whose radius is the side of a patch."""

import dataclasses

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.patch import largest_patch, patch_question
from smoothjax._certification.stopping import Stop
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.task import NO_CLASS, Evidence, Task, in_blocks
from smoothjax._sampling.question import Findings, Question


class PatchTask(Task):
    noise: Bands
    pattern, unit, exact = "patch", "patch size", True

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return isinstance(noise, Bands)

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        if (stop, self.options.top_k, self.options.bound) != (None, None, "one_vs_rest"):
            raise ValueError(
                "`Bands` gives exact certificates. Use it without `stop`, `bound` or `top_k`."
            )
        question = patch_question(self.noise, shape)
        exact = dataclasses.replace(self.options, num_samples=shape[self.noise.axis], alpha=0.0)
        return question, dataclasses.replace(exact, num_selection_samples=0, share_noise=False)

    def choose(self, findings: Findings) -> tuple[np.ndarray, None]:
        return np.asarray(findings.totals)[:, :-1].argmax(1), None

    def prove(self, evidence: Evidence, slack: float) -> tuple[np.ndarray, np.ndarray]:
        # Only the order of the classes matters, so one without votes needs no column, except 0.
        size, band = len(evidence.votes), self.noise.band
        classes = np.full((size, self.options.num_samples + 2), ABSTAIN)
        counts = np.zeros(classes.shape, np.int32)
        for row, votes in enumerate(evidence.votes):
            named = sorted({0, *votes} - {NO_CLASS})[: classes.shape[1] - 1]
            classes[row, : len(named)] = named
            counts[row, : len(named)] = [votes.get(c, 0) for c in named]
            counts[row, -1] = votes.get(NO_CLASS, 0)
        column, side = in_blocks(lambda r: np.stack(largest_patch(counts[r], band), 1), size, 2).T
        return classes[np.arange(size), column.astype(int)], side

    def most(self) -> float:
        return float(max(self.options.num_samples // 2 - self.noise.band + 1, 0))
