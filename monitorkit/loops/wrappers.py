"""Seeing through what DDP, Fabric and Accelerate put around a model and an optimizer. Their private names are here."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer


def is_a(value: object, class_name: str) -> bool:
    """By name, which needs no import, and holds for the copy of each class in the `pytorch_lightning` package."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def _inwards(model: Any) -> Iterator[Any]:
    """The model, and what each wrapper holds in turn."""
    while True:
        yield model
        if is_a(model, "OptimizedModule"):
            model = model._orig_mod
        elif isinstance(model, DistributedDataParallel | DataParallel) or is_a(model, "_FabricModule"):
            model = model.module
        else:
            return


def inner_model(model: Any) -> nn.Module:
    """The one whose layers have the names that the user knows."""
    return list(_inwards(model))[-1]


def ddp_within(model: Any) -> DistributedDataParallel | None:
    model = model._forward_module if is_a(model, "_FabricModule") else model
    return next((x for x in _inwards(model) if isinstance(x, DistributedDataParallel)), None)


def inner_optimizer(optimizer: Any) -> Optimizer:
    while is_a(optimizer, "AcceleratedOptimizer") or is_a(optimizer, "_FabricOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def scaler_of(optimizer: Any) -> Any:
    if is_a(optimizer, "_FabricOptimizer"):
        return getattr(optimizer._strategy.precision, "scaler", None)
    return optimizer.scaler if is_a(optimizer, "AcceleratedOptimizer") else None


def is_accumulating(optimizer: Any) -> bool:
    return is_a(optimizer, "AcceleratedOptimizer") and not optimizer.gradient_state.sync_gradients


def steps_in_backward(optimizer: Any) -> bool:
    return is_a(optimizer, "DeepSpeedOptimizerWrapper")


def look_up_step(optimizer: Any) -> None:
    """Under a scaler, Accelerate calls the `step` that it found at the start, and would go round a guard's gate."""
    if is_a(optimizer, "AcceleratedOptimizer") and not steps_in_backward(optimizer):
        optimizer.__setstate__({})


def stand_alone(module: nn.Module) -> None:
    """Has a module of a replay's copy tell DDP, Fabric and the Trainer nothing, and keep to one device and thread."""
    if isinstance(module, DistributedDataParallel | DataParallel):
        vars(module)["forward"] = module.module
    elif is_a(module, "_FabricModule"):
        vars(module)["_register_backward_hook"] = lambda tensor: tensor
    elif is_a(module, "LightningModule"):
        vars(module)["log"] = lambda *args, **kwargs: None
