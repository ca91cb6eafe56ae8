"""One call of `fit`, `validate`, `test` or `predict`: its set-up, the compiling of its plan, and its end."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich.text import Text

from monitorkit.config.spec import Config
from monitorkit.distributed.planning import distribute
from monitorkit.distributed.topology import Topology
from monitorkit.errors import Fault
from monitorkit.hooks import HOOKS, Hook, hook_name
from monitorkit.messages import Messages, log
from monitorkit.plan import describe
from monitorkit.plan.compile import compile_plan
from monitorkit.plan.job import Plan
from monitorkit.plan.layers import Inventory
from monitorkit.plan.survey import checked_plan
from monitorkit.runtime import state
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.delivery import Delivery
from monitorkit.runtime.engine import Engine
from monitorkit.runtime.launch import Launch
from monitorkit.sinks.console import ConsoleLog, show
from monitorkit.sources.readers import Readers

# Layers may still be added, wrapped or sharded after these, so they run on a plan of their own.
_EARLY = ("setup", "on_load_checkpoint")
_BATCH_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches")


class Session:
    """
    Attributes:
        resumed: The state to go on from. Strategies load it at different times, so it waits for training to start.
    """

    def __init__(self, config: Config, trainer: Trainer, module: LightningModule, launch: Launch) -> None:
        self._config = config
        self._trainer = trainer
        self._module = module
        self._launch = launch
        self._messages = Messages(config.options.on_error)
        self._clock = Clock(trainer)
        self._engine: Engine | None = None
        self._first_hook = "on_fit_start" if self._clock.fitting else hook_name(self._clock.main_stage, "start")
        self.resumed: dict[str, Any] | None = None
        launch.channels.main_stage = self._clock.main_stage

        self._closed = False
        self._cleanup = ExitStack()
        console = ConsoleLog(trainer.global_rank, launch.folder)
        console.install()
        self._cleanup.callback(console.remove)
        self._delivery = Delivery(config, trainer, launch, self._messages)
        self._cleanup.callback(self._delivery.close)
        self._engine_cleanup = self._cleanup.enter_context(ExitStack())
        self._setup: list[object] = []
        for limit in _BATCH_LIMITS if config.options.dry_run else ():
            self._cleanup.callback(setattr, trainer, limit, getattr(trainer, limit))
            setattr(trainer, limit, 0)

    def on(self, hook: Hook, args: Sequence[Any]) -> None:
        if self._closed and hook.name != "on_save_checkpoint":
            return
        if hook.stage == "validate" and self._trainer.sanity_checking:
            return
        self._clock.advance(hook)
        try:
            # A dry run of an evaluation skips the loop, and with it the first hook.
            if self._engine is None and hook.name in (self._first_hook, "teardown"):
                self._start()
            if self._engine is not None:
                if hook.name == "on_train_start":
                    self._start_training(self._engine)
                elif hook.name == "on_train_batch_start" and self._setup != _setup_of(self._trainer):
                    self._replan()
                self._engine.on(hook, args)
            elif hook.name in _EARLY:
                self._run_early(hook)
        finally:
            if hook.name in ("teardown", "on_exception"):
                self.close()

    def _new_engine(self, plan: Plan, readers: Readers) -> Engine:
        return Engine(plan, readers, self._trainer, self._clock, self._delivery, self._messages)

    def _start(self, is_strict: bool = True) -> None:
        self._setup = _setup_of(self._trainer)
        readers = Readers(self._trainer)
        self._engine_cleanup.callback(readers.close)
        stages = ("train", "validate") if self._clock.fitting else (self._clock.main_stage,)
        plan, outlooks = checked_plan(self._config, self._module, readers, stages, is_strict)
        if self._config.options.dry_run:
            if self._trainer.is_global_zero:
                show(Text(describe.full(plan, outlooks)))
            plan = Plan()
        else:
            log.info("%s", describe.brief(plan, outlooks))
            for note in plan.notes:
                self._messages.once(note)
            self._delivery.open(self._config.monitors)
        self._engine = self._new_engine(plan, readers)
        self._engine_cleanup.callback(self._engine.close)

    def _replan(self) -> None:
        """Fine-tuning may replace the optimizers or hand them new layers. What still applies is carried over."""
        assert self._engine is not None
        carried = self._engine.state(with_all_ranks=True)
        self._engine_cleanup.close()
        self._start(is_strict=False)
        self._engine.restore(carried)

    def _start_training(self, engine: Engine) -> None:
        if self.resumed is not None:
            engine.restore(self.resumed)
            self._delivery.last_seen |= self.resumed["last_seen"]
            self._delivery.note_resume(Path(self.resumed["launch"]), self.resumed["step"])
        self.resumed = None
        steps = _steps_in_run(self._trainer)
        for spec in self._config.monitors:
            if spec.stop is not None and spec.stop <= self._clock.train_step and HOOKS[spec.hook[0]].clock == "step":
                self._messages.once(f"{spec.name} stops at step {spec.stop:,}, which this resumed run is past.")
            if spec.rule is not None and spec.rule.after >= steps:
                self._messages.once(
                    f"{spec.name} is armed after step {spec.rule.after:,}, but this run has only {steps:,.0f}: "
                    f"it cannot fire unless you lower {spec.path('when.after')}."
                )

    def _run_early(self, hook: Hook) -> None:
        specs = [spec for spec in self._config.monitors if hook.name in spec.hook]
        if specs and not self._config.faults and not self._config.options.dry_run:
            faults: list[Fault] = []
            inventory, readers = Inventory(self._module), Readers()
            readers.topology = Topology(self._trainer)  # some strategies load a checkpoint into a sharded model
            readers.topology.adopt(inventory)
            plan = Plan([job for job in compile_plan(specs, inventory, 0, faults).jobs if job.hook is hook])
            distribute(plan, readers.topology, faults)
            self._new_engine(plan, readers).on(hook, ())
            for note in plan.notes:
                self._messages.once(note)
            for fault in faults:
                self._messages.once(f"At {hook.name} the model may not be built yet: {fault}")

    def state(self, with_all_ranks: bool = False) -> dict[str, Any]:
        if self._engine is None or self.resumed is not None:
            return self.resumed or {}
        return {
            "version": state.VERSION,
            "launch": str(self._launch.folder),
            **self._engine.state(with_all_ranks and not self._trainer.interrupted),
            "last_seen": dict(self._delivery.last_seen),
        }

    def close(self) -> None:
        self._closed = True
        self._cleanup.close()


def _setup_of(trainer: Trainer) -> list[object]:
    """The optimizers and the sizes of their groups: cheap enough to compare at every batch."""
    return [(opt, [len(group["params"]) for group in opt.param_groups]) for opt in trainer.optimizers]


def _steps_in_run(trainer: Trainer) -> float:
    """`trainer.estimated_stepping_batches` would do, but it may load the data anew and draw random numbers."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    batches = trainer.num_training_batches
    per_epoch = math.ceil(batches / trainer.accumulate_grad_batches) if math.isfinite(batches) else math.inf
    return min(math.inf if trainer.max_steps == -1 else trainer.max_steps, (epochs or 0) * per_epoch)
