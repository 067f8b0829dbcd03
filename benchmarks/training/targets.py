"""Whether the model that was trained for a radius is the best there, with no further tuning.

All methods have the same budget, and a target has its default constants. A rival that moves its
inputs aims at a radius by the length of that move, so it gets a row for two lengths, with the other
settings that `benchmarks.training.tune` chose for it. The last row compares each target with the
best other row in its column, image by image, and gives the standard error of the difference.
"""

import json

import numpy as np
from tabulate import tabulate

import smoothjax as sj
from benchmarks import fashion
from benchmarks.training import trials, tune
from benchmarks.training.trials import Lab, Trial

TARGETS = (0.25, 1, 2.5)  # In sigmas.
RIVALS = (
    *("default", "gaussian", "consistency", "macer"),
    *("fixed-shift", "smoothadv", "smoothmix", "cat-rs"),
)
LENGTHS = {"fixed-shift": "distance", "smoothadv": "radius", "cat-rs": "radius"}  # Their settings.
TASKS = {"digits": (0.25, 300), "fashion-mnist": (0.5, 48), "cifar10": (1.0, 48)}  # And budgets.


def table(lab: Lab, data: str) -> str:
    (sigma, budget), options = TASKS[data], lab.options
    base = Trial(data, sigma, "target", budget, final=not options.validation)
    ours = {f"target {z} sigma": {"target": [z, z], **options.constants} for z in TARGETS}
    contenders = {name: base.but(changes=changes) for name, changes in ours.items()}
    for name in options.rivals:
        if name not in LENGTHS:
            contenders[name] = base.but(method=name)
            continue
        for length in TARGETS[1:]:
            changes = tune.tuned(lab, name).changes | {LENGTHS[name]: length}
            contenders[f"{name} {length} sigma"] = base.but(method=name, changes=changes)
    radii, hits = sigma * np.array([0, *TARGETS]), {}
    for name, trial in contenders.items():
        stop = sj.StopAtRadii(radii)
        seeds = (trial.but(seed=seed) for seed in range(options.seeds))
        runs = [lab.certify(one, "targets", num_samples=10_000, stop=stop) for one in seeds]
        hits[name] = 100 * np.mean([r.correct & (r.radius >= radii[:, None]) for r in runs], 0)
    rows = [[name, *(f"{share:.1f}" for share in found.mean(1))] for name, found in hits.items()]
    leads = []
    for column, own in enumerate(ours, 1):
        best = max((n for n in hits if n != own), key=lambda n: hits[n][column].mean())
        leads.append(f"{fashion.paired(hits[own][column] - hits[best][column], 1)} ({best})")
    header = [f"{data}, sigma = {sigma}", *(f"r={r:g}" for r in radii)]
    rows.append(["The target's lead", "", *leads])
    return tabulate(rows, header, "github", disable_numparse=True)


def main() -> None:
    parser = trials.parser(__doc__)
    parser.add_argument("--data", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--seeds", type=int, default=1, help="how many seeds to average over")
    parser.add_argument("--validation", action="store_true", help="use no test image")
    parser.add_argument(
        "--constants", type=json.loads, default={}, help='for --validation, as in {"reach": 0.5}'
    )
    options = parser.parse_args()
    if unknown := options.constants.keys() - Trial("digits", 1, "target", 1).settings.keys():
        parser.error(f"--constants has unknown names: {', '.join(unknown)}")
    if options.constants and not options.validation:
        parser.error("--constants needs --validation: nothing is tuned on the test images")
    lab = Lab(options)
    for data in options.data:
        lab.keep(f"targets-{data}{'-validation' * options.validation}.md", table(lab, data))


if __name__ == "__main__":
    main()
