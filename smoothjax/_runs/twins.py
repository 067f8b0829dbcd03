"""Finding out in which precision a log was made, for logs before version 5, which do not say.

A network in half precision differs from its original about as little as other hardware may, so the
checks of a log's outputs let it pass. But a bundled network has a *twin*: the same weights in the
other precision. Stored logits that are far nearer to the twin's than to its own are the twin's.
"""

from typing import Any

import numpy as np
from flax import nnx

from smoothjax._cascades.cascade import Cascade
from smoothjax._networks.network import Network, variables
from smoothjax._program.modules import Model

# By a model's precision, the other one that such a log may be in. Release 0.3.0 offered only
# float32 and bfloat16.
OTHER_PRECISION = {"float32": "bfloat16", "bfloat16": "float32", "float16": "float32"}
_FAR_NEARER = 4


def twin_of(model: Any, dtype: str) -> Model | None:
    """A bundled network, or a cascade of them, that multiplies in this type. Others have none."""
    if type(model) is Cascade:
        twins = [twin_of(stage, dtype) for stage in model.models]
        stages = [twin for twin in twins if twin is not None]
        if len(stages) < len(twins):
            return None
        return Cascade(stages, model.margins, average=model.average)
    is_bundled = isinstance(model, Network) and type(model).__module__.startswith("smoothjax.")
    if not is_bundled or "dtype" not in dict(model.settings):
        return None

    settings = dict(model.settings) | {"dtype": dtype}
    twin = nnx.eval_shape(lambda: type(model)(**settings, rngs=nnx.Rngs(0)))
    own = variables(model)
    blanks = variables(twin)
    if _shapes(own) != _shapes(blanks):  # Its layers were changed after it was built.
        return None
    for name, blank in blanks.items():
        blank.set_value(own[name][...])
    return twin


def is_far_nearer(stored: list[float], twins: list[float], own: list[float]) -> bool:
    """Whether the stored logits are the twin's, rather than the model's own."""
    if not len(stored) == len(twins) == len(own):
        return False
    to_twin = np.abs(np.subtract(stored, twins)).max()
    to_own = np.abs(np.subtract(stored, own)).max()
    return bool(_FAR_NEARER * to_twin < to_own)


def _shapes(named: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: variable.shape for name, variable in named.items()}
