"""Deciding a rule. Everything here stays on the device, so no decision waits for it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit.config.rule import RuleSpec
from monitorkit.devices import upload
from monitorkit.stats.history import History
from monitorkit.stats.reading import Reading


class Verdict(NamedTuple):
    """What a rule made of one reading, as scalar tensors.

    Attributes:
        group: The index of the group that crossed furthest, which `value` is of.
        firings: How many there have been.
        level_changed: The readings that fired have become the history.
        exhausted: The run of skips has reached `max_consecutive`.
        spoiled: The batch was bad: its step is skipped, by this rule or by the GradScaler.
        gain: What `clip` multiplies the gradients by.
    """

    fired: Tensor
    group: Tensor
    value: Tensor
    firings: Tensor
    level_changed: Tensor
    exhausted: Tensor
    skip: Tensor
    spoiled: Tensor
    gain: Tensor


class Rule:
    """
    Args:
        history: That of the tested stat, if it has one. The rule decides what enters it.
        kind: The tested stat's history suffix.
        degree: The power with which the tested stat grows when the gradients are scaled.
    """

    def __init__(
        self,
        spec: RuleSpec,
        groups: tuple[str, ...],
        history: History | None,
        kind: str | None,
        degree: int,
        device: torch.device,
    ) -> None:
        self.spec = spec
        self.history = history
        self._kind = kind
        self._degree = degree
        self._tested = upload(spec.tested(groups), device, torch.bool)
        self._streak = torch.zeros(len(groups), dtype=torch.int64, device=device)
        self._count = self._skips_in_a_row = torch.zeros((), dtype=torch.int64, device=device)
        # The finite readings that have fired in a row, which may turn out to be the new level.
        self._held = History(len(groups), history.window, device) if history else None

    def judge(self, reading: Reading, plain: Reading, step: int, overflowed: Tensor | None) -> Verdict:
        """Tests a reading and moves the rule's state on.

        Args:
            overflowed: Whether a GradScaler will skip this step as a matter of routine. The rule then stands still.
        """
        spec = self.spec
        broken = (reading.known & ~reading.value.isfinite()) | (plain.known & ~plain.value.isfinite())
        excess = self._excess(reading).where(~broken, torch.inf)
        offends = (excess > 0) & self._tested & (step >= spec.after)
        counts = torch.ones_like(broken[0]) if overflowed is None else ~overflowed
        crosses = offends & counts
        self._streak = torch.where(counts, (self._streak + 1) * crosses, self._streak)
        firing = crosses & (self._streak >= spec.patience)
        fired = firing.any()
        self._count = self._count + fired

        never = torch.zeros_like(fired)
        skip = fired if "skip_step" in spec.then else (firing & broken).any() if "clip" in spec.then else never
        worst = excess.where(firing, -torch.inf).argmax()[None]
        gain = self._gain(plain, firing & ~broken) if "clip" in spec.then else torch.ones_like(excess[0])
        level_changed = self._remember(plain, crosses, firing & ~broken, counts) if self.history else never
        run = (self._skips_in_a_row + 1) * (skip & ~level_changed)
        self._skips_in_a_row = torch.where(counts, run, self._skips_in_a_row)
        plain_value = plain.value.gather(0, worst)[0]
        return Verdict(
            fired=fired,
            group=worst[0],
            value=reading.value.gather(0, worst)[0].where(plain_value.isfinite(), plain_value),
            firings=self._count,
            level_changed=level_changed,
            exhausted=skip & (self._skips_in_a_row >= spec.max_consecutive),
            skip=skip,
            spoiled=skip | (offends.any() & ~counts),
            gain=gain,
        )

    def _excess(self, reading: Reading) -> Tensor:
        """How far each value lies beyond a threshold; zero or less if it does not."""
        excess = torch.zeros_like(reading.value)
        if self.spec.above is not None:
            excess = reading.value - self.spec.above
        if self.spec.below is not None:
            excess = excess.maximum(self.spec.below - reading.value)
        return excess.where(reading.known, 0.0)

    def _gain(self, plain: Reading, clipped: Tensor) -> Tensor:
        assert self.spec.above is not None
        centre, unit = self.history.baseline(self._kind) if self.history and self._kind else (0.0, 1.0)
        gain = ((centre + self.spec.above * unit) / plain.value) ** (1 / self._degree)
        return gain.where(clipped, 1.0).amin()

    def _remember(self, plain: Reading, crosses: Tensor, outliers: Tensor, counts: Tensor) -> Tensor:
        """Keeps what crossed out of the history, so that one spike cannot hide the next, until it proves to last."""
        assert self.history is not None
        assert self._held is not None
        self.history.push(Reading(plain.value, plain.known & ~crosses & counts))
        self._held.clear(~outliers & counts)
        self._held.push(Reading(plain.value, outliers))
        lasting = self._held.pushed >= self.spec.max_consecutive
        self.history.adopt(self._held, lasting)
        self._held.clear(lasting)
        self._streak = self._streak * ~lasting
        return lasting.any()

    def state(self) -> dict[str, object]:
        held = self._held.state() if self._held else None
        return {"count": self._count, "streak": self._streak, "skips_in_a_row": self._skips_in_a_row, "held": held}

    def restore(self, state: dict[str, Any]) -> None:
        self._count, self._streak, self._skips_in_a_row = state["count"], state["streak"], state["skips_in_a_row"]
        if self._held and state["held"]:
            self._held.restore(state["held"])
