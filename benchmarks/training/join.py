"""Joins a small and a deep CIFAR-10 network into a cascade, as the shipped ones were."""

import argparse

import jax
from flax import nnx

import smoothjax as sj


def stages(small: str, deep: str, dtype: str) -> list[nnx.Module]:
    """The deep network also sees the mirror image."""
    first, plain = (sj.models.load(path, dtype=dtype).model for path in (small, deep))
    last = sj.models.FastNet(**dict(plain.settings, mirror=True), rngs=nnx.Rngs(0))
    nnx.update(last, nnx.state(plain))
    return [first, last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("small", "deep", "out"):
        parser.add_argument(name, help="a checkpoint")
    parser.add_argument("--cifar10-dir", help="a folder with CIFAR-10; by default it is fetched")
    options = parser.parse_args()
    x, y = sj.datasets.cifar10(folder=options.cifar10_dir).train
    noise, quick = (
        sj.models.load(options.deep).noise,
        stages(options.small, options.deep, "bfloat16"),
    )
    margins = sj.Cascade.calibrate(
        jax.random.key(0), quick, x[-400:], noise, labels=y[-400:], max_loss=0.005, average=True
    ).margins
    cascade = sj.Cascade(stages(options.small, options.deep, "float32"), margins, average=True)
    for model in cascade.models:  # That halves the file.
        for _, kernel in nnx.to_flat_state(nnx.state(model, nnx.PathContains("kernel"))):
            kernel.set_value(kernel[...].astype("float16"))
    sj.models.save(options.out, cascade, noise)
    print(f"Saved {options.out}, with the margin {margins[0]:.3g}.")


if __name__ == "__main__":
    main()
