"""Shows the fields of a dataclass as its callers see them.

Griffe reads the source for the reference, and knows only `dataclasses.field`. It would print
`static_field(default=0)` as a default, and list private fields among the arguments.
"""

import griffe


class PlainFields(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        if not (attr.parent and attr.parent.is_class):
            return
        value = attr.value
        if attr.is_private and attr.name != "_":  # That name marks where keywords begin.
            attr.value = _field([griffe.ExprKeyword("init", "False")])
        elif isinstance(value, griffe.ExprCall) and str(value.function) == "static_field":
            attr.value = _field(list(value.arguments)) if value.arguments else None


def _field(arguments: list[str | griffe.Expr]) -> griffe.ExprCall:
    return griffe.ExprCall(griffe.ExprName("dataclasses.field"), arguments)
