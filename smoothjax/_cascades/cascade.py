"""The public `Cascade`.

Called as a function, it runs every stage on every row, so that it can be differentiated. In
`certify` and its kin, planning asks it for its parts and for its voter, which does less work.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._cascades.margins import choose_margins
from smoothjax._cascades.routing import Routed
from smoothjax._cascades.rule import Rule, check_stage, lead_of
from smoothjax._data.admitting import admitted
from smoothjax._data.intake import Intake, intake_of
from smoothjax._data.matching import check_same_columns
from smoothjax._noise.base import Noise, Shape, check_noise
from smoothjax._planning.asking import ask
from smoothjax._pooling import MayPool, Pooled, pool, split_model, split_pooling
from smoothjax._program.modules import Model, evaluation_copy
from smoothjax._program.tracing import call_model
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.keys import Phase
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Outputs
from smoothjax._validation import (
    Context,
    Numbers,
    check_count,
    check_inputs,
    check_labels,
    is_traced,
)
from smoothjax._voters.composite import Composite
from smoothjax._voters.direct import DirectVoter


@dataclasses.dataclass(eq=False)
class Cascade(Pytree, Composite, MayPool):
    """A model in stages, where a row goes on until a stage is sure (after Horvath et al., 2022).

    A stage is sure if its top logit leads the next by at least its margin. The last stage answers
    the rest. When you certify or predict, a later stage runs only on the rows that reach it, which
    saves time. When the cascade is called as a function, as by `attack`, every stage runs on every
    row. The result is the same.

    Guarantee:
        The cascade is one base classifier, and a certificate is for it. It says nothing about any
        stage alone, so the cascade must also be what predicts. Fix the margins before certifying,
        on other inputs.

    Attributes:
        models: The stages, cheapest first. Each is any model that `certify` takes, with the same
            inputs and classes.
        margins: One for each stage but the last. Infinity passes every row on.
        average: Whether each stage uses the mean of its logits and those of the stages before. That
            makes an ensemble, which stops once its members agree clearly enough.

    Examples:
        >>> rough, exact = lambda x: jnp.hstack([x, -x]), lambda x: jnp.hstack([x - 0.1, 0.1 - x])
        >>> print(sj.Cascade([rough, exact], [1.0])(jnp.array([[2.0], [0.05]])).argmax(1))
        [0 1]
    """

    models: Sequence[Model]
    margins: Numbers
    _: dataclasses.KW_ONLY
    average: bool = static_field(default=False)
    intake: Intake | None = static_field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self.models = tuple(self.models)
        for model in self.models:
            evaluation_copy(model)  # It refuses what is no model.
        self.margins = _checked_margins(self.margins, len(self.models))
        self.intake = _common_intake(self.models)

    def __call__(self, x: jax.Array, context: Context = None) -> jax.Array:
        # Keep the margins after all the stages. Stored fingerprints depend on the order of arrays.
        *earlier, answer = self._logits_by_stage(x, context)
        for number in reversed(range(len(earlier))):  # So the first that is sure has the last word.
            is_sure = self._rule.is_sure(number, earlier[number])
            answer = jnp.where(is_sure[:, None], earlier[number], answer)
        return answer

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

        Every stage runs on every noisy copy of the inputs. The loss of radius is measured on them,
        at `num_samples`. On other inputs, or with other numbers of samples, it may differ. Other
        arguments are those of `certify`.

        Args:
            inputs: A few hundred that no stage was trained on, and that will not be certified.
            max_loss: The share of the average certified radius that may be given up.
            labels: Their classes. Without them, the last stage's answers count as right, and a gain
                on one input cannot make up for a loss on another. That gives larger margins.
        """
        check_noise(noise)
        if not 0 <= max_loss < 1:
            raise ValueError(f"`max_loss` is a share, such as 0.01, not {max_loss}.")
        whole = cls(models, [np.inf] * (len(models) - 1), average=average)
        x = check_inputs(admitted(whole, inputs), integers=noise.accepts_integer_inputs)
        if labels is not None:
            check_labels(labels, len(x))
            labels = np.asarray(labels)
        size = check_count("num_samples", num_samples)
        side, rest = split_pooling(whole, noise, x.shape[1:])
        found = ask(
            _AllOutputs(Stretches.of(Phase.SHARES, [size]), Outputs(size)),
            key,
            jax.tree_util.Partial(_votes_and_leads, rest),
            pool(x, side),
            noise,
            context=context,
            batch_size=None,
            mesh=None,
            progress=progress,
        )
        votes, leads = np.asarray(found).transpose(3, 2, 0, 1)  # Each [stages, inputs, samples].
        return cls(models, choose_margins(votes, leads, labels, noise, max_loss), average=average)

    @property
    def _rule(self) -> Rule:
        return Rule(cast(jax.Array, self.margins), self.average)

    def _logits_by_stage(self, x: jax.Array, context: Context) -> list[jax.Array]:
        """What each stage would answer with, on every row."""
        by_stage: list[jax.Array] = []
        for number, stage in enumerate(self.models):
            own = call_model(stage, x, context)
            before = by_stage[-1] if by_stage else None
            check_stage(jnp.shape(own), jnp.shape(own if before is None else before))
            by_stage.append(self._rule.logits(number, own, before))
        return by_stage

    def _parts(self) -> Sequence[Model] | None:
        # A subclass with a `__call__` of its own is a model like any other.
        return self.models if type(self).__call__ is Cascade.__call__ else None

    def _voter(self, parts: Sequence[DirectVoter]) -> Routed:
        return Routed.of(parts, Rule(jnp.asarray(self.margins, jnp.float32), self.average))

    def _split_pooling(self, shape: Shape) -> Pooled | None:
        """Only if all stages pool alike, since they must all see the same noisy copy."""
        each = [split_model(stage, shape) for stage in self._parts() or ()]
        sides = {pooled.side for pooled in each}
        if len(sides) != 1 or sides == {1}:
            return None
        rest = copy.copy(self)
        rest.models = tuple(pooled.rest for pooled in each)
        return Pooled(sides.pop(), rest)


def _checked_margins(margins: Numbers, num_stages: int) -> jax.Array | np.ndarray:
    traced = is_traced(margins)
    array = jnp.array(margins, np.float32) if traced else np.array(margins, np.float32)
    if num_stages < 2 or array.shape != (num_stages - 1,):
        raise ValueError(
            "A cascade needs two models or more, and a list with a margin for each but the "
            f"last. There are {num_stages} models, and margins of shape {array.shape}."
        )
    if not traced and not (array >= 0).all():
        raise ValueError(f"`margins` must be zero or positive, not {array}.")
    return array


def _common_intake(stages: Sequence[Model]) -> Intake | None:
    """That of the first stage that has one, with the classes of any stage that names them."""
    check_same_columns(stages, "The stages")
    intakes = [intake for intake in map(intake_of, stages) if intake != Intake()]
    named = [intake for intake in intakes if intake.classes is not None]
    names = sorted({repr(intake.classes) for intake in named})
    if len(names) > 1:
        raise ValueError(
            f"The stages name their classes differently: {' and '.join(names):.200}. "
            "If the order is the same, set `intake = None` on all stages but one."
        )
    if named:
        return dataclasses.replace(intakes[0], classes=named[0].classes, guessed=named[0].guessed)
    return intakes[0] if intakes else None


def _votes_and_leads(cascade: Cascade, x: jax.Array, context: Context = None) -> jax.Array:
    """Each stage's class and lead, as `[rows, stages, 2]`."""
    pairs = [
        jnp.stack([logits.argmax(1).astype(jnp.float32), lead_of(logits)], axis=-1)
        for logits in cascade._logits_by_stage(x, context)
    ]
    return jnp.stack(pairs, axis=1)


class _AllOutputs(Question[jax.Array]):
    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return jnp.where(faults[:, None, None, None] == 0, findings.totals, jnp.nan)
