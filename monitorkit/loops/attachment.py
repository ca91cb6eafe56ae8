"""The steps of a loop of one's own, told from its model's calls, `observe` and its optimizers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.config.spec import Config
from monitorkit.engine.checkpoint import check_version
from monitorkit.errors import MonitorError
from monitorkit.hooks import HOOKS
from monitorkit.loops import wrappers
from monitorkit.loops.own import OwnLoop
from monitorkit.messages import Messages
from monitorkit.patching import patched
from monitorkit.session.session import Launch, Session
from monitorkit.sinks.base import Sink
from monitorkit.sinks.record import new_launch

_NO_UPDATE = (
    "monitor.observe was not followed by an optimizer's step. Under accumulation, pass last=False but for the last "
    "micro-batch. Where optimizers take turns, pass the one that is about to step. Give attach any scaler."
)

_UNOBSERVED = (
    "The optimizer stepped without monitor.observe(loss), which belongs after backward and before clipping. "
    "The gradients and the loss of such steps are not read."
)


class Attachment:
    """The monitors of one loop. A step lasts from the model's first call until the optimizers have stepped.

    Args:
        root: The folder in which the launch gets its own.
    """

    def __init__(self, config: Config, loop: OwnLoop, sinks: Sequence[Sink], root: Path) -> None:
        self._loop = loop
        self._messages = Messages(config.options.on_error)
        self._scaler = loop.scaler if loop.scaler is not None and loop.scaler.is_enabled() else None
        folders = [new_launch(root.absolute())]
        if loop.world_size > 1:
            dist.broadcast_object_list(folders)
        self._launch = Launch(folders[0], config.monitors)
        self._session = Session(config, loop, self._launch, sinks if loop.rank == 0 else [])
        self._has_started = self._is_in_epoch = self._is_in_step = self._is_closed = False
        self._starts_early = False  # the loop has been seen to go round the model's own call
        self._has_run_forward = False  # with gradients, in this step
        self._losses: list[Tensor] = []
        self._batch: Any = None  # the step's latest, as is its loss
        self._loss: Tensor | None = None
        self._observed: list[Optimizer] = []
        self._stepped: list[Optimizer] = []
        self._stepping: Optimizer | None = None  # the one within whose own step this is
        self._is_in_wrapper = False
        self._until_stepped = ExitStack()
        with self._closing_on_error():
            self._on("setup", "on_fit_start")
            self._listen(self._session.cleanup)
        loop.should_stop = config.options.dry_run

    def _listen(self, cleanup: ExitStack) -> None:
        model = self._loop.given
        hooks = [
            compat.ModuleHook(model, compat.EagerHook(self._before_call), is_pre=True),
            compat.ModuleHook(model, compat.EagerHook(self._after_call), is_pre=False, always_call=True),
        ]
        for hook in hooks:
            hook.attach()
            cleanup.callback(hook.detach)
        for optimizer in self._loop.optimizers():
            cleanup.enter_context(wrappers.step_hooks(optimizer, self._before_own_step, self._after_own_step))

    @property
    def run_dir(self) -> Path:
        return self._launch.folder

    @property
    def should_stop(self) -> bool:
        """Whether a rule with `then: stop` has fired. A loop that goes on all the same gets a `MonitorError`."""
        return self._loop.should_stop

    def step(self, batch: Any) -> Any:
        """Calls the `step` that `attach` was given."""
        if self._loop.compute_loss is None:
            raise TypeError("monitor.step needs attach(..., step=function)")
        self.see(batch)
        return self._loop.compute_loss(batch)

    def see(self, batch: Any) -> None:
        """Notes that a micro-batch is about to be run."""
        if self._stepping in self._observed:
            return
        self._batch = batch
        self._start_step()
        self._loop.tell("batch", batch)
        self._loop.batches_seen += 1

    def observe(self, loss: Tensor | float | None = None, optimizer: Any = None, *, last: bool = True) -> None:
        """Reads the gradients. It comes after a step's last backward, and before unscaling and clipping.

        Args:
            loss: With no loss scale.
            optimizer: The one that is about to step, where several take turns.
            last: False after a micro-batch that more will follow, to have the mean of their losses. Accelerate tells.
        """
        due = self._loop.optimizers() if optimizer is None else [wrappers.inner_optimizer(optimizer)]
        if due[0] not in self._loop.optimizers():
            raise ValueError("observe got an optimizer that attach was not given")
        if self._stepping in self._observed:
            return  # a closure that is evaluated again, as by LBFGS
        self._loop.steps_together = optimizer is None
        self._starts_early |= not self._is_in_step
        if again := [x for x in due if x in self._observed]:
            if not all(x in self._stepped for x in again):
                self._messages.once(_NO_UPDATE)
            self._end_step()
        self._start_step()
        self._losses += [] if loss is None else [torch.as_tensor(loss).detach()]
        if not last or wrappers.is_accumulating(self._loop.given_optimizers[0]):
            return
        losses, self._losses = self._losses, []
        mean = torch.stack(losses).mean() if len(losses) > 1 or any(x.dim() for x in losses) else None
        self._loss = mean if mean is not None else next(iter(losses), None)
        with self._closing_on_error():
            self._session.on(HOOKS["on_before_backward"], (self._loss,))
            self._on("on_after_backward")
            for each in due:
                self._session.on(HOOKS["on_before_optimizer_step"], (each,))
        self._await(due)

    def _await(self, optimizers: Sequence[Optimizer]) -> None:
        """Optimizers' own hooks would miss a step that a guard or a GradScaler leaves out."""
        scaler = self._scaler
        if scaler is not None and not self._observed:
            self._until_stepped.enter_context(patched(scaler, "update", self._then(scaler.update, None)))
        for optimizer in optimizers if scaler is None else ():
            self._until_stepped.enter_context(patched(optimizer, "step", self._then(optimizer.step, optimizer)))
        for given in self._loop.given_optimizers:
            wrappers.look_up_step(given)
        self._observed += optimizers

    def _then(self, method: Callable[..., Any], optimizer: Optimizer | None) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._is_in_wrapper = True
            try:
                result = method(*args, **kwargs)
            except BaseException as error:
                self.close(error)
                raise
            self._is_in_wrapper, self._stepping = False, None
            self._note_stepped([optimizer] if optimizer else self._observed)
            return result

        return call

    @torch.compiler.disable
    def _note_stepped(self, optimizers: Sequence[Optimizer]) -> None:
        self._stepped += optimizers
        if len(set(self._stepped)) == len(self._loop.optimizers()):
            self._end_step()

    def end_epoch(self) -> None:
        """For `over: epoch`, the epoch hooks and the doctor. Without it the run is one epoch."""
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._on("on_train_epoch_end")
            self._loop.epochs_done, self._loop.batches_seen = self._loop.epochs_done + 1, 0

    def state_dict(self) -> dict[str, Any]:
        """To save beside the model's. It holds only plain containers and tensors, and needs no other rank."""
        if self._loop.world_size == 1:
            self._on("on_save_checkpoint")
        return self._session.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first step."""
        if self._has_started:
            raise MonitorError("load_state_dict has to come before the first step.")
        check_version(state)
        self._session.resumed = state or None
        self._loop.steps_done, self._loop.epochs_done = state.get("step", 0), state.get("epoch", 0)

    def channels(self, monitor: str) -> dict[str, dict[str, Tensor]]:
        """A per-channel monitor's latest vectors, as `{layer: {stat: tensor}}`."""
        return self._launch.channels.get(monitor, None)

    def close(self, error: BaseException | None = None) -> None:
        if self._is_closed:
            return
        self._is_closed, self._loop.has_failed = True, error is not None
        self._until_stepped.close()
        try:
            if error is not None:
                self._session.on(HOOKS["on_exception"], (error,))
                return
            if self._observed:
                self._end_step()
            elif self._is_in_step and not self._loop.steps_done:
                self._messages.once("No step was monitored: call monitor.observe(loss) after each step's backward.")
            self.end_epoch()
            self._on(*["on_train_end"] * self._has_started, "on_fit_end", "teardown")
        finally:
            self._session.close()
            for given in self._loop.given_optimizers:
                wrappers.look_up_step(given)

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    @torch.compiler.disable
    def _before_own_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._stepping is optimizer and optimizer in self._observed:  # a guard left its last step half-way
            self._note_stepped([optimizer])
        self._stepping = optimizer

    @torch.compiler.disable
    def _after_own_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping = None
        if optimizer not in self._observed:
            self._messages.once(_UNOBSERVED)
            if self._is_in_step and not self._observed:
                self._end_step()
        elif not self._is_in_wrapper and self._scaler is None:  # it was called before `observe`, or bound before
            self._note_stepped([optimizer])

    def _on(self, *hooks: str) -> None:
        for hook in hooks:
            self._session.on(HOOKS[hook], ())

    def _before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        loop = self._loop
        if module is not loop.given or loop.is_replaying:
            return
        if compat.in_backward():
            loop.is_in_deferred_forward = not self._has_run_forward
            return
        loop.is_in_inference = not torch.is_grad_enabled()
        if not loop.is_in_inference:
            self._has_run_forward = True
            if not loop.reruns_loss:
                self.see(dict(enumerate(args)) | kwargs)

    def _after_call(self, *_: object) -> None:
        self._loop.is_in_inference = self._loop.is_in_deferred_forward = False

    def _start_step(self) -> None:
        if self._is_closed:
            raise MonitorError("These monitors have been closed.")
        if self._is_in_step:
            return
        if self._loop.should_stop:
            raise MonitorError(
                "The monitors have asked the run to stop. Leave the loop once monitor.should_stop is set."
            )
        self._on(*["on_train_start"] * (not self._has_started), *["on_train_epoch_start"] * (not self._is_in_epoch))
        self._has_started = self._is_in_epoch = self._is_in_step = True
        self._loop.listeners.pop("batch", None)
        self._session.on(HOOKS["on_train_batch_start"], (self._batch, self._loop.batches_seen))

    def _end_step(self) -> None:
        self._until_stepped.close()
        self._is_in_step, self._observed, self._stepped = False, [], []
        self._has_run_forward = False
        outputs = None if self._loss is None else {"loss": self._loss}
        batch, self._batch, self._loss = self._batch, None, None
        with self._closing_on_error():
            self._loop.tell("optimization")
            self._session.on(HOOKS["on_train_batch_end"], (outputs, batch, max(self._loop.batches_seen - 1, 0)))
        self._loop.steps_done += 1
        self._loop.tell("fetch")
        if self._starts_early and not (self._is_closed or self._loop.should_stop):
            self._start_step()
