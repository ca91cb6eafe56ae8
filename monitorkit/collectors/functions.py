"""The collector that calls a user's function on each tensor."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.devices import move, upload
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.stats.summary import Summary, combine

# By the name in the mapping that the function returned, or "" for a bare value: a summary of numbers, or texts.
# Under `None` is a summary whose count is NaN for the groups in which the function failed.
ByEntry = dict[str | None, Any]


class Functions(Collector):
    """Where a function is called several times for one report, its numbers are averaged and its last text is kept."""

    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._returned: dict[str, dict[Layer, list[Tensor | str]]] = {}

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        assert self.probe.function is not None
        result = self.probe.function(tensor if keep is None else tensor[keep.expand_as(tensor)])
        entries = result if isinstance(result, Mapping) else {"": result}
        checked = {str(name): self._checked(value) for name, value in entries.items() if value is not None}
        for name, value in checked.items():
            self._returned.setdefault(name, {}).setdefault(layer, []).append(value)

    def _checked(self, value: Any) -> Tensor | str:
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor) and value.numel() == 1:
            return move(value.detach(), self.device).double().reshape(())
        if isinstance(value, numbers.Real | np.bool_):
            return upload([float(value)], self.device)[0]
        shown = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{self.probe.function} returned {shown}, not a number, text, a mapping of those, or None")

    def take(self) -> dict[Read, ByEntry]:
        returned, self._returned = self._returned, {}
        spoiled = self._take_spoiled()
        out: dict[Read, ByEntry] = {}
        for read, groups in self.groups.items():
            out[read] = {
                name: self._column([[value for x in group for value in by_layer.get(x, ())] for group in groups])
                for name, by_layer in returned.items()
            }
            if read in spoiled:
                out[read][None] = {"count": spoiled[read], "mean": torch.zeros_like(spoiled[read])}
        return out

    def _column(self, groups: list[list[Any]]) -> Summary | list[str | None]:
        if any(isinstance(value, str) for values in groups for value in values):
            return [None if not x else x[-1] if isinstance(x[-1], str) else f"{x[-1].item():g}" for x in groups]
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        means = [torch.stack(values).mean() if values else zero for values in groups]
        return {"count": upload([len(values) for values in groups], self.device), "mean": torch.stack(means)}

    @staticmethod
    def pool(earlier: ByEntry, later: ByEntry) -> ByEntry:
        both = (name for name in later if isinstance(later[name], dict) and isinstance(earlier.get(name), dict))
        return earlier | later | {name: combine([earlier[name], later[name]]) for name in both}
