"""The certificate of `certify_top_k`. It samples as the usual one does, so votes can be reused."""

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._certification.stopping import Stop
from smoothjax._certification.top_k import check_k, top_k_level, top_k_score
from smoothjax._noise.base import Noise, Shape
from smoothjax._runs.settings import Options
from smoothjax._runs.tasks.class_task import ClassTask, where_certified
from smoothjax._runs.tasks.task import Evidence, LookCounts, Proven, Task, in_blocks
from smoothjax._sampling.question import Question
from smoothjax._validation import check_count


class TopKTask(ClassTask):
    """It certifies the label, from its votes and those of its `k` strongest rivals."""

    pattern = r"top-\d+"
    unit = Task.unit
    predicts_label = True
    shortfall = Task.shortfall  # The advice of `ClassTask` is for another bound.

    @staticmethod
    def claims(noise: Noise, options: Options) -> bool:
        return options.top_k is not None

    @property
    def name(self) -> str:
        return f"top-{self._k}"

    def ask(self, shape: Shape, stop: Stop | None) -> tuple[Question, Options]:
        asked = super().ask(shape, stop)
        top_k_level(self.noise, self._k, self.options.alpha)  # It checks the three.
        if stop is not None or self.options.bound != "one_vs_rest":
            raise ValueError(
                "`top_k` has a bound of its own, and cannot stop early. Leave out `bound` and "
                "`stop`."
            )
        return asked

    def check_logits(self, num_logits: int) -> None:
        check_k(self._k, num_logits)

    def prove(self, evidence: Evidence, slack: float) -> Proven:
        k = self._k
        samples = np.int32(self.options.num_samples)
        alpha_each = self.options.alpha / (k + 1)  # The label and each rival have a bound.
        noise = jax.device_get(self.noise)  # Its arrays must not pull the proof to their device.

        def radii_of(rows: np.ndarray) -> jax.Array:
            leading = [_leading_votes(evidence.votes[row], evidence.label[row], k) for row in rows]
            counts = np.array(leading, np.int32)
            score = top_k_score(counts[:, 0], counts[:, 1:], samples, alpha_each)
            # The slack must not turn an abstention into a certificate.
            return noise.radius(jnp.where(score > 0, score + slack, score))

        return where_certified(evidence.label, in_blocks(radii_of, len(evidence.label)))

    def most(self) -> float:
        zero = np.zeros(1, int)
        unanimous = Evidence(
            label=zero,
            candidate=zero,
            look=LookCounts(zero, zero, zero),  # This kind reads only the votes.
            votes=np.array([{0: self.options.num_samples}]),
        )
        return float(self.prove(unanimous, slack=0.0).radius[0])

    @property
    def _k(self) -> int:
        return check_count("top_k", self.options.top_k)


def _leading_votes(votes: dict[int, int], label: int, k: int) -> list[int]:
    """The votes of the label, and then those of its `k` strongest rivals."""
    rivals = sorted((count for class_, count in votes.items() if class_ != label), reverse=True)
    padded = rivals + [0] * k
    return [votes.get(label, 0), *padded[:k]]
