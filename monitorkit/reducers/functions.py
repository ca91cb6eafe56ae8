"""The reducer that calls a user's function on each tensor."""

import numbers
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitorkit.devices import move, upload
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer, invalid_counts
from monitorkit.stats.summary import Summary, combine

Value = Tensor | float | str

# By the name in the mapping that the function returned, or "" for a bare value: a summary of numbers, or texts.
# Under `None` is a summary whose count is NaN for the groups in which the function failed.
ByEntry = dict[str | None, Any]


class Functions(Reducer):
    """What a function returns. Over several calls for one report, numbers are averaged and the last text is kept."""

    def reset(self) -> None:
        self._returned: dict[str, dict[Layer, list[Value]]] = {}

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        assert self.probe.function is not None
        result = self.probe.function(tensor if keep is None else tensor[keep.expand_as(tensor)])
        entries = result if isinstance(result, Mapping) else {"": result}
        checked = {str(name): self._checked(value) for name, value in entries.items() if value is not None}
        for name, value in checked.items():
            self._returned.setdefault(name, {}).setdefault(layer, []).append(value)

    def _checked(self, value: Any) -> Value:
        if isinstance(value, str):
            return value
        if isinstance(value, Tensor) and value.numel() == 1:
            return value.detach().reshape(()).clone()  # as a view, it would keep its whole tensor alive
        if isinstance(value, numbers.Real | np.bool_):
            return float(value)
        shown = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{self.probe.function} returned {shown}, not a number, text, a mapping of those, or None")

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        entries = {}
        for name, by_layer in self._returned.items():
            entries[name] = [[value for x in group for value in by_layer.get(x, ())] for group in self.groups[read]]
        return Pending(entries, partial(_finish, len(read.groups), invalid))

    @staticmethod
    def merge(earlier: ByEntry, later: ByEntry) -> ByEntry:
        both = (name for name in later if isinstance(later[name], dict) and isinstance(earlier.get(name), dict))
        return earlier | later | {name: combine([earlier[name], later[name]]) for name in both}


def _finish(
    groups: int, invalid: frozenset[int], entries: dict[str, list[list[Value]]], device: torch.device
) -> ByEntry:
    result: ByEntry = {}
    for name, by_group in entries.items():
        result[name] = _column([[] if group in invalid else values for group, values in enumerate(by_group)], device)
    if invalid:
        count = invalid_counts(groups, invalid, device)
        result[None] = {"count": count, "mean": torch.zeros_like(count)}
    return result


def _column(groups: list[list[Value]], device: torch.device) -> Summary | list[str | None]:
    if any(isinstance(value, str) for values in groups for value in values):
        return [None if not x else x[-1] if isinstance(x[-1], str) else f"{float(x[-1]):g}" for x in groups]
    means = []
    for values in groups:
        scalars = [move(x, device).double() if isinstance(x, Tensor) else upload(x, device) for x in values or [0.0]]
        means.append(torch.stack(scalars).mean())
    return {"count": upload([len(values) for values in groups], device), "mean": torch.stack(means)}
