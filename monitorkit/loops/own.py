"""A loop that the user writes, as the engine sees it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from monitorkit.devices import CPU
from monitorkit.distributed.topology import TENSOR_PARALLEL, is_dtensor
from monitorkit.loop import Loop, Rerun
from monitorkit.loops import wrappers

Listener = Callable[..., None]


class OwnLoop(Loop):
    """It knows only what its `Attachment` tells it.

    Attributes:
        given: The model as the user calls it, in its wrappers.
        compute_loss: The user's function from a batch to its loss. Without one, a batch is the model's arguments.
        is_in_deferred_forward: The model is being called within backward, and this step has not called it with
            gradients before. Gradient caching does so, to fit a contrastive loss's large batch.
        listeners: What the engine has asked to be told: of each `batch`, `fetch` and `optimization`.
    """

    is_running = is_told_late = True
    has_metrics = False
    hooks = (
        *("setup", "on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"),
        *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end"),
        *("on_train_end", "on_save_checkpoint", "on_exception", "on_fit_end", "teardown"),
    )

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Any], scaler: Any, compute_loss: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(wrappers.inner_model(model))
        self.given, self.given_optimizers, self.compute_loss = model, optimizers, compute_loss
        self.reruns_loss = compute_loss is not None
        self.scaler = scaler or wrappers.scaler_of(optimizers[0])
        self.device = next((parameter.device for parameter in model.parameters()), CPU)
        if dist.is_available() and dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        if any(wrappers.is_a(module, "DeepSpeedEngine") for module in nn.Module.modules(model)):
            self.owns_gradients = "DeepSpeed"
        self._optimizers = list(map(wrappers.inner_optimizer, optimizers))
        self.steps_done = self.epochs_done = self.batches_seen = 0
        self.should_stop = self.has_failed = self.is_in_inference = self.is_replaying = False
        self.is_in_deferred_forward = False
        self.listeners: dict[str, Listener] = {}

    @property
    def is_evaluating(self) -> bool:  # type: ignore[override]
        return self.is_in_inference or not (self.model.training or torch.is_grad_enabled())

    def is_recomputing(self) -> bool:
        return super().is_recomputing() and not self.is_in_deferred_forward

    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    def sharding(self) -> tuple[nn.Module, Any]:
        weights: Iterator[Any] = filter(is_dtensor, self.model.parameters())
        meshes = (weight.device_mesh for weight in weights)
        return self.model, next((mesh for mesh in meshes if TENSOR_PARALLEL in (mesh.mesh_dim_names or ())), None)

    def step(self) -> int:
        return self.steps_done

    def epoch(self) -> int:
        return self.epochs_done

    def is_interrupted(self) -> bool:
        return self.has_failed

    def stop(self) -> None:
        self.should_stop = True

    def rerun(self) -> Rerun:
        device = self.device.type
        precision: Any = nullcontext
        if torch.is_autocast_enabled(device):
            precision = partial(torch.autocast, device, torch.get_autocast_dtype(device))
        return Rerun(partial(self.quietly, self.compute_loss or self._call_model), precision, self.batches_seen)

    def _call_model(self, arguments: dict[int | str, Any]) -> Any:
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        return self.given(*args, **{key: value for key, value in arguments.items() if isinstance(key, str)})

    def quietly(self, forward: Callable[[Any], Any], batch: Any) -> Any:
        self.is_replaying = True
        try:
            with wrappers.unwrapped(self.given):
                return forward(batch)
        finally:
            self.is_replaying = False

    def tell(self, event: str, *args: Any) -> None:
        if listener := self.listeners.get(event):
            listener(*args)

    @contextmanager
    def _listening(self, event: str, listener: Listener) -> Iterator[None]:
        self.listeners[event] = listener
        try:
            yield
        finally:
            del self.listeners[event]

    def watching_fetches(self, listener: Callable[[], None]) -> Any:
        return self._listening("fetch", listener)

    def watching_optimization(self, listener: Callable[[], None]) -> Any:
        return self._listening("optimization", listener)

    def forward_batches(self, stage: str | None, batch: Any, listener: Callable[[Any], None]) -> None:
        self.listeners["batch"] = listener
