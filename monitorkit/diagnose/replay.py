"""A micro-batch, kept with all that it takes to run it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from monitorkit.diagnose.batches import copied
from monitorkit.diagnose.sandbox import Generators, WriteGuard, sandbox
from monitorkit.loop import Rerun
from monitorkit.sources.base import Sources


@dataclass
class Replay:
    """One micro-batch's forward, which can be run any number of times and leaves no trace.

    Attributes:
        batch, generators, modes: As they were when it began. `modes` has each module's `training`.
        quietly: The context in which no monitor hears the model.
        prepare: Runs within the sandbox, before each pass.
    """

    model: nn.Module
    batch: Any
    generators: Generators
    modes: Sequence[tuple[nn.Module, bool]]
    rerun: Rerun
    epoch: int | None = None
    quietly: Callable[[], AbstractContextManager[Any]] = nullcontext
    prepare: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, batch: Any, sources: Sources, modules: Sequence[nn.Module]) -> "Replay":
        """Of the micro-batch that is starting."""
        loop, modes = sources.loop, [(module, module.training) for module in modules]
        rerun = Rerun(lambda batch: None) if sources.why_no_rerun() else loop.rerun()
        return cls(loop.model, copied(batch), Generators.now(loop.device), modes, rerun, loop.epoch(), sources.paused)

    @contextmanager
    def sandbox(self, guard: WriteGuard) -> Iterator[None]:
        with self.quietly(), sandbox(self.model, self.generators.device, guard, self.rerun.owners):
            for module, is_training in self.modes:
                module.training = is_training
            with torch.no_grad():
                self.prepare()
            self.generators.restore()
            yield

    def forward(self, batch: Any) -> Any:
        """Only within `sandbox`."""
        with self.rerun.precision():
            return self.rerun.forward(batch)


def loss_in(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
