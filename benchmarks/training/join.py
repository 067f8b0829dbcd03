"""Joins networks for CIFAR-10 into a cascade, as the large shipped models were."""

import argparse

import jax
import numpy as np
from flax import nnx

import smoothjax as sj
from smoothjax._cli.naming import checkpoint_path

HELD_OUT = np.random.default_rng(0).permutation(50_000)[:1000]  # As by `--hold-out 1000`.
FOR_MARGINS = HELD_OUT[:300]


def network_of(name: str, dtype: str) -> nnx.Module:
    """That of a checkpoint or a shipped model. Of a cascade, its last stage."""
    model = sj.models.load(checkpoint_path(name), dtype=dtype).model
    return model.models[-1] if isinstance(model, sj.Cascade) else model


def stages(names: list[str], dtype: str) -> list[nnx.Module]:
    """All but the first, which runs on every row, also see the mirror image."""
    networks = [network_of(name, dtype) for name in names]
    for network in networks[1:]:
        network.mirror = True
    return networks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="+", help="checkpoints, or a shipped model for its last stage")
    add("--out", required=True, help="the checkpoint to write")
    add("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    add("--average", action="store_true", help="for networks of like accuracy")
    add("--max-loss", type=float, default=0.002, help="a share of the radius")
    add("--no-labels", action="store_true", help="if a stage was trained on the held-out images")
    options = parser.parse_args()

    train = sj.datasets.cifar10(folder=options.cifar10_dir).train
    noise = sj.models.load(checkpoint_path(options.stages[0])).noise
    margins = sj.Cascade.calibrate(
        jax.random.key(0),
        stages(options.stages, "bfloat16"),
        train.inputs[FOR_MARGINS],
        noise,
        labels=None if options.no_labels else train.labels[FOR_MARGINS],
        max_loss=options.max_loss,
        average=options.average,
    ).margins

    models = stages(options.stages, "float32")
    for model in models:  # That halves the file.
        for _, kernel in nnx.to_flat_state(nnx.state(model, nnx.PathContains("kernel"))):
            kernel.set_value(kernel[...].astype("float16"))
    sj.models.save(options.out, sj.Cascade(models, margins, average=options.average), noise)
    print(f"Saved {options.out}, with the margins {np.round(margins, 2)}.")


if __name__ == "__main__":
    main()
