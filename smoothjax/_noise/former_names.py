"""The private names that the members of `Noise` had in release 0.1.0, which subclasses may use."""

import inspect
import operator

_RENAMED = {
    "_accepts": "accepts_input",
    "_add": "add_to_inputs",
    "_check_shape": "check_input_shape",
    "_deviation": "deviation_in_scales",
    "_per_feature": "scale_per_feature",
    "_raveled": "for_flat_inputs",
    "_raw_scale": "scale_as_given",
    "_refusal": "describe_refusal",
    "_region": "for_certificate",
    "_scale": "checked_scale",
    "_scale_name": "scale_field_name",
    "_score": "score_from_bounds",
}


def alias_former_names(family: type) -> None:
    """Gives each of the family's classes both names of every member that it defines.

    The alias goes on the class that defines the member, even a plain mixin. So the first class
    to define either name decides both, and `super()` finds the next one under either name.
    """
    for owner in family.__mro__:
        own, annotations = vars(owner), inspect.get_annotations(owner)
        for old, new in _RENAMED.items():
            is_field = old in annotations and "ClassVar" not in str(annotations[old])
            if new in own:
                if old not in own:
                    setattr(owner, old, own[new])
            elif is_field:  # Its value is on the instance.
                setattr(owner, new, property(operator.attrgetter(old)))
            elif old in own:
                setattr(owner, new, own[old])
