"""Finding the tensor that `select` or `mask` names. Compiled models trace this code, so it stays plain: no `A | B`."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

Path = tuple[int | str, ...]


def parse_path(text: str | None) -> Path | None:
    return None if text is None else tuple(int(s) if s.lstrip("-").isdigit() else s for s in text.split("."))


def _is_dataclass(value: Any) -> bool:
    # Torch 2.6 cannot trace the question for a constant or a tensor.
    return not (value is None or isinstance(value, (Tensor, int, float, str, type))) and dataclasses.is_dataclass(value)


def _entries(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (tuple, list)):
        return list(value)
    if _is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return []


def pick(value: Any, path: Path | None) -> Tensor | None:
    """The tensor at `path` or, without one, the first floating tensor. `None` if there is no such thing."""
    if path is None:
        if isinstance(value, Tensor):
            return value if value.is_floating_point() else None
        for entry in _entries(value):
            if (found := pick(entry, None)) is not None:
                return found
        return None
    for step in path:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(step, int):
            entries = [value] if isinstance(value, Tensor) else _entries(value)
            value = entries[step] if -len(entries) <= step < len(entries) else None
        else:
            value = getattr(value, step, None)
    return value if isinstance(value, Tensor) else pick(value, None)


def tensors_in(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Every tensor in a nested batch, with its keys or indices."""
    if isinstance(value, Tensor):
        yield path, value
    entries = _entries(value)
    for name, entry in zip(value if isinstance(value, Mapping) else range(len(entries)), entries, strict=True):
        yield from tensors_in(entry, (*path, str(name)))


def pick_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...], path: Path | None
) -> Tensor | None:
    """Like `pick`, but an index or a name finds its argument whether it was passed by position or by keyword."""
    if path is None and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return args[0]
    given: dict[int | str, Any] = dict(enumerate(args))
    for index, name in enumerate(names):
        if index < len(args):
            given[name] = args[index]
        elif name in kwargs:
            given[index] = kwargs[name]
    for name, value in kwargs.items():
        given[name] = value
    if path is None:
        return pick(given, None)
    return pick(given.get(path[0]), path[1:]) if len(path) > 1 else pick([given.get(path[0])], (0,))


def replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    """`value` with `new` wherever it held `old`."""
    if value is old:
        return new
    if isinstance(value, tuple):
        items = [replaced(item, old, new) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, (list, dict)):
        for key in list(value.keys()) if isinstance(value, dict) else range(len(value)):
            value[key] = replaced(value[key], old, new)
    elif _is_dataclass(value):
        changes = {field.name: replaced(getattr(value, field.name), old, new) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **changes)
    return value
