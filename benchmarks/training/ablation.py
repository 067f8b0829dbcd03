"""What the remembered radius is worth: CIFAR-10 at sigma = 1, with one network and one budget.

Each method trains with the settings that `benchmarks.training.tune` chose for it, under three other
seeds. Differences are paired by image, so their error leaves out the seeds, whose range is given
apart.
"""

import matplotlib.pyplot as plt
import numpy as np
from tabulate import tabulate

import smoothjax as sj
from benchmarks import fashion, timing
from benchmarks.training import trials, tune
from benchmarks.training.losses import pool

SEEDS, RADII = (1, 2, 3), [0, 1, 2, 3]


def main() -> None:
    parser = trials.parser(__doc__)
    parser.add_argument("--methods", nargs="+", choices=tune.ABLATED, default=list(tune.ABLATED))
    options = parser.parse_args()
    lab, rows, earned, pooled = trials.Lab(options), [], {}, {}
    first = options.methods[0]
    for method in options.methods:
        best = tune.tuned(lab, f"{method}-long").but(final=True)
        seeds = [best.but(seed=seed) for seed in SEEDS[: 1 if lab.tiny else None]]
        runs = [lab.certify(trial, "ablation", stop=sj.StopWithin(0.1)) for trial in seeds]
        each, pooled[method] = np.array([fashion.earned(run) for run in runs]), pool(runs)
        earned[method] = each.mean(0)
        rows.append(
            [
                method,
                timing.spread(each.mean(1), ".3f"),
                "" if method == first else fashion.paired(earned[method] - earned[first]),
                *(f"{100 * share:.1f}" for share in pooled[method].certified_accuracy(RADII)),
                f"{np.mean([lab.cost(trial)['cpu'] for trial in seeds]) / 60:.1f}",
            ]
        )
    header = ["Method", "ACR", "Against the first", *(f"r={r}" for r in RADII), "Core-minutes"]
    lab.keep("ablation.md", tabulate(rows, header, "github", disable_numparse=True))
    sj.plot.certified_accuracy(pooled)
    plt.savefig(lab.folder / "ablation.png", dpi=110)


if __name__ == "__main__":
    main()
