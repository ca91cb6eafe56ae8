"""Seeing through what DDP, Fabric and Accelerate put around a model and an optimizer. Their private names are here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.patching import as_step_of, patched


def is_a(value: object, class_name: str) -> bool:
    """By name, which needs no import, and holds for the copy of each class in the `pytorch_lightning` package."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def inner_model(model: Any) -> nn.Module:
    """The one whose layers have the names that the user knows."""
    while True:
        if is_a(model, "OptimizedModule"):
            model = model._orig_mod
        elif isinstance(model, DistributedDataParallel | DataParallel) or is_a(model, "_FabricModule"):
            model = model.module
        else:
            return model


def inner_optimizer(optimizer: Any) -> Optimizer:
    while is_a(optimizer, "AcceleratedOptimizer") or is_a(optimizer, "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def is_optimizer(value: object) -> bool:
    """Some wrappers, such as schedule-free's, are no `Optimizer`."""
    return isinstance(value, Optimizer) or (hasattr(value, "param_groups") and hasattr(value, "step"))


@contextmanager
def step_hooks(optimizer: Any, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Calls these with the optimizer around each of its steps, also if it does not call torch's hooks."""
    if compat.calls_step_hooks(optimizer):
        with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after):
            yield
        return

    step, is_on = optimizer.step, True

    def hooked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on:  # something else has wrapped this, so it could not be removed
            return step(*args, **kwargs)
        before(optimizer)
        result = step(*args, **kwargs)
        after(optimizer)
        return result

    def unpatched_state() -> dict[str, Any]:
        return {name: value for name, value in vars(optimizer).items() if name not in ("step", "__getstate__")}

    # A copy must not step the original. An `Optimizer` has a `__getstate__` that sees to that.
    if getattr(type(optimizer), "__getstate__", None) is getattr(object, "__getstate__", None):
        vars(optimizer)["__getstate__"] = unpatched_state
    with patched(optimizer, "step", as_step_of(optimizer, hooked)):
        try:
            yield
        finally:
            is_on = False
            vars(optimizer).pop("__getstate__", None)


def scaler_of(optimizer: Any) -> Any:
    if is_a(optimizer, "_FabricOptimizer"):
        return getattr(optimizer._strategy.precision, "scaler", None)
    return optimizer.scaler if is_a(optimizer, "AcceleratedOptimizer") else None


def is_accumulating(optimizer: Any) -> bool:
    return is_a(optimizer, "AcceleratedOptimizer") and not optimizer.gradient_state.sync_gradients


def look_up_step(optimizer: Any) -> None:
    """Under a scaler, Accelerate calls the `step` that it found at the start, and would go round a guard's gate."""
    if is_a(optimizer, "AcceleratedOptimizer"):
        optimizer.__setstate__({})


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Within this, a call of the wrapped model tells DDP nothing, and its backward need not be Fabric's."""
    with ExitStack() as patches:
        for module in nn.Module.modules(model):
            if isinstance(module, DistributedDataParallel):
                patches.enter_context(patched(module, "forward", module.module))
            elif is_a(module, "_FabricModule"):
                patches.enter_context(patched(module, "_register_backward_hook", lambda tensor: tensor))
        yield
