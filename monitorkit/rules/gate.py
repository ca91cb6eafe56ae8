"""Skipping an optimizer's step, so that neither the weights nor its state move."""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import move


class _Skipped(Exception):
    """Leaves `optimizer.step` from within the closure, before it has updated anything."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Gate:
    """A wrapper of `optimizer.step` that asks for a verdict once the gradients are final.

    A fused optimizer gets a verdict that is on the device as the overflow flag that it already obeys. Any other step
    is left before it updates anything. Either way this happens after a GradScaler has looked at the gradients, so its
    scale moves as ever.
    """

    def __init__(self, optimizer: Optimizer, verdict: Callable[[], Tensor | bool], on_skip: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._verdict = verdict
        self._replaced = vars(optimizer).get("step")
        step = optimizer.step

        def gated(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            scaler_flag = vars(optimizer).get("found_inf")
            try:
                if closure is None:
                    self._decide(None)
                    return step(**kwargs)
                return step(closure=lambda: self._decide(closure()), **kwargs)
            except _Skipped as skipped:
                on_skip()
                return skipped.loss
            finally:
                if scaler_flag is None:  # the scaler removes its own
                    vars(optimizer).pop("found_inf", None)

        # A scheduler that is made later wraps `step` in turn, and expects a method with the earlier wrappers' marks.
        vars(gated).update(vars(step))
        vars(gated).pop("__wrapped__", None)
        vars(optimizer)["step"] = self._gated = MethodType(gated, optimizer)

    def _decide(self, loss: Any) -> Any:
        skip = self._verdict()
        if isinstance(skip, Tensor) and self._obeys_flag():
            flag = move(skip.float(), self._optimizer.param_groups[0]["params"][0].device)
            attributes = vars(self._optimizer)
            attributes["found_inf"] = (
                flag.maximum(attributes["found_inf"].clamp(max=1)) if "found_inf" in attributes else flag
            )
        elif skip:
            raise _Skipped(loss)
        return loss

    def _obeys_flag(self) -> bool:
        """A fused step creates missing state even when it is skipped, and fused SGD leaves that uninitialised."""
        optimizer = self._optimizer
        if not compat.takes_found_inf(optimizer):
            return False
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        stateful = (group for group in optimizer.param_groups if not is_sgd or group["momentum"])
        return all(optimizer.state.get(p) or p.grad is None for group in stateful for p in group["params"])

    def remove(self) -> None:
        self._verdict = lambda: False  # in case something has wrapped the gate, which then has to stay
        attributes = vars(self._optimizer)
        if attributes.get("step") is self._gated:
            del attributes["step"]
            if self._replaced is not None:
                attributes["step"] = self._replaced
