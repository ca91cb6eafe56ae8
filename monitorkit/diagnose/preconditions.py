"""What an accelerator's kernels assert. A failed assertion ends the process there, so a replay tests it first."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from monitorkit import compat

_ALONG_DIM = ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add", "index_copy")


def violation(name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """What is wrong with an op's arguments, if its kernel would assert on it. This reads the device."""
    if not name.startswith((*_ALONG_DIM, "index", "embedding", "nll_loss", "binary_cross_entropy", "multinomial")):
        return None
    if "backward" in name or "logits" in name:
        return None
    given = compat.arguments_of(op, args, kwargs)
    for what, values, low, high in _ranges(name, given):
        if values.numel() and not bool(((values >= low) & (values <= high)).all()):
            return f"{name} would get {what} outside {low:g} to {high:g}"
    return None


def _ranges(name: str, given: dict[str, Any]) -> Iterator[tuple[str, Tensor, float, float]]:
    tensor = given.get("self")
    if name.startswith("embedding") and "weight" in given:
        yield "an index", given["indices"], 0, len(given["weight"]) - 1
        if "offsets" in given:
            yield "an offset", given["offsets"], 0, len(given["indices"])
            yield "a bag's length", given["offsets"].diff(), 0, len(given["indices"])
    elif tensor is None:
        return
    elif name in _ALONG_DIM and tensor.dim():
        yield "an index", given["index"], 0, tensor.size(given["dim"]) - 1
    elif name in ("index", "index_put"):
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.element_size() == 1
            if index is not None and not is_mask:
                yield "an index", index, -tensor.size(axis), tensor.size(axis) - 1
            axis += index.dim() if is_mask else 1
    elif name.startswith("nll_loss"):
        target = given["target"]
        yield (
            "a target",
            target.masked_fill(target == given["ignore_index"], 0),
            0,
            tensor.size(min(tensor.dim() - 1, 1)) - 1,
        )
    elif name == "binary_cross_entropy":
        yield "a probability", tensor, 0, 1
    elif name == "multinomial":
        yield "a weight", tensor, 0, 1e38
