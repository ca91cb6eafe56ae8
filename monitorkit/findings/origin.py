"""Where an incident began, worked out from one rank's ring."""

import math
from collections.abc import Callable, Collection
from itertools import takewhile

from monitorkit.errors import abridge
from monitorkit.findings.ring import Kind, Origin, Ring, Seen, losses_in, seen_in
from monitorkit.findings.spikes import first_departure
from monitorkit.findings.updates import broken_update, jump_of_the_rate


def find_origin(
    ring: Ring,
    step: int,
    is_finite: bool,
    modules: Collection[str] = (),
    bad_state_of: Callable[[str], list[str]] = lambda parameter: [],
) -> Origin:
    """Finds where a finite spike began, or a value that is not finite.

    Args:
        modules: Those of the model that a verdict has to name if it has not seen them.
        bad_state_of: Gives the entries of the optimizer's state for a parameter that are not finite.
    """
    seen = sorted(seen_in(ring))
    if not seen:
        return Origin("There are no per-layer readings to tell where it began; add the preset flight_recorder.")
    if is_finite:
        origin = first_departure(seen, step)
        return origin if origin.phase == "input" else jump_of_the_rate(ring, origin.step or step) or origin
    suspects = _Step(seen, step, losses_in(ring))
    # Bad weights are an effect if the step before had bad gradients.
    while suspects.has_bad_weights and (earlier := _Step(seen, suspects.step - 1, losses_in(ring))).did_harm:
        suspects = earlier
    if found := suspects.origin(modules):
        if found.phase == "input":
            return found
        in_update = broken_update(ring, seen, found, bad_state_of) if found.phase == "weights" else None
        return jump_of_the_rate(ring, suspects.step) or in_update or found
    calls = [x for x in suspects.now if x.kind in (Kind.INPUT, Kind.OUTPUT, Kind.OUTPUT_GRADIENT)]
    last = f"The last thing seen was {calls[-1].subject}." if calls else "No module had got or given a floating tensor."
    return Origin(f"Nothing recorded in that step had gone non-finite, so the evidence does not tell why. {last}")


class _Step:
    """One step's non-finite tensors, other than the masks and missing values that are there by design.

    Attributes:
        broken: Those with a NaN or +inf or, where it cannot be a mask, a -inf.
        masks: Those with a -inf that they have not had before. It takes a consequence to convict one.
    """

    def __init__(self, seen: list[Seen], step: int, losses: dict[int, float]) -> None:
        self.step, self.loss = step, losses.get(step, 0.0)
        self.now = [x for x in seen if x.step == step]
        outcomes = [(at, math.isfinite(loss)) for at, loss in losses.items()]
        outcomes += [(x.step, x.is_finite) for x in seen if x.kind is Kind.GRADIENT]
        harmless = {at for at, _ in outcomes} - {at for at, is_finite in outcomes if not is_finite}
        past = [x for x in seen if x.step < step and x.phase != "backward"]
        has_gaps = {x.place for x in past if x.is_broken and x.is_forward and x.step in harmless}
        masked = {x.place for x in past if x.has_minus_inf and (x.is_forward or x.step in harmless)}
        unmasked = {x.place for x in past} - masked
        self.broken = []
        self.masks = []
        for x in (x for x in self.now if not x.is_finite and x.place not in has_gaps):
            if x.is_broken or not (x.is_forward or x.place in masked):
                self.broken.append(x)
            elif x.place in unmasked:
                self.masks.append(x)

    @property
    def has_bad_weights(self) -> bool:
        return any(x.kind is Kind.WEIGHT for x in self.broken)

    @property
    def did_harm(self) -> bool:
        gradients = [x for x in self.now if x.kind is Kind.GRADIENT]
        return self.has_bad_weights or (any(not x.is_finite for x in gradients) if gradients else bool(self.broken))

    def origin(self, modules: Collection[str]) -> Origin | None:
        is_loss_bad = not math.isfinite(self.loss)
        forward = [x for x in self.broken if is_loss_bad and x.phase == "forward"]
        contained = list(takewhile(self._is_contained, forward))
        first = self._first_cause([x for x in self.broken if x not in contained])
        if is_loss_bad and (first is None or first.phase == "backward"):
            origin = self._blame_loss(first, contained, modules)
        elif first is not None:
            origin = Origin.at(first, self.now, *self._blame(first))
        else:
            return None
        if first not in self.masks and (masks := [x for x in self.masks if not first or x < first]):
            origin.text += f" Before that, {masks[0].subject} had a -inf for the first time, which may be a mask."
        if origin.phase == "forward" and any(x.kind is Kind.BATCH and x.is_broken for x in self.now):
            origin.text += " The batch had non-finite values too, but nothing shows that they did harm."
        gradients = [x for x in self.now if x.kind is Kind.GRADIENT]
        if is_loss_bad and gradients and all(x.is_finite for x in gradients):
            origin.text += " The gradients stayed finite, so it did not reach the weights."
        return origin

    def _first_cause(self, broken: list[Seen]) -> Seen | None:
        first = next((x for x in broken if x.kind is not Kind.BATCH), None)
        inputs = self._inputs_of(first) if first and first.kind is Kind.OUTPUT else []
        if first and (first.kind is Kind.WEIGHT or (inputs and all(x.is_finite for x in inputs))):
            return first
        if broken and broken[0].kind is Kind.BATCH:
            return broken[0]
        if mask := next((x for x in inputs if x in self.masks), None):
            return self._start_of_mask(mask)
        forward = [x for x in self.now if x.is_forward]
        if math.isinf(self.loss) and not (first and first.is_forward) and forward and forward[-1] in self.masks:
            return self._start_of_mask(forward[-1])
        return first

    def _start_of_mask(self, mask: Seen) -> Seen:
        """The first -inf since the last finite output."""
        earlier = reversed(self.now[: self.now.index(mask) + 1])
        chain = takewhile(lambda x: not (x.kind is Kind.OUTPUT and x.is_finite), earlier)
        return [x for x in chain if x in self.masks][-1]

    def _inputs_of(self, output: Seen) -> list[Seen]:
        before = self.now[: self.now.index(output)]
        inputs = [
            x for x in before if (x.kind, x.layer, x.micro_batch) == (Kind.INPUT, output.layer, output.micro_batch)
        ]
        return inputs[-inputs[-1].slot - 1 :] if inputs else []

    def _is_contained(self, suspect: Seen) -> bool:
        """Whether a module that it lies within, or is the input of, gave only finite outputs afterwards."""
        outputs: dict[str, bool] = {}
        for x in self.now[self.now.index(suspect) + 1 :]:
            encloses = suspect.layer.startswith(f"{x.layer}.") or (
                suspect.kind is Kind.INPUT and x.layer == suspect.layer
            )
            if x.kind is Kind.OUTPUT and x.micro_batch == suspect.micro_batch and encloses:
                outputs[x.layer] = outputs.get(x.layer, True) and x.is_finite
        return any(outputs.values())

    def _blame_loss(self, first: Seen | None, contained: list[Seen], modules: Collection[str]) -> Origin:
        recorded = {x.layer for x in self.now if x.kind is Kind.OUTPUT}
        unseen = [name for name in modules if name not in recorded]
        text = f"At step {self.step} the loss went non-finite"
        if contained:
            text += f". So did {contained[0].subject}, but that did not leave its module: look there and at the loss."
        elif unseen or not recorded:
            text += " although no recorded output did, so it began in the loss or in what was not seen"
            text += f": {abridge(unseen, 4)}." if unseen else "."
        else:
            text += " although no module's output did: look at the loss."
        position = [self.step, 1, first.micro_batch if first else 0, 0, math.inf]
        return Origin(text, self.step, None, "forward", position=position)

    def _blame(self, first: Seen) -> tuple[str | None, str]:
        """The layer, and the finding in words."""
        now, layer = self.now, first.layer
        match first.kind:
            case Kind.WEIGHT:
                return layer, f"{layer} was already non-finite, before the forward pass"
            case Kind.BATCH:
                return None, "the batch was already non-finite"
            case Kind.INPUT:
                ancestors = [x.layer for x in now if x.kind is Kind.OUTPUT and layer.startswith(f"{x.layer}.")]
                caller = max(ancestors, key=len, default=_caller_by_name(layer, now))
                return (
                    caller,
                    f"the input of {layer} went non-finite in the code that calls it, outside any recorded module",
                )
            case Kind.OUTPUT:
                inputs = self._inputs_of(first)
                if inputs and all(x.is_finite for x in inputs):
                    return layer, f"{layer} gave a non-finite output from a finite input"
                why = "was not finite either, but may have been so by design" if inputs else "was not recorded"
                return layer, f"{layer} gave the first non-finite output. Its input {why}"
            case Kind.OUTPUT_GRADIENT:
                return self._blame_backward(first)
        # An optimizer's gradients are read in model order, and backward runs the other way.
        gradients = takewhile(lambda x: x.kind is Kind.GRADIENT, now[now.index(first) :])
        layer = [x.layer for x in gradients if not x.is_finite][-1]
        return layer, f"the gradient of {layer} was non-finite, although no activation or its gradient had been"

    def _blame_backward(self, first: Seen) -> tuple[str, str]:
        """The gradient went bad between the last module that got a finite one and the first that did not."""
        now, at = self.now, self.now.index(first)
        layers = {x.layer for x in now if x.kind is Kind.OUTPUT_GRADIENT}
        same_pass = takewhile(lambda x: x.kind is Kind.OUTPUT_GRADIENT, reversed(now[:at]))
        last = next((x.layer for x in same_pass if not any(other.startswith(f"{x.layer}.") for other in layers)), None)
        if last is None:
            return (
                first.layer,
                f"the loss gave {first.layer} a non-finite gradient, although the forward pass was finite",
            )
        own = [x for x in now[at:] if x.kind is Kind.GRADIENT and x.layer.rpartition(".")[0] == last]
        # A module that got finite gradients for its own weights is unlikely to have spoiled that of its input.
        is_cleared = bool(own) and all(x.is_finite for x in own)
        finding = f"the gradient was finite at the output of {last}, and non-finite by that of {first.layer}"
        return first.layer if is_cleared else last, finding


def _caller_by_name(layer: str, now: list[Seen]) -> str:
    """The nearest enclosing module that was called. A container, such as a `ModuleDict`, never is."""
    called = {x.layer for x in now if x.kind is Kind.INPUT and layer.startswith(f"{x.layer}.")}
    return max(called, key=len, default="root")
