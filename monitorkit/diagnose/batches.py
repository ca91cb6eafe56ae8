"""A batch of any structure as rows of samples: copying it, replacing rows, naming them, and storing it."""

import copy
import re
from collections import Counter, namedtuple
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monitorkit.sources.picking import entries_in, named_entries, tensors_in

_ID = re.compile(r"(?i)(^|_)(ids?|uids?|idx|index|indices|keys?|names?|paths?|files?|filenames?)$")
_LONGEST_ID = 80


def copied(batch: Any, change: Callable[[Tensor], Tensor] = lambda tensor: tensor.clone()) -> Any:
    """New containers and tensors, which a step may change as it likes. All else is shared."""
    memo: dict[int, Any] = {}
    for _, entry in entries_in(batch):
        if isinstance(entry, Tensor):
            memo[id(entry)] = change(entry.detach()).requires_grad_(entry.requires_grad)
        elif not isinstance(entry, Mapping | list) and not any(True for _ in named_entries(entry)):
            memo[id(entry)] = entry
    return copy.deepcopy(batch, memo)


def size_of(batch: Any) -> int | None:
    """The number of samples: the first axis that most of the tensors have."""
    lengths = Counter(len(x) for _, x in tensors_in(batch) if x.dim() and not x.is_nested)
    return lengths.most_common(1)[0][0] if lengths else None


def with_rows(batch: Any, rows: Sequence[int]) -> Any:
    """A copy whose row `i` is the original's `rows[i]`, in its tensors and its lists of one entry per sample."""
    size = len(rows)

    def reordered(tensor: Tensor) -> Tensor:
        is_per_sample = tensor.shape[:1] == (size,)
        return tensor[torch.tensor(rows, device=tensor.device)] if is_per_sample else tensor.clone()

    result = copied(batch, reordered)
    for path, entry in list(entries_in(result)):
        if path and isinstance(entry, list) and len(entry) == size and _is_plain(entry):
            entry[:] = [entry[row] for row in rows]
    return result


def _is_plain(entries: Sequence[Any]) -> bool:
    return all(isinstance(entry, str | int | float) for entry in entries)


def ids_of(batch: Any, size: int) -> list[str | int] | None:
    """What the batch calls its samples: an entry that is named like an id, or else its first list of strings."""
    named: list[Sequence[Any]] = []
    texts: list[Sequence[Any]] = []
    for path, entry in entries_in(batch):
        is_named = bool(path and _ID.search(path[-1]))
        if isinstance(entry, Tensor) and is_named and entry.shape == (size,) and not entry.is_floating_point():
            named.append(entry.tolist())
        elif isinstance(entry, list | tuple) and len(entry) == size and _is_plain(entry):
            named += [entry] * is_named
            texts += [entry] * isinstance(entry[0], str)
    ids = next(iter(named + texts), None)
    return [name[:_LONGEST_ID] if isinstance(name, str) else name for name in ids] if ids else None


def name_of(path: Sequence[str]) -> str:
    return "batch" + "".join(f"[{part}]" if part.isdigit() else f'["{part}"]' for part in path)


def skeleton(value: Any, key: str) -> Any:
    """The structure as JSON, in which each tensor is its key in a safetensors file."""
    if isinstance(value, Tensor):
        return {"tensor": key}
    if value is None or isinstance(value, str | int | float):
        return value
    entries = [
        [name if isinstance(name, int) else str(name), skeleton(entry, f"{key}.{name}")]
        for name, entry in named_entries(value)
    ]
    if isinstance(value, list | tuple):
        items = [entry for _, entry in entries]
        return {"list" if isinstance(value, list) else "tuple": items, "fields": getattr(value, "_fields", None)}
    return {"dict": entries}


class Entries(dict[Any, Any]):
    """A stored mapping or object, whose entries can be had by key or as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def rebuilt(skeleton: Any, tensors: Mapping[str, Tensor]) -> Any:
    match skeleton:
        case {"tensor": key}:
            return tensors[key]
        case {"list": items}:
            return [rebuilt(item, tensors) for item in items]
        case {"tuple": items, "fields": fields}:
            values = (rebuilt(item, tensors) for item in items)
            return namedtuple("Batch", fields)(*values) if fields else tuple(values)
        case {"dict": entries}:
            return Entries((name, rebuilt(entry, tensors)) for name, entry in entries)
    return skeleton
