"""The entries of the dispatch table."""

from dataclasses import dataclass, field
from functools import cached_property

from monitorkit.config.spec import MonitorSpec
from monitorkit.hooks import Hook
from monitorkit.plan.layers import Layer, current


@dataclass(frozen=True)
class Probe:
    """A way to read layers. Monitors with equal probes share one pass over each tensor."""

    source: str
    optimizer: int | None = None


@dataclass(frozen=True, eq=False)
class Read:
    """What a job needs from one source: these summary fields, for the layers of each of its groups."""

    probe: Probe
    fields: tuple[str, ...]
    groups: tuple[tuple[Layer, ...], ...]
    trainable: bool | None = None

    @cached_property
    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(layer for group in self.groups for layer in group))

    def admitted(self) -> tuple[tuple[Layer, ...], ...]:
        """The groups, less the parameters that `trainable` leaves out at this moment."""
        if self.trainable is None:
            return self.groups
        tensors = zip(self.layers, current(self.layers), strict=True)
        wanted = {layer for layer, tensor in tensors if tensor is not None and tensor.requires_grad == self.trainable}
        return tuple(tuple(layer for layer in group if layer in wanted) for group in self.groups)


@dataclass(frozen=True, eq=False)
class Job:
    """One monitor at one hook, for one optimizer.

    Attributes:
        label: The first part of the job's keys.
        reads: By source name, the monitor's own source first.
    """

    spec: MonitorSpec
    label: str
    hook: Hook
    optimizer: int | None
    groups: tuple[str, ...]
    reads: dict[str, Read]

    @property
    def own_read(self) -> Read:
        return self.reads[self.spec.source]


@dataclass
class Plan:
    """
    Attributes:
        notes: What the user should know about the plan, though it can run.
    """

    jobs: list[Job] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
