"""The place at which a non-finite value was born, and what is known of it."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit.diagnose.sites import Site

UNNAMED = "a custom kernel"  # in place of an op's name
# Ops with a singular point or a bounded domain, whose very inputs are worth keeping.
_SINGULAR = re.compile(r"log(2|10|1p|it)?|r?sqrt|pow|div|reciprocal|a(cos|sin|tan)h?|atan2|exp(2|m1)?|.*norm|std|var")


def name_of(op: Any) -> str:
    return re.sub(r"_forward$", "", getattr(op, "overloadpacket", op).__name__.strip("_"))


class Range(NamedTuple):
    """A floating tensor's form and extremes, which stay on its device."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    low: Tensor
    high: Tensor


@dataclass
class Call:
    """One op of the forward pass.

    Attributes:
        operands: Its positional arguments, if it has a singular point.
        is_from_batch: Its result depends on the batch, and not on the weights alone.
        birth: What was born in it.
        is_opaque: It is a custom Function or kernel, and no op of torch's.
        has_no_targets: One of its inputs comes from a loss whose targets were all ignored.
    """

    op: str
    site: Site
    ranges: list[Range]
    operands: list[Any]
    is_from_batch: bool
    birth: "Origin | None" = None
    is_opaque: bool = False
    has_no_targets: bool = False

    @classmethod
    def of(cls, op: str, site: Site, args: Any, inputs: list[Tensor], is_from_batch: bool) -> "Call":
        ranges = [Range(tuple(x.shape), x.dtype, *x.aminmax()) for x in inputs if x.numel() and x.is_floating_point()]
        is_kept = _SINGULAR.fullmatch(op) and "_norm" not in op.removesuffix("_vector_norm")
        operands = [x.clone() if isinstance(x, Tensor) else x for x in args[:2]] if is_kept else []
        return cls(op, site, ranges, operands, is_from_batch)


class Spread(NamedTuple):
    """Which of a tensor's elements something holds for: along each axis, the indices that have any."""

    shape: tuple[int, ...]
    indices: list[list[int]]

    @classmethod
    def of(cls, mask: Tensor) -> "Spread":
        along = [mask.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(mask.shape)]
        return cls(tuple(mask.shape), [hits.nonzero().flatten().tolist() for hits in along])


@dataclass
class Origin:
    """The birth of some non-finite elements.

    Attributes:
        call: The op, or for a backward op its forward one. `None` for elements that no op made.
        holder: For those, what they came in: an entry of the batch, a parameter or a buffer, if it is known.
        met_by: For those of no known holder, the first op that was given them.
        value, dtype: Those of one of the elements.
        at: The values that the call's operands had there.
        is_mask: They are infinities that were put there on purpose, and it takes a later op to make them a fault.
        mask: The origin of those, if this is such an op.
    """

    spread: Spread
    value: float
    dtype: torch.dtype
    call: Call | None = None
    is_backward: bool = False
    holder: tuple[str, str] | None = None  # its kind, and its name
    at: list[float] = field(default_factory=list)
    is_mask: bool = False
    mask: "Origin | None" = None
    met_by: Call | None = None

    @property
    def place(self) -> object:
        call = self.call or self.met_by
        return self.holder or (call and (call.op, call.site, self.is_backward))


def operands_at(call: Call, born: Tensor) -> list[float]:
    values = []
    for operand in call.operands:
        if isinstance(operand, int | float):
            values.append(float(operand))
        elif isinstance(operand, Tensor) and not operand.is_complex() and _broadcasts(operand, born):
            values.append(float(operand.expand_as(born).to(born.device)[born][0]))
        else:
            break
    return values


def _broadcasts(operand: Tensor, to: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(to.shape), strict=False)
    return operand.dim() <= to.dim() and all(size in (1, wanted) for size, wanted in sizes)
