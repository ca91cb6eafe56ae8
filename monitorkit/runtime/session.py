"""One call of `fit`, `validate`, `test` or `predict`: its set-up, the compiling of its plan, and its end."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich.text import Text

from monitorkit.config.spec import Config
from monitorkit.errors import Fault
from monitorkit.hooks import Hook, hook_name
from monitorkit.messages import Messages, log
from monitorkit.plan import describe
from monitorkit.plan.compile import compile_plan
from monitorkit.plan.layers import Inventory
from monitorkit.plan.survey import checked_plan
from monitorkit.runtime.clock import Clock
from monitorkit.runtime.delivery import Delivery
from monitorkit.runtime.engine import Engine
from monitorkit.runtime.launch import Launch
from monitorkit.sinks.console import ConsoleLog, show

# Layers may still be added, wrapped or sharded after these, so they run on a plan of their own.
_EARLY = ("setup", "on_load_checkpoint")
_BATCH_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches")


class Session:
    def __init__(self, config: Config, trainer: Trainer, module: LightningModule, launch: Launch) -> None:
        self._config = config
        self._trainer = trainer
        self._module = module
        self._messages = Messages(config.options.on_error)
        self._clock = Clock(trainer)
        self._delivery = Delivery(trainer, launch, self._messages)
        launch.channels.main_stage = self._clock.main_stage
        self._engine: Engine | None = None
        self._first_hook = "on_fit_start" if self._clock.fitting else hook_name(self._clock.main_stage, "start")
        self._console = ConsoleLog(trainer.global_rank)
        self._console.install()
        self._closed = False
        self._limits = {name: getattr(trainer, name) for name in _BATCH_LIMITS} if config.options.dry_run else {}
        for name in self._limits:
            setattr(trainer, name, 0)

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
                self._engine.on(hook, args)
            elif hook.name in _EARLY:
                self._run_early(hook)
        finally:
            if hook.name in ("teardown", "on_exception"):
                self.close()

    def _new_engine(self) -> Engine:
        return Engine(self._trainer, self._clock, self._delivery, self._messages)

    def _start(self) -> None:
        engine = self._engine = self._new_engine()
        stages = ("train", "validate") if self._clock.fitting else (self._clock.main_stage,)
        plan, outlooks = checked_plan(self._config, self._module, engine.readers, stages)
        if self._config.options.dry_run:
            if self._trainer.is_global_zero:
                show(Text(describe.full(plan, outlooks)))
            return
        log.info("%s", describe.brief(plan, outlooks))
        for note in plan.notes:
            self._messages.once(note)
        self._delivery.open(self._config.monitors)
        engine.load(plan)

    def _run_early(self, hook: Hook) -> None:
        specs = [spec for spec in self._config.monitors if hook.name in spec.hook]
        if specs and not self._config.faults and not self._config.options.dry_run:
            engine = self._new_engine()
            faults: list[Fault] = []
            engine.load(compile_plan(specs, Inventory(self._module), 0, faults))
            engine.on(hook, ())
            engine.close()
            for fault in faults:
                self._messages.once(f"At {hook.name} the model may not be built yet: {fault}")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._console.remove()
            for name, limit in self._limits.items():
                setattr(self._trainer, name, limit)
            if self._engine is not None:
                self._engine.close()
