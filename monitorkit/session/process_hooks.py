"""Hearing of every optimizer's step and of every GradScaler in the process, for as long as any run listens."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Listener(Protocol):
    def before_any_step(self, optimizer: Optimizer) -> None: ...

    def on_scale(self, scaler: GradScaler, outputs: Any) -> None: ...

    def around_scaled_step(self, scaler: GradScaler, optimizer: Optimizer) -> AbstractContextManager[None]: ...

    def after_scale_update(self, scaler: GradScaler) -> None: ...


class _Hooks:
    """Hooks that are in place while they have a listener. They keep no listener alive, and so no model."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self.listeners: WeakSet[Listener] = WeakSet()
        self._install = install
        self._installed: ExitStack | None = None

    def add(self, listener: Listener) -> None:
        self.listeners.add(listener)
        if self._installed is None:
            self._installed = ExitStack()
            self._install(self._installed)

    def remove(self, listener: Listener) -> None:
        self.listeners.discard(listener)
        if self._installed is not None and not self.listeners:
            self._installed.close()
            self._installed = None


@torch.compiler.disable
def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    for listener in list(STEPS.listeners):
        listener.before_any_step(optimizer)


def _scale(method: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    for listener in list(SCALERS.listeners):
        listener.on_scale(scaler, outputs)
    return method(scaler, outputs)


def _unscale(method: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer) -> None:
    for listener in list(SCALERS.listeners):
        listener.before_any_step(optimizer)
    method(scaler, optimizer)


def _step(method: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for listener in list(SCALERS.listeners):
            stack.enter_context(listener.around_scaled_step(scaler, optimizer))
        return method(scaler, optimizer, *args, **kwargs)


def _update(method: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
    method(scaler, *args, **kwargs)
    for listener in list(SCALERS.listeners):
        listener.after_scale_update(scaler)


def _wrap_scalers(undo: ExitStack) -> None:
    """torch has no hooks for a GradScaler, so its class and its subclasses get wrappers."""
    for cls in _with_subclasses(GradScaler):
        for name, wrapper in (("scale", _scale), ("unscale_", _unscale), ("step", _step), ("update", _update)):
            if (method := vars(cls).get(name)) is not None:
                setattr(cls, name, _around(method, wrapper))
                undo.callback(setattr, cls, name, method)


def _around(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    return torch.compiler.disable(call)


def _with_subclasses(cls: type[Any]) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _hook_steps(undo: ExitStack) -> None:
    undo.enter_context(register_optimizer_step_pre_hook(_before_any_step))


STEPS, SCALERS = _Hooks(_hook_steps), _Hooks(_wrap_scalers)
