"""The kernels behind one interface. This class is the torch backend, which runs anywhere."""

from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from monitorkit.kernels.channels import summarize_channels
from monitorkit.kernels.sketch import add_to_sketch
from monitorkit.kernels.summarize import summarize
from monitorkit.stats.summary import Summary


class Backend:
    def summarize(self, tensors: Sequence[Tensor | None], fields: Collection[str], device: torch.device) -> Summary:
        return summarize(tensors, fields, device)

    def summarize_channels(self, tensor: Tensor, dim: int, fields: Collection[str], keep: Tensor | None) -> Summary:
        return summarize_channels(tensor, dim, fields, keep)

    def add_to_sketch(self, sketch: Tensor, tensors: Iterable[Tensor]) -> None:
        add_to_sketch(sketch, tensors)
