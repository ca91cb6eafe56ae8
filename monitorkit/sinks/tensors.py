"""Per-channel vectors and features: safetensors files, and the latest vectors in memory."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from monitorkit.errors import suggest
from monitorkit.formats import TENSOR_FILE_VERSION, write_whole
from monitorkit.sinks.base import Report, Sink

_LONGEST_NAME = 220  # bytes, of the 255 that file systems allow
ByLayer = dict[str, dict[str, Tensor]]


class TensorFiles(Sink):
    """One file per job, which each report replaces whole."""

    name = "Saving channels and features"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._owners: dict[str, str] = {}  # the label of each file, by its name in a file system that ignores case

    def write(self, reports: Sequence[Report]) -> None:
        for report in reports:
            if report.tensors:
                job = report.job
                tensors = {f"{layer}/{stat}": t for layer, stats in report.tensors.items() for stat, t in stats.items()}
                metadata = {
                    "format": f"monitorkit-{job.spec.kind}",
                    "version": TENSOR_FILE_VERSION,
                    "step": report.step,
                    "label": job.label,
                }
                path = self._folder / job.spec.kind / f"{self._name(job.label)}.safetensors"
                write_whole(path, save(tensors, {key: str(value) for key, value in metadata.items()}))

    def _name(self, label: str) -> str:
        name = re.sub(r"[^\w.-]", "_", label).encode()[:_LONGEST_NAME].decode(errors="ignore")
        is_free = self._owners.setdefault(name.casefold(), label) == label
        return name if is_free else f"{name}-{zlib.crc32(label.encode()):08x}"


class ChannelStore(Sink):
    """The latest vectors of each per-channel monitor."""

    name = "Keeping channels"

    def __init__(self) -> None:
        self._latest: dict[str, dict[str | None, dict[str, ByLayer]]] = {}  # by monitor, stage and label's suffix
        self.main_stage: str | None = None

    def write(self, reports: Sequence[Report]) -> None:
        for report in reports:
            job = report.job
            if job.spec.kind == "channels" and report.tensors:
                select = job.own_read.probe.select
                suffix = "" if select not in job.spec.select[1:] else f":{select}"
                parts = self._latest.setdefault(job.spec.name, {}).setdefault(job.hook.stage, {})
                parts[job.label] = {layer + suffix: stats for layer, stats in report.tensors.items()}

    def get(self, monitor: str, stage: str | None) -> ByLayer:
        if monitor not in self._latest:
            raise KeyError(f"No channel monitor called {monitor} has reported yet. {suggest(monitor, self._latest)}")
        stages = self._latest[monitor]
        if stage is None:
            stage = self.main_stage if self.main_stage in stages else list(stages)[-1]
        if stage not in stages:
            raise KeyError(f"{monitor} has not reported for stage {stage}. {suggest(stage, map(str, stages))}")
        return {layer: stats for part in stages[stage].values() for layer, stats in part.items()}
