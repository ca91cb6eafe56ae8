"""Where a NaN or a spike began, worked out from one rank's ring."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A layer has left its baseline when it is this many times its median, which takes this many steps to know.
_DEPARTURE = 3.0
_BASELINE_STEPS = 5
_MOST_RANKED = 10

_PHASES = {"param": "weights", "batch": "input", "input": "forward", "output": "forward"}
_PHASES |= {"output_grad": "backward", "grad": "backward"}
_NOUNS = {"param": "weights", "batch": "batch", "input": "input", "output": "output"}
_NOUNS |= {"output_grad": "output's gradient", "grad": "gradients"}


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


class _Seen(NamedTuple):
    """One tensor at one moment. Sorts in the order of execution."""

    step: int
    stage: int  # the weights come before all micro-batches, and their gradients after
    micro_batch: int
    order: int
    source: str
    layer: str
    size: float
    is_broken: bool
    has_minus_inf: bool


def find_origin(ring: Sequence[dict[str, Any]], step: int, is_spike: bool) -> Origin:
    seen = sorted(_read(ring))
    if not seen:
        return Origin("There are no per-layer readings to tell where it began; add +monitorkit=flight_recorder.")
    losses = {frame["step"]: frame["stats"].get("loss", [None])[0] for frame in ring if frame["source"] == "run"}
    origin = _departure(seen, step) if is_spike else _first_broken(seen, step, losses)
    if origin is not None:
        return origin
    return Origin(
        "No recorded layer left its baseline, so the evidence does not tell where it began."
        if is_spike
        else f"Everything recorded in that step was finite, so the evidence does not tell why. {_last_seen(seen, step)}"
    )


def _last_seen(seen: list[_Seen], step: int) -> str:
    calls = [x for x in seen if x.step == step and x.stage == 1 and x.source != "batch"]
    return f"The last thing seen was the {_NOUNS[calls[-1].source]} of {calls[-1].layer}." if calls else "Nothing ran."


def _read(ring: Sequence[dict[str, Any]]) -> Iterator[_Seen]:
    for frame in (frame for frame in ring if frame["source"] in _PHASES):
        stage = {"param": 0, "grad": 2}.get(frame["source"], 1)
        rows = zip(frame["layer"], frame["order"], frame["micro_batch"], *frame["stats"].values(), strict=True)
        for layer, order, micro_batch, *cells in rows:
            if values := [cell for cell in cells if cell is not None]:
                size = max((abs(value) for value in values if math.isfinite(value)), default=0.0)
                is_broken = any(math.isnan(value) or value == math.inf for value in values)
                where = (frame["step"], stage, micro_batch * (stage == 1), order)
                yield _Seen(*where, frame["source"], layer, size, is_broken, -math.inf in values)


def _first_broken(seen: list[_Seen], step: int, losses: dict[int, float | None]) -> Origin | None:
    def first_at(step: int) -> _Seen | None:
        # A forward tensor that has had a -inf before is a mask. Without a past, only a later NaN can convict one.
        before = [x for x in seen if x.step < step and _PHASES[x.source] in ("input", "forward")]
        unmasked = {(x.source, x.layer) for x in before} - {(x.source, x.layer) for x in before if x.has_minus_inf}
        for x in (x for x in seen if x.step == step):
            may_be_mask = _PHASES[x.source] in ("input", "forward") and (x.source, x.layer) not in unmasked
            if x.is_broken or (x.has_minus_inf and not may_be_mask):
                return x
        return None

    first = first_at(step)
    # Bad weights are an effect if the step before was bad too.
    while first is not None and first.source == "param" and (earlier := first_at(first.step - 1)):
        first = earlier
    step = first.step if first else step
    now = [x for x in seen if x.step == step]
    loss = losses.get(step)
    if loss is not None and not math.isfinite(loss) and (first is None or _PHASES[first.source] == "backward"):
        text = f"At step {step} the loss went non-finite although every module's output was finite: look at the loss."
        return Origin(text, step, None, "forward", position=[step, 1, first.micro_batch if first else 0, 0, math.inf])
    return _blame(first, now) if first else None


def _blame(first: _Seen, now: list[_Seen]) -> Origin:
    layer: str | None = first.layer
    if first.source == "param":
        finding = f"{layer} was already non-finite, before the forward pass"
    elif first.source == "batch":
        layer, finding = None, "the batch was already non-finite"
    elif first.source == "output":
        finding = f"{layer} gave a non-finite output from a finite input"
    elif first.source == "input":
        ancestors = [x.layer for x in now if x.source == "output" and first.layer.startswith(f"{x.layer}.")]
        layer = max(ancestors, key=len, default=first.layer)
        finding = f"the input of {first.layer} went non-finite in the code that calls it, outside any module it calls"
    elif first.source == "output_grad":
        layer, finding = _blame_backward(first, now)
    else:
        # Gradients are read in model order, and backward runs the other way.
        layer = [x.layer for x in now if x.source == "grad" and (x.is_broken or x.has_minus_inf)][-1]
        finding = f"the gradient of {layer} was non-finite, although all activations and their gradients were finite"
    return _origin(first, now, layer, finding)


def _blame_backward(first: _Seen, now: list[_Seen]) -> tuple[str, str]:
    """The gradient went bad between the last module that got a finite one and the first that did not."""
    layers = {x.layer for x in now if x.source == "output_grad"}
    earlier = [x for x in now if x.source == "output_grad" and x < first and x.micro_batch == first.micro_batch]
    leaves = [x.layer for x in earlier if not any(other.startswith(f"{x.layer}.") for other in layers)]
    if not leaves:
        return first.layer, f"the loss gave {first.layer} a non-finite gradient, although the forward pass was finite"
    last = leaves[-1]
    own = [x for x in now if x.source == "grad" and x.layer.rpartition(".")[0] == last]
    # A module that got finite gradients for its own weights is unlikely to have spoiled that of its input.
    is_cleared = bool(own) and not any(x.is_broken or x.has_minus_inf for x in own)
    finding = f"the gradient was finite at the output of {last}, and non-finite by that of {first.layer}"
    return first.layer if is_cleared else last, finding


def _origin(first: _Seen, now: list[_Seen], layer: str | None, finding: str) -> Origin:
    phase = _PHASES[first.source]
    alike = [x for x in now if (x.stage, x.micro_batch) == (first.stage, first.micro_batch)]
    micro_batch = first.micro_batch if first.stage == 1 else None
    position = [
        first.step,
        first.stage,
        first.micro_batch,
        phase == "backward",
        alike.index(first) * (first.stage == 1),
    ]
    where = f", micro-batch {micro_batch}" if any(x.micro_batch for x in now) and micro_batch is not None else ""
    return Origin(
        f"At step {first.step}{where}, {finding}.", first.step, layer, phase, micro_batch, [*map(float, position)]
    )


def _departure(seen: list[_Seen], step: int) -> Origin | None:
    peaks: dict[tuple[str, str], dict[int, _Seen]] = defaultdict(dict)
    for x in seen:
        by_step = peaks[x.source, x.layer]
        by_step[x.step] = max(by_step.get(x.step, x), x, key=lambda x: x.size)
    departures = []
    for by_step in peaks.values():
        past = [x.size for at, x in by_step.items() if at < step]
        if len(past) >= _BASELINE_STEPS and (median := statistics.median(past)) > 0:
            start = step + 1
            while start - 1 in by_step and by_step[start - 1].size >= _DEPARTURE * median:
                start -= 1
            if start <= step:
                departures.append((by_step[start], by_step[step].size / median))
    if not departures:
        return None
    # Gradients are noisy: a layer counts only if it got a fair part of the way that the furthest of its source did.
    furthest = {x.source: max(factor for y, factor in departures if y.source == x.source) for x, _ in departures}
    departures = sorted(pair for pair in departures if pair[1] >= furthest[pair[0].source] ** 0.5)
    first, factor = departures[0]
    subject = "the batch" if first.source == "batch" else f"the {_NOUNS[first.source]} of {first.layer}"
    finding = f"{subject} left its baseline first, and was {factor:.3g} times its median at step {step}"
    now = [x for x in seen if x.step == first.step]
    origin = _origin(first, now, None if first.source == "batch" else first.layer, finding)
    origin.departures = [
        {"layer": x.layer, "source": x.source, "step": x.step, "factor": factor}
        for x, factor in departures
        if x.source != "input"  # each repeats some output
    ][:_MOST_RANKED]
    return origin
