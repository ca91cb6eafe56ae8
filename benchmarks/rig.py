"""A real Trainer around a model that does no work, so that the callbacks can be timed side by side."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.measure import DEVICE, now
from monitorkit import MonitorOrchestrator

WARM_UP = 2
_STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def gpt2_small_shapes() -> list[list[tuple[int, ...]]]:
    """The 148 tensors and 124M elements of GPT-2 small, block by block."""
    d = 768
    block: list[tuple[int, ...]] = [(d,), (d,), (3 * d, d), (3 * d,), (d, d), (d,)]
    block += [(d,), (d,), (4 * d, d), (4 * d,), (d, 4 * d), (d,)]
    return [[(50257, d), (1024, d)], *[block] * 12, [(d,), (d,)]]


class _NoOptimizer(torch.optim.SGD):
    def step(self, closure: Any = None) -> Any:
        return closure()

    def zero_grad(self, set_to_none: bool = True) -> None:
        pass


class Tensors(LightningModule):
    """Holds weights and gradients of the given shapes, and changes neither."""

    def __init__(self, shapes: Sequence[Sequence[tuple[int, ...]]]) -> None:
        super().__init__()
        self.h = nn.ModuleList(nn.ParameterList(0.02 * torch.randn(shape) for shape in block) for block in shapes)

    def on_train_start(self) -> None:
        for parameter in self.parameters():
            parameter.grad = 1e-3 * torch.randn_like(parameter)

    def training_step(self, *_: Any) -> Tensor:
        return torch.ones((), device=self.device, requires_grad=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return _NoOptimizer(self.parameters())


def gradients(module: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in module.parameters() if parameter.grad is not None]


class BeforeStep(Callback):
    """A hand-written callback."""

    def __init__(self, work: Callable[[LightningModule], object]) -> None:
        self._work = work

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._work(pl_module)


def one_read() -> Callback:
    """The unit of cost: `sum()` over the gradients."""
    return BeforeStep(lambda module: [gradient.sum() for gradient in gradients(module)])


def monitoring(monitors: Mapping[str, Any], **options: Any) -> MonitorOrchestrator:
    # A Trainer takes only one stateful callback of each class.
    distinct = type(f"Orchestrator{id(monitors)}", (MonitorOrchestrator,), {})
    return distinct(monitors, on_error="raise", **options)


def fit(module: LightningModule, callbacks: Sequence[Callback], steps: int, data: Any = 0, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(
            accelerator=DEVICE.type,
            devices=1,
            max_epochs=1,
            callbacks=list(callbacks),
            default_root_dir=folder,
            enable_model_summary=False,
            **quiet | options,
        )
        trainer.fit(module, DataLoader([data] * steps, batch_size=None))  # type: ignore[arg-type]


def race(
    module: LightningModule, callbacks: Mapping[str, Callback], steps: int, **options: Any
) -> dict[str, list[float]]:
    """The seconds that each callback spends in each step of one run, from its first hook to its last."""
    seconds = {name: [0.0] * (WARM_UP + steps) for name in callbacks}

    def timed(hook: Callable[..., None], into: list[float]) -> Callable[..., None]:
        def call(trainer: Trainer, *args: Any) -> None:
            start = now()
            hook(trainer, *args)
            elapsed = now() - start
            into[trainer.fit_loop.batch_idx] += elapsed

        return call

    for name, callback in callbacks.items():
        for hook in _STEP_HOOKS:
            setattr(callback, hook, timed(getattr(callback, hook), seconds[name]))
    fit(module, list(callbacks.values()), WARM_UP + steps, **options)
    return {name: times[WARM_UP:] for name, times in seconds.items()}
