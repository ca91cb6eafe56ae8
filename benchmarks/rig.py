"""A real Trainer around a model that does no work, so that the callbacks can be timed side by side."""

import random
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
import wandb
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.measure import DEVICE, ON_GPU, Work, syncs_forbidden, wall_time
from monitorkit import MonitorOrchestrator

T = TypeVar("T")

WARM_UP = 2
_SERIALS = count()
STEP_HOOKS = (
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
    """A hand-written callback, due on the steps that Lightning logs."""

    def __init__(self, work: Callable[[LightningModule], object], every: int = 1) -> None:
        self._work = work
        self._every = every

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if trainer.global_step == 0 or (trainer.global_step + 1) % self._every == 0:
            self._work(pl_module)


def one_read() -> Callback:
    """The unit of cost: `sum()` over the gradients."""
    if not ON_GPU:
        return BeforeStep(lambda module: [gradient.sum() for gradient in gradients(module)])

    # A launch per tensor would take longer than the bytes do, and so flatter everything measured against it.
    @cache
    def flat(module: nn.Module) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in gradients(module)])

    return BeforeStep(lambda module: flat(module).sum())


def on_gradients(*stats: str, **fields: Any) -> dict[str, Any]:
    return {"source": "grad", "stats": stats, "group_by": ["total", "block"], "every": 1, **fields}


def monitoring(monitors: Mapping[str, Any], backend: str, **options: Any) -> MonitorOrchestrator:
    return _orchestrator_class()(monitors, backend=backend, on_error="raise", **options)


def preset(name: str, backend: str, *overrides: str) -> MonitorOrchestrator:
    return _orchestrator_class().from_preset(name, overrides, backend=backend, on_error="raise")


def _orchestrator_class() -> type[MonitorOrchestrator]:
    """A new subclass, since a Trainer takes one stateful callback of each. Its steps may not wait for a GPU."""
    hooks = {hook: syncs_forbidden()(getattr(MonitorOrchestrator, hook)) for hook in STEP_HOOKS if ON_GPU}
    return type(f"Orchestrator{next(_SERIALS)}", (MonitorOrchestrator,), hooks)


@contextmanager
def offline_wandb() -> Iterator[WandbLogger]:
    settings = wandb.Settings(silent=True, console="off")
    with tempfile.TemporaryDirectory() as folder:
        try:
            with wandb.init(mode="offline", dir=folder, settings=settings) as run:
                yield WandbLogger(experiment=run)
        finally:
            wandb.teardown()


def fit(module: LightningModule, callbacks: Sequence[Callback], steps: int, data: Any = 0, **options: Any) -> None:
    fit_on(module, callbacks, [data] * steps, **options)


def fit_on(module: LightningModule, callbacks: Sequence[Callback], batches: Any, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        quiet |= {"accelerator": DEVICE.type, "max_epochs": 1}
        trainer = Trainer(
            devices=1,
            callbacks=list(callbacks),
            default_root_dir=folder,
            enable_model_summary=False,
            **quiet | options,
        )
        trainer.fit(module, batches if isinstance(batches, DataLoader) else DataLoader(batches, batch_size=None))


class _Shuffle(Callback):
    """A callback inherits its predecessor's caches, sleeping threads and logging, so none may keep its place."""

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        trainer.callbacks = random.Random(batch_idx).sample(trainer.callbacks, len(trainer.callbacks))


def metered(
    module: LightningModule, callbacks: Mapping[str, Callback], steps: int, meter: Callable[[Work], T], **options: Any
) -> dict[str, list[list[T]]]:
    """The meter's readings in one run: by callback and step, one for each hook that the callback has."""
    readings: dict[str, list[list[T]]] = {name: [[] for _ in range(steps)] for name in callbacks}

    def measured(hook: Callable[..., None], into: list[list[T]]) -> Callable[..., None]:
        def call(trainer: Trainer, *args: Any) -> None:
            into[trainer.fit_loop.batch_idx].append(meter(lambda: hook(trainer, *args)))

        return call

    for name, callback in callbacks.items():
        for hook in STEP_HOOKS:
            if getattr(type(callback), hook) is not getattr(Callback, hook):
                setattr(callback, hook, measured(getattr(callback, hook), readings[name]))
    fit(module, [_Shuffle(), *callbacks.values()], steps, **options)
    return readings


def race(
    module: LightningModule,
    callbacks: Mapping[str, Callback],
    steps: int,
    clock: Callable[[Work], float] = wall_time,
    **options: Any,
) -> dict[str, list[float]]:
    """The seconds that each callback spends in each step of one run, after a warm-up."""
    readings = metered(module, callbacks, WARM_UP + steps, clock, **options)
    return {name: [sum(hooks) for hooks in by_step[WARM_UP:]] for name, by_step in readings.items()}
