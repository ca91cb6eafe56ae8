"""Telling, in microseconds, whether a model still has the layers that a plan was made for."""

from itertools import chain

from torch import nn

from monitorkit import compat


class Structure:
    """A model's tree of modules, and the number of tensors in each, as they were at one moment."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        tables = [compat.tables_of(module) for module in nn.Module.modules(model)]
        self._tables = [table for table in chain.from_iterable(tables) if isinstance(table, dict)]  # no TorchScript
        self._parents = [children for children, *_ in tables if isinstance(children, dict) and children]
        self._outline = self._outline_now()
        self._owners = self._owners_now()

    def _outline_now(self) -> tuple[list[int], list[nn.Module]]:
        return list(map(len, self._tables)), list(chain.from_iterable(map(dict.values, self._parents)))

    def _owners_now(self) -> list[tuple[nn.Module, int]]:
        counts = ((module, len(compat.tables_of(module)[1])) for module in nn.Module.modules(self._model))
        return [(module, count) for module, count in counts if count]

    def has_changed(self) -> bool:
        return self._outline != self._outline_now()

    def has_other_parameters(self) -> bool:
        return self.has_changed() and self._owners != self._owners_now()
