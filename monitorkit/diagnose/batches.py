"""A batch of any structure as rows of samples: copying it, replacing rows, naming them, and storing it."""

import copy
import re
from collections import Counter, namedtuple
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from monitorkit.sources.picking import entries_in, named_entries, tensors_in

_ID = re.compile(r"(?i)(^|_)(ids?|uids?|idx|index|indices|keys?|names?|paths?|files?|filenames?)$")
_LABEL = re.compile(r"(?i)class|label|categor|target")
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


def size_of(batch: Any, told: int | None = None) -> int | None:
    """The number of samples: the first axis that most of the tensors have. `None` if that may be something else.

    Args:
        told: The loader's batch size.
    """
    lists = {path: len(x) for path, x in entries_in(batch) if path and isinstance(x, list | tuple) and len(x) > 1}
    shapes = {path: x.shape for path, x in tensors_in(batch) if x.dim() and not x.is_nested}
    # A list within the batch may hold an image for each sample, whose first axis is its channels.
    unlisted = [x for path, x in shapes.items() if not any(path[:end] in lists for end in range(len(path)))]
    counts = Counter(shape[0] for shape in unlisted or shapes.values())
    if not counts:
        return None
    size = told if told and told in counts else counts.most_common(1)[0][0]
    if size == told:
        return size
    lengths = {told, *lists.values(), *(shape[0] for shape in unlisted if len(shape) == 1)} - {size}
    is_time_first = size not in (x[0] for x in unlisted if len(x) == 1) and any(
        x[1:2] and x[1] in lengths for x in unlisted
    )
    is_list_of_samples = not unlisted or (isinstance(batch, list | tuple) and len(batch) == told)
    return None if is_time_first or is_list_of_samples or (told and size > told) else size


def with_rows(batch: Any, rows: Sequence[int]) -> Any:
    """A copy whose row `i` is the original's `rows[i]`, in its tensors and its lists of one entry per sample."""
    size = len(rows)
    joined = {length for _, x in tensors_in(batch) if not x.is_nested and x.shape[:1] != (size,) for length in x.shape}

    def reordered(tensor: Tensor) -> Tensor:
        is_per_sample = not tensor.is_nested and tensor.shape[:1] == (size,) and not _is_layout(tensor, joined)
        return tensor[torch.tensor(rows, device=tensor.device)] if is_per_sample else tensor.clone()

    result = copied(batch, reordered)
    for path, entry in list(entries_in(result)):
        if path and isinstance(entry, list) and len(entry) == size and not _has_rows(entry, size):
            entry[:] = [entry[row] for row in rows]
    return result


def _is_layout(tensor: Tensor, joined: Collection[int]) -> bool:
    """Whether it may tell where each sample lies in a tensor that joins them, whose axes have these lengths."""
    if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        return False
    values = tensor.tolist()
    are_offsets = values[0] == 0 and values == sorted(values) and (values[-1] > 1 or bool(joined))
    return are_offsets or sum(values) in joined


def _has_rows(entries: Sequence[Any], size: int) -> bool:
    return all(isinstance(entry, Tensor) and entry.shape[:1] == (size,) for entry in entries)


def _is_plain(entries: Sequence[Any]) -> bool:
    return all(isinstance(entry, str | int | float) for entry in entries)


def ids_of(batch: Any, size: int) -> list[str | int] | None:
    """What the batch calls its samples: a list of strings, or an entry that is named like an id."""
    candidates: list[tuple[tuple[bool, ...], Sequence[Any]]] = []
    for path, entry in entries_in(batch):
        name = path[-1] if path else ""
        is_ids = isinstance(entry, Tensor) and entry.shape == (size,) and not entry.is_floating_point()
        values = entry.tolist() if is_ids else entry
        if not (isinstance(values, list | tuple) and len(values) == size and _is_plain(values)):
            continue
        is_text, is_named = isinstance(values[0], str), bool(_ID.search(name)) and not _LABEL.search(name)
        if is_text or is_named:
            candidates.append(((len(set(values)) == size, bool(_ID.fullmatch(name)), is_named, is_text), values))
    if not candidates:
        return None
    ids = max(candidates, key=lambda candidate: candidate[0])[1]
    return [f"...{x[-_LONGEST_ID:]}" if isinstance(x, str) and len(x) > _LONGEST_ID else x for x in ids]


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
