"""Replacing one object's method for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(holder: object, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute on the instance. It stays if something else has since wrapped it, and so depends on it."""
    attributes = vars(holder)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        if attributes.get(name) is replacement:
            del attributes[name]
            attributes.update(earlier)
