"""The Python state that a step can change: attributes, containers, generators and helper objects."""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

_DEEPEST, _MOST_SEARCHED = 5, 1000  # containers and objects within each other, and the entries of one
_LIBRARIES = {"builtins", "torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "monitorkit"}
_LIBRARIES |= {"omegaconf", "logging", "threading", "functools", "wandb", "enum"}
_OWN_TO_MODULES = frozenset(vars(nn.Module()))
_LARGEST_KEPT = 1 << 20  # elements of a tensor that is an attribute, such as a recurrent state

Restore = Callable[[], object]


class Unrepeatable(Exception):
    """The step does something that cannot be undone. The message says what, as a clause."""


class _Barred:
    """What stands in for an iterator or an environment."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object) -> NoReturn:
        raise Unrepeatable(f"it uses `{self._name}`, which cannot be wound back")

    __getattr__ = __next__ = __iter__ = _refuse


def _rewinder(value: Any) -> Restore | None:
    """For a random generator, the way back to its present state."""
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None


def attributes_now(modules: Sequence[nn.Module]) -> list[Restore]:
    """The way back to what the user's own modules hold now, such as a counter. Cheap enough for every step."""
    restores: list[Restore] = []
    for module in modules:
        own = vars(module)
        kept = {name: own[name] for name in own.keys() - _OWN_TO_MODULES}
        for name, value in list(kept.items()):
            if isinstance(value, Tensor):
                if value.numel() > _LARGEST_KEPT:
                    del kept[name]
            elif "andom" in (kind := type(value).__name__) or kind == "Generator":
                restores += filter(None, [_rewinder(value)])
        restores.append(partial(own.update, kept))
    return restores


def remember(owners: Sequence[object], undo: ExitStack) -> None:
    """Has `undo` put back all that the owners' attributes hold, and until then bars what it could not."""
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> None:
        if id(value) in seen or depth > _DEEPEST or isinstance(value, Tensor | nn.Module | str | int | float | _Barred):
            return
        seen.add(id(value))
        if rewind := _rewinder(value):
            undo.callback(rewind)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.flags.owndata:  # it may be far too large to copy
                undo.callback(value.setflags, write=True)
                value.setflags(write=False)
        elif isinstance(value, dict | list | set | deque):
            undo.callback(_refill, value, list(value.items() if isinstance(value, dict) else value))
            for name, entry in _entries(value):
                if isinstance(value, dict) and _cannot_be_rewound(entry):
                    value[name] = _Barred(name)
                else:
                    visit(entry, depth + 1)
        elif type(value).__module__.partition(".")[0] not in _LIBRARIES and not isinstance(value, type):
            visit(getattr(value, "__dict__", None), depth + 1)

    for owner in owners:
        visit(vars(owner), 0)


def _entries(container: Any) -> list[tuple[Any, Any]]:
    if len(container) > _MOST_SEARCHED:
        return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _cannot_be_rewound(value: Any) -> bool:
    is_environment = hasattr(type(value), "step") and hasattr(type(value), "reset") and not isinstance(value, nn.Module)
    return type(value) is not _Barred and (isinstance(value, Iterator) or is_environment)


def _refill(container: Any, contents: list[Any]) -> None:
    now = list(container.items() if isinstance(container, dict) else container)
    flat = (lambda pairs: [x for pair in pairs for x in pair]) if isinstance(container, dict) else list
    # One that is unchanged is left alone, since it may be read-only.
    if len(now) == len(contents) and all(a is b for a, b in zip(flat(now), flat(contents), strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
