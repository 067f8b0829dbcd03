"""Everything that stays the same in a call while inputs come and go."""

import dataclasses
from typing import Generic

import jax
import jax.numpy as jnp

from smoothjax._backend.tuning import Options
from smoothjax._devices.layout import Layout
from smoothjax._guards.rows import RowGuard, Rows
from smoothjax._noise.base import Noise
from smoothjax._pooling import pool, pooled_size
from smoothjax._program.interpreter import Interpreter
from smoothjax._program.program import Program
from smoothjax._pytree import Pytree, static_field
from smoothjax._sampling.forward import Batch, Sharing
from smoothjax._sampling.question import Answer, Question
from smoothjax._staged import lead_of, mixed


@dataclasses.dataclass(frozen=True)
class Member(Pytree):
    """A traced model, or one of the models of a cascade.

    Attributes:
        guard: How it runs if its rows were not proved independent.
        margin: The lead that it needs to answer a row. None for the last, which answers all.
        averaged: How many earlier members its logits are averaged with.
        cost: About how many calls of the first member one of its own takes.
    """

    program: Program
    guard: RowGuard | None
    margin: jax.Array | None = None
    averaged: int = static_field(default=0)
    cost: int = static_field(default=1)

    @property
    def is_audited(self) -> bool:
        return self.guard is not None and self.guard.audits


@dataclasses.dataclass(frozen=True)
class Job(Pytree, Generic[Answer]):
    """The model, the question, and how they run.

    Attributes:
        members: One, unless the model is a cascade.
        options: The compiler options for XLA.
        fused: Whether the convolutions are folded, for oneDNN or cuDNN to fuse.
        pooling: The side of the pooling that comes before the noise, and is in no program.
        width: The most inputs that are at work together. Later slots wait. None means all.
    """

    members: tuple[Member, ...]
    noise: Noise
    question: Question[Answer]
    layout: Layout = static_field()
    interpreter: Interpreter = static_field()
    sharing: Sharing = static_field()
    options: Options = static_field()
    fused: bool = static_field()
    pooling: int = static_field()
    width: int | None = static_field(default=None)

    @property
    def program(self) -> Program:
        """The first member's, which every row goes through."""
        return self.members[0].program

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        """What a call of the model gives. A cascade's logits are float32."""
        own = self.program.output
        return own if len(self.members) == 1 else jax.ShapeDtypeStruct(own.shape, jnp.float32)

    def pooled(self, batch: Batch) -> Batch:
        """The inputs that the noise is added to."""
        return batch._replace(inputs=pool(batch.inputs, self.pooling))

    def judged(self, batch: Batch) -> jax.Array:
        """The inputs as the noise must accept them."""
        return pooled_size(batch.inputs, self.pooling)

    def outputs(self, rows: Rows) -> jax.Array:
        """The whole model on one batch that casts no vote, and so is not audited."""
        first, *later = self.members
        outputs, doubtful = self._call(first, rows), jnp.ones(self.program.rows, bool)
        for before, member in zip(self.members, later, strict=False):
            assert before.margin is not None
            outputs = outputs.astype(jnp.float32)
            doubtful &= ~(lead_of(outputs) >= before.margin)
            outputs = self._passed_on(member, rows, outputs, doubtful)
        return outputs

    def _call(self, member: Member, rows: Rows) -> jax.Array:
        if member.guard is None or member.guard.audits:
            return self.interpreter(member.program, *rows)
        return member.guard.each_alone(self.interpreter, rows)

    def _passed_on(
        self, member: Member, rows: Rows, outputs: jax.Array, doubtful: jax.Array
    ) -> jax.Array:
        order, count, size = jnp.argsort(~doubtful), doubtful.sum(), member.program.rows

        def call(number: jax.Array, now: jax.Array) -> jax.Array:
            at = order[jnp.minimum(number * size + jnp.arange(size), count - 1)]
            own = self._call(member, rows.at(at))
            return now.at[at].set(mixed(outputs[at], own, member.averaged))

        return jax.lax.fori_loop(0, (count + size - 1) // size, call, outputs)
