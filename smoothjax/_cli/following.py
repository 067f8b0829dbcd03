"""What `smoothjax train` shows and records of a training while it runs."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from smoothjax._display import format_radius
from smoothjax._files.atomic import write_atomically, writing
from smoothjax._noise.base import Noise
from smoothjax._training.held_out import largest_validated_radius
from smoothjax._training.target import Target


def show_validation(
    metrics: dict[str, float], noise: Noise, num_samples: int, target: Target | None
) -> None:
    """Prints the held-out figures of an epoch, and the limit that their samples put on a radius."""

    def shown(name: str, style: str) -> str:
        error = metrics.get(f"{name}_error")
        return format(metrics[name], style) + ("" if error is None else f" ± {error:{style}}")

    most = largest_validated_radius(num_samples, noise)
    accuracy = f"{shown('validation_accuracy', '.1%')} at radius 0"
    if target is not None:
        low, high = np.asarray(target.radius)
        where = f"at {low:.3g}" if low == high else f"on average from {low:.3g} to {high:.3g}"
        if high <= most:  # Otherwise the figure says more of the samples than of the model.
            accuracy += f" and {shown('validation_target', '.1%')} {where}"
    tqdm.write(
        f"Epoch {metrics['epoch']}: certified accuracy {accuracy}, average radius "
        f"{shown('validation_radius', '.3f')} ({num_samples:,} samples certify at most "
        f"{format_radius(most, 3)})."
    )


class StepTable:
    """An `on_step` that writes a row for each step. After a resume, each is still there once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_begun = False

    def __call__(self, metrics: dict[str, float]) -> None:
        if not self._has_begun:
            header = "\t".join(metrics) + "\n"
            kept = self._rows_before(int(metrics["step"]))
            write_atomically(self._path, "".join([header, *kept]).encode())
            self._has_begun = True
        # Ten digits hold any step's number, and all that float32 knows of a metric.
        row = "\t".join(f"{value:.10g}" for value in metrics.values())
        with writing(self._path, "Repeat the command to resume."), self._path.open("a") as file:
            file.write(f"{row}\n")

    def _rows_before(self, step: int) -> list[str]:
        """An interrupted epoch is run again, so its rows go. The last of them may be cut short."""
        if not self._path.exists():
            return []
        rows = []
        for line in self._path.read_text(errors="replace").splitlines(keepends=True):
            number = line.partition("\t")[0]
            if line.endswith("\n") and number.isdecimal() and int(number) < step:
                rows.append(line)
        return rows
