"""One rank's ring as a sequence of tensors in the order of execution, and the verdict that is drawn from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from monitorkit.catalog import find_source

Ring = Sequence[dict[str, Any]]


class Kind(Enum):
    """What part a tensor plays in a step: its phase, and what a sentence calls it."""

    WEIGHT = "weights", "weights"
    BATCH = "input", "batch"
    INPUT = "forward", "input"
    OUTPUT = "forward", "output"
    OUTPUT_GRADIENT = "backward", "output's gradient"
    GRADIENT = "backward", "gradients"


@cache
def _kind_of(name: str) -> Kind | None:
    source = find_source(name)
    if source.is_gradient:
        return Kind.OUTPUT_GRADIENT if source.tap else Kind.GRADIENT
    if source.tap:
        return Kind.INPUT if source.tap == "input" else Kind.OUTPUT
    return Kind.WEIGHT if source.is_weight else Kind.BATCH if source.is_batch else None


class Seen(NamedTuple):
    """One tensor at one moment. Sorts in the order of execution."""

    step: int
    is_computed: bool  # weights are read at the optimizer's step, but were there from the start
    order: int
    micro_batch: int
    source: str
    kind: Kind
    layer: str
    slot: int  # among the tensors of one call
    size: float
    is_broken: bool  # it has a NaN or +inf
    has_minus_inf: bool

    @property
    def is_finite(self) -> bool:
        return not (self.is_broken or self.has_minus_inf)

    @property
    def phase(self) -> str:
        return self.kind.value[0]

    @property
    def is_forward(self) -> bool:
        return self.phase in ("input", "forward")

    @property
    def place(self) -> tuple[Kind, str, int]:
        """What is the same for this tensor in every step."""
        return self.kind, self.layer, self.slot

    @property
    def subject(self) -> str:
        return "the batch" if self.kind is Kind.BATCH else f"the {self.kind.value[1]} of {self.layer}"


@dataclass
class Origin:
    """Where an incident began, as far as one rank can tell.

    Attributes:
        position: Sorts origins on different ranks by which came first.
        departures: For a spike, the layers that left their baseline, the earliest first.
        suspicion: The part of the text that an autopsy could not tell, since it lies before the step.
    """

    text: str
    step: int | None = None
    layer: str | None = None
    phase: str | None = None
    micro_batch: int | None = None
    position: list[float] = field(default_factory=lambda: [math.inf])
    departures: list[dict[str, Any]] = field(default_factory=list)
    suspicion: str | None = None

    @classmethod
    def at(cls, first: Seen, seen: Sequence[Seen], layer: str | None, finding: str) -> "Origin":
        now = [x for x in seen if x.step == first.step]
        # Weights come before all micro-batches. Their gradients come after, and have been shared by then.
        stage = {Kind.WEIGHT: 0, Kind.GRADIENT: 2}.get(first.kind, 1)
        micro_batch, within = None, [0, 0, 0]
        if stage == 1:
            micro_batch = first.micro_batch
            calls = [x for x in now if x.micro_batch == micro_batch and x.kind not in (Kind.WEIGHT, Kind.GRADIENT)]
            within = [micro_batch, first.phase == "backward", calls.index(first)]
        where = f", micro-batch {micro_batch}" if stage == 1 and any(x.micro_batch for x in now) else ""
        position = [float(x) for x in (first.step, stage, *within)]
        return cls(f"At step {first.step}{where}, {finding}.", first.step, layer, first.phase, micro_batch, position)


def seen_in(ring: Ring) -> Iterator[Seen]:
    for frame in ring:
        step, source = frame["step"], frame["source"]
        if (kind := _kind_of(source)) is None:
            continue
        slot, before = 0, None
        rows = zip(frame["layer"], frame["order"], frame["micro_batch"], *frame["stats"].values(), strict=True)
        for layer, order, micro_batch, *cells in rows:
            slot, before = slot + 1 if before == (layer, order - 1) else 0, (layer, order)
            if values := [cell for cell in cells if cell is not None]:
                size = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
                is_broken = any(math.isnan(value) or value == math.inf for value in values)
                when = step, kind is not Kind.WEIGHT, order, micro_batch
                yield Seen(*when, source, kind, layer, slot, size, is_broken, -math.inf in values)


def facts_in(ring: Ring, name: str) -> dict[int, float]:
    """One of the run's own numbers, such as `lr`, by step."""
    return {frame["step"]: value for frame in ring if (value := frame["stats"].get(name, [None])[0]) is not None}


def losses_in(ring: Ring) -> dict[int, float]:
    return facts_in(ring, "loss")
