"""The certificate of `certify_top_k`. It samples as the usual one does, so votes can be reused."""

import jax
import numpy as np

from smoothjax._certification.stopping import Stop
from smoothjax._certification.top_k import check_k, top_k_level, top_k_score
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.class_task import ClassTask, where_certified
from smoothjax._runs.tasks.task import Evidence, Task, in_blocks
from smoothjax._sampling.question import Question
from smoothjax._validation import check_count


class TopKTask(ClassTask):
    pattern, unit, predicts_label = r"top-\d+", Task.unit, True
    shortfall = Task.shortfall

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return options.top_k is not None

    @property
    def name(self) -> str:
        return f"top-{self._k}"

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        asked = super().ask(shape, stop)
        top_k_level(self.noise, self._k, self.options.alpha)
        if stop is not None or self.options.bound != "one_vs_rest":
            raise ValueError(
                "`top_k` has a bound of its own, and cannot stop early. Leave out `bound` and "
                "`stop`."
            )
        return asked

    def check_logits(self, num_logits: int) -> None:
        check_k(self._k, num_logits)

    def prove(self, evidence: Evidence, slack: float) -> tuple[np.ndarray, np.ndarray]:
        k, samples, noise = self._k, np.int32(self.options.num_samples), jax.device_get(self.noise)

        def leading(row: int) -> list[int]:
            label, votes = evidence.label[row], evidence.votes[row]
            rivals = sorted((count for c, count in votes.items() if c != label), reverse=True)
            return [votes.get(label, 0), *rivals, *[0] * k][: k + 1]

        def radii(rows: np.ndarray) -> jax.Array:
            counts = np.array([leading(row) for row in rows], np.int32)
            score = top_k_score(counts[:, 0], counts[:, 1:], samples, self.options.alpha / (k + 1))
            return noise.radius(score + slack * (score > 0))

        return where_certified(evidence.label, in_blocks(radii, len(evidence.label)))

    def most(self) -> float:
        zero, votes = np.zeros(1, int), np.array([{0: self.options.num_samples}])
        return float(self.prove(Evidence(zero, zero, zero, votes), 0.0)[1][0])

    @property
    def _k(self) -> int:
        return check_count("top_k", self.options.top_k)
