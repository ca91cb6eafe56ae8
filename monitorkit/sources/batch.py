"""The `batch` source."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from monitorkit.sources.base import Reader
from monitorkit.sources.picking import tensors_in


class Batches(Reader):
    """A batch is read as it arrives, before the step can change it."""

    @staticmethod
    def tensors(batch: Any) -> Iterator[Tensor]:
        return (tensor for _, tensor in tensors_in(batch) if tensor.is_floating_point())

    def why_empty(self, hook: str) -> str:
        return "the batch holds no floating-point tensor"
