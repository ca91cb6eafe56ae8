"""Brings sources and collectors together for a set of due jobs."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from monitorkit.collectors.base import Collector
from monitorkit.collectors.numbers import Numbers
from monitorkit.collectors.registry import Collectors
from monitorkit.devices import plain_math
from monitorkit.errors import abridge
from monitorkit.messages import Messages
from monitorkit.plan.job import Job, Probe, Read
from monitorkit.plan.layers import Layer
from monitorkit.runtime.measuring import Collected
from monitorkit.sources import timing
from monitorkit.sources.activations import Recipient
from monitorkit.sources.batch import Batches
from monitorkit.sources.catalog import SCALED_SOURCES, SOURCES
from monitorkit.sources.readers import Readers
from monitorkit.stats.summary import reveals_nonfinite


class Gatherer:
    def __init__(self, jobs: Sequence[Job], readers: Readers, collectors: Collectors, messages: Messages) -> None:
        self._readers = readers
        self._messages = messages
        self._collectors = collectors
        self._owner = {read: job for job in jobs for read in job.reads.values()}
        self._listening: dict[Collector, int] = {}  # the `n` for which each has been taking activations
        self._stage: str | None = None
        self._micro_batch = (-1, 0)  # the window, and the index within it
        self._timed = {job for job in jobs if any({*timing.SPANS} & {*read.fields} for read in job.reads.values())}
        self._unchecked = {
            job for job in jobs if SOURCES[job.spec.source].layers == "module" and "ring" not in job.spec.to
        }

    def listen(self, jobs: Sequence[Job], n: int, batch: Any) -> None:
        """Has the sources keep, for the jobs that are due later in this batch, what will be gone by then."""
        stage = self._stage = jobs[0].hook.stage
        reads = [read for job in jobs for read in job.reads.values()]
        if stage == "train":
            self._readers.run.listen({x for read in reads if read.probe.source == "run" for x in read.fields}, n)
            updated = (read.admitted() for read in reads if read.probe.source == "update")
            self._readers.updates.listen(layer for groups in updated for group in groups for layer in group)
        self._readers.metrics.listen({x.probe.select for x in reads if x.probe.source == "metric"}, stage, n)
        tapped = False
        if stage == "train":
            self._micro_batch = n, self._micro_batch[1] + 1 if self._micro_batch[0] == n else 0
        for hook in dict.fromkeys(job.hook for job in jobs):
            for probe, shared in _by_probe(job for job in jobs if job.hook is hook).items():
                if probe.source == "batch":
                    collector = self._opened(shared, n)
                    for tensor in Batches.tensors(batch):
                        self._offer(collector, collector.layers[0], tensor, None, None)
                elif SOURCES[probe.source].layers == "module":
                    tapped = True
                    with self._messages.guarding_jobs(self._owner[read] for read in shared):
                        self._tap(self._opened(shared, n), batch)
        if tapped:
            self._readers.activations.start(stage)

    def _opened(self, reads: tuple[Read, ...], n: int) -> Collector:
        collector = self._collectors.serving(reads)
        collector.micro_batch = self._micro_batch[1]
        if self._listening.setdefault(collector, n) != n:
            collector.take()  # left over from a window that was cut short
            self._listening[collector] = n
        return collector

    def _tap(self, collector: Collector, batch: Any) -> None:
        try:
            recipient = Recipient(partial(self._offer, collector), partial(self._layer_failed, collector))
            self._readers.activations.listen(collector.probe, collector.layers, batch, recipient)
        except Exception:
            collector.spoil(collector.layers)
            raise

    def is_late(self, job: Job) -> bool:
        """Whether the job has times that can only be read once the device has caught up."""
        return self._readers.run.stopwatch.uses_events and job in self._timed and not job.exchanged

    def completed(self, job: Job, collected: Collected) -> Collected:
        if job not in self._timed:
            return collected
        return collected | {"run:numbers": Numbers.resolved(collected["run:numbers"])}

    def overflowed(self, job: Job, collected: Collected) -> Tensor | None:
        """Whether a job has read the routine overflow of a GradScaler, which skips that step by itself."""
        summary = collected.get(f"{job.spec.source}:summary") if job.spec.source in SCALED_SOURCES else None
        if summary is None or (excused := self._readers.loss_scale.excuses_overflow()) is None:
            return None
        telling = next(value for field, value in summary.items() if reveals_nonfinite(field))
        return excused & (~telling.isfinite() & (summary["count"] > 0)).any()

    def _offer(
        self, collector: Collector, layer: Layer, tensor: Tensor, factor: Tensor | None, mask: Tensor | None
    ) -> None:
        start = timing.clock()
        try:
            with plain_math(tensor.device):
                topology = self._readers.topology
                is_plain = collector.probe.kind == "labels" or not (topology.has_shards or collector.probe.across_ranks)
                if (counted := tensor if is_plain else collector.counted(topology, layer, tensor)) is not None:
                    collector.offer(layer, counted, factor, mask)
        except Exception as error:
            self._layer_failed(collector, layer, error)
        if self._stage == "train":
            self._readers.run.stopwatch.spent(timing.clock() - start)

    def gather(self, jobs: Sequence[Job]) -> dict[Job, Collected]:
        """What was collected for each of a hook's jobs. A failure leaves the same layout, with no values in it."""
        found: dict[Read, Any] = {}
        for probe, reads in _by_probe(jobs).items():
            collector = self._collectors.serving(reads)
            self._listening.pop(collector, None)
            try:
                on_failure = partial(self._layer_failed, collector)
                collector.fetch(self._readers[probe.source], self._readers.topology, jobs[0].hook.name, on_failure)
                found |= collector.take()
            except Exception as error:
                self._messages.job_failed([self._owner[read] for read in reads], error)
                self._collectors.forget(reads)
                found |= self._nothing(reads, spoiled=True)
        if unchecked := self._unchecked.intersection(jobs):
            self._unchecked -= unchecked
            self._name_silent_layers(job for job in jobs if job in unchecked)
        return {job: {key: found[read] for key, read in job.reads.items()} for job in jobs}

    def nothing_for(self, job: Job) -> Collected:
        """What a rank that had no reading brings to an exchange."""
        return {key: self._nothing((read,), spoiled=False)[read] for key, read in job.reads.items()}

    def _nothing(self, reads: tuple[Read, ...], spoiled: bool) -> dict[Read, Any]:
        collector = self._collectors.fresh(reads)
        collector.spoil(collector.layers if spoiled else ())
        return collector.take()

    def _name_silent_layers(self, jobs: Iterable[Job]) -> None:
        heard = self._readers.activations.heard
        here = " on this rank" * (self._readers.topology.world > 1)
        for job in jobs:
            spec = job.spec
            layers = job.own_read.layers
            silent = [x.name for x in layers if not any((spec.source, select, x) in heard for select in spec.select)]
            if silent and spec.source == "attention":
                self._messages.once(
                    f"Monitor {spec.name} saw no attention in {abridge(silent, 8)}. It sees nn.MultiheadAttention and "
                    "F.scaled_dot_product_attention outside compiled code: load Hugging Face models with "
                    "attn_implementation='sdpa', and under torch.compile wrap these modules' calls in "
                    "torch.compiler.disable or compile the rest of the block alone."
                )
            elif silent:
                text = (
                    f"Monitor {spec.name} got no {spec.source} from {abridge(silent, 8)} in its first reading: "
                    f"not called{here}, or no such floating tensor there. They are read if that changes."
                )
                self._messages.once(text, topic=(spec.name, "silent", *silent))

    def _layer_failed(self, collector: Collector, layer: Layer, error: Exception) -> None:
        collector.spoil([layer])
        jobs = [self._owner[read] for read, _ in collector.memberships[layer]]
        self._messages.job_failed(jobs, error, layer.name)


def _by_probe(jobs: Iterable[Job]) -> dict[Probe, tuple[Read, ...]]:
    reads: dict[Probe, list[Read]] = {}
    for job in jobs:
        for read in job.reads.values():
            reads.setdefault(read.probe, []).append(read)
    return {probe: tuple(shared) for probe, shared in reads.items()}
