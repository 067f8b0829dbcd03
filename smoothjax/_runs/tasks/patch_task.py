"""The certificate of `certify_patch`, whose radius is the side of a patch."""

import dataclasses

import numpy as np

from smoothjax._certification.certificate import ABSTAIN
from smoothjax._certification.patch import largest_patch, patch_question
from smoothjax._certification.stopping import Stop
from smoothjax._noise.bands import Bands
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.task import NO_CLASS, Chosen, Evidence, Proven, Task, in_blocks
from smoothjax._sampling.question import Findings, Question


class PatchTask(Task):
    """Each position of the band votes once, so nothing is random and nothing can fail."""

    noise: Bands
    pattern = "patch"
    unit = "patch size"
    exact = True

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return isinstance(noise, Bands)

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        options = self.options
        if stop is not None or options.top_k is not None or options.bound != "one_vs_rest":
            raise ValueError(
                "`Bands` gives exact certificates. Use it without `stop`, `bound` or `top_k`."
            )
        question = patch_question(self.noise, shape)
        # Options without effect get fixed values, so that runs which differ in them are alike.
        stored = dataclasses.replace(
            options,
            num_samples=shape[self.noise.axis],
            num_selection_samples=0,
            alpha=0.0,
            share_noise=False,
        )
        return question, stored

    def choose(self, findings: Findings) -> Chosen:
        class_votes = np.asarray(findings.totals)[:, :-1]  # The last column is that of NaN.
        return Chosen(class_votes.argmax(1), best_look=None)

    def prove(self, evidence: Evidence, slack: float) -> Proven:
        size = len(evidence.votes)
        classes, counts = self._as_table(evidence.votes)

        def winner_and_side(rows: np.ndarray) -> np.ndarray:
            return np.stack(largest_patch(counts[rows], self.noise.band), axis=1)

        column, side = in_blocks(winner_and_side, size, 2).T
        # The column of an abstention is -1, and the last of `classes` holds `ABSTAIN`.
        return Proven(classes[np.arange(size), column.astype(int)], side)

    def _as_table(self, votes_by_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the class of each column and its votes. The last column is that of NaN.

        A log does not say how many classes there are. But only their order matters, since the lower
        one wins a tie. So a class without votes needs no column, except class 0.
        """
        most_classes = self.options.num_samples + 1
        classes = np.full((len(votes_by_row), most_classes + 1), ABSTAIN)
        counts = np.zeros(classes.shape, np.int32)
        for row, votes in enumerate(votes_by_row):
            present = sorted({0, *votes} - {NO_CLASS})[:most_classes]
            classes[row, : len(present)] = present
            counts[row, : len(present)] = [votes.get(class_, 0) for class_ in present]
            counts[row, -1] = votes.get(NO_CLASS, 0)
        return classes, counts

    def most(self) -> float:
        side = self.options.num_samples // 2 - self.noise.band + 1
        return float(max(side, 0))
