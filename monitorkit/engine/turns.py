"""Reading around the optimizers' steps, in a loop that may run any number of backwards and steps in a batch.

A *turn* is a backward and the optimizers that step on its gradients. Muon beside AdamW is one turn, and a GAN has two.
Each optimizer's parameters are read apart. The monitor of a turn's first optimizer then reports all of the turn's
shares, merged, and only its rule is tested. Guards cannot wait to see who steps, and go by the turn before.
"""

from collections.abc import Callable, Sequence

from monitorkit.engine.clock import Clock
from monitorkit.engine.monitor import Monitor
from monitorkit.engine.pipeline import Pipeline, Receiver
from monitorkit.engine.shares import GradientMark, Share, merged, siblings_of, unless_broken
from monitorkit.hooks import HOOKS, Hook
from monitorkit.optimizers import parameters_of
from monitorkit.plan.job import Job
from monitorkit.rules.guards import Guards
from monitorkit.sources.base import Sources

AFTER_BACKWARD, BEFORE_STEP = HOOKS["on_after_backward"], HOOKS["on_before_optimizer_step"]

Shares = dict[Monitor, Share]


class Turns:
    """The readings at `on_after_backward` and `on_before_optimizer_step`, from their taking until they are final.

    Args:
        due: Gives the monitors that want a reading at a hook, for an optimizer.
    """

    def __init__(
        self,
        monitors: Sequence[Monitor],
        due: Callable[[Hook, int], list[Monitor]],
        sources: Sources,
        pipeline: Pipeline,
        guards: Guards,
        clock: Clock,
        receiver: Receiver,
    ) -> None:
        self._due = due
        self._loop, self._optimizers = sources.loop, sources.optimizers
        self._pipeline = pipeline
        self._guards = guards
        self._clock = clock
        self._receiver = receiver
        self._siblings = siblings_of(monitors, sources.optimizers)
        self._before_clipping = {monitor for monitor in monitors if _is_read_before_clipping(monitor.job, sources)}
        self._early: dict[int, tuple[Shares, GradientMark]] = {}  # by optimizer, of the latest backward
        self._since_backward: GradientMark | None = None
        self._is_in_batch = False
        self._open_turn()

    def _open_turn(self) -> None:
        self._read: list[int] = []  # the optimizers whose shares have been taken
        self._stepped: set[int] = set()
        self._held: Shares = {}
        self._judged: list[tuple[Monitor, list[int]]] = []  # each with the optimizers that it covered
        self._marks: list[GradientMark] = []
        self._forwards = self._loop.forwards

    def start_batch(self) -> None:
        self._is_in_batch = True

    def after_backward(self) -> None:
        """The next step takes what is read here, unless a further backward comes first."""
        self.end_turn()
        loop, told = self._loop, self._loop.about_to_step
        self._early, self._since_backward = {}, GradientMark(loop.model.parameters())
        may_be_clipped = (loop.is_manual or loop.is_told_late) and not told
        for index in told or range(max(len(self._optimizers), 1)):
            early = [x for x in self._due(BEFORE_STEP, index) if may_be_clipped and x in self._before_clipping]
            shares = self._pipeline.read(AFTER_BACKWARD, self._due(AFTER_BACKWARD, index))
            shares |= self._pipeline.read(BEFORE_STEP, early)
            if shares:
                parameters = parameters_of(self._optimizers[index]) if self._optimizers else []
                is_guarded = loop.is_manual and any(monitor.changes_step for monitor in early)
                self._early[index] = shares, GradientMark(parameters, is_thorough=is_guarded)

    def before_step(self, index: int) -> list[int]:
        """Returns the optimizers that the guards have judged just now."""
        if index in self._stepped or self._has_new_gradients(index):
            self.end_turn()
        joining = [] if index in self._read else [index]
        if not self._read and self._is_in_batch:
            joining = list(self._loop.about_to_step or self._optimizers.stepping_with(index))
            self._forwards = self._loop.forwards
            if len(self._optimizers) > 1:
                self._marks = [GradientMark(parameters_of(optimizer)) for optimizer in self._optimizers]
        self._stepped.add(index)
        if joining:
            self._guards.partners = joining
            self._read += joining
            self._take(joining)
        if not self._is_in_batch:  # a callback's own optimizer
            self.end_turn()
        return joining

    def _has_new_gradients(self, index: int) -> bool:
        """Whether a backward that no hook has told of lies between the turn's first step and this one."""
        return bool(self._marks) and (self._loop.forwards != self._forwards or self._marks[index].is_replaced())

    def _take(self, optimizers: list[int]) -> None:
        shares: Shares = {}
        for index in optimizers:
            shares |= self._share_of(index)
        urgent = self._merged({x: share for x, share in shares.items() if x.precedes_step}, optimizers)
        now = {}
        for monitor, share in shares.items():
            if monitor.precedes_step and monitor in urgent and not monitor.is_follower:
                now[monitor] = urgent[monitor]
                self._judged += [(monitor, optimizers)] if monitor in self._siblings else []
            elif monitor.is_kept_raw or monitor.job.spec.source_info.layers != "parameter":
                now[monitor] = share
            else:
                self._held[monitor] = share
        self._submit(now)

    def _share_of(self, index: int) -> Shares:
        shares, mark = self._early.pop(index, ({}, None))
        if mark is None or mark.is_replaced():
            shares = self._pipeline.read(BEFORE_STEP, self._due(AFTER_BACKWARD, index))
        # The module has clipped the gradients, or done something else that a guard must not miss.
        is_changed = self._loop.is_manual and mark is not None and mark.is_changed()
        again = [x for x in shares if is_changed and x.changes_step and x in self._before_clipping]
        rest = [monitor for monitor in self._due(BEFORE_STEP, index) if monitor not in shares]
        for monitor, share in self._pipeline.read(BEFORE_STEP, rest + again).items():
            shares[monitor] = unless_broken(monitor.job, shares[monitor], share) if monitor in again else share
        return shares

    def _merged(self, shares: Shares, optimizers: list[int]) -> Shares:
        """With the whole in place of the first optimizer's share. A whole that lacks a share is left out."""
        readings = {}
        for monitor, share in shares.items():
            siblings = [self._siblings[monitor][index] for index in optimizers] if monitor in self._siblings else []
            monitor.is_follower = monitor in siblings[1:]
            if len(siblings) < 2 or monitor.is_follower:
                readings[monitor] = share
            elif all(sibling in shares for sibling in siblings):
                readings[monitor] = merged(monitor.job, [shares[sibling] for sibling in siblings])
        return readings

    def end_turn(self) -> None:
        if not self._stepped:
            return
        self._optimizers.note_turn(self._stepped)
        members = [index for index in self._optimizers.stepping_with(min(self._stepped)) if index in self._read]
        self._pipeline.withdraw([monitor for monitor, covered in self._judged if covered != members])
        if len(members) < len(self._optimizers) and self._siblings:
            self._receiver.note_caveat(
                "The optimizers take turns, and each is read apart: a key without `.opt<i>` covers only "
                f"{self._optimizers.title(0)} and those that step with it."
            )
        held = {monitor: share for monitor, share in self._held.items() if monitor.job.optimizer in members}
        self._guards.end_turn()
        self._open_turn()
        self._submit(self._merged(held, members))

    def end_batch(self) -> None:
        """A lone optimizer's reading after backward stands even if no step followed, as does any with no optimizer."""
        self.end_turn()
        if len(self._optimizers) < 2 and 0 in self._early:
            shares, _ = self._early[0]
            self._submit({x: shares[x] for x in shares if x.job.hook is AFTER_BACKWARD or not self._optimizers})
        self._early, self._since_backward, self._is_in_batch = {}, None, False

    def abandon(self) -> bool:
        """Drops the turn's readings, which have missed something. Tells whether they can still be taken again."""
        if self._loop.forwards != self._forwards:
            self.end_turn()  # it has missed nothing: the surprise belongs to the next
        self._pipeline.withdraw([monitor for monitor, _ in self._judged])
        self._open_turn()
        is_clipped = self._since_backward is not None and not self.is_after_backward()
        return self._is_in_batch and not (is_clipped or self._guards.passed)

    def is_after_backward(self) -> bool:
        """Whether a backward has been told of, and the gradients are still as it left them."""
        return self._since_backward is not None and not self._since_backward.is_changed()

    def _submit(self, readings: Shares) -> None:
        if readings:
            self._pipeline.submit(readings, [], self._clock.train_step, alone=self._loop.is_interrupted())


def _is_read_before_clipping(job: Job, sources: Sources) -> bool:
    """A rule that clips has to measure the gradients that it will scale."""
    listens = any(sources[read.probe.source].listens for read in job.reads.values())
    is_gradient = job.hook is BEFORE_STEP and job.spec.source_info.is_weight_gradient
    return is_gradient and not listens and "clip" not in job.spec.actions
