"""What the engine knows of a network that another framework runs, behind a callback."""

import abc
import sys

from smoothjax._program.program import Step


class Foreign(abc.ABC):
    """A callback that reports the sizes and weights of its network, which JAX cannot see.

    Attributes:
        activation: The entries of the largest array that it computes, for each row.
        largest_weight: The entries of its largest array of weights.
        float_bits: The bits of the narrowest floats that it computes in, or None if that cannot be
            seen.
    """

    activation: int
    largest_weight: int
    float_bits: int | None

    @abc.abstractmethod
    def fingerprint(self) -> bytes:
        """A digest of its weights as they are now, which is the same in every process."""


class ForeignError(TypeError):
    """Raised while such a model is traced. It is shown whole, since JAX is not the cause."""


def foreign(step: Step) -> Foreign | None:
    """The network that a step calls, if any. The step's first operand is its batch."""
    callback = step.params.get("callback")
    return callback if isinstance(callback, Foreign) else None


def is_torch_module(value: object) -> bool:
    """Whether the value is a `torch.nn.Module`. It does not import PyTorch."""
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))
