"""From image files to pixels."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from smoothjax._data.classes import Classes
from smoothjax._validation import import_extra, warn

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclasses.dataclass(frozen=True)
class Images:
    """8-bit images that are read, and scaled to [0, 1], only when an index asks for them.

    Attributes:
        _read: Gets the images at an array of indices, which is never empty.
        classes: The classes of their folder, for `certify_dataset` to compare with the logits.
    """

    _read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    classes: Classes | None = dataclasses.field(default=None, repr=False)

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> np.ndarray:
        indices = np.arange(len(self))[index]
        pixels = self._read(indices.ravel()) if indices.size else np.zeros(0, np.uint8)
        return pixels.reshape(*indices.shape, *self.shape[1:]) / np.float32(255)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclasses.dataclass(kw_only=True)
class Decoder:
    """Reads the files of one folder. The fields are the options of `image_folder`."""

    channels: int
    resize: int | None
    crop: int | None
    image_size: int | None
    background: str | None
    upright: bool
    _warned: bool = False

    def __call__(self, path: Path) -> np.ndarray:
        image = self._opaque(_load(path, self.upright), path)
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.image_size is not None:
            image = _pillow("ImageOps").fit(image, (self.image_size, self.image_size))
        if self.resize is not None:
            image = _resize(image, self.resize)
        if self.crop is not None:
            image = _crop(image, self.crop)
        return np.atleast_3d(np.asarray(image))

    def _opaque(self, image: "Image", path: Path) -> "Image":
        """Adds a background to a transparent image, if one was given or it would be blank."""
        if not (image.mode.endswith("A") or "transparency" in image.info):
            return image
        image = image.convert("RGBA")
        pixels = np.asarray(image)
        if pixels[..., 3].min() == 255:
            return image
        background, colour = self.background, pixels[0, 0, :3]
        if background is None and (pixels[..., :3] == colour).all():
            background = "white" if colour.mean() < 128 else "black"
        if self.background is None and not self._warned:
            self._warned = True
            fate = f"it is laid on {background}" if background else "the colours under them show"
            warn(
                f"{path} has transparent pixels, and {fate}. Choose a colour for all such images "
                "with `background=` or `--background`.",
            )
        if background is None:
            return image
        return _pillow().alpha_composite(_pillow().new("RGBA", image.size, background), image)


def is_colour(path: Path) -> bool:
    """Reads only the header. A damaged file is reported when its pixels are asked for."""
    try:
        with _pillow().open(path) as image:
            return image.mode not in ("1", "L", "LA")
    except (OSError, ValueError, _pillow().DecompressionBombError):
        return False


def check_colour(name: str) -> None:
    """Requires a colour that Pillow knows."""
    try:
        _pillow("ImageColor").getrgb(name)
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"`background` must be a colour such as 'white' or '#808080', not {name!r}."
        ) from None


def _pillow(module: str = "Image") -> Any:
    return import_extra(f"PIL.{module}", "examples")


def _load(path: Path, upright: bool) -> "Image":
    try:
        with _pillow().open(path) as file:
            image = _pillow("ImageOps").exif_transpose(file) if upright else file.copy()
    except (OSError, SyntaxError, ValueError, _pillow().DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    if image.mode.startswith(("I", "F")):
        raise ValueError(f"{path} is not 8-bit. Scale it yourself, and save an .npz file.")
    return image


def _resize(image: "Image", side: int) -> "Image":
    """Scales the shorter side to `side`. As in torchvision, the longer one is rounded down."""
    size = tuple(side * length // min(image.size) for length in image.size)
    return image.resize((size[0], size[1]), _pillow().Resampling.BILINEAR)


def _crop(image: "Image", side: int) -> "Image":
    """The central square. As in torchvision, half a pixel rounds to even, and padding is black."""
    left, top = (
        round((length - side) / 2) if length >= side else -((side - length) // 2)
        for length in image.size
    )
    return image.crop((left, top, left + side, top + side))
