"""A pretrained network that is fine-tuned whole, beside the same with only its head trained.

Both folders have a subfolder of photographs for each class. The trainings and the estimates are
kept in --results, so the same command goes on where it was interrupted.
"""

import argparse
from pathlib import Path

import jax
from flax import nnx

import smoothjax as sj

TRAINED_PARTS = {"All layers": nnx.Param, "Only the head": nnx.PathContains("head")}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--image-size", type=int, default=80)
    parser.add_argument("--sigma", type=float, default=0.25)
    parser.add_argument("--train-every", type=int, default=1, help="Take every k-th photograph.")
    parser.add_argument("--test-every", type=int, default=1)
    parser.add_argument("--num-samples", type=int, default=100_000)
    parser.add_argument("--budget", type=int, default=1000)
    parser.add_argument("--results", type=Path, default=Path("results"))
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    key = jax.random.key(0)
    noise = sj.Gaussian(options.sigma)
    train = sj.datasets.image_folder(options.train, image_size=options.image_size, channels=3)
    test = sj.datasets.image_folder(options.test, like=train.inputs)
    start = sj.from_transformers(
        options.model, num_classes=len(train.classes), image_size=options.image_size
    )

    taken = slice(None, None, options.train_every)
    estimates = {}
    for name, wrt in TRAINED_PARTS.items():
        path = options.results / name.lower().replace(" ", "-")
        model = sj.train(
            key,
            train.inputs[taken],
            train.labels[taken],
            noise,
            model=start,
            wrt=wrt,
            state_path=path.with_suffix(".state"),
        )
        estimates[name] = sj.estimate(
            key,
            model,
            *test,
            noise,
            every=options.test_every,
            num_samples=options.num_samples,
            num_selection_samples=16,
            budget=options.budget,
            path=path.with_suffix(".tsv"),
        )

    radii = [sigmas * options.sigma for sigmas in (0, 1, 2)]
    print(sj.report(estimates, radii=radii, baseline="Only the head", format="markdown"))
    sj.plot.certified_accuracy(estimates).figure.savefig(options.results / "fine-tuning.png")


if __name__ == "__main__":
    main()
