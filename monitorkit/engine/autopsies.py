"""When to replay a step: as soon as its firing is known, while the weights are still the ones that it met."""

from collections.abc import Sequence
from dataclasses import replace

from monitorkit.diagnose.autopsy import Autopsy, examine
from monitorkit.diagnose.replay import Replay
from monitorkit.engine.incidents import Incidents, Quota
from monitorkit.engine.monitor import Monitor
from monitorkit.rules.backups import BufferBackup, holds_nan
from monitorkit.sinks.base import Firing
from monitorkit.sources.base import Sources

_STAYED_FINITE = (
    "A replay with the same weights, batch and random state stayed finite. That points to a nondeterministic kernel, "
    "faulty hardware, state in the model's own attributes, or code that changes the gradients after backward."
)
_MOVED_ON = "A replay stayed finite, but the weights had been updated since."


class Autopsies:
    """The action `autopsy`, for all rules that have it.

    Args:
        backup: Holds the buffers as they were when the current window began.
    """

    def __init__(
        self, monitors: Sequence[Monitor], sources: Sources, incidents: Incidents, backup: BufferBackup
    ) -> None:
        self._monitors = monitors
        self._patients = [monitor for monitor in monitors if monitor.wants_autopsy]
        self._sources = sources
        self._incidents = incidents
        self._backup = backup
        self._quota = Quota()
        self._last_step: int | None = None

    def run(self, unstepped: int) -> None:
        """Examines the steps that rules have fired at. `unstepped` is the first whose update is still to come."""
        cases: dict[int, list[tuple[Monitor, Firing | None]]] = {}
        for monitor in self._patients:
            for step, firing in monitor.cases:
                cases.setdefault(step, []).append((monitor, firing))
            monitor.cases.clear()
        for step, case in sorted(cases.items()):
            if step != self._last_step:
                self._attend(step, case, unstepped)

    def _attend(self, step: int, case: list[tuple[Monitor, Firing | None]], unstepped: int) -> None:
        is_spike = all(firing is not None and firing.threshold is not None for _, firing in case)
        in_gradients = any(x.job.spec.source_info.is_gradient and not (y and y.threshold is not None) for x, y in case)
        kind = "spike" if is_spike else "non-finite" if in_gradients else "harmless"
        # What a GradScaler takes for an overflow is replayed without its scale, and is a case only if that fails too.
        is_overflow = not any(firing for _, firing in case)
        if not (self._quota.has_room(kind, step) if is_overflow else self._quota.admit(kind, step)):
            return
        is_skipped = any(monitor.last_skipped == step for monitor in self._monitors)
        autopsy = self._examine(step, is_spike, has_moved=unstepped - step - is_skipped > 0)
        if is_overflow and not (autopsy.is_reproduced and self._quota.admit(kind, step)):
            return
        if autopsy.is_located and not is_spike:
            where = "" if autopsy.batch_idx is None else f" (epoch {autopsy.epoch}, batch {autopsy.batch_idx})"
            fate = "was skipped" if is_skipped else "was not finite"
            autopsy.text = f"Step {step}{where} {fate}. {autopsy.text}"
        self._last_step = step
        self._incidents.note_autopsy(step, autopsy, is_overflow)
        if self._incidents.saves_weights and (replays := self._replays(step)):
            self._incidents.save_weights(step, replays[0])

    def _replays(self, step: int) -> list[Replay]:
        return [replace(replay, prepare=self._backup.put_back) for replay in self._incidents.replays_of(step)]

    def _examine(self, step: int, is_spike: bool, has_moved: bool) -> Autopsy:
        if not (replays := self._replays(step)):
            return Autopsy("The step was not replayed: its batch was not seen, or could not be kept.")
        if has_moved and holds_nan(self._sources.loop.model.parameters()):
            return Autopsy("The step was not replayed: it had already reached the weights. Add skip_nonfinite.")
        return examine(replays, is_spike, _MOVED_ON if has_moved else _STAYED_FINITE)
