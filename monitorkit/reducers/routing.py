"""The reducer behind the source `router`: each expert's load, and sums over the tokens' logits."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from monitorkit.devices import move, plain_math, upload
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer, Workspace, invalid_counts
from monitorkit.sources.base import Source
from monitorkit.stats.summary import Summary, combine, empty

_ROUNDING = 0.01  # of a sum of probabilities in bfloat16
_STACKED = 1 << 24  # elements that may wait to be reduced together


class _Seen(NamedTuple):
    """A copy of a router's logits or indices, with a row per token, and which tokens count."""

    layer: Layer
    values: Tensor
    mask: Tensor | None


class _Part(NamedTuple):
    """A field's value for each of some layers."""

    field: str
    layers: tuple[Layer, ...]
    values: Tensor


class Routing(Reducer):
    """Routers' outputs of one shape are stacked and reduced together, so each router costs only its two copies."""

    def __init__(self, reads: Sequence[Read], source: Source, workspace: Workspace) -> None:
        super().__init__(reads, source, workspace)
        routers: Any = source
        self._experts: dict[Layer, int] = {layer: routers.experts(layer) for layer in self.layers}
        self._top_k: dict[Layer, int] = {x: self.probe.top_k or routers.top_k(x) or 1 for x in self.layers}
        self._gives_indices: set[Layer] = set()

    def reset(self) -> None:
        self._waiting: list[_Seen] = []
        self._parts: list[_Part] = []

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        """`offer` takes the tensors."""

    def offer(self, layer: Layer, tensor: Tensor, factor: Tensor | None = None, mask: Tensor | None = None) -> None:
        if not tensor.numel():
            return
        try:
            with plain_math(tensor.device):
                if (own := self.counted(layer, tensor)) is not None:
                    self._keep(layer, own.detach(), mask)
        except Exception as error:
            self.fail(layer, error)

    def _keep(self, layer: Layer, tensor: Tensor, mask: Tensor | None) -> None:
        if tensor.is_floating_point():
            values = tensor.reshape(-1, tensor.size(-1)).to(torch.float32, copy=True)
        else:
            self._gives_indices.add(layer)
            values = tensor.reshape(1, -1).to(torch.int64, copy=True)
        if mask is not None and (len(values) if values.is_floating_point() else values.numel()) % mask.numel():
            raise ValueError(f"a mask of shape {tuple(mask.shape)} does not fit a router's {tuple(tensor.shape)}")
        if sum(seen.values.numel() for seen in self._waiting) > _STACKED:
            self._reduce()
        self._waiting.append(_Seen(layer, values, mask))

    def pull(self, hook: str) -> None:
        self._reduce()

    def _reduce(self) -> None:
        alike: dict[object, list[_Seen]] = {}
        for seen in self._waiting:
            form = seen.values.shape, seen.values.dtype, seen.values.device, id(seen.mask)
            routing = self._experts[seen.layer], self._top_k[seen.layer], seen.layer in self._gives_indices
            alike.setdefault((form, routing), []).append(seen)
        self._waiting = []
        for members in alike.values():
            layers, (first, _, mask) = tuple(seen.layer for seen in members), members[0]
            values = torch.stack([seen.values for seen in members])
            keep = None if mask is None else move(mask, values.device).reshape(-1) != 0
            if not values.is_floating_point():
                self._parts.append(_Part("chosen", layers, _loads(values, keep, self._experts[first])))
                continue
            if first not in self._gives_indices:
                indices = values.topk(self._top_k[first], sorted=False).indices
                self._parts.append(_Part("top_k", layers, _loads(indices, keep, self._experts[first])))
            if "scored" in self.fields:
                self._parts += [_Part(field, layers, sums) for field, sums in _sums(values, keep).items()]

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        width = max(self._experts[layer] for layer in read.layers)
        experts = [max((self._experts[layer] for layer in group), default=0) for group in read.groups]
        parts = [x for x in self._parts if x.field != "top_k" or x.layers[0] not in self._gives_indices]
        return Pending(parts, partial(_finish, read, width, experts, invalid))

    @staticmethod
    def merge(earlier: Summary, later: Summary) -> Summary:
        return combine([earlier, later])


def _loads(indices: Tensor, keep: Tensor | None, experts: int) -> Tensor:
    """An index out of range, as some routers give a token that they drop, counts for no expert."""
    indices = indices.flatten(1)
    counts = (indices >= 0) & (indices < experts)
    if keep is not None:
        counts = (counts.view(len(indices), len(keep), -1) & keep[:, None]).flatten(1)
    loads = torch.zeros(len(indices), experts, dtype=torch.int32, device=indices.device)
    return loads.scatter_add_(1, indices.clamp(0, experts - 1), counts.int())


def _sums(logits: Tensor, keep: Tensor | None) -> dict[str, Tensor]:
    """Some routers return probabilities. Those have lost their log Z, which is then summed as exactly 0."""
    is_share = (logits.amin(-1) >= 0) & ((logits.sum(-1) - 1).abs() < _ROUNDING)
    are_shares = is_share.all(-1, keepdim=True)
    log_z, shares = (
        logits.logsumexp(-1).masked_fill(are_shares, 0),
        logits.where(are_shares[..., None], logits.softmax(-1)),
    )
    terms = torch.stack([log_z, torch.special.entr(shares).sum(-1), torch.ones_like(log_z)])
    if keep is not None:
        terms = terms.where(keep[:, None].expand(-1, log_z.size(1) // len(keep)).flatten(), 0.0)
    return dict(zip(("log_zs", "entropies", "scored"), terms.sum(-1), strict=True))


def _finish(
    read: Read, width: int, experts: list[int], invalid: frozenset[int], parts: list[_Part], device: torch.device
) -> Summary:
    summary = empty(("log_zs", "entropies", "scored"), (len(read.groups),), device)
    summary |= empty(("load",), (len(read.groups), width), device)
    for field, layers, values in parts:
        pairs = [(row, i) for row, layer in enumerate(layers) for i, group in enumerate(read.groups) if layer in group]
        if pairs:
            rows, groups = upload(pairs, device, torch.int64).unbind(1)
            values = move(values, device).double().index_select(0, rows)
            if values.dim() > 1:
                field, values = "load", F.pad(values, (0, width - values.size(1)))
            summary[field].index_add_(0, groups, values)
    summary["count"] = summary["load"].sum(1) + invalid_counts(len(read.groups), invalid, device)
    summary["max_experts"] = upload(experts, device)
    return {field: summary[field] for field in read.fields}
