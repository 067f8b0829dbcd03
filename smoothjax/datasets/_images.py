"""From image files to pixels."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from smoothjax._data.intake import BILINEAR, PIXELS, Intake, scaled_size
from smoothjax._validation import import_extra, warn

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

LONGEST_SIDE = 4096  # That images are scaled or cropped to.
_MOST_PIXELS = 4 * LONGEST_SIDE**2  # Of an image whose shorter side has been scaled.
_SUBFILE_TYPE, _BITS, _ORIENTATION = 254, 258, 274  # Tags of TIFF.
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


@dataclasses.dataclass(kw_only=True)
class Decoder:
    """Reads the files of one folder. The fields are those of `ImageOptions`."""

    channels: int
    resize: int | list[int] | None = None
    crop: int | None = None
    image_size: int | None = None
    background: str | None = None
    upright: bool | None = None
    resample: int | None = None
    _warned: bool = False

    def __call__(self, path: Path) -> np.ndarray:
        upright = True if self.upright is None and not (self.resize or self.crop) else self.upright
        image = self._opaque(_load(path, upright), path)
        image = image.convert("L" if self.channels == 1 else "RGB")
        if self.image_size is not None:
            image = _pillow("ImageOps").fit(image, (self.image_size, self.image_size))
        if self.resize is not None:
            height, width = scaled_size(image.height, image.width, self.resize)
            if height * width > _MOST_PIXELS:
                raise ValueError(
                    f"{path} would be scaled to {height:,} by {width:,} pixels, and the limit is "
                    f"{_MOST_PIXELS:,} in all. Use `image_size`, which crops first."
                )
            image = image.resize(
                (width, height), BILINEAR if self.resample is None else self.resample
            )
        if self.crop is not None:
            image = _crop(image, self.crop, round if self.resample is None else int)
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


def peek(path: Path) -> tuple[bool, tuple[int, int]]:
    """Whether a file has colours, and its size. Damage is reported when its pixels are read."""
    try:
        with _pillow().open(path) as image:
            return image.mode not in ("1", "L", "LA"), image.size
    except (OSError, ValueError, _pillow().DecompressionBombError):
        return False, (0, 0)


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
            deep, frames = _is_deep(file), _count_frames(file)
            turned = file.tag_v2.get(_ORIENTATION) if file.format == "TIFF" else None
            image = _pillow("ImageOps").exif_transpose(file) if upright else file.copy()
    except (EOFError, OSError, SyntaxError, ValueError, _pillow().DecompressionBombError) as error:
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
    layout = file.tile[0][3] if file.tile else None
    if file.format == "PPM" and isinstance(layout, tuple):
        return isinstance(layout[-1], int) and layout[-1] > 255
    return bool(re.search(";16[BLN]", str(layout)))


def _count_frames(file: "ImageFile") -> int:
    """Previews do not count, such as those in a camera's JPEG or a TIFF's reduced pages."""
    count = 1 if file.format == "MPO" else getattr(file, "n_frames", 1)
    for page in range(1, count) if file.format == "TIFF" else ():
        file.seek(page)
        count -= file.getexif().get(_SUBFILE_TYPE, 0) & 1
        file.seek(0)
    return count


def _crop(image: "Image", side: int, whole: Callable[[float], int]) -> "Image":
    """The central square, padded with black. Libraries differ in how half a pixel is made whole."""
    left, top = (
        whole((length - side) / 2) if length >= side else -((side - length) // 2)
        for length in image.size
    )
    return image.crop((left, top, left + side, top + side))
