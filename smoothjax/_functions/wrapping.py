"""`from_function`: a model that works on NumPy arrays, as a function that JAX can trace.

JAX must know the shape of the outputs before anything runs. A classifier tells it. Any other model
is called on two rows of zeros, once for each shape of its inputs.
"""

import dataclasses
import functools
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from smoothjax._data.classes import count_logits
from smoothjax._data.exact_values import TakesExactValues
from smoothjax._data.intake import Intake, intake_of
from smoothjax._data.matching import in_model_order
from smoothjax._data.titles import frame_titles
from smoothjax._functions.adapter import Adapter
from smoothjax._functions.boosters import booster_adapter, has_codes_of_its_own
from smoothjax._functions.calling import Caller, numbers_from
from smoothjax._functions.estimators import EstimatorAdapter, is_method_of_estimator
from smoothjax._functions.framing import Framing
from smoothjax._functions.onnx_files import OnnxAdapter
from smoothjax._program.enclosing import is_enclosed
from smoothjax._program.foreign import ForeignError, is_estimator, is_torch_module, keeping_errors
from smoothjax._program.modules import Model
from smoothjax._validation import Context, check_context, check_count, input_type

_TRIAL_ROWS = 2
_NO_GRADIENT = (
    "A model from `from_function` has no gradient. `certify` and `vote_shares` estimate one from "
    "its votes. For an attack or for training, write the model in JAX, or use `from_torch`."
)


def from_function(
    function: Any,
    *,
    independent_rows: bool = False,
    like: Any = None,
    output: str | None = None,
    output_shape: Sequence[int] | None = None,
) -> Model:
    """Makes a model of a NumPy function, a fitted estimator, a booster or an ONNX file.

    The model runs on the CPU, in its own library, and its exceptions reach you as they are. Under
    your own `jax.jit`, JAX wraps them in one of its own. It has no gradient.

    A classifier votes by its `predict`, and class `i` of a result is its `classes_[i]`.
    `certify_dataset` and `estimate` take labels like those that it was fitted on. For its
    probabilities, as a cascade or a certified confidence needs, pass `estimator.predict_proba`. An
    estimator that was fitted on a DataFrame gets one, and columns are matched by name.

    Noisy values are in float32. A context in float64 reaches the model as it is. So do the columns
    without noise of a table in float64, whose batches then have that type.

    Guarantee:
        By default the samples that count are audited: random rows run again alone, and a model
        whose rows depend on each other is refused. With `independent_rows=True` nothing is
        checked, so every certificate holds only if your promise does. Logs record that promise.

    Args:
        function: A function from a batch `[rows, ...]` to an array `[rows, ...]`, such as a score
            for each class. With `context=`, it gets the rows of that as a second argument. Or an
            estimator with the methods of scikit-learn, one of those methods, a `Booster` of XGBoost
            or LightGBM, or the path of an `.onnx` file. No file is ever unpickled.
        independent_rows: Your promise that each row's output is one fixed function of that row and
            its context: not of the other rows, their number, its place among them, or chance. It
            saves the audit's calls. Trees, linear models and fitted scalers keep it. Scaling by the
            batch's own mean, or Dropout that is left on, breaks it.
        like: The table that the model was fitted on, which one with categorical columns needs. For
            a DataFrame, the model gets DataFrames like it, with the same words. For a result of
            `read_table`, it gets arrays with the same codes. Either way, later tables are matched
            with it by their titles and categories.
        output: For an ONNX file with several outputs, the name of the one to use.
        output_shape: The shape of one row's output, such as `(10,)`, or `()` for one number. A
            classifier does not need it. Without it, any other model is called once on rows of
            zeros, to find the shape.

    Examples:
        >>> import numpy as np
        >>> def scores(x):
        ...     return np.stack([-x.sum(1), x.sum(1)], axis=1)
        >>> model = sj.from_function(scores, independent_rows=True)
        >>> sj.predict(jax.random.key(0), model, np.ones((1, 3)), sj.Gaussian(0.5)).tolist()
        [1]
    """
    if not isinstance(independent_rows, bool | np.bool_):  # The text "no" must promise nothing.
        raise TypeError(f"`independent_rows` must be True or False, not {independent_rows!r}.")
    adapter = _adapter_for(function, output)
    row_shape = adapter.known_row_shape() if output_shape is None else _checked_shape(output_shape)
    intake = adapter.intake()
    knows_only_float32 = adapter.rounds_its_inputs()
    if frame_titles(like):
        adapter = _taking_frames(adapter, like)
        assert adapter.framing is not None
        columns = adapter.framing.columns
        intake = dataclasses.replace(intake, columns=columns, categories=adapter.framing.categories)
    elif like is not None:
        intake = _with_table(intake, like)
        knows_only_float32 = True
    elif has_codes_of_its_own(function):
        raise ValueError(
            "The booster was trained on a DataFrame with categories. Pass that as `like=`, so that "
            "it gets the same ones."
        )
    return FunctionModel(adapter, bool(independent_rows), row_shape, knows_only_float32, intake)


def _taking_frames(adapter: Adapter, table: Any) -> Adapter:
    if isinstance(adapter, OnnxAdapter):
        raise TypeError("An ONNX file takes arrays, so `like` must be a result of `read_table`.")
    return dataclasses.replace(adapter, framing=Framing.like(table, adapter.intake().columns))


def _with_table(own: Intake, table: Any) -> Intake:
    """What a model knows that was fitted on the arrays of `read_table`."""
    intake = intake_of(getattr(table, "inputs", table))
    if not intake.columns:
        raise TypeError(
            f"`like` must be a DataFrame or a result of `read_table`, not a {type(table).__name__}."
        )
    if own.columns:
        raise TypeError("The model was fitted on a DataFrame, so `like` must be that DataFrame.")
    # Unless it was fitted on the table's labels, its classes have other names or another order.
    has_its_labels = own.classes == tuple(map(str, range(count_logits(intake.classes or ()))))
    classes = intake.classes if own.classes is None or has_its_labels else own.classes
    return dataclasses.replace(intake, classes=classes, guessed=False)


def _adapter_for(function: Any, output: str | None) -> Adapter:
    if isinstance(function, str | os.PathLike):
        return OnnxAdapter.of(_onnx_path(function), output)
    if output is not None:
        raise TypeError("`output` names an output of an ONNX file, but `function` is no path.")
    if is_torch_module(function):
        raise TypeError("`function` is a PyTorch module. Pass it to `sj.from_torch` instead.")
    if isinstance(function, FunctionModel):
        raise TypeError("`function` is a result of `from_function` already. Pass what it wraps.")
    booster = booster_adapter(function)
    if booster is not None:
        return booster
    if is_estimator(function):
        return EstimatorAdapter.of(function.predict)
    if is_method_of_estimator(function):
        return EstimatorAdapter.of(function)
    if not callable(function):
        raise TypeError(
            "`function` must be a function, an estimator with `fit` and `predict`, a booster or "
            f"the path of an .onnx file, not a {type(function).__name__}."
        )
    return Adapter(function)


def _onnx_path(name: str | os.PathLike) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() != ".onnx":
        raise ValueError(
            f"`from_function` opens only .onnx files, and {path} is none. Load the model with its "
            "own library, and pass the result. Opening a pickle runs any code that is in it, so "
            "that is left to you."
        )
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    return path


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"`output_shape` must be a tuple, such as `(10,)`, not {shape!r}.")
    return tuple(check_count("output_shape", size) for size in shape)


@dataclasses.dataclass(eq=False)
class FunctionModel(TakesExactValues):
    """What `from_function` returns.

    Attributes:
        intake: The classes and columns that it knows. It may be set to None, as for a network.
    """

    _adapter: Adapter
    _independent_rows: bool
    _row_shape: tuple[int, ...] | None
    _knows_only_float32: bool
    intake: Intake | None
    _found_shapes: dict[Hashable, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        name = getattr(
            self._adapter.function, "__qualname__", type(self._adapter.function).__name__
        )
        return f"from_function({name}, independent_rows={self._independent_rows})"

    def __call__(self, inputs: ArrayLike, context: Context = None) -> jax.Array:
        batch = jnp.asarray(in_model_order(self, inputs))
        if not batch.ndim:
            raise ForeignError("The inputs need a leading batch axis. For one, pass `x[None]`.")
        batch = batch.astype(input_type(batch.dtype))
        # The promise, and so the proof, take the first axis of every operand for the rows.
        context = jax.tree.map(jnp.asarray, check_context(context, len(batch)))
        row_shape = self._row_shape_for(batch, context)
        if not len(batch):
            return jnp.zeros((0, *row_shape))

        caller = Caller.of(self._adapter, batch, row_shape, self._independent_rows)
        if not is_enclosed(batch, context):
            return jnp.asarray(caller.outputs(batch, context))
        return _without_derivative(caller, batch, context)

    def _row_shape_for(self, batch: jax.Array, context: Context) -> tuple[int, ...]:
        if self._row_shape is not None:
            return self._row_shape
        arrays, structure = jax.tree.flatten((batch, context))
        key = structure, *((array.shape[1:], array.dtype) for array in arrays)
        if key not in self._found_shapes:
            zeros = [np.zeros((_TRIAL_ROWS, *array.shape[1:]), array.dtype) for array in arrays]
            self._found_shapes[key] = self._tried_on(*jax.tree.unflatten(structure, zeros))
        return self._found_shapes[key]

    def _tried_on(self, batch: np.ndarray, context: Context) -> tuple[int, ...]:
        try:
            with keeping_errors(), np.errstate(all="ignore"):  # These values are never used.
                values = numbers_from(self._adapter, batch, context)
        except Exception as error:
            error.add_note(
                f"`from_function` called the model on zeros of shape {batch.shape}, to learn the "
                "shape of its output. If zeros are the trouble, pass `output_shape=`."
            )
            raise
        if values.shape[:1] != (_TRIAL_ROWS,):
            raise ForeignError(
                "The function of `from_function` must return a row for each row of the batch, but "
                f"for {_TRIAL_ROWS} rows it returns shape {values.shape}."
            )
        return values.shape[1:]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(caller: Caller, batch: jax.Array, context: Context) -> jax.Array:
    return caller.traced(batch, context)


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(_NO_GRADIENT)
