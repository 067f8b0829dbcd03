"""How a quantised model compares with its original, on the same noisy copies.

Both run in the engine, as they would in `certify`. Nothing here changes the model, so it is the
same on every run although the timings are not.
"""

import dataclasses
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from smoothjax._noise.base import Noise, Shape
from smoothjax._planning.asking import run_in_slices
from smoothjax._planning.steps import make_job
from smoothjax._program.modules import Model
from smoothjax._sampling.job import Job
from smoothjax._sampling.keys import Phase, fold_in
from smoothjax._sampling.noisy_rows import Batch
from smoothjax._sampling.question import Findings, Question, Stretches
from smoothjax._sampling.tally import Outputs, Votes

_LEAST_AGREEMENT = 0.9
_TRIAL_COPIES = 8
_CLOSE = 0.1  # A single number agrees if it is within this share of the numbers' deviation.


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizationReport:
    """What `quantize` measured. Printing it gives a sentence.

    Attributes:
        dtype: The name of the type that was asked for.
        agreement: The share of the noisy copies on which the two models voted alike. For a model
            that returns one number, the two count as alike if they differ by less than a tenth of
            those numbers' standard deviation.
        copies: How many were compared. None of them took part in the calibration.
        samples_per_second: The quantised model's speed when it is certified, from one short timing.
        original_samples_per_second: That of the original.
    """

    dtype: str
    agreement: float
    copies: int
    samples_per_second: float
    original_samples_per_second: float

    @property
    def speedup(self) -> float:
        return self.samples_per_second / self.original_samples_per_second

    def __str__(self) -> str:
        return (
            f"In {self.dtype}, the votes agree with the original's on {self.agreement:.1%} of "
            f"{self.copies:,} fresh noisy copies. It runs at {self.speedup:.2f} times the speed: "
            f"{self.samples_per_second:,.0f} samples a second, against "
            f"{self.original_samples_per_second:,.0f}."
        )


def complaints(report: QuantizationReport) -> list[str]:
    """What is bad about the result, and what to try."""
    found = []
    if report.agreement < _LEAST_AGREEMENT:
        finer = {"int8": 'dtype="bfloat16"', "bfloat16": 'dtype="float16"'}.get(report.dtype)
        found.append(
            f"The votes in {report.dtype} agree badly with the original's: on "
            f"{report.agreement:.1%} of {report.copies:,} noisy copies. Certificates of the "
            "quantised model hold, but it may be less accurate. Try more varied `inputs`"
            + (f", or `{finer}`." if finer else ", or keep the original.")
        )
    if report.speedup < 1:
        found.append(
            f"In {report.dtype} the model is slower than the original here, at "
            f"{report.speedup:.2f} times its speed. Keep the original, or try another `dtype`: "
            "int8 suits a CPU with VNNI or AMX, and bfloat16 a GPU. Small networks gain least."
        )
    return found


class _Trial(NamedTuple):
    outputs: np.ndarray  # Of each copy.
    samples_per_second: float


def compare(
    original: Model, quantized: Model, batch: Batch, noise: Noise, dtype: str, copies: int
) -> QuantizationReport:
    """Runs both on about so many copies."""
    each = math.ceil(copies / (2 * len(batch.inputs)))
    before = _try(original, batch, noise, each)
    after = _try(quantized, batch, noise, each)
    return QuantizationReport(
        dtype=dtype,
        agreement=float(_agree(before.outputs, after.outputs).mean()),
        copies=len(before.outputs),
        samples_per_second=after.samples_per_second,
        original_samples_per_second=before.samples_per_second,
    )


def check_rows_are_independent(model: Model, batch: Batch, noise: Noise) -> None:
    """Refuses BatchNorm in training mode and the like, which tracing one row would hide."""
    _job(model, batch, noise, each=_TRIAL_COPIES)


def _job(model: Model, batch: Batch, noise: Noise, each: int) -> Job[jax.Array]:
    question = _Copies(Stretches.of(Phase.QUANTIZE, [each]), Outputs(each))
    return make_job(question, model, batch, noise, batch_size=None, share_noise=False, mesh=None)


def _try(model: Model, batch: Batch, noise: Noise, each: int) -> _Trial:
    """Two runs with `each` copies of every input. The first compiles, and the second is timed."""
    job = _job(model, batch, noise, each)
    outputs = []
    for run in (1, 2):  # The calibration had the batch's own keys.
        fresh = batch._replace(keys=jax.block_until_ready(fold_in(batch.keys, run)))
        start = time.perf_counter()
        found = np.asarray(run_in_slices(job, fresh))
        seconds = time.perf_counter() - start
        outputs.append(found.reshape(-1, *found.shape[2:]))
    return _Trial(np.concatenate(outputs), len(outputs[-1]) / seconds)


def _agree(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    if before.ndim == 1 or before.shape[-1] == 1:
        return np.abs(after - before) <= _CLOSE * before.std()
    first = Votes().read(jnp.asarray(before), jnp.bool_(True))
    second = Votes().read(jnp.asarray(after), jnp.bool_(True))
    is_a_class = first < before.shape[-1]  # Two votes for no class are no agreement.
    return np.asarray((first == second) & is_a_class)


class _Copies(Question[jax.Array]):
    """Asks for the model's outputs on each noisy copy."""

    def answer(
        self, noise: Noise, shape: Shape, findings: Findings, faults: jax.Array
    ) -> jax.Array:
        return findings.totals
