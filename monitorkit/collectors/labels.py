"""The collector of facts about tensors, such as their shapes. It runs no tensor op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector, OnFailure
from monitorkit.distributed.topology import Topology
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.sources.base import Reader

Label = str | bool | None
ByFact = dict[str, list[Label]]  # a label for each group


class Labels(Collector):
    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        super().__init__(reads, device, backend)
        self._seen: dict[Layer, list[dict[str, Label]]] = {}

    def fetch(self, reader: Reader, topology: Topology, hook: str, on_failure: OnFailure) -> None:
        for batch in reader.read(self.layers, self.probe, hook):
            held = reader.held_by_optimizers()
            for layer, tensor in zip(self.layers, batch.tensors, strict=True):
                if tensor is None and self.probe.source == "grad" and topology.has_gradient(layer):
                    tensor = layer.pinned if layer.pinned is not None and layer.pinned.requires_grad else None
                if tensor is not None:
                    self.offer(layer, tensor)
                    self._seen[layer][-1]["in_optimizer"] = None if held is None else id(tensor) in held

    def offer(self, layer: Layer, tensor: Tensor, factor: Tensor | None = None, mask: Tensor | None = None) -> None:
        facts: dict[str, Any] = {
            "shape": str(list(tensor.shape if layer.whole_shape is None else layer.whole_shape)),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": str(tensor.device),
            "trainable": tensor.requires_grad,
            "tied": len(layer.aliases) > 1,
        }
        if facts not in (seen := self._seen.setdefault(layer, [])):
            seen.append(facts)

    def take(self) -> dict[Read, ByFact]:
        seen, self._seen = self._seen, {}
        return {
            read: {
                fact: [_joined([facts.get(fact) for x in group for facts in seen.get(x, ())]) for group in groups]
                for fact in read.fields
            }
            for read, groups in self.groups.items()
        }

    @staticmethod
    def pool(earlier: ByFact, later: ByFact) -> ByFact:
        """The latest that is known."""
        return {
            fact: [old if new is None else new for old, new in zip(earlier[fact], labels, strict=True)]
            for fact, labels in later.items()
        }


def _joined(labels: list[Label]) -> Label:
    distinct = list(dict.fromkeys(label for label in labels if label is not None))
    if len(distinct) < 2:
        return distinct[0] if distinct else None
    return "mixed" if len(distinct) > 3 or isinstance(distinct[0], bool) else ", ".join(map(str, distinct))
