"""Causes that lie in the optimizer's update, and only show in the layers a step later."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from monitorkit.findings.ring import Kind, Origin, Ring, Seen, facts_in
from monitorkit.findings.words import number

# The rate has jumped if it is this many times the largest of so many steps before, which no warm-up is.
_JUMP, _STEPS_BEFORE = 5, 5
# It is blamed for what comes within this many steps.
_REACH = 10
_ABSURD_RATE = 1e3


def jump_of_the_rate(ring: Ring, step: int) -> Origin | None:
    """The first, if there was one shortly before the step at which the trouble showed."""
    rates = facts_in(ring, "lr")
    for at in range(step - _REACH, step):
        before = [rates[earlier] for earlier in range(at - _STEPS_BEFORE, at) if earlier in rates]
        if at in rates and len(before) == _STEPS_BEFORE and 0 < _JUMP * max(before) <= rates[at]:
            text = f"At step {at} the learning rate jumped from {number(before[-1])} to {number(rates[at])}."
            return Origin(f"{text} Check its schedule.", at, phase="update", position=[at, 3])
    return None


def broken_update(
    ring: Ring, seen: Sequence[Seen], weight: Origin, bad_state_of: Callable[[str], list[str]]
) -> Origin | None:
    """For a weight that was not finite when a step began, if it and all gradients were finite in the step before."""
    if weight.step is None or weight.layer is None:
        return None
    step = weight.step - 1
    before = [x for x in seen if x.step == step and x.kind in (Kind.WEIGHT, Kind.GRADIENT)]
    if len({x.kind for x in before if x.layer == weight.layer}) < 2 or not all(x.is_finite for x in before):
        return None
    rate = facts_in(ring, "lr").get(step)
    if entries := bad_state_of(weight.layer):
        cause = f"The optimizer's {' and '.join(entries)} for it is not finite: check the state that it resumed from."
    elif rate is not None and not abs(rate) < _ABSURD_RATE:
        cause = f"The learning rate was {number(rate)}."
    else:
        suspicion = (
            f"It and all gradients were finite in step {step}, so that step's update made it so, or code that ran "
            "after it. Check the optimizer's state and epsilon, and any code that changes the weights."
        )
        return replace(weight, text=f"{weight.text} {suspicion}", suspicion=suspicion)
    text = f"The update of step {step} made {weight.layer} non-finite, from finite weights and gradients. {cause}"
    return Origin(text, step, weight.layer, "update", position=[step, 3])
