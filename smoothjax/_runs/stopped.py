"""What a run has measured if it stopped early.

Under `StopAtRadii`, an input ends as soon as it is clear which of the rule's radii it reaches. So
the accuracy is known at those radii, and any other figure would come out too low.
"""

import numpy as np

from smoothjax._validation import Numbers


def radii_of_rule(stop_text: str) -> list[float] | None:
    """The only radii that a log's rule measures, or None if it measures all.

    The list is empty if the rule is `unknown`.
    """
    rule, *radii = stop_text.split()
    if rule in ("none", "within"):
        return None
    return [float(radius) for radius in radii]


def are_stopped_at(radii: Numbers, stopped_at: list[float]) -> np.ndarray:
    """Whether each radius is one of a rule's, which have passed through float32."""
    matches = np.isclose(np.asarray(radii, float)[..., None], stopped_at, rtol=1e-6, atol=0)
    return np.asarray(matches.any(-1))


def not_measured(name: str, figure: str, stopped_at: list[float]) -> ValueError:
    """The error for a figure that the run of this name did not measure."""
    if not stopped_at:
        return ValueError(
            f"{name!r} stopped early, and only its .json file says which figures were measured. "
            "Put that file beside the log."
        )
    listed = ", ".join(f"{radius:g}" for radius in stopped_at)
    message = (
        f"{name!r} stopped once the radii {listed} were decided, so {figure} was not measured. "
        "Certify with `StopWithin`, or without `stop`."
    )
    if 0 not in stopped_at:
        message += " A new run that has this log as `reuse` adds radius 0."
    return ValueError(message)
