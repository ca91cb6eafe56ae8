"""What a GradScaler has done to the gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import move
from monitorkit.loop import Loop

# No overflow at a scale this small is the scale's doing. Guards stop excusing it, so that endless NaNs end the run.
COLLAPSED = 2.0**-32
_MOST_UNCOUNTED = 4096


class LossScale:
    """A record, kept with no tensor op, of which optimizers' gradients still carry the scale, and of skipped steps."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._optimizers = loop.optimizers
        self._device = loop.device
        # For each optimizer that has stepped since its last backward: the scale and overflow flag of a fused step.
        self._stepped: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        self._stepped_in_batch: set[int] = set()
        self._was_on = False
        self.counts_skips = False
        self.skips_so_far: Tensor | int = 0
        self._uncounted: list[Callable[[], list[Tensor]]] = []
        self._handles: dict[int, tuple[Optimizer, Any]] = {}  # by index

    @property
    def _scaler(self) -> Any:
        scaler = self._loop.scaler
        return scaler if scaler is not None and scaler.is_enabled() else None

    @property
    def is_on(self) -> bool:
        return self._scaler is not None

    def callbacks(self) -> dict[str, Callable[..., None]]:
        """What has to be called in every batch, by hook. The plainest loop with no scaler needs nothing."""
        if self._loop.scaler is None and not self._loop.has_free_steps:
            return {}
        return {
            "on_train_batch_start": self._before_batch,
            "on_after_backward": self._after_backward,
            "on_before_optimizer_step": self.before_step,
        }

    def _before_batch(self, *_: object) -> None:
        self._stepped_in_batch.clear()

    def _after_backward(self) -> None:
        # With several optimizers, a backward after one's step is taken to be for the others.
        keep = self._stepped_in_batch if len(self._optimizers) > 1 else ()
        self._stepped = {index: self._stepped[index] for index in keep}

    def before_step(self, optimizer: Optimizer) -> None:
        index = self._optimizers.index(optimizer)
        self._stepped[index] = (None, None)
        self._stepped_in_batch.add(index)
        if not self.is_on:
            return
        self._was_on = True
        self._hook(index, optimizer)
        if self.counts_skips:
            if len(self._uncounted) >= _MOST_UNCOUNTED:
                self.skipped_steps()
            self._uncounted.append(compat.overflow_flags(self._scaler, optimizer))

    def _hook(self, index: int, optimizer: Optimizer) -> None:
        hooked, handle = self._handles.get(index, (None, None))
        if hooked is not optimizer and compat.calls_step_hooks(optimizer):
            if handle is not None:
                handle.remove()
            self._handles[index] = optimizer, optimizer.register_step_post_hook(partial(self._after_step, index))

    def _after_step(self, index: int, optimizer: Optimizer, *_: object) -> None:
        # The scaler lends these two to a fused optimizer for the length of its step.
        lent = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
        self._stepped[index] = lent

    def note_guard_skip(self, index: int) -> None:
        """The optimizer's step was not entered, so gradients that it would have unscaled still carry the scale."""
        scale = getattr(self._optimizers[index], "grad_scale", None)
        self._stepped[index] = scale, None if scale is None else torch.ones_like(scale)

    def is_stale(self, index: int) -> bool:
        """Whether this optimizer sat the batch out while another one stepped."""
        return bool(self._stepped_in_batch) and index not in self._stepped_in_batch

    def current(self) -> Tensor | None:
        if self._scaler is None:
            return None
        return self._scaler.scale(torch.ones((), device=self._device))

    def skipped_steps(self) -> Tensor | int | None:
        """How many optimizer steps the scaler itself has skipped."""
        if not (self.is_on or self._was_on):
            return None
        uncounted, self._uncounted = self._uncounted, []
        steps = [[move(flag, self._device) for flag in flags()] for flags in uncounted]
        if overflows := [flags[0] if len(flags) == 1 else torch.stack(flags).amax(0) for flags in steps if flags]:
            self.skips_so_far = self.skips_so_far + (torch.stack(overflows) > 0).sum()
        return self.skips_so_far

    def factor(self, index: int | None, hook: str) -> Tensor | None:
        """What to multiply an optimizer's gradients by, or those of no optimizer, to remove the scale."""
        if self._scaler is None:
            return None
        if index is not None and index in self._stepped and hook != "on_before_optimizer_step":
            scale, skipped = self._stepped[index]
            if scale is None or skipped is None:
                return None
            # A fused step unscales the gradients in place, unless it is skipped.
            return torch.where(skipped > 0, 1 / scale, 1.0)
        if index is not None and compat.is_unscaled(self._scaler, self._optimizers[index]):
            return None
        scale = self.current()
        return None if scale is None else 1 / scale

    def close(self) -> None:
        for _, handle in self._handles.values():
            handle.remove()
