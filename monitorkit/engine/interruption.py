"""What the engine does when an exception ends the run."""

from contextlib import suppress

from monitorkit.devices import plain_math
from monitorkit.engine import checkpoint
from monitorkit.engine.engine import Engine
from monitorkit.engine.pipeline import Receiver
from monitorkit.hooks import HOOKS, Hook


def interrupt(engine: Engine, receiver: Receiver, error: BaseException) -> None:
    """Reports the open periods as far as they got, and leaves them open for a checkpoint that may follow."""
    with suppress(Exception):
        engine.end_turn()
    engine.flush()
    monitors = engine.table.monitors
    with plain_math(engine.sources.loop.device):
        states = checkpoint.save([x for x in monitors if x.is_open and not x.job.exchanged], {})
        for hook in HOOKS.values():
            if hook.in_training_batch:
                with suppress(Exception):  # the device itself may be what failed
                    _keep_what_was_seen(engine, receiver, hook)
        receiver.note_interruption()
        engine.on(HOOKS["on_exception"], (error,))
        checkpoint.load(monitors, states, engine.sources.topology.rank)


def _keep_what_was_seen(engine: Engine, receiver: Receiver, hook: Hook) -> None:
    """Of the unfinished step, for the monitors that go `to: ring`. Its gradients are partial, and are left out."""
    due = engine.due(hook)
    kept = {x.job.own_read: x for x in due if x.is_kept_raw and not x.job.spec.source_info.is_weight_gradient}
    if not kept:
        return
    for reducer in engine.programs.get(tuple(monitor.job for monitor in due)).reducers:
        if any(read in kept for read in reducer.reads):
            for read, pending in reducer.read(hook.name).items():
                if read in kept:
                    receiver.keep(kept[read].job, pending, kept[read].tick(engine.clock).step)
