"""A pretrained network behind the scaling and cropping that its images need."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from smoothjax._data.classes import Classes
from smoothjax._data.intake import Intake, intake_of
from smoothjax._networks.geometry import Geometry
from smoothjax._networks.heads import demand_trained
from smoothjax._networks.network import check_pixels, check_shape
from smoothjax._networks.resnet import ResNet


class Classifier(nnx.Module):
    """What `from_transformers` returns.

    Attributes:
        network: It takes images in [0, 1] of the size that it was trained on.

    Args:
        geometry: How any other image is brought to that size.
        channels: Those of the network's images. A grey image is repeated for each.
        reverses_channels: Whether the network takes blue first.
    """

    intake: Intake | None

    def __init__(
        self,
        network: Callable[[jax.Array], jax.Array],
        geometry: Geometry,
        *,
        channels: int,
        reverses_channels: bool,
    ) -> None:
        self.network = network
        self._geometry = geometry
        self._channels = channels
        self._reverses_channels = reverses_channels

    @property
    def classes(self) -> Classes | None:
        """The names of the classes in the order of the logits, if the model has any."""
        return intake_of(self).classes

    def __call__(self, x: jax.Array) -> jax.Array:
        if isinstance(self.network, ResNet):  # It cannot ask for itself, since its trace is kept.
            demand_trained(self.network.head)
        if x.ndim == 4 and x.shape[3] == 1:
            x = jnp.repeat(x, self._channels, axis=3)
        check_shape(x, (None, None, self._channels))
        check_pixels(x)
        x = self._geometry.apply(x)
        if self._reverses_channels:
            x = x[..., ::-1]
        return self.network(x)
