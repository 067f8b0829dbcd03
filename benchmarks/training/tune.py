"""Chooses the settings of the training benchmarks, on held-out training images only.

Each search makes one change at a time, and keeps it if the score rises. The score is the average
estimated radius, less a penalty where accuracy at radius 0 is below the search's goal. The other
commands take the results from `CHOSEN`, and run a search that is missing there.
"""

import json
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from benchmarks.training import trials
from benchmarks.training.methods import METHODS, Settings, tries
from benchmarks.training.trials import Lab, Trial

BUDGET = 48
# The ablation trains three times as long. Each method gets three more tries at that length, from
# where its first search ended.
ABLATED = {
    "target": tries(width=[0.6], power=[0.8], learning_rate=[1e-2]),
    "no-memory": tries(width=[1], power=[0.8], learning_rate=[2e-2]),
    "fixed-shift": tries(distance=[2.5, 1.5, 1]),
    "cat-rs": tries(radius=[3], weight=[4], learning_rate=[1e-2]),
    "smoothadv": tries(radius=[3], steps=[2], learning_rate=[1e-2]),
}
# The long trainings, before any tuning. With shifts of one pixel, those of CIFAR-10 overfit.
STARTS: dict[str, Settings] = {
    "cifar10": {"network": "small", "padding": 3, "average": 0.995},
    "fashion-mnist": {
        "network": "bandnet", "batch": 250, "average": 0.995, "head_start": 0, "rate": 0.12,
        "floor": 0.15,
    },
}  # fmt: skip
_PENALTY = 4  # Each missing point of accuracy costs 0.04 sigma, which is more than it could buy.


class Search(NamedTuple):
    """Where to start, what to try, and the accuracy at radius 0 that must be kept.

    Attributes:
        accuracy: It is a goal of this project, a little below what published models reach.
        after: The search whose result this one starts from.
    """

    start: Trial
    tries: tuple[Settings, ...]
    accuracy: float = 0
    after: str | None = None


SEARCHES = {
    **{m: Search(Trial("cifar10", 1.0, m, BUDGET), METHODS[m].tries) for m in ABLATED},
    **{
        f"{m}-long": Search(Trial("cifar10", 1.0, m, 3 * BUDGET), more, after=m)
        for m, more in ABLATED.items()
    },
    **{
        f"cifar10-{sigma}": Search(
            Trial("cifar10", sigma, "target", 300, STARTS["cifar10"]),
            tries(network=["wide", "deep"], weight_decay=[0.1]),
            accuracy=goal,
        )
        for sigma, goal in {1.0: 0.41, 0.5: 0.57}.items()
    },
    "fashion-mnist-0.5": Search(
        Trial("fashion-mnist", 0.5, "target", BUDGET, STARTS["fashion-mnist"]),
        tries(reach=[1], head_start=[0.6], network=["convnet"]),
        accuracy=0.85,
    ),
}


# What this command prints. The searches "cifar10-*" are from `--dtype bfloat16`.
CHOSEN: dict[str, Settings] = {
    "target": {"slack": 1, "head_start": 0, "rate": 0.12},
    "no-memory": {"slack": 1, "width": 0.6, "head_start": 0, "learning_rate": 0.01},
    "fixed-shift": {"power": 0.8},
    "cat-rs": {"teacher": False, "copies": 4, "radius": 2, "weight": 2},
    "smoothadv": {"copies": 1, "warmup": 0.4},
    "target-long": {"slack": 1, "head_start": 0, "rate": 0.12, "width": 0.6},
    "no-memory-long": {"slack": 1, "width": 1, "head_start": 0, "learning_rate": 0.02},
    "fixed-shift-long": {"power": 0.8, "distance": 1},
    "cat-rs-long": {"teacher": False, "copies": 4, "radius": 2, "weight": 2},
    "smoothadv-long": {"copies": 1, "warmup": 0.4, "steps": 2},
    "cifar10-1.0": STARTS["cifar10"] | {"network": "deep"},
    "cifar10-0.5": STARTS["cifar10"] | {"network": "deep"},
    "fashion-mnist-0.5": STARTS["fashion-mnist"] | {"network": "convnet", "reach": 1},
}


def tuned(lab: Lab, name: str) -> Trial:
    """The best trial of a search."""
    return SEARCHES[name].start.but(changes=CHOSEN[name]) if name in CHOSEN else search(lab, name)


def search(lab: Lab, name: str) -> Trial:
    best, changes, goal, after = SEARCHES[name]
    if after is not None:
        best = best.but(changes=tuned(lab, after).changes)
    rows, top = [], -np.inf
    for change in ({}, *changes[: 1 if lab.tiny else None]):
        trial = best.but(changes=best.changes | change)
        radii = lab.estimate(trial)
        radius, accuracy = radii.mean(), np.mean(radii > 0)
        score = radius - _PENALTY * trial.sigma * max(goal - accuracy, 0)
        if kept := score > top:
            best, top = trial, score
        minutes = lab.cost(trial)["cpu"] / 60
        rows.append([json.dumps(change), radius, 100 * accuracy, minutes, "kept" * bool(kept)])
    header = [f"Tuning {name}", "Radius", "r=0", "Core-minutes", ""]
    lab.keep(f"tuning-{name}.md", tabulate(rows, header, "github", ("", ".3f", ".1f", ".1f")))
    return best


def main() -> None:
    parser = trials.parser(__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    options = parser.parse_args()
    lab = Lab(options)
    for name in options.searches:
        print(f"{name}: {json.dumps(search(lab, name).changes)}\n", flush=True)


if __name__ == "__main__":
    main()
