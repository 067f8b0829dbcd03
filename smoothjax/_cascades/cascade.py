"""A model made of stages, in which cheap ones answer most rows."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._certification.statistics import radius_from_counts
from smoothjax._data.intake import Intake, intake_of
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._planning.asking import ask
from smoothjax._pooling import pool, split_pooling
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._pytree import static_field
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Outputs
from smoothjax._staged import Staged, each_stage, lead_of
from smoothjax._validation import Context, check_count, check_inputs, check_labels, is_traced

_TRIED = np.linspace(0, 1, 101)  # Shares of the rows that a stage may pass on.


@dataclasses.dataclass(eq=False)
class Cascade(Staged):
    """A model whose first stage that is sure of a row answers it (after Horvath et al., 2022).

    A stage is sure if its top logit leads the next by at least its margin. The last stage answers
    the rest. In `certify` and its kin, a later stage runs only on the rows that reach it. Called as
    a function, as by `attack`, it runs every stage on every row, with the same result.

    Guarantee:
        The cascade is one base classifier, and a certificate is for it. It says nothing about any
        stage alone, so the cascade must also be what predicts. Fix the margins before certifying,
        on other inputs.

    Attributes:
        models: The stages, cheapest first. Each is any model that `certify` takes, with the same
            inputs and classes.
        margins: One for each stage but the last. Infinity passes every row on.
        average: Whether each stage uses the mean of its logits and those of the stages before. That
            is an ensemble which stops at a consensus.

    Examples:
        >>> rough, exact = lambda x: jnp.hstack([x, -x]), lambda x: jnp.hstack([x - 0.1, 0.1 - x])
        >>> print(sj.Cascade([rough, exact], [1.0])(jnp.array([[2.0], [0.05]])).argmax(1))
        [0 1]
    """

    intake: Intake | None = static_field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.models = tuple(self.models)
        for model in self.models:
            evaluation_copy(model)  # It refuses what is no model.
        xp = jnp if is_traced(self.margins) else np
        self.margins = margins = xp.array(self.margins, np.float32)
        if len(self.models) < 2 or margins.shape != (len(self.models) - 1,):
            raise ValueError(
                "A cascade needs two models or more, and a list with a margin for each but the "
                f"last. There are {len(self.models)} models, and margins of shape {margins.shape}."
            )
        if xp is np and not (margins >= 0).all():
            raise ValueError(f"`margins` must be zero or positive, not {margins}.")
        intakes = [intake_of(model) for model in self.models]
        named = [intake for intake in intakes if intake.classes is not None]
        if len(names := {repr(intake.classes) for intake in named}) > 1:
            raise ValueError(
                f"The stages name their classes differently: {' and '.join(sorted(names)):.200}. "
                "If the order is the same, set `intake = None` on all stages but one."
            )
        self.intake = next((intake for intake in intakes if intake != Intake()), None)
        if self.intake is not None and named:
            classes, guessed = named[0].classes, named[0].guessed
            self.intake = dataclasses.replace(self.intake, classes=classes, guessed=guessed)

    @classmethod
    def calibrate(
        cls,
        key: jax.Array,
        models: Sequence[Model],
        inputs: ArrayLike,
        noise: Noise,
        *,
        max_loss: float = 0.01,
        labels: ArrayLike | None = None,
        average: bool = False,
        context: Context = None,
        num_samples: int = 1000,
        progress: bool = False,
    ) -> "Cascade":
        """The cascade with the smallest margins that keep most of the last stage's radius.

        Every stage runs on every noisy copy of the inputs. The loss is measured at `num_samples`,
        and is an aim for other inputs and sizes. Other arguments are those of `certify`.

        Args:
            inputs: A few hundred that no stage was trained on, and that will not be certified.
            max_loss: The share of the average certified radius that may be given up.
            labels: Their classes. Without them, the last stage's answers count as right, and a gain
                on one input makes up for no loss on another. That gives larger margins.
        """
        check_noise(noise)
        if not 0 <= max_loss < 1:
            raise ValueError(f"`max_loss` is a share, such as 0.01, not {max_loss}.")
        x = check_inputs(inputs, integers=noise.accepts_integer_inputs)
        if labels is not None:
            check_labels(labels, len(x))
        whole = cls(models, [np.inf] * (len(models) - 1), average=average)
        intake_of(whole).check_pixels(x)
        side, rest = split_pooling(whole, noise, x.shape[1:])
        size = check_count("num_samples", num_samples)
        found = ask(
            _Verdicts(Stretches.of(Phase.SHARES, [size]), Outputs(size)), key,
            jax.tree_util.Partial(_verdicts, rest), pool(x, side), noise, context=context,
            batch_size=None, mesh=None, progress=progress,
        )  # fmt: skip
        votes, leads = np.asarray(found).transpose(3, 2, 0, 1)
        labels = None if labels is None else np.asarray(labels)
        return cls(models, _margins(votes, leads, labels, noise, max_loss), average=average)


def _verdicts(cascade: Staged, x: jax.Array, context: Context = None) -> jax.Array:
    """Each stage's class and lead, as `[rows, stages, 2]`."""
    pairs = (
        jnp.stack([logits.argmax(1).astype(jnp.float32), lead_of(logits)], -1)
        for logits in each_stage(cascade, x, context)
    )
    return jnp.stack(list(pairs), 1)


class _Verdicts(Question[jax.Array]):
    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return jnp.where(faults[:, None, None, None] == 0, findings.totals, jnp.nan)


def _margins(
    votes: np.ndarray, leads: np.ndarray, labels: np.ndarray | None, noise: Noise, max_loss: float
) -> list[float]:
    """From `[stages, inputs, samples]`. Going backwards, each stage gets its part of the loss."""
    if np.isnan(leads).any() or not leads.size:
        raise ValueError("Calibration needs some inputs, and finite logits from every stage.")
    truth = labels
    if truth is None:
        truth = np.array([np.bincount(row).argmax() for row in votes[-1].astype(int)])
    right, size = votes == truth[:, None], votes.shape[2]
    radii = np.asarray(radius_from_counts(np.arange(size + 1), size, noise))
    best, later, margins = radii[right[-1].sum(1)], right[-1], list[float]()
    if not best.any():
        raise ValueError("The last stage certifies no input, so no margin can be chosen.")
    for used, (own, lead) in enumerate(zip(right[-2::-1], leads[-2::-1], strict=True), 1):
        margin, allowed = np.inf, max_loss * used / (len(votes) - 1) * best.sum()
        for smaller in [*np.quantile(lead, _TRIED)[::-1], 0]:
            losses = best - radii[np.where(lead >= smaller, own, later).sum(1)]
            if (losses if labels is not None else np.maximum(losses, 0)).sum() > allowed:
                break
            margin = float(smaller)
        later, margins = np.where(lead >= margin, own, later), [margin, *margins]
    return margins
