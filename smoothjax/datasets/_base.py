"""What a loader returns."""

import dataclasses
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """Inputs, and a class index for each. Images are shaped `[batch, height, width, channels]`."""

    inputs: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Dataset:
    """A data set in its standard split and order.

    Attributes:
        train: The training inputs and labels.
        test: The test inputs and labels.
        class_names: The name of each class.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]

    def __repr__(self) -> str:
        return (
            f"Dataset(train={self.train.inputs.shape}, test={self.test.inputs.shape}, "
            f"{len(self.class_names)} classes)"
        )
