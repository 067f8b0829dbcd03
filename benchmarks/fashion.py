"""What the Fashion-MNIST benchmarks share: their options, their splits and paired comparisons."""

import argparse
import math
from pathlib import Path

import numpy as np

import smoothjax as sj

SIGMAS = (0.25, 0.5, 1.0)
VALIDATION = slice(58_000, None)  # The training images on which settings are chosen.


def parser(description: str, published: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if published:
        parser.add_argument("published", type=Path, help="the folder of published logs")
    parser.add_argument("--data-dir", help="a folder with Fashion-MNIST; by default it is fetched")
    parser.add_argument(
        "--results", type=Path, default=Path("results"), help="finished parts are kept here"
    )
    return parser


def scaling(sigma: float) -> dict[str, float]:
    """The mean and the standard deviation of a noisy training pixel."""
    return {"mean": 0.286, "std": math.hypot(0.353, sigma)}


def earned(run: sj.Run) -> np.ndarray:
    """Each input's part in the average certified radius."""
    return np.where(run.correct, run.radius, 0)


def paired(differences: np.ndarray, digits: int = 3) -> str:
    """The mean of paired differences, and its standard error."""
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    return f"{differences.mean():+.{digits}f} ± {error:.{digits}f}"
