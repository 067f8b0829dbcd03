"""How a model's inputs are read, and the refusal of data that were read in another way.

A model, a checkpoint and the result of a reader of files may each carry an `Intake`. The public
functions compare the model's with their inputs before anything runs. `admitted` does so for a
batch. For a data set, `in_model_order` comes first and `check_data` follows.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import jax
import numpy as np
from flax import nnx

from smoothjax._data.categories import Categories, TableColumn, codes_of, find_categories
from smoothjax._data.classes import Classes, candidate_labels, some_names, whole_number
from smoothjax._data.frames import (
    as_pandas,
    column_of,
    has_text,
    is_declared_categorical,
    numbers_of,
    place_in_frame,
)
from smoothjax._data.items import MappedItems, has_items, map_input
from smoothjax._data.loaders import MappedLoader, is_loader
from smoothjax._data.titles import are_numbered, frame_titles, places_of, plain_title
from smoothjax._devices.hosts import to_numpy
from smoothjax._validation import from_tensor, is_traced

Module = TypeVar("Module", bound=nnx.Module)

GEOMETRY = ("resize", "crop", "image_size")
BILINEAR = 2  # This and the next are values of `resample`.
BICUBIC = 3
_SLACK = 0.5  # Pixels may be so far outside [0, 1], as after a perturbation or a sharp resizing.
_SAMPLE = 256  # Inputs by which the scale of a data set is judged.
_ENOUGH = 32  # Entries from which it is no accident that all lie in [0, 1].
_AS_IS = (
    "If these inputs are what you mean, pass `--as-is`, or in Python set `model.intake = None`."
)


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

    def check_pixels(self, inputs: jax.Array | np.ndarray) -> None:
        """Refuses images far outside [0, 1] if the model's own were inside.

        A few entries may be, as after an attack.
        """
        if not self.takes_pixels or inputs.ndim != 4 or not inputs.size:
            return
        with jax.ensure_compile_time_eval():  # The inputs may be a constant under `jit`.
            share_outside = (abs(inputs - 0.5) > 0.5 + _SLACK).mean()
            problem = off_scale(inputs) if share_outside > 0.05 else None
        if problem:
            raise ValueError(f"The model takes pixels from 0 to 1, but {problem} {_AS_IS}")

    def without_columns(self) -> "Intake":
        """The same, but it knows of no table."""
        return dataclasses.replace(self, columns=(), categories=(), spread=(), low=(), high=())

    @property
    def is_categorical(self) -> np.ndarray:
        """A truth value for each column."""
        return np.array([bool(each) for each in self.categories or [()] * len(self.columns)], bool)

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


def columns_of(holder: object) -> tuple[str, ...]:
    """The titles of the columns that a model takes, or that a table has. There may be none."""
    return frame_titles(holder) or intake_of(holder).columns


def admitted(model: object, inputs: Any) -> Any:
    """The inputs as the model takes them. Each public function that runs a model starts here.

    A table's columns are matched with the model's by name. Images on another scale than the
    model's are refused. Traced inputs pass as they are.
    """
    inputs = in_model_order(model, inputs)
    intake = intake_of(model)
    if intake.takes_pixels and not is_traced(inputs):
        array = from_tensor(inputs)
        if isinstance(array, list):
            array = to_numpy(array)
        if isinstance(array, np.ndarray | jax.Array):
            intake.check_pixels(array)
    return inputs


def in_model_order(model: object, inputs: Any) -> Any:
    """The columns of a table that the model knows by name, in its order and with its codes.

    Other inputs pass.
    """
    inputs = _matched_by_name(model, inputs)
    known = intake_of(model)
    if frame_titles(inputs) and known.categories:
        return _frame_as_features(inputs, known.columns, known.categories)
    if has_text(inputs):
        return _frame_as_features(inputs, columns_of(model) or frame_titles(inputs), ())
    if isinstance(inputs, Features) and inputs.intake.columns and known.columns:
        return _recoded(inputs, known.categories)
    return inputs


def for_training(model: object, inputs: Any) -> Any:
    """Like `in_model_order`, but a model that knows no columns gets a table's own categories."""
    if columns_of(model) or not has_text(inputs):
        return in_model_order(model, inputs)
    categories = tuple(
        find_categories(column_of(series), named=is_declared_categorical(series))
        for _, series in as_pandas(inputs).items()
    )
    titles = frame_titles(inputs)
    if any(categories) and not _distinct_columns(inputs):
        raise ValueError(f"The table has a title twice, among {titles!s:.300}. Rename one.")
    return _frame_as_features(inputs, titles, categories if any(categories) else ())


def _frame_as_features(
    table: Any, titles: tuple[str, ...], categories: tuple[Categories, ...]
) -> Features:
    frame = as_pandas(table)
    values = np.empty(frame.shape, jax.dtypes.canonicalize_dtype(float))
    for position, (_, series) in enumerate(frame.items()):
        if categories and categories[position]:
            values[:, position] = codes_of(column_of(series), categories[position])
        else:
            values[:, position] = numbers_of(series)
    features = values.view(Features)
    features.intake = Intake(columns=titles, categories=categories)
    return features


def _recoded(table: Features, wanted: tuple[Categories, ...]) -> Features:
    """A table that was read by itself numbers its categories in its own way."""
    intake = table.intake
    if intake.categories == wanted:
        return table
    none = ((),) * len(intake.columns)
    values = np.array(table, ndmin=2)
    for position, title in enumerate(intake.columns):
        own = (intake.categories or none)[position]
        known = (wanted or none)[position]
        if bool(own) != bool(known):
            raise ValueError(
                f"The column {title!r} was read as {'categories' if own else 'numbers'}, but the "
                f"model takes {'categories' if known else 'numbers'} there. Read the table with "
                "`like=model`. An estimator that takes words needs its own DataFrame as `like=` of "
                "`from_function`."
            )
        if own:
            texts = np.array(own, object)[values[:, position].astype(int)]
            values[:, position] = codes_of(TableColumn(title, texts, place_in_frame), known)
    recoded = values.reshape(table.shape).view(Features)
    recoded.intake = dataclasses.replace(intake, categories=wanted)
    return recoded


def _matched_by_name(model: object, inputs: Any) -> Any:
    wanted = columns_of(model)
    given = columns_of(inputs)
    if wanted and is_loader(inputs):  # Its batches may be tables.
        return MappedLoader(inputs, lambda batch: in_model_order(model, batch))
    if wanted and not given and has_items(inputs, labelled=False):
        return _items_in_model_order(model, inputs)
    if not wanted or not given or wanted == given:
        return inputs
    places = [places_of(title, given) for title in wanted]
    unmatched = [title for title, found in zip(wanted, places, strict=True) if len(found) != 1]
    if not unmatched and are_numbered(wanted) and not frame_titles(inputs):
        raise ValueError(
            f"The model was trained on {wanted!s:.300} of a file without a header, but these are "
            f"{given!s:.300}. Pass `like=model` to `read_table`, and choose no others. {_AS_IS}"
        )
    if not unmatched:
        return _take_columns(inputs, [found[0] for found in places], wanted)

    # Numbers in place of titles say nothing, so such a table counts as a plain array.
    counted = given == tuple(map(str, range(len(given))))
    if len(given) == len(wanted) and (counted or are_numbered(given) or are_numbered(wanted)):
        return inputs
    raise ValueError(
        f"The model was trained on the columns {wanted!s:.300}, but the table does not have "
        f"{some_names(unmatched)} exactly once. It has {given!s:.300}. Rename them, or pass a "
        f"plain array in the model's order. {_AS_IS}"
    )


def _items_in_model_order(model: object, items: Any) -> Any:
    """For a list or a data set, each of whose inputs may be a row of a table."""
    in_order = functools.partial(_row_in_model_order, model)
    if isinstance(items, list | tuple):
        rows = [map_input(in_order, item) for item in items]
        return rows if isinstance(items, list) else tuple(rows)
    if isinstance(items, Mapping | str):  # These are refused later.
        return items
    return MappedItems(items, in_order)


def _row_in_model_order(model: object, row: Any) -> Any:
    if isinstance(row, Features):
        return in_model_order(model, row)
    is_series = hasattr(row, "iloc") and row.ndim == 1
    if not is_series:
        return row
    # A row that has a cell of text holds its numbers as objects too.
    return np.asarray(in_model_order(model, row.to_frame().T))[0]


def _take_columns(table: Any, positions: list[int], titles: tuple[str, ...]) -> Any:
    """The same kind of table, since a column that is left out may hold text."""
    if isinstance(table, Features):
        chosen = table[..., positions]
        categories = table.intake.categories
        if categories:
            categories = tuple(categories[position] for position in positions)
        chosen.intake = dataclasses.replace(
            table.intake, columns=titles, categories=categories if any(categories) else ()
        )
        return chosen
    if hasattr(table, "iloc"):
        return table.iloc[:, positions]
    names = frame_titles(table)
    return table.select([names[position] for position in positions])


def knowing_columns(model: Module, inputs: object) -> Module:
    """The model, or a copy that has learned the columns of the table that it will be trained on."""
    columns = _distinct_columns(inputs)
    intake = intake_of(model)
    name_is_taken = not isinstance(getattr(model, "intake", None), Intake | None)  # By a layer.
    if not columns or intake.columns or name_is_taken:
        return model
    copy: Any = nnx.clone(model)
    # A range that the model knows is that of all entries, and none of a column.
    copy.intake = dataclasses.replace(
        intake.without_columns(), columns=columns, categories=intake_of(inputs).categories
    )
    return copy


def check_same_columns(models: Sequence[object], who: str) -> None:
    """For models that get the very same rows. `who` names them, to start an error."""
    known = [columns for columns in map(columns_of, models) if not are_numbered(columns)]
    for columns in known[1:]:
        if list(map(plain_title, columns)) != list(map(plain_title, known[0])):
            raise ValueError(
                f"{who} get the same rows, but take the columns {known[0]!s:.200} and "
                f"{columns!s:.200}. Train them on one order. If only the titles differ, set "
                "`intake = None` on one of them."
            )
    if len({intake_of(model).categories for model in models if columns_of(model)}) > 1:
        raise ValueError(
            f"{who} get the same rows, but have different codes for the categories. Train them on "
            "one table, or read the second's with `like=` the first."
        )


def _distinct_columns(inputs: object) -> tuple[str, ...]:
    """The titles, unless one is there twice, so that they cannot tell the columns apart."""
    columns = columns_of(inputs)
    return columns if len(set(columns)) == len(columns) else ()


def intake_like(model: object) -> Intake:
    """That of a loader's argument `like`."""
    if model is not None and not (callable(model) or hasattr(model, "intake")):
        raise TypeError(f"`like` must be a model or a checkpoint, not a {type(model).__name__}.")
    return intake_of(model)


def measured(inputs: Any) -> Intake:
    """What a checkpoint keeps of the inputs that its model was trained on."""
    if not hasattr(inputs, "shape"):
        raise TypeError(
            "`inputs` must be an array, or the `inputs` of `image_folder` or `read_table`, not a "
            f"{type(inputs).__name__}."
        )
    intake = dataclasses.replace(
        intake_of(inputs),
        columns=_distinct_columns(inputs),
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


def off_scale(pixels: jax.Array | np.ndarray) -> str | None:
    """The end of an error message, if images are far outside [0, 1]."""
    if not pixels.size:
        return None
    low = float(pixels.min())
    high = float(pixels.max())
    if not (low < -_SLACK or high > 1 + _SLACK) or not math.isfinite(high - low):
        return None
    advice = "Divide them by 255, or save them as uint8."
    if low < 0 or high > 255:
        advice = (
            "Noise on normalised images gives radii in other units than pixels. Pass the pixels, "
            "and normalise inside the model, as `from_transformers` does."
        )
    return f"the inputs run from {low:.3g} to {high:.3g}. {advice}"


def sample_of(inputs: Any) -> np.ndarray:
    """Evenly spaced rows of an array."""
    return to_numpy(inputs[:: len(inputs) // _SAMPLE + 1])


def check_data(model: object, inputs: Any, listed: object, num_logits: int) -> None:
    """Refuses a data set whose labels, size or scale are not those that the model is for.

    Args:
        inputs: As the caller gave them, after `in_model_order`.
        listed: The `classes` of a data set whose items bring their labels, as in torchvision.
    """
    wanted = intake_of(model)
    given = intake_of(inputs)
    if is_loader(inputs):
        listed = getattr(getattr(inputs, "dataset", None), "classes", None)
    if given.classes is None and isinstance(listed, list | tuple):
        given = dataclasses.replace(given, classes=tuple(map(str, listed)), guessed=True)
    if isinstance(given.classes, tuple) and given.classes != wanted.classes:
        _check_class_order(given.classes, given.guessed, wanted.classes, num_logits)
    if wanted.shape and hasattr(inputs, "shape"):
        _check_size(wanted, given.images, tuple(inputs.shape[1:]))
    if not wanted.low or not getattr(inputs, "is_fully_addressable", True):
        return
    shape = getattr(inputs, "shape", ())
    if given.low or getattr(inputs, "dtype", None) == np.uint8:
        # These are scaled to [0, 1]. The part of it that the model knows stands for them.
        darkest = np.clip(wanted.low[0], 0, 1)
        brightest = min(*wanted.high, 1)
        _check_scale(wanted, np.linspace(darkest, brightest, _ENOUGH))
    elif hasattr(inputs, "__array__") and shape and all(shape):
        _check_scale(wanted, sample_of(inputs))


def _check_class_order(
    names: tuple[str, ...], guessed: bool, known: Classes | None, num_logits: int
) -> None:
    advice = (
        "List all of the model's classes in the order of its logits, or map each name to its "
        "label, with `--classes`, or with `classes=` of `image_folder` or `read_table`. For "
        "another kind of data set, pass `labels`."
    )
    if guessed and known is not None:
        found = candidate_labels(names, known)
        for label, name in enumerate(names):
            if found[name] and label not in found[name]:
                raise ValueError(
                    f"The data give {name!r} the label {label}, but the model gives it "
                    f"{min(found[name])}. Read them with `like=model`. Or: {advice}"
                )
    if len(names) == num_logits:
        return
    if guessed or any(whole_number(name) != label for label, name in enumerate(names)):
        raise ValueError(
            f"The data set has {len(names)} classes, but the model has {num_logits} logits, so the "
            f"labels may be shifted. {advice}"
        )


def _check_size(wanted: Intake, given: ImageOptions, shape: tuple[int, ...]) -> None:
    """Refuses images that were read without the model's options, or that have another size."""
    trained_geometry = _geometry(wanted.images)
    geometry = _geometry(given)
    needed = ["background", "upright"]
    if not geometry:
        needed += GEOMETRY
    forgotten = [name for name in needed if name in wanted.images and name not in given]
    if given and forgotten:
        raise ValueError(
            f"The model's own images were read with `{'`, `'.join(forgotten)}`, but these are not. "
            "Pass `like=model` to `image_folder`."
        )
    are_images = len(shape) == len(wanted.shape) == 3
    resized_on_purpose = geometry not in ({}, trained_geometry)
    # Sorted, since the channels may be first or last.
    if are_images and not resized_on_purpose and sorted(shape) != sorted(wanted.shape):
        raise ValueError(
            f"The model was trained on inputs of shape {wanted.shape}, but these have {shape}. "
            f"`--image-size` or `image_size=` scales a folder's images. {_AS_IS}"
        )


def _geometry(options: ImageOptions) -> dict[str, object]:
    return {name: value for name, value in options.items() if name in GEOMETRY}


def _check_scale(wanted: Intake, sample: np.ndarray) -> None:
    """A few outliers pass. Another unit moves many entries, or most of one column."""
    if sample.dtype.kind != "f":
        return
    if wanted.columns and sample.shape[1:] == (len(wanted.low),):
        _check_column_units(wanted, sample)
    if wanted.categories:  # Codes have no scale, and each other column has been judged by itself.
        return

    least = min(wanted.low)
    most = max(wanted.high)
    slack = _SLACK * (most - least)
    outside = (sample < least - slack) | (sample > most + slack)
    too_large = outside.sum() > max(sample.size / 100, 1)

    # Pixels in [0, 1] lie within the range of a model for bytes or for normalised images.
    in_unit_range = sample.size >= _ENOUGH and sample.min() >= 0 and 0 < sample.max() <= 1
    normalised = len(wanted.shape) == 3 and least < -_SLACK
    too_small = in_unit_range and (most >= 16 or normalised)
    if too_large or too_small:
        raise ValueError(
            f"The model was trained on inputs from {least:.3g} to {most:.3g}, but these run from "
            f"{sample.min():.3g} to {sample.max():.3g}. Scale them in the same way. {_AS_IS}"
        )


def _check_column_units(wanted: Intake, sample: np.ndarray) -> None:
    """Refuses a column most of whose values are a whole range away from the model's range."""
    ranges = zip(wanted.columns, wanted.low, wanted.high, sample.T, strict=True)
    for title, low, high, values in itertools.compress(ranges, ~wanted.is_categorical):
        width = high - low if high > low else math.inf
        outside = (values < low - width) | (values > high + width)
        if outside.sum() > max(len(values) / 2, 1):
            raise ValueError(
                f"The model was trained on {title!r} from {low:.3g} to {high:.3g}, but these "
                f"values run from {values.min():.3g} to {values.max():.3g}. Give the column the "
                f"same unit. {_AS_IS}"
            )
