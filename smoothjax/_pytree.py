"""A base class that makes frozen dataclasses into pytrees.

A subclass is registered when it is defined, with JAX's transformations and with `jax.export`. Its
layout is the names of its children, and the names and values of its static fields.
"""

import contextlib
import dataclasses
import json
from typing import Any, Self

import jax

STATIC = {"static": True}  # The metadata of a field that is not a child.


class Pytree:
    """Registers each dataclass that inherits from it, with every field as a child.

    Unlike `jax.tree_util.register_dataclass`, rebuilding skips `__post_init__`. Gradients and
    `in_axes` have the shape of the object, but need not pass its validation.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)
        # Exported functions store this name, so the library's own do not name their files.
        is_ours = cls.__module__.startswith("smoothjax.")
        prefix = "smoothjax" if is_ours else cls.__module__
        with contextlib.suppress(ValueError):  # A notebook may define a class twice.
            jax.export.register_pytree_node_serialization(
                cls,
                serialized_name=f"{prefix}.{cls.__qualname__}",
                serialize_auxdata=lambda layout: json.dumps(layout).encode(),
                deserialize_auxdata=lambda data: _as_tuples(json.loads(data)),
            )

    def _flatten(self: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = []
        static = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("static"):
                static.append((field.name, value))
            else:
                children.append((jax.tree_util.GetAttrKey(field.name), value))
        names = tuple(key.name for key, _ in children)
        return children, (names, tuple(static))

    @classmethod
    def _unflatten(cls, layout: Any, children: Any) -> Self:
        names, static = layout
        instance = object.__new__(cls)
        # Writing to the dictionary gets round the frozen class's `__setattr__`.
        vars(instance).update(zip(names, children, strict=True))
        vars(instance).update(static)
        return instance


def _as_tuples(value: Any) -> Any:
    """Undoes JSON's turning of tuples into lists, since a layout must be hashable."""
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def static_field(**options: Any) -> Any:
    """A dataclass field that is part of the pytree's structure instead of a child."""
    return dataclasses.field(metadata=STATIC, **options)
