"""The `metric` source: whatever the module passes to `self.log`."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from monitorkit import compat
from monitorkit.errors import abridge
from monitorkit.hooks import HOOKS
from monitorkit.plan.job import Probe
from monitorkit.sources.base import Number, Reader


class Metrics(Reader):
    """Within a batch, reads the calls themselves: `callback_metrics` would repeat a value that is no longer logged."""

    def __init__(self, trainer: Trainer | None) -> None:
        self._trainer = trainer
        self._watch = ExitStack()
        self._names: dict[str, None] = {}
        self._wanted: Collection[str | None] = ()
        self._stage: str | None = None
        self._logged: dict[str | None, tuple[int, dict[str, list[Tensor]]]] = {}  # by stage: `n`, and its values

    def prepare(self) -> None:
        if self._trainer is not None:
            self._watch.enter_context(compat.watching_log_calls(self._trainer, self._on_log))

    def listen(self, names: Collection[str | None], stage: str | None, n: int) -> None:
        self._wanted, self._stage = names, stage
        if stage != "train" or self._logged.get(stage, (None,))[0] != n:
            self._logged[stage] = n, {}

    def stop(self) -> None:
        self._wanted = ()

    def _on_log(self, name: str, value: Any) -> None:
        self._names[name] = None
        if name in self._wanted and isinstance(value := compat.step_value(value), Tensor):
            self._logged[self._stage][1].setdefault(name, []).append(value.detach())

    def numbers(self, facts: Collection[str], probe: Probe, hook: str) -> dict[str, Number | None]:
        name = probe.select or ""
        if HOOKS[hook].clock != "step":
            return {"value": self._trainer.callback_metrics.get(name) if self._trainer else None}
        values = self._logged.get(HOOKS[hook].stage, (0, {}))[1].get(name)
        return {"value": torch.stack([value.double() for value in values]).mean() if values else None}

    def why_empty(self, hook: str) -> str:
        return (
            f"the module had not logged that name by then; it has logged {abridge(list(self._names), 12) or 'nothing'}"
        )

    def close(self) -> None:
        self._watch.close()
