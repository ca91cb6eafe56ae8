"""The reducer behind `spectral_norm` and `stable_rank`."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from monitorkit.devices import move, widened
from monitorkit.kernels.lanczos import largest_eigenvalue, tridiagonalise
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer, invalid_counts
from monitorkit.stats.summary import Segments, Summary, combine, concat, empty

# Matrices of one shape are stacked up to this size, so that they share their launches.
_STACKED = 1 << 26


class _Stack(NamedTuple):
    """What is left of some matrices, each in units of its largest magnitude."""

    units: Tensor
    squares: Tensor
    alphas: Tensor
    betas: Tensor


class Spectra(Reducer):
    """For each group, its worst matrix. A tensor of more axes is (first, rest), and a vector is left out."""

    def reset(self) -> None:
        self._waiting: dict[object, list[tuple[Layer, Tensor]]] = {}
        self._layers: list[Layer] = []
        self._stacks: list[_Stack] = []

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        if tensor.is_complex():
            raise ValueError("the spectrum of a complex matrix is not supported")
        if tensor.dim() > 1:
            matrix = tensor.to_dense().flatten(1)
            key = matrix.shape, matrix.dtype, matrix.device
            self._waiting.setdefault(key, []).append((layer, matrix))
            if (len(self._waiting[key]) + 1) * matrix.numel() > _STACKED:
                self._reduce(key)

    def pull(self, hook: str) -> None:
        super().pull(hook)
        for key in list(self._waiting):
            self._reduce(key)

    def _reduce(self, key: object) -> None:
        layers, matrices = zip(*self._waiting.pop(key), strict=True)
        stack = widened(torch.stack(matrices))
        units = torch.linalg.vector_norm(stack, math.inf, dim=(1, 2), keepdim=True)
        stack = stack.div_(units.where(units > 0, 1.0)).float()
        self._stacks.append(_Stack(units.flatten(), stack.norm(dim=2).square_().sum(1), *tridiagonalise(stack)))
        self._layers += layers

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        rows = {layer: row for row, layer in enumerate(self._layers)}
        groups = [[rows[layer] for layer in group if layer in rows] for group in self.groups[read]]
        return Pending(self._stacks, partial(_finish, groups, read.fields, invalid))

    @staticmethod
    def merge(earlier: Summary, later: Summary) -> Summary:
        return combine([earlier, later])


def _finish(
    groups: list[list[int]],
    fields: tuple[str, ...],
    invalid: frozenset[int],
    stacks: list[_Stack],
    device: torch.device,
) -> Summary:
    summaries = []
    for stack in stacks:
        units, squares, alphas, betas = (move(tensor, device).double() for tensor in stack)
        largest = largest_eigenvalue(alphas, betas)
        negated_rank = torch.where(units == 0, -math.inf, -squares / largest)
        singular = torch.where(units.isfinite(), units * largest.sqrt(), units)
        summaries.append({"count": torch.ones_like(units), "max_singular": singular, "max_negated_rank": negated_rank})
    pooled = (
        Segments(groups, device).pool(concat(summaries), fields) if stacks else empty(fields, (len(groups),), device)
    )
    return pooled | {"count": pooled["count"] + invalid_counts(len(groups), invalid, device)}
