"""Certified segmentation of CamVid's street scenes (Brostow et al., 2009) with a small network."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from flax import nnx
from PIL import Image

import smoothjax as sj
from benchmarks import kinds, timing

NOISE, RADII = sj.Gaussian(0.25), (0, 0.1, 0.2)
CLASSES = (
    *("sky", "building", "pole", "road", "pavement", "tree"),
    *("sign", "fence", "car", "pedestrian", "cyclist"),
)


class StreetNet(nnx.Module):
    """Logits from two scales, each with a learned bias for every row of the image."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(3, 32, (4, 4), 4, rngs=rngs)
        self.down = nnx.Conv(32, 48, (3, 3), 2, rngs=rngs)
        self.blocks = nnx.List(nnx.Conv(48, 48, (3, 3), rngs=rngs) for _ in range(3))
        self.up, self.head = nnx.Linear(48, 32, rngs=rngs), nnx.Linear(32, len(CLASSES), rngs=rngs)
        self.rows = nnx.Param(jnp.zeros((30, 1, 32)))

    def __call__(self, images: jax.Array) -> jax.Array:
        fine = nnx.relu(self.stem((images - 0.42) / 0.4) + self.rows[...])
        coarse = nnx.relu(self.down(fine))
        for block in self.blocks:
            coarse += nnx.relu(block(coarse))
        return _enlarge(self.head(nnx.relu(fine + _enlarge(self.up(coarse), 2))), 4)


def _enlarge(x: jax.Array, times: int) -> jax.Array:
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, times * height, times * width, channels), "bilinear")


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images and masks at a third of their size. The masks call unlabelled pixels 11."""
    paths = sorted((folder / split).glob("*.png"))
    if not paths:
        raise SystemExit(f"{folder / split} has no PNG images.")
    images = np.stack([Image.open(path).reduce(3) for path in paths])
    masks = np.stack([Image.open(folder / f"{split}annot" / path.name) for path in paths])
    masks = masks[:, 1::3, 1::3].astype(np.int32)
    return images / np.float32(255), np.where(masks < len(CLASSES), masks, -1)


def main() -> None:
    parser = kinds.parser(__doc__)
    parser.add_argument("camvid", type=Path, help="the folder with train, trainannot and so on")
    options = parser.parse_args()
    x, y = read(options.camvid, "train")
    model = kinds.trained(
        options.results / "camvid.safetensors",
        StreetNet(nnx.Rngs(0)),
        (np.vstack([x, x[:, :, ::-1]]), np.vstack([y, y[:, :, ::-1]])),
        NOISE,
        epochs=12,
        batch_size=8,
        num_samples=1,
        loss=sj.gaussian_loss,
    )
    x, y = (part[::8] for part in read(options.camvid, "test"))
    found = [sj.certify_segmentation(kinds.KEY, model, x, NOISE, radius=r) for r in RADII]
    figures = [(s.pixel_accuracy(y), s.mean_iou(y), (s.prediction < 0).mean()) for s in found]
    rows = [[r, *(f"{100 * v:.1f}" for v in row)] for r, row in zip(RADII, figures, strict=True)]
    timing.print_table(["Radius", "Pixel accuracy", "Mean IoU", "Abstentions"], rows)

    _, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 2.9), layout="constrained")
    left.imshow(x[0])
    left.set(title="Image", xticks=[], yticks=[])
    sj.plot.segmentation(found[-1].prediction[0], ax=middle).set_title(f"Certified at {RADII[-1]}")
    sj.plot.segmentation(y[0], class_names=CLASSES, ax=right).set_title("Labels")
    plt.savefig(options.results / "segmentation.png", dpi=100)


if __name__ == "__main__":
    main()
