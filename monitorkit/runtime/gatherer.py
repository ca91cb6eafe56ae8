"""Brings sources and collectors together for a set of due jobs."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.collectors.registry import Collectors
from monitorkit.devices import plain_math
from monitorkit.errors import abridge
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Probe, Read
from monitorkit.plan.layers import Layer
from monitorkit.runtime.track import Collected
from monitorkit.sources.catalog import SOURCES
from monitorkit.sources.readers import Readers


class Gatherer:
    def __init__(self, jobs: Sequence[Job], readers: Readers, messages: Messages, device: torch.device) -> None:
        self._readers = readers
        self._messages = messages
        self._collectors = Collectors(device)
        self._owner = {read: job for job in jobs for read in job.reads.values()}
        self._listening: dict[Collector, int] = {}  # the `n` for which each has been taking activations
        self._unchecked = {job for job in jobs if SOURCES[job.spec.source].layers == "module"}
        readers.activations.prepare(jobs)

    def listen(self, jobs: Sequence[Job], n: int, batch: Any) -> None:
        """Routes this batch's activations to the jobs' collectors."""
        tapped = {p: reads for p, reads in _by_probe(jobs).items() if SOURCES[p.source].layers == "module"}
        for probe, reads in tapped.items():
            with self._messages.guarding_jobs(self._owner[read] for read in reads):
                collector = self._collectors.serving(reads)
                if self._listening.setdefault(collector, n) != n:
                    collector.take()  # left over from a window that was cut short
                    self._listening[collector] = n
                self._readers.activations.listen(probe, collector.layers, batch, partial(self._offer, collector))
        if tapped:
            self._readers.activations.start(jobs[0].hook.stage)

    def _offer(
        self, collector: Collector, layer: Layer, tensor: Tensor, factor: Tensor | None, mask: Tensor | None
    ) -> None:
        try:
            with plain_math(tensor.device):
                collector.offer(layer, tensor, factor, mask)
        except Exception as error:
            self._layer_failed(collector, layer, error)

    def gather(self, jobs: Sequence[Job]) -> dict[Job, Collected]:
        """What was collected for each job. The jobs share a hook; one whose source failed is left out."""
        found: dict[Read, Any] = {}
        for probe, reads in _by_probe(jobs).items():
            with self._messages.guarding_jobs(self._owner[read] for read in reads):
                collector = self._collectors.serving(reads)
                self._listening.pop(collector, None)
                for batch in self._readers[probe.source].read(collector.layers, probe, jobs[0].hook.name):
                    collector.offer_all(batch, partial(self._layer_failed, collector))
                found |= collector.take()
        if unchecked := self._unchecked.intersection(jobs):
            self._unchecked -= unchecked
            self._name_silent_layers(job for job in jobs if job in unchecked)
        return {
            job: {key: found[read] for key, read in job.reads.items()}
            for job in jobs
            if all(read in found for read in job.reads.values())
        }

    def _name_silent_layers(self, jobs: Iterable[Job]) -> None:
        heard = self._readers.activations.heard
        for job in jobs:
            spec = job.spec
            layers = job.own_read.layers
            silent = [x.name for x in layers if not any((spec.source, select, x) in heard for select in spec.select)]
            if silent:
                text = (
                    f"Monitor {spec.name} got no {spec.source} from {abridge(silent, 8)} in its first reading: "
                    "not called, or no such floating tensor there. They are read if that changes."
                )
                self._messages.once(text, topic=(spec.name, "silent", *silent))

    def _layer_failed(self, collector: Collector, layer: Layer, error: Exception) -> None:
        jobs = [self._owner[read] for read, _ in collector.memberships[layer]]
        self._messages.job_failed(jobs, error, layer.name)


def _by_probe(jobs: Iterable[Job]) -> dict[Probe, tuple[Read, ...]]:
    reads: dict[Probe, list[Read]] = {}
    for job in jobs:
        for read in job.reads.values():
            reads.setdefault(read.probe, []).append(read)
    return {probe: tuple(shared) for probe, shared in reads.items()}
