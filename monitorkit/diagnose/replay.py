"""A micro-batch, kept with all that it takes to run it again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from monitorkit.diagnose.batches import copied, size_of
from monitorkit.diagnose.sandbox import Generators, WriteGuard, sandbox
from monitorkit.diagnose.state import Restore, attributes_now
from monitorkit.loop import Rerun
from monitorkit.sources.base import Sources


@dataclass
class Replay:
    """One micro-batch's forward, which can be run any number of times and leaves no trace.

    Attributes:
        batch, generators, modes: As they were when it began. `modes` has each module's `training`.
        attributes: What puts the modules' other attributes back to that moment.
        batch_size: What the loader was told.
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
    attributes: Sequence[Restore] = ()
    batch_size: int | None = None

    @classmethod
    def of(cls, batch: Any, sources: Sources, modules: Sequence[nn.Module]) -> "Replay":
        """Of the micro-batch that is starting."""
        loop, modes = sources.loop, [(module, module.training) for module in modules]
        rerun = Rerun(lambda batch: None) if sources.why_no_rerun() else loop.rerun()
        own = [module for module in modules if not type(module).__module__.startswith("torch.")]
        replay = cls(loop.model, copied(batch), Generators.now(loop.device), modes, rerun, loop.epoch(), sources.paused)
        replay.attributes, replay.batch_size = attributes_now(own), loop.batch_size()
        return replay

    @property
    def size(self) -> int | None:
        return size_of(self.batch, self.batch_size)

    @contextmanager
    def sandbox(self, guard: WriteGuard) -> Iterator[None]:
        with self.quietly(), sandbox(self.model, self.generators.device, guard, self.rerun.owners, self.attributes):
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
