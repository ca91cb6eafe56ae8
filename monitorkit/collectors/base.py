"""What all collectors have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from monitorkit.devices import upload, widened
from monitorkit.distributed.topology import Topology, Unreadable
from monitorkit.kernels.backend import Backend
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer, current
from monitorkit.sources.base import Batch, Reader

OnFailure = Callable[[Layer, Exception], None]

_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": torch.abs,
    "square": lambda x: x.double().square(),
    "logsumexp": lambda x: widened(x).logsumexp(-1),
}


class Collector(ABC):
    """Serves the due reads that share one probe.

    Attributes:
        groups: Each read's groups, as `trainable` had them when the collector was made.
        micro_batch: The index, in its accumulation window, of the batch that is running.
        layers: Every layer that any of the reads wants.
    """

    def __init__(self, reads: Sequence[Read], device: torch.device, backend: Backend) -> None:
        self.probe = reads[0].probe
        self.device = device
        self.backend = backend
        self.micro_batch = 0
        self.groups = {read: read.admitted() for read in reads}
        self.memberships: dict[Layer, list[tuple[Read, int]]] = {}
        for read, groups in self.groups.items():
            for index, group in enumerate(groups):
                for layer in group:
                    self.memberships.setdefault(layer, []).append((read, index))
        self.layers = list(self.memberships)
        self._spoiled: set[Layer] = set()
        self._filtered = list(dict.fromkeys(x for read in reads if read.trainable is not None for x in read.layers))
        self._trainable = self._trainable_now()

    def _trainable_now(self) -> list[bool | None]:
        return [None if tensor is None else tensor.requires_grad for tensor in current(self._filtered)]

    @property
    def is_outdated(self) -> bool:
        return self._trainable != self._trainable_now()

    def fetch(self, reader: Reader, topology: Topology, hook: str, on_failure: OnFailure) -> None:
        """Takes what the source holds at this hook."""
        for batch in reader.read(self.layers, self.probe, hook):
            if topology.has_shards or self.probe.across_ranks:
                tensors = list(batch.tensors)
                for i, (layer, tensor) in enumerate(zip(self.layers, batch.tensors, strict=True)):
                    try:
                        tensors[i] = None if tensor is None else self.counted(topology, layer, tensor)
                    except Unreadable as error:
                        tensors[i] = None
                        on_failure(layer, error)
                batch = Batch(tensors, batch.factor)
            self.offer_all(batch, on_failure)

    def counted(self, topology: Topology, layer: Layer, tensor: Tensor) -> Tensor | None:
        """The elements of a tensor that this rank is to offer."""
        return topology.counted(layer, tensor, self.probe)

    def spoil(self, layers: Iterable[Layer]) -> None:
        """Leaves the groups of these layers without a value in the next `take`: what is left is not their value."""
        self._spoiled.update(layers)

    def _take_spoiled(self) -> dict[Read, Tensor]:
        """For each affected read, what to add to its groups' counts. A count of NaN survives every merge."""
        spoiled, self._spoiled = self._spoiled, set()
        reads = {read for layer in spoiled for read, _ in self.memberships[layer]}
        return {
            read: upload([0.0 if spoiled.isdisjoint(group) else math.nan for group in self.groups[read]], self.device)
            for read in reads
        }

    def offer_all(self, batch: Batch, on_failure: OnFailure) -> None:
        """Takes a tensor or `None` for each of `layers`. One odd tensor never costs the readings of the others."""
        for layer, tensor in zip(self.layers, batch.tensors, strict=True):
            if tensor is not None:
                try:
                    self.offer(layer, tensor, batch.factor)
                except Exception as error:
                    on_failure(layer, error)

    def offer(self, layer: Layer, tensor: Tensor, factor: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Takes one tensor, whose true values are `factor` times these, less the positions where `mask` is zero."""
        tensor = tensor.detach()
        if factor is not None:
            tensor = widened(tensor) * factor.to(tensor.device)
        if (transform := self.probe.transform) is not None:
            tensor = (_TRANSFORMS[transform] if isinstance(transform, str) else transform)(tensor)
        if tensor.numel():
            self.add(layer, *(_aligned(tensor, mask) if mask is not None else (tensor, None)))

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        raise NotImplementedError(f"{type(self).__name__} takes no tensors")

    @abstractmethod
    def take(self) -> dict[Read, Any]:
        """What was collected for each read since the last call."""

    @staticmethod
    @abstractmethod
    def pool(earlier: Any, later: Any) -> Any:
        """Two results of `take` for one read, as one."""


def _aligned(tensor: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
    """The tensor, and the mask as booleans over its leading axes."""
    keep = mask.to(tensor.device, non_blocking=not tensor.is_cpu) != 0
    if tensor.shape[: keep.dim()] != keep.shape:
        if tensor.shape[: keep.dim()] == (1, *keep.shape[1:]):  # shared by all samples, like position embeddings
            tensor = tensor.expand(len(keep), *tensor.shape[1:])
        elif tensor.shape[:1] == (keep.numel(),):  # batch and time were flattened
            keep = keep.flatten()
        elif tensor.dim() == keep.dim() > 1 and len(tensor) == len(keep):  # pooled over time: it has no padding
            return tensor, None
        else:
            raise ValueError(
                f"a mask of shape {tuple(mask.shape)} does not fit the leading axes of {tuple(tensor.shape)}"
            )
    return tensor, keep.reshape(*keep.shape, *[1] * (tensor.dim() - keep.dim()))


def blanked(tensor: Tensor, keep: Tensor | None) -> Tensor:
    """NaN in place of the masked elements, for results that describe only the finite ones."""
    return tensor if keep is None else widened(tensor).where(keep, math.nan)
