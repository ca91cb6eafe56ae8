"""The sources whose tensors pass by during a batch: `input`, `output`, `output_grad` and `batch`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from monitorkit import compat
from monitorkit.catalog import ROLES
from monitorkit.errors import abridge
from monitorkit.messages import log
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer
from monitorkit.sources import timing
from monitorkit.sources.base import Listener, Source, Sources
from monitorkit.sources.picking import parse_path, pick, tensors_in
from monitorkit.sources.taps import Tap

Channel = tuple[str, str | None]  # a source, and its `select`


class Attachable(Protocol):
    def attach(self) -> None: ...

    def detach(self) -> None: ...


class TappedSource(Source):
    """A source that hooks modules. Hooks exist only during due batches, so idle steps and copies never meet them."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._taps: dict[str | None, dict[object, Attachable]] = {}  # by stage
        self._attached: Collection[Attachable] = ()
        self._listeners: dict[Channel, dict[Listener, Tensor | None]] = {}  # each with its mask
        self._heard: dict[Channel, set[Layer]] = {}
        self._is_timed = self._is_training = False
        context.cleanup.callback(self.stop_listening)

    def _taps_of(self, stage: str | None) -> dict[object, Attachable]:
        if not self._taps:
            self.context.cleanup.enter_context(compat.compiler_sees_hooks())
        return self._taps.setdefault(stage, {})

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        probe = listener.probe
        self._listeners.setdefault((probe.source, probe.select), {})[listener] = None
        self._is_training = stage == "train"
        self._is_timed = self._is_training and self.context.stopwatch.is_on
        if not self._attached:
            # All of the stage's taps, due or not: a compiled model then needs two graphs, not one per set of monitors.
            self._attached = self._taps[stage].values()
            for tap in self._attached:
                tap.attach()

    def see_batch(self, batch: Any) -> None:
        for masks in self._listeners.values():
            for listener in [listener for listener in masks if listener.probe.mask]:
                masks[listener] = pick(batch, parse_path(listener.probe.mask))
                if masks[listener] is None:
                    del masks[listener]
                    listener.fail_all(KeyError(f"the batch has no tensor at `mask: {listener.probe.mask}`"))

    def stop_listening(self) -> None:
        for tap in self._attached:
            tap.detach()
        self._attached = ()
        self._listeners.clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        for tap in self._attached:
            tap.detach()
        try:
            yield
        finally:
            for tap in self._attached:
                tap.attach()

    def _is_aside(self) -> bool:
        """Whether the model now runs for something else than the batch."""
        return self.context.loop.is_evaluating or (self._is_training and self.context.loop.is_generating())

    def _silent_layers(self, layers: Sequence[Layer], channels: Sequence[Channel]) -> str:
        heard = set().union(*(self._heard.get(channel, ()) for channel in channels))
        return abridge([layer.name for layer in layers if layer not in heard], 8)


class Activations(TappedSource):
    """What modules get and give, and the gradient of what they give."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._factor: Tensor | None = None
        self._in_loss_backward = False

    def prepare(self, job: Job, probe: Probe, fields: Collection[str], layers: Sequence[Layer]) -> None:
        taps, channel = self._taps_of(job.hook.stage), (probe.source, probe.select)
        heard = self._heard.setdefault(channel, set())
        for layer in layers:
            if (channel, layer) not in taps:
                on_tensor = partial(self._on_tensor, channel, layer, heard)
                taps[channel, layer] = Tap(layer.owner, probe.source, parse_path(probe.select), on_tensor)

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        super().listen(listener, stage, n)
        self._factor, self._in_loss_backward = None, False

    def on_before_backward(self, *_: object) -> None:
        self._in_loss_backward = True

    def on_after_backward(self) -> None:
        self._in_loss_backward = False

    def on_before_optimizer_step(self, *_: object) -> None:
        self._factor = None  # a scaler moves its scale after each step

    def _on_tensor(self, channel: Channel, layer: Layer, heard: set[Layer], tensor: Tensor) -> None:
        is_gradient = channel[0] == "output_grad"
        loop = self.context.loop
        if is_gradient:
            # A gradient penalty or an adversarial attack differentiates something else than the loss.
            is_unannounced = (loop.is_manual or loop.is_told_late) and compat.in_plain_backward()
            if not (self._in_loss_backward or is_unannounced):
                return
        elif self._is_aside() or loop.is_recomputing():
            return
        start = timing.clock() if self._is_timed else 0.0
        for listener, mask in self._listeners.get(channel, {}).items():
            if layer in listener.memberships:
                heard.add(layer)
                factor = self._gradient_factor() if is_gradient else None
                if tensor.is_nested:  # the padding is gone already
                    listener.offer(layer, torch.cat(tensor.detach().unbind()), factor)
                else:
                    listener.offer(layer, tensor, factor, mask)
        if self._is_timed:
            self.context.stopwatch.spent(timing.clock() - start)

    def _gradient_factor(self) -> Tensor | None:
        """Each rank differentiates the mean over its own samples, and the loss is the mean over all of them."""
        loss_scale, ranks = self.context.loss_scale, self.context.topology.data_parallel
        if self._factor is None and (loss_scale.is_on or ranks > 1):
            factor = loss_scale.factor(None, "backward")
            self._factor = (torch.ones((), device=self.context.loop.device) if factor is None else factor) / ranks
        return self._factor

    def why_empty(self, hook: str) -> str:
        return "the selected modules did not run, or gave no finite element in the selected tensor"

    def why_silent(self, job: Job) -> str | None:
        spec = job.spec
        channels = [(spec.source, select) for select in spec.select]
        if not (silent := self._silent_layers(job.own_read.layers, channels)):
            return None
        here = " on this rank" * (self.context.topology.world > 1)
        text = (
            f"Monitor {spec.name} got no {spec.source} from {silent} in its first reading: "
            f"not called{here}, or no such floating tensor there. They are read if that changes."
        )
        is_by_role = bool(spec.layers) and all(pattern.pattern in ROLES for pattern in spec.layers)
        if is_by_role and any(self._heard.get(channel, set()) & {*job.own_read.layers} for channel in channels):
            log.info("%s", text)  # a role may take in a module that the model keeps and never calls
            return None
        return text


class Batches(Source):
    """The batch, read as it arrives: the step may change it."""

    def __init__(self, context: Sources) -> None:
        super().__init__(context)
        self._listeners: list[Listener] = []

    def listen(self, listener: Listener, stage: str | None, n: int) -> None:
        self._listeners.append(listener)

    def see_batch(self, batch: Any) -> None:
        for listener in self._listeners:
            try:
                for _, tensor in tensors_in(batch):
                    if tensor.is_floating_point() or tensor.is_complex():
                        listener.offer(next(iter(listener.memberships)), tensor)
            except Exception as error:
                listener.fail_all(error)

    def stop_listening(self) -> None:
        self._listeners.clear()

    def why_empty(self, hook: str) -> str:
        return "the batch holds no floating-point tensor"
