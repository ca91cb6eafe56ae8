"""Telling whether a replay has changed any of the originals after all, as it can through a global or a pointer."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from monitorkit.diagnose import objects
from monitorkit.diagnose.twin import Place
from monitorkit.distributed.topology import local_part

_MOST_KEPT = 4096  # elements of a tensor or an array whose values can be put back
_MOST_HASHED = 1 << 24  # bytes of an array


class Change(NamedTuple):
    name: str
    is_undone: bool


Check = Callable[[], Change | None]


class Fingerprint:
    """What some objects hold now."""

    def __init__(self, reached: Iterable[tuple[Any, Place]]) -> None:
        watched = [(value, place) for value, place in reached if not place.is_volatile]
        self._checks = [check for value, place in watched for check in _checks(value, place)]
        classes = dict.fromkeys(cls for value, _ in watched for cls in objects.users_classes(type(value)))
        self._checks += map(_of_class, classes)

    def changes(self) -> list[Change]:
        """Since then. It puts back what it can."""
        return [change for check in self._checks if (change := check()) is not None]


def _checks(value: Any, place: Place) -> Iterator[Check]:
    cls: type = type(value)
    if issubclass(cls, Tensor):
        if not is_lazy(value) and value.layout == torch.strided and not (value.is_nested or value.is_meta):
            yield _of_tensor(value, place)
    elif issubclass(cls, np.ndarray):
        if value.nbytes <= _MOST_HASHED and not value.dtype.hasobject:
            yield _of_array(value, place)
    elif cls is CellType:
        with suppress(ValueError):
            yield _of_cell(value, place)
    elif not issubclass(cls, type | ModuleType | FunctionType) and objects.is_watched(cls):
        if isinstance(value, dict | list | set) or objects.entries_of(value):
            yield _of_entries(value, place)
        if (attributes := objects.attributes_of(value)) is not None and not objects.is_concurrent(value):
            yield _of_entries(attributes, place)


def _of_entries(container: Any, place: Place) -> Check:
    before = objects.entries_of(container)

    def check() -> Change | None:
        now = objects.entries_of(container)
        if len(now) == len(before) and all(new[1] is old[1] for new, old in zip(now, before, strict=True)):
            return None
        objects.fill(container, before)
        if not isinstance(container, dict):
            return Change(str(place), True)
        old, new = dict(before), dict(now)
        key = next((key for key in old | new if old.get(key, old) is not new.get(key, new)), "")
        return Change(str(place.at(key)), True)

    return check


def _of_class(cls: type) -> Check:
    before = dict(vars(cls))

    def check() -> Change | None:
        changed = [name for name, value in before.items() if vars(cls).get(name) is not value]
        for name in changed:
            setattr(cls, name, before[name])
        return Change(f"{cls.__name__}.{changed[0]}", True) if changed else None

    return check


def _of_cell(cell: CellType, place: Place) -> Check:
    before = cell.cell_contents

    def check() -> Change | None:
        if cell.cell_contents is before:
            return None
        cell.cell_contents = before
        return Change(str(place), True)

    return check


def _of_array(array: np.ndarray, place: Place) -> Check:
    digest, kept = zlib.crc32(array.tobytes()), array.copy() if array.size <= _MOST_KEPT else None

    def check() -> Change | None:
        if zlib.crc32(array.tobytes()) == digest:
            return None
        if kept is not None:
            array[...] = kept
        return Change(str(place), kept is not None)

    return check


def _of_tensor(tensor: Tensor, place: Place) -> Check:
    data, local = tensor.data, local_part(tensor.data)
    kept = local.clone() if local.numel() <= _MOST_KEPT else None
    digest = _digest(local) if kept is None else kept

    def check() -> Change | None:
        is_rebound = local_part(tensor.data).untyped_storage() is not local.untyped_storage()
        if is_rebound:
            tensor.data = data
        now = _digest(local) if kept is None else local
        if digest is None or now is None or bool(((now == digest) | ((now != now) & (digest != digest))).all()):
            return Change(str(place), True) if is_rebound else None
        if kept is not None:
            local.copy_(kept)
        return Change(str(place), kept is not None)

    return check


def _digest(tensor: Tensor) -> Tensor | None:
    """The sum of its bits as integers, which wraps around and so needs no wider copy."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    with suppress(RuntimeError, TypeError):  # such as a quantised tensor
        return tensor.view(bits).sum(dtype=bits)
    return None
