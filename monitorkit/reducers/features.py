"""The reducer behind `first<N>` and `mean_tensor`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from monitorkit.devices import move, traits
from monitorkit.plan.job import Read
from monitorkit.plan.layers import Layer
from monitorkit.reducers.base import Pending, Reducer, Workspace
from monitorkit.sources.base import Source
from monitorkit.stats.catalog import FEATURE_CAP_MIB


class Features(Reducer):
    """Whole tensors for one job. It pools by itself until `drain`: only so can it stop copying once it has enough."""

    def __init__(self, reads: Sequence[Read], source: Source, workspace: Workspace) -> None:
        super().__init__(reads, source, workspace)
        self.device = workspace.device
        self._firsts = {field: int(field.removeprefix("first")) for field in self.fields if "first" in field}
        self._kept: dict[int, dict[str, Tensor]] = {}
        self._samples: dict[int, int] = {}  # how many each group has
        self._sizes: dict[tuple[int, str], int] = {}  # the bytes in use of each kept tensor
        self._held = 0
        self._too_large: set[int] = set()
        self._invalid: set[int] = set()

    def reset(self) -> None:
        """A reading is only a part of what is pooled."""

    def add(self, layer: Layer, tensor: Tensor, keep: Tensor | None) -> None:
        tensor = torch.atleast_1d(tensor.to_dense())
        for _, group in self.memberships[layer]:
            if group in self._too_large or group in self._invalid:
                continue
            kept = self._kept.setdefault(group, {})
            try:
                if self._firsts:
                    self._add_samples(kept, group, tensor, keep)
                if "mean_tensor" in self.fields:
                    self._add_to_mean(kept, tensor, keep)
            except MemoryError:
                self._too_large.add(group)
                self._drop(group)
                raise

    def _add_samples(self, kept: dict[str, Tensor], group: int, tensor: Tensor, keep: Tensor | None) -> None:
        have, most = self._samples.get(group, 0), max(self._firsts.values())
        if (wanted := min(most - have, len(tensor))) > 0:
            new = tensor[:wanted] if tensor.is_floating_point() else tensor[:wanted].to(traits(self.device).widest)
            samples = self._grown(kept, "samples", (have + wanted, *new.shape[1:]), new.dtype, math.nan, most)
            samples[have:][_corner(new)] = new if keep is None else new.where(keep[:wanted], math.nan)
            self._samples[group] = have + wanted

    def _add_to_mean(self, kept: dict[str, Tensor], tensor: Tensor, keep: Tensor | None) -> None:
        total = self._grown(kept, "sum", tensor.shape, traits(self.device).widest, 0)
        count = self._grown(kept, "count", tensor.shape, torch.int32, 0)
        total[_corner(tensor)] += move(tensor if keep is None else tensor.where(keep, 0), self.device)
        count[_corner(tensor)] += 1 if keep is None else move(keep, self.device)

    def _grown(
        self, kept: dict[str, Tensor], name: str, shape: Sequence[int], dtype: torch.dtype, fill: float, rows: int = 0
    ) -> Tensor:
        """`kept[name]`, padded to at least `shape`. Its first axis doubles, up to `rows`, to keep copies rare."""
        old = kept.get(name)
        if old is not None and old.dim() != len(shape):
            raise ValueError(f"its tensors have both {old.dim()} and {len(shape)} axes")
        needed = shape[0]
        shape = tuple(shape if old is None else map(max, shape, old.shape))
        size = (needed if rows else shape[0]) * math.prod(shape[1:]) * dtype.itemsize
        self._held += size - self._sizes.get((id(kept), name), 0)
        self._sizes[id(kept), name] = size
        if self._held > FEATURE_CAP_MIB * 2**20:
            raise MemoryError(f"this layer is left out, to keep the features under {FEATURE_CAP_MIB} MiB")
        if old is not None and shape == old.shape:
            return old
        if old is not None and rows and needed > len(old):
            shape = (min(rows, max(needed, 2 * len(old))), *shape[1:])
        new = kept[name] = torch.full(shape, fill, dtype=dtype, device=self.device)
        if old is not None:
            new[_corner(old)] = old
        return new

    def _drop(self, group: int) -> None:
        kept = self._kept.pop(group, {})
        self._held -= sum(self._sizes.pop((id(kept), name), 0) for name in ("samples", "sum", "count"))

    def drain(self) -> dict[int, dict[str, Tensor]]:
        """Each group's features, by stat. Collecting starts afresh."""
        out = {}
        for group, kept in sorted(self._kept.items()):
            out[group] = {
                stat: kept["samples"][: min(count, self._samples[group])] for stat, count in self._firsts.items()
            }
            if "sum" in kept:
                out[group]["mean_tensor"] = (kept["sum"] / kept["count"]).float()
        self._kept, self._samples, self._sizes, self._held, self._invalid = {}, {}, {}, 0, set()
        return out

    def pending(self, read: Read, invalid: frozenset[int]) -> Pending:
        # The features of only some batches would be wrong, so the whole group goes.
        self._invalid |= invalid
        for group in invalid:
            self._drop(group)
        return Pending.done(self)

    @staticmethod
    def merge(earlier: "Features", later: "Features") -> "Features":
        return later


def _corner(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(map(slice, tensor.shape))
