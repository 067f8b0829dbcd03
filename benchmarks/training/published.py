"""Long trainings for the whole curve, beside the published models, on every tenth test image.

They use the settings that `benchmarks.training.tune` chose. At a sigma that has no search, they use
those of the nearest that has one. Stopping early, which is the default, can only lower our figures.
"""

import json

import numpy as np

import smoothjax as sj
from benchmarks.training import radius, trials, tune
from benchmarks.training.cifar_network import SIZES
from benchmarks.training.trials import Lab, Trial

SIGMAS = {"cifar10": (1.0, 0.5), "fashion-mnist": (0.5,)}
TITLES = {"cifar10": "CIFAR-10", "fashion-mnist": "Fashion-MNIST"}
NETWORKS = {"cifar10": (*SIZES, "resnet110"), "fashion-mnist": ("bandnet", "convnet")}
BUDGETS = {"cifar10": 300, "fashion-mnist": 450}


def compare(lab: Lab, trial: Trial) -> None:
    sigma, name = trial.sigma, f"{trial.data}-{trial.sigma}"
    stop = None if lab.options.all_samples else sj.StopWithin(lab.options.within * sigma)
    log = f"within-{lab.options.within:g}" if stop else "all-samples"
    log += "-mirrored" * lab.options.mirror
    ours = lab.certify(trial, log, lab.options.mirror, stop=stop, progress=True)
    runs = radius.with_published(ours, lab.options.published / trial.data, sigma, missing_ok=True)
    table = radius.table(runs, sigma, sigma * np.array([0, 0.5, 1, 2, 3]))
    wall, cpu = (lab.cost(trial)[kind] / 3600 for kind in ("wall", "cpu"))
    cost = f"Training took {wall:.2f} hours, and {cpu:.2f} core-hours, with {trial.settings}."
    lab.keep(f"{name}.md", f"{table}\n\n{cost}")
    radius.draw(runs, f"{TITLES[trial.data]}, sigma = {sigma}", lab.folder / f"{name}.png")


def main() -> None:
    parser = trials.parser(__doc__, published=True)
    parser.add_argument("--data", choices=SIGMAS, default="cifar10")
    parser.add_argument("--sigmas", nargs="+", type=float, choices=(0.25, 0.5, 1.0))
    parser.add_argument("--budget", type=int, help="passes of each image; an epoch takes three")
    parser.add_argument("--network", help=f"in place of the tuned one, from {NETWORKS}")
    parser.add_argument("--untuned", action="store_true", help="use the starting settings")
    parser.add_argument("--within", type=float, default=0.02, help="of `StopWithin`, in sigmas")
    parser.add_argument("--all-samples", action="store_true", help="never stop sampling early")
    parser.add_argument("--mirror", action="store_true", help="average with the mirror image")
    parser.add_argument("--changes", type=json.loads, default={}, help="other settings, as JSON")
    options = parser.parse_args()
    if not (options.published / options.data).is_dir():
        parser.error(f"{options.published} has no folder {options.data}")
    if not options.within > 0:
        parser.error("--within must be positive; --all-samples turns stopping off")
    asked = ({"network": options.network} if options.network else {}) | options.changes
    if asked.get("network") not in (None, *NETWORKS[options.data]):
        parser.error(f"the networks for {options.data} are {', '.join(NETWORKS[options.data])}")
    lab, budget = Lab(options), options.budget or BUDGETS[options.data]
    for sigma in options.sigmas or SIGMAS[options.data]:
        nearest = min(SIGMAS[options.data], key=lambda other: abs(other - sigma))
        search = f"{options.data}-{nearest}"
        changes = tune.STARTS[options.data] if options.untuned else tune.tuned(lab, search).changes
        if unknown := asked.keys() - tune.SEARCHES[search].start.settings.keys():
            parser.error(f"there is no setting {', '.join(sorted(unknown))}")
        changes = changes | asked
        compare(lab, Trial(options.data, sigma, "target", budget, changes, seed=1, final=True))


if __name__ == "__main__":
    main()
