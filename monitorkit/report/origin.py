"""Where an incident began, worked out from one rank's ring."""

import math
from itertools import takewhile

from monitorkit.report.evidence import Origin, Ring, Seen, losses_in, seen_in
from monitorkit.report.spikes import first_departure


def find_origin(ring: Ring, step: int, is_spike: bool) -> Origin:
    seen = sorted(seen_in(ring))
    if not seen:
        return Origin("There are no per-layer readings to tell where it began; add the preset flight_recorder.")
    if is_spike:
        return first_departure(seen, step)
    if origin := _first_nonfinite(seen, step, losses_in(ring)):
        return origin
    calls = [x for x in seen if x.step == step and x.source in ("input", "output", "output_grad")]
    last = f"The last thing seen was {calls[-1].subject}." if calls else "No module had got or given a floating tensor."
    return Origin(f"Nothing recorded in that step had gone non-finite, so the evidence does not tell why. {last}")


def _first_nonfinite(seen: list[Seen], step: int, losses: dict[int, float]) -> Origin | None:
    first = _first_fault(seen, step, losses)
    # Bad weights are an effect if the step before was bad too.
    while first is not None and first.source == "param" and (earlier := _first_fault(seen, first.step - 1, losses)):
        first = earlier
    step = first.step if first else step
    if not math.isfinite(losses.get(step, 0)) and (first is None or first.phase == "backward"):
        text = f"At step {step} the loss went non-finite although no module's output did: look at the loss."
        position = [step, 1, first.micro_batch if first else 0, 0, math.inf]
        origin = Origin(text, step, None, "forward", position=position)
    elif first is not None:
        origin = Origin.at(first, seen, *_blame(first, [x for x in seen if x.step == step]))
    else:
        return None
    if origin.phase == "forward" and any(x.step == step and x.source == "batch" and x.is_broken for x in seen):
        origin.text += " The batch had non-finite values too, but so had earlier ones that did no harm."
    return origin


def _first_fault(seen: list[Seen], step: int, losses: dict[int, float]) -> Seen | None:
    """The step's first non-finite tensor, other than masks and missing values that are there by design."""
    forward = [x for x in seen if x.step < step and x.phase in ("input", "forward")]
    outcomes = [(at, math.isfinite(loss)) for at, loss in losses.items()]
    outcomes += [(x.step, x.is_finite) for x in seen if x.source == "grad"]
    harmless = {at for at, _ in outcomes} - {at for at, is_finite in outcomes if not is_finite}
    has_gaps = {(x.source, x.layer) for x in forward if x.is_broken and x.step in harmless}
    # What has had a -inf before is a mask. Without a past, only a later NaN can convict one.
    unmasked = {(x.source, x.layer) for x in forward} - {(x.source, x.layer) for x in forward if x.has_minus_inf}
    for x in (x for x in seen if x.step == step and (x.source, x.layer) not in has_gaps):
        may_be_mask = x.phase in ("input", "forward") and (x.source, x.layer) not in unmasked
        if x.is_broken or (x.has_minus_inf and not may_be_mask):
            return x
    return None


def _blame(first: Seen, now: list[Seen]) -> tuple[str | None, str]:
    """The layer, and the finding in words."""
    at, layer = now.index(first), first.layer
    match first.source:
        case "param":
            return layer, f"{layer} was already non-finite, before the forward pass"
        case "batch":
            return None, "the batch was already non-finite"
        case "input":
            ancestors = [x.layer for x in now if x.source == "output" and layer.startswith(f"{x.layer}.")]
            caller = max(ancestors, key=len, default=layer.rpartition(".")[0] or "root")
            return (
                caller,
                f"the input of {layer} went non-finite in the code that calls it, outside any recorded module",
            )
        case "output":
            inputs = [x for x in now[:at] if (x.source, x.layer, x.micro_batch) == ("input", layer, first.micro_batch)]
            if inputs and inputs[-1].is_finite:
                return layer, f"{layer} gave a non-finite output from a finite input"
            why = "was not finite either, but may have been so by design" if inputs else "was not recorded"
            return layer, f"{layer} gave the first non-finite output. Its input {why}"
        case "output_grad":
            return _blame_backward(first, now)
    # An optimizer's gradients are read in model order, and backward runs the other way.
    layer = [x.layer for x in takewhile(lambda x: x.source == "grad", now[at:]) if not x.is_finite][-1]
    return layer, f"the gradient of {layer} was non-finite, although no activation or its gradient had been"


def _blame_backward(first: Seen, now: list[Seen]) -> tuple[str, str]:
    """The gradient went bad between the last module that got a finite one and the first that did not."""
    at = now.index(first)
    layers = {x.layer for x in now if x.source == "output_grad"}
    same_pass = takewhile(lambda x: x.source == "output_grad", reversed(now[:at]))
    last = next((x.layer for x in same_pass if not any(other.startswith(f"{x.layer}.") for other in layers)), None)
    if last is None:
        return first.layer, f"the loss gave {first.layer} a non-finite gradient, although the forward pass was finite"
    own = [x for x in now[at:] if x.source == "grad" and x.layer.rpartition(".")[0] == last]
    # A module that got finite gradients for its own weights is unlikely to have spoiled that of its input.
    is_cleared = bool(own) and all(x.is_finite for x in own)
    finding = f"the gradient was finite at the output of {last}, and non-finite by that of {first.layer}"
    return first.layer if is_cleared else last, finding
