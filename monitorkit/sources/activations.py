"""The `input`, `output`, `output_grad` and `attention` sources."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monitorkit import compat
from monitorkit.devices import home_of, move, plain_math
from monitorkit.kernels.attention import Attention, per_query
from monitorkit.plan.job import Job, Probe
from monitorkit.plan.layers import Layer
from monitorkit.sources.attention import AttentionTap
from monitorkit.sources.base import Reader
from monitorkit.sources.catalog import ATTENTION_STATS, SOURCES
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.picking import parse_path, pick
from monitorkit.sources.taps import Tap

_Site = tuple[str, str | None, Layer]  # source, select, module


class Recipient(NamedTuple):
    offer: Callable[[Layer, Tensor, Tensor | None, Tensor | None], None]  # layer, tensor, factor, mask
    fail: Callable[[Layer, Exception], None]


class Activations(Reader):
    """Hooks exist only during due batches, so idle steps, checkpoints and copies of the model never meet them."""

    def __init__(self, loss_scale: LossScale, data_parallel: int, device: torch.device) -> None:
        self._device = device
        self._data_parallel = data_parallel
        self._loss_scale = loss_scale
        self._taps: dict[str | None, dict[_Site, Tap | AttentionTap]] = {}  # by stage
        self._attached: Iterable[Tap | AttentionTap] = ()
        self._recipients: dict[_Site, list[tuple[Recipient, Tensor | None]]] = {}
        self._compiler = ExitStack()
        self.heard: set[_Site] = set()

    def prepare(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for read in job.reads.values():
                source, select = read.probe.source, read.probe.select
                if SOURCES[source].layers == "module":
                    taps = self._taps.setdefault(job.hook.stage, {})
                    for site in ((source, select, layer) for layer in read.layers):
                        if source == "attention":
                            # One tap serves both of its stats.
                            layer = site[2]
                            taps[source, None, layer] = AttentionTap(layer.owner, partial(self._hear_attention, layer))
                        elif site not in taps:
                            taps[site] = Tap(site[2].owner, source, parse_path(select), partial(self._hear, site))
        if self._taps:
            self._compiler.enter_context(compat.compiler_sees_hooks())

    def listen(self, probe: Probe, layers: Iterable[Layer], batch: Any, recipient: Recipient) -> None:
        """Until `stop`, sends these layers' tensors to the recipient."""
        mask = pick(batch, parse_path(probe.mask)) if probe.mask else None
        if probe.mask and mask is None:
            raise KeyError(f"the batch has no tensor at `mask: {probe.mask}`")
        for layer in layers:
            self._recipients.setdefault((probe.source, probe.select, layer), []).append((recipient, mask))

    def start(self, stage: str | None) -> None:
        # All of the stage's taps, due or not: a compiled model then needs two graphs, not one per set of due monitors.
        self._attached = self._taps[stage].values()
        for tap in self._attached:
            tap.attach()

    def stop(self) -> None:
        for tap in self._attached:
            tap.detach()
        self._attached = ()
        self._recipients.clear()

    def close(self) -> None:
        self.stop()
        self._compiler.close()

    def _hear(self, site: _Site, tensor: Tensor) -> None:
        if recipients := self._recipients.get(site):
            self.heard.add(site)
            factor = self._gradient_factor(tensor) if site[0] == "output_grad" else None
            for recipient, mask in recipients:
                if tensor.is_nested:  # the padding is gone already
                    recipient.offer(site[2], torch.cat(tensor.unbind()), factor, None)
                else:
                    recipient.offer(site[2], tensor, factor, mask)

    def _hear_attention(self, layer: Layer, calls: Callable[[], Iterator[Attention]]) -> None:
        wanted = {stat: self._recipients.get(("attention", stat, layer), []) for stat in ATTENTION_STATS}
        recipients = [(stat, *pair) for stat, pairs in wanted.items() for pair in pairs]
        if not recipients:
            return
        self.heard.add(("attention", None, layer))
        try:
            with plain_math(self._device):
                for call in calls():
                    values, sees = per_query(call, entropy=bool(wanted["entropy"]))
                    for stat, recipient, mask in recipients:
                        keep = sees
                        if mask is not None and mask.shape == sees.shape[:2]:  # a nested tensor has no padding left
                            keep = sees & (move(mask, sees.device)[..., None] != 0)
                        recipient.offer(layer, values[stat], None, keep)
        except Exception as error:
            for _, recipient, _ in recipients:
                recipient.fail(layer, error)

    def _gradient_factor(self, gradient: Tensor) -> Tensor | None:
        """Each rank differentiates the mean over its own samples, and the loss is the mean over all of them."""
        factor = self._loss_scale.factor(None, "backward")
        if self._data_parallel == 1:
            return factor
        if factor is None:
            factor = torch.ones((), dtype=torch.float64, device=home_of(gradient.device))
        return factor / self._data_parallel

    def why_empty(self, hook: str) -> str:
        return "the selected modules did not run, or gave no finite element in the selected tensor"
