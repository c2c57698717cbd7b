"""Which class a checkpoint was saved from. transformers records its name, but would load the stock class."""

from collections.abc import Iterator, Sequence
from typing import Any

STOCK_NAMES = ("VanillaTransformerModel", "VanillaTransformerForConditionalGeneration")


def class_to_load(asked_for: Any, architectures: Sequence[str] | None) -> Any:
    """The class that `asked_for.from_pretrained` should build, given the `architectures` in config.json."""
    name = architectures[0] if architectures else None
    if name is None or name in STOCK_NAMES or name == asked_for.__name__:
        return asked_for
    # A notebook may define a class several times. Within a module, the last definition counts.
    found = {kind.__module__: kind for kind in _subclasses(asked_for) if kind.__name__ == name}
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        raise ValueError(
            f"This checkpoint is of a class named {name}, and {' and '.join(found)} each define one: "
            f"call from_pretrained on the right {name}."
        )
    if asked_for.__name__ not in STOCK_NAMES:  # the caller chose a class of their own to start from it
        return asked_for
    raise ValueError(
        f"This checkpoint was saved from the class {name}, and no subclass of {asked_for.__name__} has that "
        f"name: import the module that defines {name}, then load it from Python."
    )


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
