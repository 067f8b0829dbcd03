"""The trained models that come with the package."""

from pathlib import Path

from jax.typing import DTypeLike

from smoothjax._checkpoints.checkpoint import Checkpoint, load

# A file never changes. A better model for a name comes in a new file.
SHIPPED = {
    name: Path(__file__).with_name("weights") / f"{name}-{network}.safetensors"
    for name, network in {
        "cifar10-0.25": "cascade",
        "cifar10-0.5": "cascade",
        "cifar10-1.0": "cascade",
        "cifar10-0.25-large": "cascade",
        "cifar10-0.5-large": "cascade",
        "cifar10-1.0-large": "cascade",
        "fashion-mnist-0.5": "bandnet",
    }.items()
}


def pretrained(name: str, *, dtype: DTypeLike | None = None) -> Checkpoint:
    """A model that was trained for a large certified radius. It needs no download.

    Args:
        name: The data and the sigma: `"cifar10-0.25"`, `"cifar10-0.5"`, `"cifar10-1.0"` or
            `"fashion-mnist-0.5"`. Each for CIFAR-10 also has a larger form, such as
            `"cifar10-0.5-large"`, which certifies more and takes longer. The model takes pixels
            from 0 to 1, with their channels last. Those for CIFAR-10 are each a `Cascade` of two
            or more networks.
        dtype: As in `load`.

    Examples:
        >>> sj.models.pretrained("cifar10-0.5").noise
        Gaussian(sigma=0.5)
    """
    if name not in SHIPPED:
        raise ValueError(f"There is no model {name!r}. Choose from {', '.join(SHIPPED)}.")
    return load(SHIPPED[name], dtype=dtype)
