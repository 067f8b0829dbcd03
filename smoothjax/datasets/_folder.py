"""A folder of images, with a subfolder for each class or with a file of labels.

Listing the folder settles the files, their labels and one way of decoding them all. The pixels are
read later, on demand.
"""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, cast

import numpy as np

from smoothjax._data.classes import Classes, ClassesLike, some_names
from smoothjax._data.intake import GEOMETRY, PIXELS, ImageOptions, Intake, intake_like
from smoothjax._files.atomic import PathLike
from smoothjax._validation import check_count, warn
from smoothjax.datasets._images import LONGEST_SIDE, Decoder, Images, check_colour, is_image, peek
from smoothjax.datasets._label_file import read_label_file
from smoothjax.datasets._labels import label_cells, label_subfolders
from smoothjax.datasets._transparency import choose_background

_UNREAD = {  # Images too, so skipping them would change the figures.
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".heic", ".heif", ".j2k", ".jp2", ".jxl"),
    *(".nef", ".psd", ".svg", ".tga"),
}
# What operating systems and programs leave in folders, besides names that start with a dot.
_LITTER = {
    *("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"),
    *("System Volume Information", "Thumbs.db", "desktop.ini"),
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ImageFolder:
    """What `image_folder` returns. It unpacks to `(inputs, labels)`.

    Attributes:
        inputs: Float32 images in [0, 1], shaped `[batch, height, width, channels]`. An index, a
            slice or an array of indices reads those files, and `np.asarray` reads all.
        labels: The class of each image.
        classes: The names in the order of their labels, the map that was given, or None if a
            file holds the labels as numbers.
        paths: The file of each image.
    """

    inputs: Images
    labels: np.ndarray
    classes: Classes | None
    paths: tuple[Path, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.labels))

    def __repr__(self) -> str:
        return f"ImageFolder({self.inputs.shape}, {len(np.unique(self.labels))} classes)"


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
    label_file: PathLike | None = None,
    label_column: str | int | None = None,
    file_column: str | int | None = None,
    header: bool | None = None,
    like: object = None,
) -> ImageFolder:
    """Lists a folder that has a subfolder of images for each class. Images are read on demand.

    They are ordered by subfolder, then by path. It warns of images outside the subfolders, and of
    other files inside them, which are both skipped. Hidden files and system files are ignored.
    Labels that are in doubt are refused, and the error says what to pass as `classes`.
    `resize=256, crop=224` gives the pixels of torchvision's `Resize(256)` and `CenterCrop(224)`,
    which the published ImageNet logs used. Reading images needs the `examples` extra.

    Args:
        path: The folder.
        resize: Scales each image's shorter side to this length, bilinearly.
        crop: Then cuts out a central square of this side. A smaller image is padded with black.
        classes: The names of all the model's classes in the order of its logits, or a map from the
            name of each subfolder to its label. Classes may be absent from the folder. For numbered
            subfolders, pass a range such as `range(120)`. By default the names are sorted as text,
            as in torchvision. `"sorted"` insists on that, even where "10" comes before "2".
        image_size: Instead of `resize` and `crop`, scales the largest central square to this side,
            bicubically.
        channels: 1 for grey or 3 for RGB. By default 1 if every file's header says grey, else 3.
        background: The colour behind transparent pixels, such as `"white"`. Without it,
            transparency is dropped as in torchvision, with a warning. But that makes some pictures
            vanish. If it would here, all images are laid on white, black or grey instead: the first
            of those on which every picture stays visible.
        upright: Whether to turn each photo as its camera recorded in EXIF. The default is to do so
            unless `resize` or `crop` is given, since torchvision does not.
        label_file: For a folder without a subfolder for each class: a text table that has a row
            for each image, with its file's name and its label.
        label_column: The title of that table's labels, or their column's number from 1. It is
            not needed for a title such as `label` or `ClassId`, or for two columns without titles.
        file_column: Likewise for the files' names, if two columns could hold them.
        header: Whether that table's first row holds titles. Pass it if an error says that this is
            unclear.
        like: A checkpoint, its model, or a model of `from_transformers`. It supplies its classes
            and its way of reading images, wherever no other argument does.
    """
    _check_options(resize, crop, image_size, channels, background)
    folder = Path(path).expanduser()
    stored = intake_like(like)

    if label_file is None:
        if any(option is not None for option in (label_column, file_column, header)):
            raise ValueError("`label_column`, `file_column` or `header` needs a `label_file`.")
        files = _list_subfolders(folder)
        paths = tuple(file for group in files.values() for file in group)
        labelling = label_subfolders(folder, files, classes, stored.classes)
    else:
        table = Path(label_file).expanduser()
        listings = read_label_file(
            table,
            folder,
            _list_all(folder),
            label_column=label_column,
            file_column=file_column,
            header=header,
        )
        paths = tuple(listings)
        cells = {listing.place: listing.label for listing in listings.values()}
        labelling = label_cells(cells, classes, stored.classes, table)

    asked = {
        "resize": resize,
        "crop": crop,
        "image_size": image_size,
        "channels": channels,
        "background": background,
        "upright": upright,
    }
    intake = dataclasses.replace(
        PIXELS,
        classes=labelling.classes,
        guessed=labelling.guessed,
        images=_merge_options(stored, asked, paths),
    )
    return ImageFolder(
        inputs=_on_demand(paths, intake),
        labels=labelling.labels,
        classes=labelling.classes,
        paths=paths,
    )


def _on_demand(paths: Sequence[Path], intake: Intake) -> Images:
    """The files as one array. Unless the options fix a size, the first file's holds for all."""
    decode = Decoder(**intake.images)
    side = decode.crop or decode.image_size
    shape = (side, side, decode.channels) if side else decode(paths[0]).shape

    def read_one(index: int) -> np.ndarray:
        pixels = decode(paths[index])
        if pixels.shape != shape:
            raise ValueError(
                f"{paths[index]} has height and width {pixels.shape[:2]}, but {paths[0]} has "
                f"{shape[:2]}. Pass the size that the model takes as `--image-size` or "
                "`image_size=`, or use `resize=` and `crop=`."
            )
        return pixels

    def read(indices: np.ndarray) -> np.ndarray:
        return np.stack([read_one(index) for index in indices])

    return Images(read, (len(paths), *shape), intake)


def classes_with_litter(folder: Path, num_logits: int) -> Classes | None:
    """The classes of a model if release 0.1.0 gave a label to a folder such as `__pycache__`."""
    found = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
    names = [name for name in found if not name.startswith((".", "__MACOSX"))]
    while names and names[-1] in _LITTER:
        names.pop()
    return tuple(names) if len(names) == num_logits and _LITTER.intersection(names) else None


def _merge_options(
    intake: Intake, asked: Mapping[str, object], paths: Sequence[Path]
) -> ImageOptions:
    """The caller's options, then the model's, and where both are silent what the files call for."""
    given = {name: np.asarray(value).item() for name, value in asked.items() if value is not None}
    stored = intake.images
    dropped: tuple[str, ...] = ()
    side = stored.get("crop") or stored.get("resize", 0)
    if "image_size" in given:
        dropped = GEOMETRY
    elif given.keys() & GEOMETRY:
        dropped = ("image_size",)
    elif side and not intake.shape and _are_small(paths, side):
        dropped = GEOMETRY  # The model enlarges them, so that radii stay in the files' own pixels.
        width, height = peek(paths[0]).size
        if width == height > 0:  # A model that is trained on these then scales other photographs.
            given["image_size"] = width
    options = {name: value for name, value in stored.items() if name not in dropped} | given
    if "channels" not in options:
        options["channels"] = 3 if any(peek(path).has_colours for path in paths) else 1
    if "background" not in options:
        background = choose_background(paths)
        if background is not None:
            options["background"] = background
    return cast(ImageOptions, options)


def _are_small(paths: Sequence[Path], side: int | list[int]) -> bool:
    """Whether the images have one size, which is at most this."""
    size = peek(paths[0]).size
    return max(size) <= int(np.max(side)) and all(peek(path).size == size for path in paths)


def _check_options(
    resize: int | None, crop: int | None, size: int | None, channels: int | None, colour: str | None
) -> None:
    for name, value in {"resize": resize, "crop": crop, "image_size": size}.items():
        if value is not None and check_count(name, value) > LONGEST_SIDE:
            raise ValueError(f"`{name}` can be at most {LONGEST_SIDE:,} pixels, not {value:,}.")
    if size and (resize or crop):
        raise ValueError("Pass `image_size`, or `resize` and `crop`, not both.")
    if channels not in (None, 1, 3):
        raise ValueError(f"`channels` must be 1 or 3, not {channels!r}.")
    if colour is not None:
        check_colour(colour)


def _list_subfolders(folder: Path) -> dict[str, list[Path]]:
    """The images under each subfolder, by its name, all in sorted order."""
    entries = sorted(entry for entry in folder.iterdir() if _shown(entry.name))
    images: dict[str, list[Path]] = {}
    skipped = [entry for entry in entries if is_image(entry) and not entry.is_dir()]
    for subfolder in filter(Path.is_dir, entries):
        files = sorted(_walk(subfolder))
        images[subfolder.name] = list(filter(is_image, files))
        skipped += [file for file in files if not is_image(file)]
    _check_readable(folder, skipped)
    if not any(images.values()):
        raise ValueError(
            f"{folder} must have a subfolder of images for each class, but has none. If a file "
            "lists the labels of its images, pass that as `label_file=` or `--label-file`."
        )
    if skipped:
        names = some_names([str(file.relative_to(folder)) for file in skipped])
        warn(f"{folder}: skipped {names}. Only image files inside a class's subfolder are read.")
    return images


def _list_all(folder: Path) -> list[Path]:
    """The images at any depth, in sorted order."""
    files = sorted(_walk(folder))
    images = list(filter(is_image, files))
    if not images:
        _check_readable(folder, files)
        raise ValueError(f"{folder} holds no images.")
    return images


def _check_readable(folder: Path, skipped: Sequence[Path]) -> None:
    unread = [file for file in skipped if file.suffix.lower() in _UNREAD or file.is_dir()]
    if unread:
        raise ValueError(
            f"{folder} has {some_names([str(file.relative_to(folder)) for file in unread])}, whose "
            "images would be left out: such a format, or a link to a folder, is not read. Save "
            "the images there as PNG or JPEG, or move these away."
        )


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
