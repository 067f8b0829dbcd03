"""Which float32 models may run on oneDNN, whose convolutions are a CPU's fastest.

XLA hands oneDNN a convolution together with the bias, the shortcut and the ReLU that follow it. On
JAX 0.12.1 that is right only for some models:

- The ReLU turns a NaN into 0. So none may arise: no operation may make one from finite values,
  which is checked here, and no value may overflow, which `overflow` checks.
- XLA takes any vector that is added to a convolution for the bias of its channels.
- It applies a SiLU for every user of a convolution.
- It rounds a float32 bias to a bfloat16 product's type.

So only one family is let through: float32 networks with their channels last, made of convolutions,
dense layers, scales and shifts for each channel, shortcuts, slices, ReLU and pooling. The tests
of oneDNN in `tests/backend/test_workarounds.py` show each fault.
"""

from smoothjax._passes.overflow import ARITHMETIC, varies_by_channel_alone
from smoothjax._program.parameters import (
    Axes,
    ConvolutionStep,
    is_dense_layer,
    permutes_first,
    window_of,
)
from smoothjax._program.primitives import PRODUCTS, Kind
from smoothjax._program.program import Program, Step, remembered


@remembered
def suits_onednn(program: Program) -> bool:
    """Whether the operations are safe on oneDNN. `what_stays_finite` then checks the weights."""
    varying = program.varying()
    steps = program.body.operations
    on_rows = [step for step in steps if not varying.isdisjoint(step.outputs)]
    on_weights = [step for step in steps if varying.isdisjoint(step.outputs)]

    if not any(step.kind is Kind.CONVOLUTION for step in on_rows):
        return False
    has_context = len(program.body.inputs) > 1  # Nothing bounds its size.
    if has_context or program.has_callbacks:
        return False
    # oneDNN would also take a product among the steps that only prepare the weights.
    if any(step.kinds & PRODUCTS or not step.is_plain for step in on_weights):
        return False
    first_product = min(place for place, step in enumerate(on_rows) if step.kind in PRODUCTS)
    return all(
        _step_suits(step, step.among(varying), before_products=place < first_product)
        for place, step in enumerate(on_rows)
    )


def _step_suits(step: Step, varies: list[bool], before_products: bool) -> bool:
    """Whether one step on the rows is of the family. `varies` says which operands have rows."""
    if not step.is_float32:
        return False
    match step.kind:
        case Kind.CONVOLUTION:
            return _convolution_suits(step) and not varies[1]
        case Kind.DOT:
            return is_dense_layer(step) and not varies[1]
        case Kind.ADD | Kind.SUBTRACT | Kind.MAX if all(varies):  # A shortcut.
            first, second = step.operand_types
            return first.shape == second.shape
        case kind if kind in ARITHMETIC and not all(varies):
            return _constant_suits(step, varies, before_products)
        case Kind.WINDOW_MAX | Kind.WINDOW_SUM:
            return _every_window_has_a_pixel(step)
        case Kind.RESHAPE:
            return not permutes_first(step)
    return step.kind in (Kind.AXIS_SUM, Kind.AXIS_MAX, Kind.SLICE, Kind.SQUEEZE)


def _convolution_suits(step: Step) -> bool:
    convolution = ConvolutionStep.of(step)
    axes = convolution.axes
    wanted = Axes.channels_last(step.output_types[0].ndim)
    return axes.images == axes.output == wanted.images and not convolution.groups_rows


def _constant_suits(step: Step, varies: list[bool], before_products: bool) -> bool:
    """Whether arithmetic on the rows and a constant is a scale, a shift or a ReLU."""
    rows, constant = step.operand_types if varies[0] else reversed(step.operand_types)
    if rows.shape != step.output_types[0].shape:
        return False
    if step.kind is Kind.DIVIDE and varies[1]:  # The rows may hold a zero.
        return False
    if before_products:  # There is nothing yet for it to be joined with.
        return True
    if step.kind is Kind.MAX:
        return constant.size == 1
    return varies_by_channel_alone(constant.shape)


def _every_window_has_a_pixel(step: Step) -> bool:
    """The maximum of padding alone is minus infinity."""
    window = window_of(step)
    sides = zip(window.padding, window.sizes, strict=True)
    return not window.is_dilated and all(max(padding) < size for padding, size in sides)
