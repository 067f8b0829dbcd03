"""Denoised smoothing on CIFAR-10, alone and as the last stage of a cascade."""

import argparse
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from benchmarks import fashion, timing
from benchmarks.training.dinov2 import (
    BATCH,
    CLASSIFIER,
    DENOISER,
    DTYPE,
    IMAGE_SIZE,
    PART,
    SIGMA,
    classifier,
    denoiser,
    recipe,
)

KEY, NOISE, SELECTION, SAMPLES = jax.random.key(0), sj.Gaussian(SIGMA), 16, 10_000
MARGIN = 3.5  # Chosen on 400 training images, which flatter both stages.


def contenders(options: argparse.Namespace) -> dict[str, nnx.Module | sj.Cascade]:
    shipped = sj.models.pretrained(f"cifar10-{SIGMA}", dtype=DTYPE).model
    pipeline = nnx.Sequential(denoiser(), classifier(options))
    cascade = sj.Cascade([shipped, pipeline], [MARGIN])
    return {"shipped": shipped, "cascade": cascade, "pipeline": pipeline}


def certify(options: argparse.Namespace) -> None:
    logs = sorted((options.published / "cifar10").glob(f"*-{SIGMA}.tsv"))
    if not logs:
        raise SystemExit(f"{options.published} has no logs named cifar10/*-{SIGMA}.tsv.")
    test = sj.datasets.cifar10(folder=options.data_dir).test
    radii, runs = SIGMA * np.arange(options.radii), {}
    for name, model in contenders(options).items():
        most = options.alone if name == "pipeline" else SAMPLES
        runs[name] = run = sj.certify_dataset(
            KEY,
            model,
            *test,
            NOISE,
            path=options.results / f"{recipe(options)}-{name}.tsv",
            every=options.every,
            num_samples=most,
            num_selection_samples=SELECTION,
            stop=sj.StopAtRadii(radii),
            chunk_size=10,
        )
        samples, seconds = np.sum(run.num_samples + SELECTION), run.time.sum()
        print(f"{name}: {samples:,} samples, {seconds:.0f} s, stages {run.stage_shares}")
    compare(runs | {log.stem: sj.read_run(log).select(run.index) for log in logs}, radii)


def compare(runs: dict[str, sj.Run], radii: np.ndarray) -> None:
    """Prints certified accuracy, with the cascade's lead on the same images."""
    rows, cascade = [], certified(runs["cascade"], radii)
    for name, run in runs.items():
        pairs = zip(cascade, certified(run, radii), strict=True)
        rows.append([name, *(f"{b.mean():.1f} ({fashion.paired(a - b, 1)})" for a, b in pairs)])
    timing.print_table(["Model", *(f"r={r:g} (the cascade's lead)" for r in radii)], rows)


def certified(run: sj.Run, radii: np.ndarray) -> np.ndarray:
    """100 where an image is correct and certified, and otherwise 0, with a row for each radius."""
    return 100.0 * (run.correct & (run.radius >= radii[:, None]))


def speed(options: argparse.Namespace) -> None:
    """The same pipeline in a plain PyTorch loop. The weights' values do not affect the time."""
    from benchmarks.training import torch_denoised

    image, rows = np.full((1, 32, 32, 3), 0.5, np.float32), []
    for name in options.dtypes:
        front = sj.models.pretrained_denoiser(DENOISER, SIGMA, dtype=name)
        vit = sj.models.pretrained_vit(
            CLASSIFIER, num_classes=10, image_size=IMAGE_SIZE, dtype=name
        )
        vit.head.bias[...] += np.arange(10, dtype=np.float32)  # A head of zeros is refused.
        model = nnx.Sequential(front, vit)

        def ours(n: int, model: nnx.Module = model) -> int:
            sizes = {"num_samples": n - BATCH, "num_selection_samples": BATCH, "batch_size": BATCH}
            jax.block_until_ready(sj.certify(KEY, model, image, NOISE, **sizes))
            return n

        module = torch_denoised.Pipeline(DENOISER, CLASSIFIER, front.timestep, IMAGE_SIZE)
        both = {"ours": ours, "torch": torch_denoised.plain_loop(module, SIGMA, name, BATCH)}
        for contender in both.values():
            contender(2 * BATCH)
        rates = timing.interleave(both, options.timed, options.rounds)
        ratio = timing.spread(rates["ours"] / rates["torch"])
        rows.append([name, *(timing.spread(rate, ".1f") for rate in rates.values()), ratio])
    timing.print_table(["Type", "Samples a second", "In PyTorch", "Ratio"], rows)


def main() -> None:
    stages = {"train": classifier, "certify": certify, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("published", type=Path, help="the folder of published logs")
    add("--data-dir", help="a folder with CIFAR-10; by default it is fetched")
    add("--results", type=Path, default=Path("results"), help="finished work is kept here")
    add("--stages", nargs="+", choices=stages, default=["certify", "speed"])
    add("--parts", type=int, default=15, help=f"training images, in parts of {PART}")
    add("--epochs", type=int, default=2)
    add("--every", type=int, default=50, help="the step between test images")
    add("--radii", type=int, default=2, help="how many, in steps of sigma from 0")
    add("--alone", type=int, default=1000, help="the most samples for the pipeline alone")
    add("--dtypes", nargs="+", default=["float32", "bfloat16"], help="the types to time")
    add("--timed", type=int, default=32 * BATCH, help="samples in a round of timing")
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    timing.print_hardware()
    for stage in options.stages:
        stages[stage](options)


if __name__ == "__main__":
    main()
