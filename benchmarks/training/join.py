"""Joins networks for CIFAR-10 into a cascade, as the large shipped models were."""

import argparse

import jax
import numpy as np
from flax import nnx

import smoothjax as sj

HELD_OUT = np.random.default_rng(0).permutation(50_000)[:1000]  # As by `--hold-out 1000`.
FOR_MARGINS = HELD_OUT[:300]


def checkpoint(name: str, dtype: str) -> sj.models.Checkpoint:
    load = sj.models.load if name.endswith(".safetensors") else sj.models.pretrained
    return load(name, dtype=dtype)


def with_mirror_image(network: nnx.Module) -> nnx.Module:
    mirrored = type(network)(**dict(network.settings, mirror=True), rngs=nnx.Rngs(0))
    nnx.update(mirrored, nnx.state(network))
    return mirrored


def stages(names: list[str], dtype: str) -> list[nnx.Module]:
    """All but the first also see the mirror image, since few rows reach them."""
    models = [checkpoint(name, dtype).model for name in names]
    first, *later = [m.models[-1] if isinstance(m, sj.Cascade) else m for m in models]
    return [first, *map(with_mirror_image, later)]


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
    noise = checkpoint(options.stages[0], "float32").noise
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
