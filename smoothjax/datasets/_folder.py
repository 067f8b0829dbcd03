"""A folder of images, with a subfolder for each class."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from smoothjax._data.classes import Classes, ClassesLike, check_classes, label_map
from smoothjax._files.atomic import PathLike
from smoothjax._validation import check_count, warn
from smoothjax.datasets._images import Decoder, Images, check_colour, is_colour

_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# What operating systems and programs leave in folders, besides names that start with a dot.
_LITTER = {
    *("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"),
    *("System Volume Information", "Thumbs.db", "desktop.ini"),
}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ImageFolder:
    """What `image_folder` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32 images in [0, 1], shaped `[batch, height, width, channels]`. An index, a
            slice or an array of indices reads those files, and `np.asarray` reads all.
        labels: The class of each image.
        classes: The names in the order of their labels, or the map that was given.
        paths: The file of each image.
    """

    inputs: Images
    labels: np.ndarray
    classes: Classes
    paths: tuple[Path, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.labels))

    def __repr__(self) -> str:
        return f"ImageFolder({self.inputs.shape}, {len(self.classes)} classes)"


def image_folder(
    path: PathLike,
    *,
    resize: int | None = None,
    crop: int | None = None,
    classes: ClassesLike | None = None,
    image_size: int | None = None,
    channels: Literal[1, 3] | None = None,
    background: str | None = None,
    upright: bool | None = None,
) -> ImageFolder:
    """Lists a folder that has a subfolder of images for each class. Images are read on demand.

    They are ordered by subfolder, then by path. It warns of images outside the subfolders, and of
    other files inside them, which are both skipped. Hidden files and system files are ignored.
    `resize=256, crop=224` gives the pixels of torchvision's `Resize(256)` and `CenterCrop(224)`,
    which the published ImageNet logs used. Reading images needs the `examples` extra.

    Args:
        path: The folder.
        resize: Scales each image's shorter side to this length, bilinearly.
        crop: Then cuts out a central square of this side. A smaller image is padded with black.
        classes: The names of all the model's classes in the order of its logits, or a map from the
            name of each subfolder to its label. Classes may be absent from the folder. For numbered
            subfolders, pass a range such as `range(120)`. By default the names are sorted as text,
            as in torchvision, so that "10" comes before "2".
        image_size: Instead of `resize` and `crop`, scales the largest central square to this side,
            bicubically.
        channels: 1 for grey or 3 for RGB. By default 1 if every file's header says grey, else 3.
        background: The colour behind transparent pixels, such as `"white"`. Without it there is a
            warning, and transparency is dropped as in torchvision. If that would leave an image
            blank, a dark image gets a white background, and a light image a black one.
        upright: Whether to turn each photo as its camera recorded in EXIF. The default is to do so
            unless `resize` or `crop` is given, since torchvision does not.
    """
    _check_options(resize, crop, image_size, channels, background)
    folder = Path(path).expanduser()
    files = _list_images(folder)
    known = _sorted_classes(folder, files) if classes is None else check_classes(classes)
    labels = _labels(folder, files, known)
    paths = tuple(file for group in files.values() for file in group)
    decode = Decoder(
        channels=channels or (3 if any(map(is_colour, paths)) else 1),
        resize=resize,
        crop=crop,
        image_size=image_size,
        background=background,
        upright=resize is None and crop is None if upright is None else upright,
    )
    side = crop or image_size
    shape = (side, side, decode.channels) if side else decode(paths[0]).shape

    def read_one(index: int) -> np.ndarray:
        if (pixels := decode(paths[index])).shape != shape:
            raise ValueError(
                f"{paths[index]} has height and width {pixels.shape[:2]}, but {paths[0]} has "
                f"{shape[:2]}. Pass the size that the model takes as `--image-size` or "
                "`image_size=`, or use `resize=` and `crop=`."
            )
        return pixels

    inputs = Images(lambda some: np.stack([*map(read_one, some)]), (len(paths), *shape), known)
    return ImageFolder(inputs=inputs, labels=labels, classes=known, paths=paths)


def classes_with_litter(folder: Path, num_logits: int) -> Classes | None:
    """The classes of a model if release 0.1.0 gave a label to a folder such as `__pycache__`."""
    found = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
    names = [name for name in found if not name.startswith((".", "__MACOSX"))]
    while names and names[-1] in _LITTER:
        names.pop()
    if len(names) != num_logits or not (stray := sorted(_LITTER.intersection(names))):
        return None
    warn(
        f"{folder}: the model seems to have a logit for {_some(stray)} too, which release 0.1.0 "
        "counted as a class in training. If a real class is missing from the folder instead, pass "
        "`--classes`.",
    )
    return tuple(names)


def _check_options(
    resize: int | None, crop: int | None, size: int | None, channels: int | None, colour: str | None
) -> None:
    for name, value in {"resize": resize, "crop": crop, "image_size": size}.items():
        if value is not None:
            check_count(name, value)
    if size and (resize or crop):
        raise ValueError("Pass `image_size`, or `resize` and `crop`, not both.")
    if channels not in (None, 1, 3):
        raise ValueError(f"`channels` must be 1 or 3, not {channels!r}.")
    if colour is not None:
        check_colour(colour)


def _list_images(folder: Path) -> dict[str, list[Path]]:
    """The images under each subfolder, by its name, all in sorted order."""
    entries = sorted(entry for entry in folder.iterdir() if _shown(entry.name))
    images: dict[str, list[Path]] = {}
    skipped = [entry for entry in entries if _is_image(entry) and not entry.is_dir()]
    for subfolder in filter(Path.is_dir, entries):
        files = sorted(_walk(subfolder))
        images[subfolder.name] = list(filter(_is_image, files))
        skipped += [file for file in files if not _is_image(file)]
    if not any(images.values()):
        raise ValueError(f"{folder} must have a subfolder of images for each class, but has none.")
    if skipped:
        names = _some([str(file.relative_to(folder)) for file in skipped])
        warn(
            f"{folder}: skipped {names}. Only image files inside a class's subfolder are read, and "
            "links to folders are not followed there.",
        )
    return images


def _walk(folder: Path) -> Iterator[Path]:
    """The files at any depth, and the links to folders."""

    def fail(error: OSError) -> NoReturn:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        folders[:] = filter(_shown, folders)
        yield from (Path(parent, name) for name in files if _shown(name))
        yield from filter(Path.is_symlink, (Path(parent, name) for name in folders))


def _shown(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _sorted_classes(folder: Path, files: dict[str, list[Path]]) -> tuple[str, ...]:
    """The subfolders' names, with a warning wherever their order may not be the model's."""
    names, doubts = tuple(files), []
    if {name.lower() for name in names} <= _SPLITS:
        doubts.append(
            f"{_some(names)} are read as classes. If they are splits, pass the path of one of them"
        )
    if empty := [name for name in names if not files[name]]:
        doubts.append(f"there are no images in {_some(empty)}, but each folder takes up a label")
    numbered = {name: label for label, name in enumerate(names) if name.isdecimal()}
    moved = [name for name, label in numbered.items() if int(name) != label]
    if moved and len(numbered) > len(names) / 2:
        last = max(map(int, numbered))
        doubts.append(
            f"the names are sorted as text, so folder {moved[0]} has label {numbered[moved[0]]}. "
            "That suits a model that smoothjax or torchvision trained on these folders. If the "
            f"names are the labels, pass `classes=range({last + 1})` or `--classes 0..{last}`"
        )
    for doubt in doubts:
        warn(f"{folder}: {doubt}.")
    return names


def _labels(folder: Path, files: dict[str, list[Path]], classes: Classes) -> np.ndarray:
    label = label_map(classes)
    if unknown := [name for name, group in files.items() if group and name not in label]:
        raise ValueError(
            f"{folder} has images in {_some(unknown)}, but the classes are {_some(list(label))}. "
            "Give every subfolder a label with `classes=` or `--classes`."
        )
    return np.array([label[name] for name, group in files.items() for _ in group])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more or "none"
