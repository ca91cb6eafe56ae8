"""Skipping an optimizer's step, so that neither the weights nor its state move."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitorkit import compat
from monitorkit.devices import move
from monitorkit.errors import MonitorError
from monitorkit.patching import patched, patched_step
from monitorkit.rules.backups import weights_of

# The names under which sharpness-aware optimizers offer the two halves of their step.
_HALVES = (("first_step", "second_step"), ("ascent_step", "descent_step"))
# Whether an unknown optimizer evaluates twice shows in its first step. Up to this size, that step is backed up in case.
_MOST_BYTES_IN_CASE = 256 << 20


class _Skipped(Exception):
    """Leaves `optimizer.step` from within the closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Gate:
    """A wrapper of `optimizer.step` that asks for a verdict whenever the gradients are final.

    A fused optimizer gets a verdict that is on the device as the overflow flag that it already obeys. Any other step
    is left before it updates anything. Either way this happens after a GradScaler has looked at the gradients, so its
    scale moves as ever. An optimizer that moves the weights between two evaluations, as SAM does, gets them put back.

    Args:
        wrappers: Objects that stand for the optimizer in the user's code, and have its class's methods.
        may_skip: Without it, the gate only tells of the steps by asking.
        on_skip: Is told of each step that was left, and whether the weights are as they were before it.
        on_end: Is told when a step is over, and whether it returned or raised.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        wrappers: Sequence[object],
        may_skip: bool,
        verdict: Callable[[], Tensor | bool],
        on_skip: Callable[[bool], None],
        on_end: Callable[[bool], None],
    ) -> None:
        self._optimizer = optimizer
        self._verdict = verdict
        self._on_skip = on_skip
        self._on_end = on_end
        self._may_skip = may_skip
        self._patches = ExitStack()
        self._is_inside = self._is_dropped = False
        self._evaluations = 0
        self._backup: list[Tensor] | None = None
        self._evaluates_twice = False
        self._is_known = getattr(type(optimizer), "step", self).__module__.startswith("torch.")
        self._patches.enter_context(patched_step(optimizer, self._gated_step(optimizer.step)))
        if compat.takes_step_hooks(optimizer):
            self._patches.enter_context(optimizer.register_step_pre_hook(self._before_any_step))
            self._patches.enter_context(optimizer.register_step_post_hook(self._after_any_step))
        for first, second in (names for names in _HALVES if hasattr(optimizer, names[0])):
            self._evaluates_twice = True
            for holder in (optimizer, *wrappers):
                for name in (first, second):
                    half = self._gated_half(getattr(holder, name), is_first=name == first)
                    self._patches.enter_context(patched(holder, name, half))

    def _gated_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def gated(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return step(*args, **kwargs)
            scaler_flag = vars(optimizer).get("found_inf")
            self._begin()
            self._is_inside, has_returned = True, False
            try:
                if wrapped := _with_closure_through(self._decide, args, kwargs):
                    args, kwargs = wrapped
                else:
                    self._decide(None)
                loss = step(*args, **kwargs)
                self._is_known = has_returned = True
                return loss
            except _Skipped as skipped:
                self._undo()
                has_returned = True
                return skipped.loss
            finally:
                self._is_inside, self._backup = False, None
                if scaler_flag is None:  # the scaler removes its own
                    vars(optimizer).pop("found_inf", None)
                self._end(has_returned)

        return gated

    def _gated_half(self, half: Callable[..., Any], is_first: bool) -> Callable[..., Any]:
        def gated(*args: Any, **kwargs: Any) -> Any:
            if self._is_inside:
                return half(*args, **kwargs)
            if is_first:
                self._begin()
            self._is_inside, result = True, None
            try:
                if not self._is_dropped:
                    self._decide(None)
                    result = half(*args, **kwargs)
            except _Skipped:
                self._undo()
            finally:
                self._is_inside, self._backup = False, self._backup if is_first else None
            if self._is_dropped:
                self._optimizer.zero_grad()  # which callers leave to these methods
            if not is_first:
                self._end(True)
            return result

        return gated

    @torch.compiler.disable
    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A `step` that was bound or entered before the gate came goes round it. With no gradients, it does nothing."""
        if self._is_inside:
            return None
        if not (wrapped := _with_closure_through(self._drop_if_bad, args[1:], kwargs)):
            return self._drop_if_bad(None)
        if self._may_skip and not self._is_known:
            raise MonitorError("A guard cannot skip this step with a closure unless it is `optimizer.step(...)`.")
        return (optimizer, *wrapped[0]), wrapped[1]

    def _drop_if_bad(self, loss: Any) -> Any:
        if self._verdict():
            self._optimizer.zero_grad(set_to_none=True)
            self._on_skip(True)
        return loss

    @torch.compiler.disable
    def _after_any_step(self, *_: object) -> None:
        if not self._is_inside:
            self._end(True)

    @torch.compiler.disable
    def _end(self, has_returned: bool) -> None:
        self._on_end(has_returned)

    @torch.compiler.disable
    def _begin(self) -> None:
        self._evaluations, self._is_dropped = 0, False
        if self._may_skip and (self._evaluates_twice or not self._is_known):
            weights = weights_of(self._optimizer)
            if self._evaluates_twice or sum(tensor.nbytes for tensor in weights) <= _MOST_BYTES_IN_CASE:
                self._backup = [tensor.clone() for tensor in weights]

    @torch.compiler.disable
    def _decide(self, loss: Any) -> Any:
        self._evaluations += 1
        self._evaluates_twice |= self._evaluations > 1
        skip = self._verdict()
        if isinstance(skip, Tensor) and not self._evaluates_twice and self._obeys_flag():
            flag = move(skip.float(), self._optimizer.param_groups[0]["params"][0].device)
            attributes = vars(self._optimizer)
            attributes["found_inf"] = (
                flag.maximum(attributes["found_inf"].clamp(max=1)) if "found_inf" in attributes else flag
            )
        elif skip:
            raise _Skipped(loss)
        return loss

    @torch.compiler.disable
    def _undo(self) -> None:
        self._is_dropped = True
        weights, backup = weights_of(self._optimizer), self._backup or []
        can_restore = len(backup) == len(weights)
        if self._evaluates_twice and can_restore:
            compat.foreach("copy_", weights, backup)
        self._on_skip(can_restore or self._evaluations == 1)

    def _obeys_flag(self) -> bool:
        """A fused step creates missing state even when it is skipped, and fused SGD leaves that uninitialised."""
        optimizer = self._optimizer
        if not compat.takes_found_inf(optimizer):
            return False
        is_sgd = isinstance(optimizer, torch.optim.SGD)
        stateful = (group for group in optimizer.param_groups if not is_sgd or group["momentum"])
        return all(optimizer.state.get(p) or p.grad is None for group in stateful for p in group["params"])

    def remove(self) -> None:
        self._verdict, self._may_skip = lambda: False, False  # in case something has wrapped the gate, which then stays
        self._patches.close()


def _with_closure_through(
    check: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A step's arguments, with a closure whose loss goes through `check`. `None` if they have no closure."""
    closure: Any = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return None

    def checked(*args: Any, **kwargs: Any) -> Any:
        return check(closure(*args, **kwargs))

    return ((checked, *args[1:]), kwargs) if args else (args, kwargs | {"closure": checked})
