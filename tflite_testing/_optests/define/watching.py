"""Notes which of upstream's Options a set reads. A case whose file never looks at the mode is traced only once."""

from typing import Any


def watched(options: Any, reads: set[str]) -> Any:
    """`options`, made to note in `reads` each attribute that is read."""

    def read(self: Any, name: str) -> Any:
        reads.update(unwatched(self) if name == "__dict__" else [name])
        return object.__getattribute__(self, name)

    options.__class__ = type("WatchedOptions", (type(options),), {"__getattribute__": read})
    return options


def unwatched(options: Any) -> dict[str, Any]:
    """The attributes, for the generator's own use."""
    return object.__getattribute__(options, "__dict__")
