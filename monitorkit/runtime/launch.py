"""What outlives one call of the Trainer."""

from collections.abc import Sequence
from pathlib import Path

from monitorkit.config.spec import MonitorSpec
from monitorkit.sinks.record import RecordSink
from monitorkit.sinks.tensors import ChannelStore


class Launch:
    """A fit and the evaluations that follow it, with one folder for all that they write."""

    def __init__(self, folder: Path, specs: Sequence[MonitorSpec]) -> None:
        self.folder = folder
        self.record = RecordSink(self.folder, specs)
        self.channels = ChannelStore()
