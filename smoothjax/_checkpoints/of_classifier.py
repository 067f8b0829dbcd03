"""What a checkpoint holds of a `Classifier` besides its network: how it prepares an image."""

import dataclasses
from typing import Any

from smoothjax._networks.geometry import FILTERS, Geometry, Size
from smoothjax._networks.prepared import Classifier
from smoothjax._validation import check_count

_LONGEST_SIDE = 2**14  # No network takes more, and a damaged file must not exhaust the memory.


def describe_preparation(model: Classifier) -> dict[str, Any]:
    """As JSON."""
    return {
        "geometry": dataclasses.asdict(model._geometry),
        "channels": model._channels,
        "reverses_channels": model._reverses_channels,
    }


def with_preparation(network: Any, settings: dict[str, Any]) -> Classifier:
    """The network behind the preparation that `describe_preparation` gave."""
    stored = settings["geometry"]
    if stored["resample"] not in FILTERS:
        raise ValueError(f"`resample` must be one of {list(FILTERS)}.")
    if settings["channels"] != dict(network.settings).get("channels"):
        raise ValueError("`channels` are not those of the network.")

    def side(name: str, length: int) -> int:
        if check_count(name, length) > _LONGEST_SIDE:
            raise ValueError(f"`{name}` can be at most {_LONGEST_SIDE:,} pixels, not {length:,}.")
        return length

    def size(name: str) -> Size | None:
        if stored[name] is None:
            return None
        return Size(*(side(name, length) for length in stored[name]))

    shorter_side = stored["shorter_side"]
    geometry = Geometry(
        exactly=size("exactly"),
        shorter_side=None if shorter_side is None else side("shorter_side", shorter_side),
        within=size("within"),
        crop=size("crop"),
        resample=stored["resample"],
        rounds_to_even=bool(stored["rounds_to_even"]),
    )
    return Classifier(
        network,
        geometry,
        channels=settings["channels"],
        reverses_channels=bool(settings["reverses_channels"]),
    )
