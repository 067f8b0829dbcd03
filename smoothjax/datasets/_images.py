"""From image files to pixels, with Pillow.

A `Decoder` turns a file upright, makes it opaque, and scales and crops it. `Images` shows many
files as one array, and decodes only those that are asked for. A file whose content would be cut
short in silence, as one with 16 bits or several pages would, is refused.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from smoothjax._data.intake import BILINEAR, PIXELS, Intake, scaled_size
from smoothjax._validation import import_extra

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

LONGEST_SIDE = 4096  # That images are scaled or cropped to.
_MOST_PIXELS = 4 * LONGEST_SIDE**2  # Of an image whose shorter side has been scaled.
_JPEG_SUFFIXES = {".jfif", ".jpe", ".jpeg", ".jpg"}
_SUFFIXES = {
    *_JPEG_SUFFIXES,
    *(".avif", ".bmp", ".gif", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}

# Tags of TIFF.
_SUBFILE_TYPE = 254
_BITS = 258
_ORIENTATION = 274
_TURN_BACK = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # Pillow's `Transpose`, by orientation.


@dataclasses.dataclass(frozen=True)
class Images:
    """8-bit images that are read, and scaled to [0, 1], only when an index asks for them.

    Attributes:
        _read: Gets the images at an array of indices, which is never empty.
        intake: How they are read, for `certify_dataset` to compare with the model.
    """

    _read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(repr=False)
    shape: tuple[int, ...]
    intake: Intake = dataclasses.field(default=PIXELS, repr=False)

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> np.ndarray:
        indices = np.arange(len(self))[index]
        pixels = self._read(indices.ravel()) if indices.size else np.zeros(0, np.uint8)
        return pixels.reshape(*indices.shape, *self.shape[1:]) / np.float32(255)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """Reads the files of one folder. The fields are those of `ImageOptions`."""

    channels: int
    resize: int | list[int] | None = None
    crop: int | None = None
    image_size: int | None = None
    background: str | None = None
    upright: bool | None = None
    resample: int | None = None

    def __call__(self, path: Path) -> np.ndarray:
        upright = self.upright
        if upright is None and not (self.resize or self.crop):  # Those follow torchvision.
            upright = True
        image = _load(path, upright)
        if self.background is not None and _may_be_transparent(image):
            ground = _pillow().new("RGBA", image.size, self.background)
            image = _pillow().alpha_composite(ground, image.convert("RGBA"))
        elif _may_be_transparent(image):
            image = image.convert("RGBA")  # Pillow warns if a palette loses its transparency.
        image = image.convert("L" if self.channels == 1 else "RGB")

        if self.image_size is not None:
            image = _pillow("ImageOps").fit(image, (self.image_size, self.image_size))
        if self.resize is not None:
            image = self._resized(image, self.resize, path)
        if self.crop is not None:
            # Only a preprocessor of Hugging Face sets `resample`, and it rounds its crop down.
            image = _crop(image, self.crop, round if self.resample is None else int)
        return np.atleast_3d(np.asarray(image))

    def _resized(self, image: "Image", resize: int | list[int], path: Path) -> "Image":
        height, width = scaled_size(image.height, image.width, resize)
        if height * width > _MOST_PIXELS:
            raise ValueError(
                f"{path} would be scaled to {height:,} by {width:,} pixels, and the limit is "
                f"{_MOST_PIXELS:,} in all. Use `image_size`, which crops first."
            )
        resample = BILINEAR if self.resample is None else self.resample
        return image.resize((width, height), resample)


class Glimpse(NamedTuple):
    """What the first bytes of an image file say."""

    has_colours: bool
    size: tuple[int, int]


def is_image(path: Path) -> bool:
    """Whether its suffix is that of a format which is read."""
    return path.suffix.lower() in _SUFFIXES


def peek(path: Path) -> Glimpse:
    """Decodes no pixels. A damaged file is reported only when those are read."""
    try:
        with _pillow().open(path) as image:
            return Glimpse(image.mode not in ("1", "L", "LA"), image.size)
    except _damage():
        return Glimpse(False, (0, 0))


def transparent_pixels(path: Path) -> np.ndarray | None:
    """An image as RGBA, or None if it is opaque or damaged. Most opaque ones are not decoded."""
    if path.suffix.lower() in _JPEG_SUFFIXES:
        return None
    try:
        with _pillow().open(path) as image:
            if not _may_be_transparent(image):
                return None
            pixels = np.asarray(image.convert("RGBA"))
    except _damage():
        return None
    return pixels if pixels[..., 3].min() < 255 else None


def _may_be_transparent(image: "Image") -> bool:
    return image.mode.endswith("A") or "transparency" in image.info


def _damage() -> tuple[type[Exception], ...]:
    """What Pillow raises for a file that it cannot read."""
    return EOFError, OSError, SyntaxError, ValueError, _pillow().DecompressionBombError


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


def _load(path: Path, upright: bool | None) -> "Image":
    """With `upright=None` it does as Pillow does, which turns a TIFF and nothing else."""
    try:
        with _pillow().open(path) as file:
            deep = _is_deep(file)
            frames = _count_frames(file)
            turned = file.tag_v2.get(_ORIENTATION) if file.format == "TIFF" else None
            image = _pillow("ImageOps").exif_transpose(file) if upright else file.copy()
    except _damage() as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    if deep:
        raise ValueError(f"{path} is not 8-bit. Scale it yourself, and save an .npz file.")
    if frames > 1:
        raise ValueError(f"{path} has {frames} pages or frames. Save each as a file of its own.")
    if upright is False and turned in _TURN_BACK:
        return image.transpose(_TURN_BACK[turned])
    return image


def _is_deep(file: "ImageFile") -> bool:
    """Whether a channel has more than 8 bits. Pillow would drop those of a colour image."""
    if file.mode.startswith(("I", "F")):
        return True
    if file.format == "TIFF":
        return bool(np.max(file.getexif().get(_BITS, 1)) > 8)
    if not file.tile:
        return False
    *_, layout = file.tile[0]  # The arguments of the decoder, which name the bits in the file.
    if file.format == "PPM" and isinstance(layout, tuple):
        return isinstance(layout[-1], int) and layout[-1] > 255
    return bool(re.search(";16[BLN]", str(layout)))


def _count_frames(file: "ImageFile") -> int:
    """Previews do not count, such as those in a camera's JPEG or a TIFF's reduced pages."""
    if file.format == "MPO":
        return 1
    count = getattr(file, "n_frames", 1)
    if file.format != "TIFF" or count == 1:
        return count
    previews = 0
    for page in range(1, count):
        file.seek(page)
        if file.getexif().get(_SUBFILE_TYPE, 0) & 1:
            previews += 1
    file.seek(0)
    return count - previews


def _crop(image: "Image", side: int, whole: Callable[[float], int]) -> "Image":
    """The central square, padded with black. Libraries differ in how half a pixel is made whole."""

    def start(length: int) -> int:
        if length >= side:
            return whole((length - side) / 2)
        return -((side - length) // 2)

    left = start(image.width)
    top = start(image.height)
    return image.crop((left, top, left + side, top + side))
