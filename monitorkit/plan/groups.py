"""Which layers are pooled under which name."""

import re
from collections.abc import Sequence

from monitorkit.plan.layers import ROOT, Layer

TOTAL = "total"

_BLOCK = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")


def group_name(grouping: str | re.Pattern[str], layer: Layer, alias: str) -> str | None:
    """The group of a layer under one grouping, or `None` if a regex leaves it out."""
    if isinstance(grouping, re.Pattern):
        match = grouping.search(alias)
        name = ".".join(capture for capture in match.groups() if capture) if match else ""
        if not name:
            return None
    elif grouping == TOTAL:
        return TOTAL
    elif grouping == "tensor":
        name = alias
    elif grouping == "block" and (match := _BLOCK.match(alias)):
        name = match[0]
    else:
        name = layer.module_name(alias)
    # A layer that happens to be called `total` must not pass for the whole model.
    return f"{ROOT}.{name}" if name == TOTAL else name or ROOT


def group(
    selected: Sequence[tuple[Layer, str]], groupings: Sequence[str | re.Pattern[str]]
) -> tuple[dict[str, list[Layer]], list[str]]:
    """Each group's layers, and the names to which two groupings give different layers.

    Such a name, like `h.0` as a block and as a module with a parameter of its own, goes to the first grouping.
    """
    groups: dict[str, list[Layer]] = {}
    clashes = []
    for grouping in groupings:
        found: dict[str, list[Layer]] = {}
        for layer, alias in selected:
            if (name := group_name(grouping, layer, alias)) is not None:
                found.setdefault(name, []).append(layer)
        clashes += [name for name, layers in found.items() if groups.setdefault(name, layers) != layers]
    return groups, clashes
