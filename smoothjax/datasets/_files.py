"""A user's own data, as the command line takes it: an `.npz` file or a folder of images."""

import dataclasses
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from smoothjax._validation import import_extra

_IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


@dataclasses.dataclass(frozen=True)
class ScaledImages:
    """8-bit images that are read, and scaled to [0, 1], only when an array of indices asks."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]

    dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self.read(indices) / np.float32(255)


def read_npz(path: Path) -> tuple[Any, np.ndarray]:
    """The arrays `inputs` and `labels`."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file. Write one with `numpy.savez`.")
    with np.load(path, allow_pickle=False) as file:
        if not {"inputs", "labels"} <= set(file.files):
            raise ValueError(
                f"{path} must hold arrays named `inputs` and `labels`, but holds {file.files[:9]}."
            )
        try:
            inputs, labels = file["inputs"], file["labels"]
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} does not hold plain arrays of numbers: {error}") from error
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.dtype.kind in "fb" and np.all(np.isfinite(labels) & (labels == labels.round())):
        labels = labels.astype(np.int64)
    if inputs.dtype != np.uint8:
        return inputs, labels
    return ScaledImages(inputs.__getitem__, inputs.shape), labels


def read_image_folder(folder: Path, size: int | None) -> tuple[ScaledImages, np.ndarray, list[str]]:
    """The images, labels and class names. Classes are the subfolders, in sorted order.

    The images are grey if all of them are, and RGB otherwise. With `size`, each is resized and
    cropped to a central square of that side.
    """
    classes = sorted(path for path in folder.iterdir() if path.is_dir() and _shown(path, folder))
    files = [
        (path, label)
        for label, subfolder in enumerate(classes)
        for path in sorted(subfolder.rglob("*"))
        if path.suffix.lower() in _IMAGE_SUFFIXES and _shown(path, folder)
    ]
    if not files:
        raise ValueError(f"{folder} must have a subfolder of images for each class, but has none.")
    paths, labels = zip(*files, strict=True)
    mode = "L" if all(_open(path).mode in ("1", "L", "LA") for path in paths) else "RGB"
    shape = _pixels(paths[0], mode, size).shape

    def read_one(index: int) -> np.ndarray:
        pixels = _pixels(paths[index], mode, size)
        if pixels.shape != shape:
            raise ValueError(
                f"{paths[index]} has height and width {pixels.shape[:2]}, but {paths[0]} has "
                f"{shape[:2]}. Pass `--image-size` to resize them all."
            )
        return pixels

    images = ScaledImages(lambda some: np.stack([*map(read_one, some)]), (len(paths), *shape))
    return images, np.array(labels), [path.name for path in classes]


def _shown(path: Path, folder: Path) -> bool:
    """Leaves out what operating systems and notebooks drop into folders."""
    return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)


def _open(path: Path) -> Any:
    """The image, turned as its camera recorded."""
    pillow, operations = (import_extra(name, "examples") for name in ("PIL.Image", "PIL.ImageOps"))
    try:
        with pillow.open(path) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{path} is not 8-bit. Scale it yourself, and save an .npz file.")
            return operations.exif_transpose(image)
    except OSError as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error


def _pixels(path: Path, mode: str, size: int | None) -> np.ndarray:
    image = _open(path).convert(mode)
    if size is not None:
        image = import_extra("PIL.ImageOps", "examples").fit(image, (size, size))
    return np.atleast_3d(np.asarray(image))
