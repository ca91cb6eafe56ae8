"""`monitorkit inspect`: the weights in a checkpoint, or the change between two. It reads one tensor at a time."""

import math
import pickle
import re
import statistics
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from monitorkit.errors import abridge, plural
from monitorkit.kernels.blocks import as_real, stored_values
from monitorkit.plan.layers import clean_name
from monitorkit.sources.picking import tensors_in

_BLOCK = 1 << 22
# A tensor is an outlier if its largest magnitude is this many times its RMS, or its RMS that of the median matrix.
_OUTLIER = 50
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")

_NO_WEIGHTS = re.compile(r"(?i)optim|^opt|sched|scaler|rng|^(callbacks|loops|hyper_parameters)$")

Loaders = dict[str, Callable[[], Tensor]]
Row = dict[str, Any]


class Inspection(NamedTuple):
    """Sentences that sum a checkpoint up, and a row per tensor, the most remarkable first."""

    summary: list[str]
    rows: list[Row]


class _Inert(dict[Any, Any]):
    """What stands in for a class in a checkpoint, such as a config's, so that none of its code runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def open_weights(path: Path) -> Loaders:
    if not path.is_file():
        raise ValueError(f"{path} is no file. Give a Lightning, torch or safetensors checkpoint.")
    try:
        if path.suffix.lower() == ".safetensors":
            file = safe_open(path, "pt")
            return {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
        return _weights_in(_unpickled(path))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError) as error:
        # Before its reason, torch advises loading the file unsafely.
        reason = (
            str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:160] or "it is cut short"
        )
        raise ValueError(f"{path} cannot be read as weights alone: {reason}") from None


def _unpickled(path: Path) -> Any:
    if not zipfile.is_zipfile(path):  # the format before torch 1.6, which cannot be mapped
        return torch.load(path, "cpu", weights_only=True)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def _stand_in(name: str) -> Callable[..., Any]:
    """The unpickler fills only plain dicts."""
    return (lambda *args: {}) if name in ("collections.defaultdict",) else type("Inert", (_Inert,), {})


def _weights_in(loaded: Any) -> Loaders:
    """Under the names that the model has without its wrappers. A second model, such as an average, keeps its key."""
    if isinstance(loaded, Mapping):
        loaded = {
            key: x for key, x in loaded.items() if not (isinstance(x, Mapping | list) and _NO_WEIGHTS.search(str(key)))
        }
    tensors = {".".join(path) or "tensor": tensor for path, tensor in tensors_in(loaded)}
    for prefix in (f"{wrapper}." for wrapper in _WRAPPERS):
        # A model's own layers may be called `model` too, so a key has to be a mapping of its own.
        if isinstance(loaded, Mapping) and isinstance(loaded.get(prefix[:-1]), Mapping):
            tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
            break
    if all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return {clean_name(name): tensor.detach for name, tensor in tensors.items()}


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    values = tensor.dequantize() if tensor.is_quantized else tensor
    values = values if values.layout == torch.strided else stored_values(values)[0]
    return (as_real(block).double() for block in values.reshape(-1).split(_BLOCK))


def _stats(name: str, tensor: Tensor) -> Row:
    """Of the finite elements."""
    count, total, squares, absmax, zeros, nonfinite = tensor.numel(), 0.0, 0.0, 0.0, 0, 0
    for block in _blocks(tensor) if count else ():
        finite = block.nan_to_num(0, 0, 0)
        nonfinite, zeros = nonfinite + int((~block.isfinite()).sum()), zeros + int((block == 0).sum())
        total, squares = total + float(finite.sum()), squares + float(finite.square().sum())
        absmax = max(absmax, float(finite.abs().max()))
    kept = max(1, count - nonfinite)
    form = {"tensor": name, "shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
    sizes = {"mean": total / kept, "rms": math.sqrt(squares / kept), "absmax": absmax}
    return form | sizes | {"zero_frac": zeros / max(1, count), "nonfinite": nonfinite}


def inspect(path: Path) -> Inspection:
    rows = [_stats(name, load()) for name, load in open_weights(path).items()]
    if not rows:
        raise ValueError(f"{path} holds no named tensor. For a model that was pickled whole, save its state_dict.")
    matrices = [row for row in rows if len(row["shape"]) > 1 and "float" in row["dtype"] and row["rms"]]
    usual = statistics.median(row["rms"] for row in matrices) if matrices else 0
    for row in rows:
        row["remark"] = "not finite" if row["nonfinite"] else ""
    for row in (row for row in matrices if not row["remark"]):
        if row["absmax"] > _OUTLIER * row["rms"]:
            row["remark"] = f"an element is {row['absmax'] / row['rms']:.0f} times its RMS"
        elif row["rms"] > _OUTLIER * usual and not row["tensor"].endswith(("bias", "mask")):
            row["remark"] = f"its RMS is {row['rms'] / usual:.0f} times the usual"
    broken = [row["tensor"] for row in rows if row["nonfinite"]]
    outliers = [row["tensor"] for row in rows if row["remark"] and not row["nonfinite"]]
    summary = [
        f"{plural(len(rows), 'tensor')}, {plural(sum(math.prod(row['shape']) for row in rows), 'element')}.",
        f"Not finite: {abridge(broken, 5)}." if broken else "All values are finite.",
        f"Outliers: {abridge(outliers, 5)}." if outliers else "No matrix is an outlier.",
    ]
    return Inspection(summary, sorted(rows, key=lambda row: (not row["nonfinite"], not row["remark"])))


def _change(name: str, before: Tensor, after: Tensor) -> Row:
    squares, own, largest, changed = 0.0, 0.0, 0.0, 0
    for old, new in zip(_blocks(before.to_dense()), _blocks(after.to_dense()), strict=True) if before.numel() else ():
        is_same = (old == new) | (old.isnan() & new.isnan())
        difference = (new - old).masked_fill(is_same, 0).abs().nan_to_num(math.inf, math.inf)
        squares, own = squares + float(difference.square().sum()), own + float(old.nan_to_num(0, 0, 0).square().sum())
        largest, changed = max(largest, float(difference.max())), changed + int((~is_same).sum())
    relative = math.sqrt(squares / own) if own and math.isfinite(squares) else None
    row = {"tensor": name, "shape": list(before.shape), "relative_change": relative, "largest_change": largest}
    remark = "not finite" if math.isinf(largest) else "was all zeros" if changed and not own else ""
    largest_change = {"largest_change": largest if math.isfinite(largest) else None}
    return row | largest_change | {"changed_frac": changed / max(1, before.numel()), "remark": remark}


def compare(first: Path, second: Path) -> Inspection:
    before, after = open_weights(first), open_weights(second)
    rows, reshaped = [], []
    for name in (name for name in before if name in after):
        old, new = before[name](), after[name]()
        if old.shape != new.shape:
            reshaped.append(name)
        elif old.is_floating_point() or old.is_complex():  # a count of batches is no weight
            rows.append(_change(name, old, new))
    if not rows:
        raise ValueError(
            f"No weights match: {first} has {abridge(list(before), 2)}, and {second} {abridge(list(after), 2)}."
        )
    rows.sort(key=lambda row: (row["remark"] != "not finite", -(row["relative_change"] or 0), -row["changed_frac"]))
    moved = [row["tensor"] for row in rows if row["changed_frac"]]
    summary = [
        f"{len(moved):,} of {plural(len(rows), 'tensor')} changed" + (f", most of all {moved[0]}." if moved else ".")
    ]
    apart = {
        "With another shape": reshaped,
        f"Only in {first}": [name for name in before if name not in after],
        f"Only in {second}": [name for name in after if name not in before],
    }
    return Inspection(summary + [f"{title}: {abridge(names, 5)}." for title, names in apart.items() if names], rows)


def as_text(inspection: Inspection, most: int) -> str:
    def cell(value: Any) -> str:
        text = f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)
        return text if text.isprintable() else ascii(text)

    table: Sequence[Sequence[str]] = [
        [*inspection.rows[0]],
        *([*map(cell, x.values())] for x in inspection.rows[:most]),
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    rest = len(inspection.rows) - most
    ending = [f"and {plural(rest, 'more tensor')}; --top shows more"] if rest > 0 else []
    return "\n".join([*map(cell, inspection.summary), "", *lines, *ending])
