"""One rank's ring as a sequence of tensors in the order of execution, and the verdict that is drawn from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Ring = Sequence[dict[str, Any]]

# By source: its phase, and what a sentence calls it.
_SOURCES = {
    "param": ("weights", "weights"),
    "batch": ("input", "batch"),
    "input": ("forward", "input"),
    "output": ("forward", "output"),
    "output_grad": ("backward", "output's gradient"),
    "grad": ("backward", "gradients"),
}


class Seen(NamedTuple):
    """One tensor at one moment. Sorts in the order of execution."""

    step: int
    is_computed: bool  # weights are read at the optimizer's step, but were there from the start
    order: int
    micro_batch: int
    source: str
    layer: str
    size: float
    is_broken: bool  # it has a NaN or +inf
    has_minus_inf: bool

    @property
    def is_finite(self) -> bool:
        return not (self.is_broken or self.has_minus_inf)

    @property
    def phase(self) -> str:
        return _SOURCES[self.source][0]

    @property
    def subject(self) -> str:
        return "the batch" if self.source == "batch" else f"the {_SOURCES[self.source][1]} of {self.layer}"


@dataclass
class Origin:
    """
    Attributes:
        position: Sorts origins on different ranks by which came first.
        departures: For a spike, the layers that left their baseline, the earliest first.
    """

    text: str
    step: int | None = None
    layer: str | None = None
    phase: str | None = None
    micro_batch: int | None = None
    position: list[float] = field(default_factory=lambda: [math.inf])
    departures: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def at(cls, first: Seen, seen: Sequence[Seen], layer: str | None, finding: str) -> "Origin":
        now = [x for x in seen if x.step == first.step]
        # Weights come before all micro-batches. Their gradients come after, and have been shared by then.
        stage = {"param": 0, "grad": 2}.get(first.source, 1)
        micro_batch, within = None, [0, 0, 0]
        if stage == 1:
            micro_batch = first.micro_batch
            calls = [x for x in now if x.micro_batch == micro_batch and x.source not in ("param", "grad")]
            within = [micro_batch, first.phase == "backward", calls.index(first)]
        where = f", micro-batch {micro_batch}" if stage == 1 and any(x.micro_batch for x in now) else ""
        position = [float(x) for x in (first.step, stage, *within)]
        return cls(f"At step {first.step}{where}, {finding}.", first.step, layer, first.phase, micro_batch, position)


def seen_in(ring: Ring) -> Iterator[Seen]:
    for frame in (frame for frame in ring if frame["source"] in _SOURCES):
        step, source = frame["step"], frame["source"]
        rows = zip(frame["layer"], frame["order"], frame["micro_batch"], *frame["stats"].values(), strict=True)
        for layer, order, micro_batch, *cells in rows:
            if values := [cell for cell in cells if cell is not None]:
                size = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
                is_broken = any(math.isnan(value) or value == math.inf for value in values)
                yield Seen(
                    step, source != "param", order, micro_batch, source, layer, size, is_broken, -math.inf in values
                )


def losses_in(ring: Ring) -> dict[int, float]:
    frames = (frame for frame in ring if frame["source"] == "run")
    return {frame["step"]: loss for frame in frames if (loss := frame["stats"].get("loss", [None])[0]) is not None}
