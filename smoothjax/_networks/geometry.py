"""How an image is scaled and cropped on its way to a pretrained network.

One `Geometry` serves twice. It tells `image_folder` how to prepare photographs before the noise,
and it prepares any other image inside the model, after the noise.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from smoothjax._data.intake import BICUBIC, BILINEAR, ImageOptions, scaled_size

# Pillow's numbers for its filters, and the names of the same in `jax.image.resize`.
FILTERS = {0: "nearest", 1: "lanczos3", BILINEAR: "bilinear", BICUBIC: "bicubic"}


class Size(NamedTuple):
    height: int
    width: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometry:
    """An image is scaled by at most one of the first three rules, and then its centre is cropped.

    Attributes:
        exactly: The size that it is stretched to.
        shorter_side: The length that its shorter side is scaled to.
        within: The box that it is scaled to fit into.
        crop: The size of the centre. Black fills what a smaller image lacks.
        resample: Pillow's number for the filter.
        rounds_to_even: Whether half a pixel of margin is rounded as timm does it. Transformers
            rounds it down.
    """

    exactly: Size | None = None
    shorter_side: int | None = None
    within: Size | None = None
    crop: Size | None = None
    resample: int = BILINEAR
    rounds_to_even: bool = False

    @property
    def final_size(self) -> Size | None:
        """The size of every prepared image, if they all have one."""
        return self.crop or self.exactly

    def scaled(self, size: Size) -> Size:
        """The size of an image after it has been scaled."""
        if self.exactly is not None:
            return self.exactly
        if self.shorter_side is not None:
            return Size(*scaled_size(size.height, size.width, self.shorter_side))
        if self.within is not None:
            factor = min(self.within.height / size.height, self.within.width / size.width)
            return Size(int(size.height * factor), int(size.width * factor))
        return size

    def margin(self, length: int, cropped: int) -> int:
        """The pixels that the crop drops at the start of a side. It is negative where it pads."""
        if self.rounds_to_even:
            return round((length - cropped) / 2)
        return (length - cropped) // 2

    def apply(self, images: jax.Array) -> jax.Array:
        """Prepares a batch. Images that have the size of the crop count as prepared already."""
        batch, height, width, channels = images.shape
        if (height, width) == self.crop:
            return images
        height, width = self.scaled(Size(height, width))
        images = jax.image.resize(images, (batch, height, width, channels), FILTERS[self.resample])
        if self.crop is None:
            return images
        top = self.margin(height, self.crop.height)
        left = self.margin(width, self.crop.width)
        overhang = -min(top, left)
        if overhang > 0:
            images = jnp.pad(images, ((0, 0), (overhang, overhang), (overhang, overhang), (0, 0)))
            top += overhang
            left += overhang
        return images[:, top : top + self.crop.height, left : left + self.crop.width]

    def for_folders(self) -> ImageOptions:
        """The same as options of `image_folder`, or none if those cannot say it."""
        options = ImageOptions(resample=self.resample)
        if self.exactly is not None:
            options["resize"] = list(self.exactly)
            least_side = min(self.exactly)
        elif self.shorter_side is not None:
            options["resize"] = self.shorter_side
            least_side = self.shorter_side
        else:
            return ImageOptions()
        if self.crop is None:
            return options
        if self.crop.height != self.crop.width or self.crop.height > least_side:
            return ImageOptions()
        options["crop"] = self.crop.height
        return options
