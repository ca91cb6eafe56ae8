"""One run of a loop, such as a `fit`: its set-up, the compiling of its plan, its saved state and its end."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.text import Text

from monitorkit.config.spec import Config, MonitorSpec
from monitorkit.distributed.planning import distribute
from monitorkit.engine.clock import Clock
from monitorkit.engine.delivery import Delivery
from monitorkit.engine.engine import Engine
from monitorkit.engine.plan_text import describe_plan, headline
from monitorkit.engine.preflight import checked_plan
from monitorkit.errors import Fault
from monitorkit.formats import CHECKPOINT_VERSION
from monitorkit.hooks import HOOKS, Hook, hook_name
from monitorkit.loop import Loop
from monitorkit.messages import Messages, log
from monitorkit.plan.compile import compile_plan
from monitorkit.plan.job import Plan
from monitorkit.plan.layers import Inventory
from monitorkit.report.assessment import summary
from monitorkit.report.findings import assess
from monitorkit.sinks.base import Sink
from monitorkit.sinks.console import ConsoleLog, ConsoleTables, show
from monitorkit.sinks.record import RecordSink
from monitorkit.sinks.tensors import ChannelStore, TensorFiles
from monitorkit.sinks.wandb import WandbSink
from monitorkit.sources.base import Sources

# Layers may still be added, wrapped or sharded after these, so they run on a plan of their own.
_EARLY = ("setup", "on_load_checkpoint")


class Launch:
    """A fit and the evaluations that follow it, with one folder for all that they write."""

    def __init__(self, folder: Path, specs: Sequence[MonitorSpec]) -> None:
        self.folder = folder
        self.record = RecordSink(folder, specs)
        self.channels = ChannelStore()


class Session:
    """What an adapter drives: it calls `on` at each hook of its loop, from `setup` to `teardown`.

    Args:
        sinks: The loop's own, such as its loggers.

    Attributes:
        resumed: The state to go on from. Loops load it at different times, so it waits for training to start.
        cleanup: Runs when the session ends.
    """

    def __init__(self, config: Config, loop: Loop, launch: Launch, sinks: Sequence[Sink]) -> None:
        self._config = config
        self._loop = loop
        self._launch = launch
        self._messages = Messages(config.options.on_error)
        self._clock = Clock(loop)
        self._engine: Engine | None = None
        self._first_hook = "on_fit_start" if self._clock.is_fitting else hook_name(loop.stage, "start")
        self._optimizers: list[object] = []
        self.is_closed = False
        self.resumed: dict[str, Any] | None = None
        launch.channels.main_stage = loop.stage
        for sink in sinks:
            if isinstance(sink, WandbSink):
                launch.record.note_wandb_keys(sink.prefix, sink.axis)

        self.cleanup = ExitStack()
        console = ConsoleLog(loop.rank, launch.folder)
        console.install()
        self.cleanup.callback(console.remove)
        self._delivery = Delivery(config, loop, [*self._own_sinks(), *sinks], launch.folder, self._messages)
        self.cleanup.callback(self._delivery.close)
        self._engine_cleanup = self.cleanup.enter_context(ExitStack())

    def _own_sinks(self) -> list[Sink]:
        specs, launch = self._config.monitors, self._launch
        has_tensors = any(spec.kind != "numbers" for spec in specs)
        sinks: list[Sink] = [launch.channels] if has_tensors else []
        if self._loop.rank == 0:
            sinks += [launch.record, *self._config.options.sinks]
            sinks += [TensorFiles(launch.folder)] if has_tensors else []
            sinks += [ConsoleTables()] if any("table" in spec.to for spec in specs) else []
        return sinks

    def on(self, hook: Hook, args: Sequence[Any]) -> None:
        name = hook.name
        if self.is_closed and name != "on_save_checkpoint":
            return
        self._clock.advance(hook)
        try:
            # A dry run of an evaluation skips the loop, and with it the first hook.
            if self._engine is None and name in (self._first_hook, "teardown"):
                self._start()
            if self._engine is not None:
                if name == "on_train_start":
                    self._take_over(self._engine)
                    self._check_schedules()
                elif name == "on_fit_end" and self.resumed is not None:  # the run had finished already
                    self._clock.stand_at(self.resumed["step"])
                    self._take_over(self._engine)
                elif name == "on_train_batch_start" and self._optimizers != self._optimizers_now():
                    self._replan()
                self._engine.on(hook, args)
            elif name in _EARLY:
                self._run_early(hook)
        finally:
            if self._clock.is_fitting and self._engine is not None and name in ("on_fit_end", "on_exception"):
                self._conclude("finished" if name == "on_fit_end" else "interrupted")
            if name in ("teardown", "on_exception"):
                self.close()

    def _conclude(self, state: str) -> None:
        """Reads the findings back from the record, so that they are the ones that every other reader gets."""
        if self._loop.rank != 0 or self._config.options.dry_run or not self._config.monitors:
            return
        self._delivery.tell("note_end", state)
        try:
            with warnings.catch_warnings(record=True):  # of a missing earlier launch, which `load` will repeat
                assessment = assess(self._launch.folder)
        except (OSError, ValueError):
            return  # the record's own failure has been reported
        if assessment.findings or assessment.checked or assessment.unchecked:
            log.info("%s", summary(assessment))
        self._delivery.tell("conclude", assessment)

    def _optimizers_now(self) -> list[object]:
        """The optimizers and the sizes of their groups: cheap enough to compare at every batch."""
        return [(opt, [len(group["params"]) for group in opt.param_groups]) for opt in self._loop.optimizers()]

    def _start(self, is_strict: bool = True) -> None:
        self._optimizers = self._optimizers_now()
        sources = Sources(self._loop, self._loop.optimizers())
        self._engine_cleanup.push(sources.cleanup)
        stages = ("train", "validate") if self._clock.is_fitting else (self._loop.stage,)
        plan, outlooks = checked_plan(self._config, sources, stages, is_strict)
        if self._config.options.dry_run:
            if self._loop.rank == 0:
                show(Text(describe_plan(plan, outlooks)))
            plan = Plan()
        else:
            log.info("%s", headline(plan, outlooks))
            for note in plan.notes:
                self._messages.once(note)
            for remark in plan.remarks:
                self._messages.once(remark, level=logging.INFO)
            if is_strict:
                self._delivery.tell("open", self._config.monitors)
        self._engine = Engine(plan, sources, self._clock, self._delivery, self._messages)

    def _replan(self) -> None:
        """Fine-tuning may replace the optimizers or hand them new layers. What still applies is carried over."""
        assert self._engine is not None
        carried = self._engine.state_dict(with_all_ranks=True, is_stored=False)
        self._engine_cleanup.close()
        self._start(is_strict=False)
        self._engine.load_state_dict(carried)

    def _take_over(self, engine: Engine) -> None:
        resumed, self.resumed = self.resumed, None
        if resumed is None:
            if self._clock.train_step:  # from a checkpoint that has no state of ours
                engine.load_state_dict({"epoch": None, "skipped_steps": 0, "tracks": {}})
            return
        engine.load_state_dict(resumed)
        self._delivery.last_seen |= resumed["last_seen"]
        if self._loop.rank == 0:
            try:
                self._launch.record.note_resume(Path(resumed["launch"]), resumed["step"])
            except Exception as error:
                self._messages.failed(self._launch.record.name, error)

    def _check_schedules(self) -> None:
        steps = self._loop.steps_in_run()
        for spec in self._config.monitors:
            is_past = spec.stop is not None and spec.stop <= self._clock.train_step and not spec.from_launch
            if is_past and HOOKS[spec.hook[0]].clock == "step":
                self._messages.once(f"{spec.name} stops at step {spec.stop:,}, which this resumed run is past.")
            if spec.rule is not None and spec.rule.after >= steps:
                self._messages.once(
                    f"{spec.name} is armed after step {spec.rule.after:,}, but this run has only {steps:,.0f}: "
                    f"it cannot fire unless you lower {spec.path('when.after')}."
                )

    def _run_early(self, hook: Hook) -> None:
        specs = [spec for spec in self._config.monitors if hook.name in spec.hook]
        if not specs or self._config.faults or self._config.options.dry_run:
            return
        faults: list[Fault] = []
        inventory, sources = Inventory(self._loop.model), Sources(self._loop)
        sources.topology.adopt(inventory)  # some strategies load a checkpoint into a sharded model
        plan = Plan([job for job in compile_plan(specs, inventory, 0, faults).jobs if job.hook is hook])
        distribute(plan, sources.topology, faults)
        with sources.cleanup:
            Engine(plan, sources, self._clock, self._delivery, self._messages).on(hook, ())
        for note in plan.notes:
            self._messages.once(note)
        for fault in faults:
            self._messages.once(f"At {hook.name} the model may not be built yet: {fault}")

    def state_dict(self, with_all_ranks: bool = False) -> dict[str, Any]:
        if self._engine is None or self.resumed is not None:
            return self.resumed or {}
        return {
            "version": CHECKPOINT_VERSION,
            "launch": str(self._launch.folder),
            **self._engine.state_dict(with_all_ranks and not self._loop.is_interrupted()),
            "last_seen": dict(self._delivery.last_seen),
        }

    def close(self) -> None:
        self.is_closed = True
        self.cleanup.close()
