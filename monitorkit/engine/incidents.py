"""Writing incidents. Each rank writes its own file, so that none has to wait for another that may be dead."""

import json
import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from monitorkit.config.spec import Config
from monitorkit.engine.tensor_monitors import RING_STEPS, RingMonitor
from monitorkit.errors import MonitorError
from monitorkit.formats import INCIDENT_FORMAT, INCIDENT_VERSION, INCIDENTS, write_whole
from monitorkit.loop import Loop
from monitorkit.messages import Messages, log
from monitorkit.plan.layers import ROOT, Inventory
from monitorkit.plan.roles import is_leaf
from monitorkit.report.evidence import Origin, seen_in
from monitorkit.report.origin import find_origin
from monitorkit.sinks.base import Report
from monitorkit.sources.picking import tensors_in

# These are counted apart, so that a noisy start cannot use up the incident that matters.
_KINDS = {"spike": "spikes", "non-finite": "non-finite values", "harmless": "non-finite values with finite gradients"}
MOST_OF_A_KIND = 5
# A firing within this many steps of the last of its kind belongs to the same incident.
QUIET_STEPS = 10
# At about 55 bytes a row, this keeps an incident under 128 MB.
MOST_ROWS = 2_000_000


class Incidents:
    """The writer of a launch's incidents.

    Attributes:
        rings: The recorder's monitors in the current plan.
    """

    def __init__(
        self, config: Config, loop: Loop, folder: Path, messages: Messages, announce: Callable[[Path, str], None]
    ) -> None:
        self._config = config
        self._loop = loop
        self._folder = folder / INCIDENTS
        self._messages = messages
        self._announce = announce
        self.rings: Sequence[RingMonitor] = ()
        self.is_on = any("ring" in spec.to or "incident" in spec.actions for spec in config.monitors)
        self.saves_batches = self.is_on and config.options.save_batch
        self._batches: deque[tuple[int, list[dict[str, Tensor]]]] = deque(maxlen=2)
        self._generators: dict[str, Tensor] = {}
        self._last_firing: dict[str, float] = {}
        self._written: Counter[str] = Counter()
        self._last_step: int | None = None

    def start_batch(self, step: int) -> None:
        """This step's batches and the last one's are kept, each with the state of the generators as it starts."""
        if not self._batches or self._batches[-1][0] != step:
            self._batches.append((step, []))
        self._generators = {"rng.cpu": torch.get_rng_state()}
        if (device := self._loop.device).type == "cuda":
            self._generators["rng.cuda"] = torch.cuda.get_rng_state(device)

    def note_batch(self, batch: Any) -> None:
        try:
            kept = {".".join(["batch", *path]): tensor.detach().clone() for path, tensor in tensors_in(batch)}
            self._batches[-1][1].append(kept | {name: state.clone() for name, state in self._generators.items()})
        except Exception as error:
            self._batches.clear()
            self._messages.failed("Keeping the batch for an incident", error)

    def on_reports(self, reports: Sequence[Report]) -> None:
        firings = [(x, x.firing) for x in reports if x.firing and "incident" in x.job.spec.actions]
        for report, firing in sorted(firings, key=lambda pair: pair[1].threshold is not None):
            is_spike = firing.threshold is not None
            same_step = [other for other, at in firings if other.step == report.step and at.threshold is None]
            kind = "spike" if is_spike else "non-finite" if self._reached_gradients(same_step) else "harmless"
            last, self._last_firing[kind] = self._last_firing.get(kind, -math.inf), report.step
            if report.step - last < QUIET_STEPS or report.step == self._last_step:
                continue
            if self._written[kind] >= MOST_OF_A_KIND:
                self._messages.once(
                    f"{MOST_OF_A_KIND} incidents have been written for {_KINDS[kind]}; further ones are not."
                )
                continue
            self._written[kind] += 1
            rule = {"monitor": report.job.label, **asdict(firing)}
            self._write(report.step, report.message, rule, is_spike)

    def _reached_gradients(self, reports: Sequence[Report]) -> bool:
        """Whether the non-finite values of one step did, or may have."""
        if any(report.job.spec.source_info.is_weight_gradient for report in reports):
            return True
        rings = [ring for ring in self.rings if ring.job.spec.source_info.is_weight_gradient]
        if rings:
            frames = [frame for ring in rings for frame in ring.dump(reports[0].step, steps=1)]
            return any(not x.is_finite for x in seen_in(frames))
        return not any(x.source_info.is_weight_gradient and "incident" in x.actions for x in self._config.monitors)

    def on_exception(self, step: int, error: BaseException) -> None:
        """An interrupt is the user's or the scheduler's own doing, and no incident."""
        if isinstance(error, MonitorError) and error.step is not None:
            step = error.step
        if self.is_on and isinstance(error, Exception) and step != self._last_step:
            self._write(step, f"{type(error).__name__} at step {step}: {error}", None, is_spike=False)

    def _write(self, step: int, cause: str, rule: dict[str, Any] | None, is_spike: bool) -> None:
        self._last_step = step
        folder, rank = self._folder / f"step-{step:08d}", self._loop.rank
        try:
            evidence = self._evidence(step, is_spike)
            incident = {
                "format": INCIDENT_FORMAT,
                "version": INCIDENT_VERSION,
                "step": step,
                "rank": rank,
                "world_size": self._loop.world_size,
                "cause": cause,
                "rule": rule,
                "monitors": {spec.name: spec.resolved() for spec in self._config.monitors},
                **evidence,
            }
            for kept in (batches for at, batches in self._batches if at == step):
                tensors = {
                    f"{i}.{name}": x.cpu().contiguous() for i, batch in enumerate(kept) for name, x in batch.items()
                }
                write_whole(folder / f"rank{rank}.safetensors", save(tensors))
            # Last, since readers go by this file.
            write_whole(folder / f"rank{rank}.json", json.dumps(incident, separators=(",", ":")).encode())
        except Exception as error:  # whatever ended the run must stay the error that the user sees
            self._messages.once(f"The incident at step {step} could not be written: {type(error).__name__}: {error}")
            return
        finding = (
            evidence["origin"]["text"] if self._loop.world_size == 1 else "`monitorkit explain` compares the ranks."
        )
        log.warning("Incident at step %d, in %s. %s", step, folder, finding)
        self._announce(folder, f"{cause} {finding}")

    def _evidence(self, step: int, is_spike: bool) -> dict[str, Any]:
        try:
            ring = self._dump(step)
            facts = self._facts(ring, step)
        except RuntimeError:  # as after a device-side assertion
            self._batches.clear()
            origin = Origin("The device could not be read any more, so the evidence does not tell where it began.")
            return {"lr": None, "loss_scale": None, "origin": asdict(origin), "ring": []}
        return facts | {"origin": asdict(find_origin(ring, step, is_spike, self._modules())), "ring": ring}

    def _dump(self, step: int) -> list[dict[str, Any]]:
        """As many of the last steps as fit in an incident."""
        newest = [frame for ring in self.rings for frame in ring.dump(step, steps=1)]
        rows = sum(len(frame["layer"]) for frame in newest)
        if (steps := MOST_ROWS // max(rows, 1)) < RING_STEPS:
            self._messages.once(
                f"The recorder has {rows:,} rows a step, and an incident holds at most {MOST_ROWS:,}, so it gets the "
                f"last {steps} steps and not {RING_STEPS}. Narrow the `layers` of the record_ monitors."
            )
        return [frame for ring in self.rings for frame in ring.dump(step, steps)] if steps else []

    def _modules(self) -> list[str]:
        """Those that are sure to take part in a step that uses them all."""
        leaves = [layer for layer in Inventory(self._loop.model).module if is_leaf(layer.owner)]
        return [x.name for x in leaves if x.name != ROOT and next(x.owner.parameters(), None) is not None]

    def _facts(self, ring: list[dict[str, Any]], step: int) -> dict[str, float | None]:
        """The rate and scale of that step if the ring has them, else those of now."""
        scaler = self._loop.scaler
        rates = [group.get("lr") for optimizer in self._loop.optimizers() for group in optimizer.param_groups]
        facts = {
            "lr": float(rates[0]) if rates and rates[0] is not None else None,
            "loss_scale": scaler.get_scale() if scaler is not None and scaler.is_enabled() else None,
        }
        for frame in ring:
            if frame["step"] == step:
                facts |= {name: frame["stats"][name][0] for name in facts if name in frame["stats"]}
        return facts
