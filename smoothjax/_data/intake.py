"""The record of how some inputs were read: their classes, columns, size and range.

A model, a checkpoint and the result of a reader of files may each carry an `Intake`. Before
anything runs, `matching.py` puts a table into the order of the model's record, and `admitting.py`
refuses data that were read in another way.
"""

import dataclasses
from typing import Any, TypedDict

import numpy as np
from flax import nnx

from smoothjax._data.categories import Categories
from smoothjax._data.classes import Classes
from smoothjax._data.titles import frame_titles

GEOMETRY = ("resize", "crop", "image_size")
BILINEAR = 2  # This and the next are values of `resample`.
BICUBIC = 3
AS_IS = "If these inputs are what you mean, pass `--as-is`, or in Python set `model.intake = None`."


class ImageOptions(TypedDict, total=False):
    """The options of `image_folder` that decide the pixels.

    Attributes:
        resize: A preprocessor of Hugging Face may also give a height and a width.
        resample: Pillow's number for the filter of such a preprocessor.
    """

    resize: int | list[int]
    crop: int
    image_size: int
    channels: int
    background: str
    upright: bool
    resample: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Intake:
    """How some inputs were read. A model keeps that of its training data as `intake`.

    Attributes:
        guessed: Whether the classes are the data's own names, sorted for lack of anything better.
        columns: The columns of a table, in the order of the features.
        categories: If any column is categorical, those of each column. A numeric one has none.
        titles: Those that the user gave to all the columns of a file without a header.
        spread: The standard deviation of each column, and 0 for a categorical one.
        context: The keys and titles of the context that a model takes.
        shape: That of one input.
        low: The least entry, or for a table that of each column. `high` is the greatest.
    """

    classes: Classes | None = None
    guessed: bool = False
    images: ImageOptions = dataclasses.field(default_factory=lambda: ImageOptions())
    columns: tuple[str, ...] = ()
    categories: tuple[Categories, ...] = ()
    label_column: str | None = None
    titles: tuple[str, ...] = ()
    spread: tuple[float, ...] = ()
    context: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def __hash__(self) -> int:  # It is a static part of a module.
        return hash((self.columns, self.shape, self.low, self.high))

    def without_columns(self) -> "Intake":
        """The same, but it knows of no table."""
        return dataclasses.replace(self, columns=(), categories=(), spread=(), low=(), high=())

    @property
    def categories_of_each(self) -> tuple[Categories, ...]:
        """`categories`, with an entry for each column even if none is categorical."""
        return self.categories or ((),) * len(self.columns)

    @property
    def is_categorical(self) -> np.ndarray:
        """A truth value for each column."""
        return np.array([bool(each) for each in self.categories_of_each], bool)

    @property
    def takes_pixels(self) -> bool:
        """Whether the inputs are no table, and are known to lie in [0, 1]."""
        return bool(self.low) and not self.columns and self.low[0] >= 0 and self.high[0] <= 1


PIXELS = Intake(low=(0.0,), high=(1.0,))


class Features(np.ndarray):
    """An array that knows which table it is from.

    One of its rows, or a choice of them, still knows the columns. Whatever else is made from it
    knows nothing.
    """

    intake = Intake()

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        if not isinstance(part, Features) or isinstance(index, tuple):
            return part
        if part.ndim == 2 or isinstance(index, int | np.integer):
            part.intake = Intake(
                columns=self.intake.columns,
                categories=self.intake.categories,
                label_column=self.intake.label_column,
                titles=self.intake.titles,
            )
        return part

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False, /
    ) -> np.ndarray:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def scaled_size(height: int, width: int, resize: int | list[int]) -> tuple[int, int]:
    """The size after `resize`. As in torchvision, the longer side is rounded down."""
    if isinstance(resize, list):
        return resize[0], resize[1]
    shorter = min(height, width)
    return resize * height // shorter, resize * width // shorter


def intake_of(holder: object) -> Intake:
    """That of a model, a checkpoint or a data set. It is blank if they have none."""
    if isinstance(holder, nnx.Sequential) and holder.layers and not hasattr(holder, "intake"):
        last = intake_of(holder.layers[-1])
        return dataclasses.replace(intake_of(holder.layers[0]), classes=last.classes)
    found = getattr(holder, "intake", None)
    return found if isinstance(found, Intake) else Intake()


def has_room_for_intake(model: object) -> bool:
    """Whether it can be given one. A user's network may have a layer of that name."""
    return isinstance(getattr(model, "intake", None), Intake | None)


def intake_like(model: object) -> Intake:
    """That of a loader's argument `like`."""
    if model is not None and not (callable(model) or hasattr(model, "intake")):
        raise TypeError(f"`like` must be a model or a checkpoint, not a {type(model).__name__}.")
    return intake_of(model)


def columns_of(holder: object) -> tuple[str, ...]:
    """The titles of the columns that a model takes, or that a table has. There may be none."""
    return frame_titles(holder) or intake_of(holder).columns


def distinct_columns(inputs: object) -> tuple[str, ...]:
    """The titles, unless one is there twice, so that they cannot tell the columns apart."""
    columns = columns_of(inputs)
    return columns if len(set(columns)) == len(columns) else ()


def measured(inputs: Any) -> Intake:
    """What a checkpoint keeps of the inputs that its model was trained on."""
    if not hasattr(inputs, "shape"):
        raise TypeError(
            "`inputs` must be an array, or the `inputs` of `image_folder` or `read_table`, not a "
            f"{type(inputs).__name__}."
        )
    intake = dataclasses.replace(
        intake_of(inputs),
        columns=distinct_columns(inputs),
        shape=tuple(inputs.shape[1:]),
        guessed=False,
    )
    if intake.low:  # A folder's range is known without reading it.
        return intake
    array = np.asarray(inputs)
    if array.dtype.kind != "f" or not array.size:
        return intake
    axis = 0 if intake.columns else None
    low = np.ravel(np.nanmin(array, axis)).tolist()
    high = np.ravel(np.nanmax(array, axis)).tolist()
    spread = spread_of(array, intake).tolist() if intake.columns else []
    return dataclasses.replace(intake, low=tuple(low), high=tuple(high), spread=tuple(spread))


def spread_of(table: np.ndarray, intake: Intake) -> np.ndarray:
    """The standard deviation of each column. It is exactly 0 for a constant or categorical one."""
    table = np.asarray(table)
    varies = np.nanmin(table, 0) < np.nanmax(table, 0)
    return np.where(varies & ~intake.is_categorical, np.nanstd(table, 0, dtype=float), 0)
