"""The reader of each source."""

from collections.abc import Sequence
from contextlib import ExitStack

from lightning.pytorch import Trainer

from monitorkit import compat
from monitorkit.devices import CPU
from monitorkit.distributed.topology import Topology
from monitorkit.plan.job import Job
from monitorkit.sources.activations import Activations
from monitorkit.sources.base import Reader
from monitorkit.sources.batch import Batches
from monitorkit.sources.gradients import Gradients
from monitorkit.sources.loss_scale import LossScale
from monitorkit.sources.metric import Metrics
from monitorkit.sources.optimizer import AdamRatio, OptimizerState, Updates
from monitorkit.sources.run import RunFacts
from monitorkit.sources.weights import Weights


class Readers:
    """Without a Trainer they serve only to survey a plan."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self.optimizers = list(trainer.optimizers) if trainer and trainer.state.fn == "fit" else []
        scaler = getattr(trainer.precision_plugin, "scaler", None) if trainer else None
        device = trainer.strategy.root_device if trainer else CPU
        self._trainer = trainer
        self._timing = ExitStack()
        self.is_timed = False
        self.loss_scale = LossScale(scaler, self.optimizers, device)
        self.topology = Topology(trainer)
        self.activations = Activations(self.loss_scale, self.topology.data_parallel, device)
        self.updates = Updates()
        gradients = Gradients(self.optimizers, self.loss_scale)
        self.run = RunFacts(self.optimizers, self.loss_scale, device)
        self.metrics = Metrics(trainer)
        self._by_source: dict[str, Reader] = {
            **dict.fromkeys(["param", "buffer"], Weights(self.optimizers)),
            "grad": gradients,
            "update": self.updates,
            "optimizer_state": OptimizerState(self.optimizers),
            "adam_ratio": AdamRatio(self.optimizers, gradients),
            **dict.fromkeys(["input", "output", "output_grad", "attention"], self.activations),
            "batch": Batches(),
            "run": self.run,
            "metric": self.metrics,
        }

    def __getitem__(self, source: str) -> Reader:
        return self._by_source[source]

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Sets up what these jobs need watched between hooks, and nothing else."""
        reads = [read for job in jobs for read in job.reads.values()]
        self.activations.prepare(jobs)
        self.loss_scale.counts_skips = any("skipped_steps" in read.fields for read in reads)
        if any(read.probe.source == "metric" for read in reads):
            self.metrics.prepare()
        self.is_timed = any(field.endswith(("_secs", "_share")) for read in reads for field in read.fields)
        if self.is_timed and self._trainer is not None:
            self._timing.enter_context(compat.watching_fetches(self._trainer, self.run.stopwatch.before_fetch))

    def stop_listening(self) -> None:
        self.activations.stop()
        self.metrics.stop()

    def close(self) -> None:
        self.loss_scale.close()
        self.activations.close()
        self.metrics.close()
        self._timing.close()
