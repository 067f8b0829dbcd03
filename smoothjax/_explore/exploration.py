"""What the explorer shows of one model, as arrays."""

import dataclasses

import numpy as np

from smoothjax._certification.certificate import Certificate
from smoothjax._noise.base import Noise


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Exploration:
    """What the widget of `explore` shows. Its method `result` returns this.

    Each array is a batch of one, so it can be passed to the model or to `certify` as it is. A
    table's columns are in the order that the model takes them.

    Attributes:
        index: The place of the input among all inputs.
        input: The input, as the model gets it.
        noise: The noise, at the chosen scale.
        certificate: What `certify` gives for the input.
        votes: Those of each class.
        gradient: Where a change of the input helps the class with the most votes. It is None
            under `Ablation`, and for an input that is not finite.
        gradient_of: `"soft radius"`, or `"share of the votes"` if the model has no gradient. Where
            the votes are almost unanimous, that share is taken under up to eight times the noise.
        attacked: The input after the attack. This and the rest are None without an attack.
        perturbation: `attacked - input`.
        attacked_votes: Those of each class for `attacked`, from fresh noise.
        attack_length: The length of `perturbation`, in the norm of the noise. It is in sigmas if
            the columns have different ones.
        answer_changed: Whether another class is clearly ahead after the attack. If so,
            `attack_length` is an upper bound on the true radius. If not, that proves nothing.
    """

    index: int
    input: np.ndarray
    noise: Noise
    certificate: Certificate
    votes: np.ndarray
    gradient: np.ndarray | None = None
    gradient_of: str | None = None
    attacked: np.ndarray | None = None
    perturbation: np.ndarray | None = None
    attacked_votes: np.ndarray | None = None
    attack_length: float | None = None
    answer_changed: bool | None = None
