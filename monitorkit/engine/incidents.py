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
from torch import Tensor, nn

from monitorkit.config.spec import Config
from monitorkit.diagnose.autopsy import Autopsy
from monitorkit.diagnose.batches import skeleton
from monitorkit.diagnose.replay import Replay
from monitorkit.diagnose.sandbox import WriteGuard
from monitorkit.engine.tensor_monitors import RING_STEPS, RingMonitor
from monitorkit.errors import MonitorError
from monitorkit.formats import INCIDENT_FORMAT, INCIDENT_VERSION, INCIDENTS, WEIGHTS, write_whole
from monitorkit.loop import Loop
from monitorkit.messages import Messages, log
from monitorkit.plan.layers import ROOT, Inventory, clean_name, tensors_of
from monitorkit.plan.roles import is_leaf
from monitorkit.report.evidence import Origin, seen_in
from monitorkit.report.origin import find_origin
from monitorkit.sinks.base import Report
from monitorkit.sources.base import Sources
from monitorkit.sources.picking import tensors_in

# These are counted apart, so that a noisy start cannot use up the incident that matters.
_KINDS = {"spike": "spikes", "non-finite": "non-finite values", "harmless": "non-finite values with finite gradients"}
MOST_OF_A_KIND = 5
# A firing within this many steps of the last of its kind belongs to the same incident.
QUIET_STEPS = 10
# At about 55 bytes a row, this keeps an incident under 128 MB.
MOST_ROWS = 2_000_000


class Quota:
    """The count that keeps incidents few."""

    def __init__(self) -> None:
        self._last_firing: dict[str, float] = {}
        self._admitted: Counter[str] = Counter()

    def is_spent(self, kind: str) -> bool:
        return self._admitted[kind] >= MOST_OF_A_KIND

    def has_room(self, kind: str, step: int) -> bool:
        return step - self._last_firing.get(kind, -math.inf) >= QUIET_STEPS and not self.is_spent(kind)

    def admit(self, kind: str, step: int) -> bool:
        """Notes a firing, and tells whether it begins a new incident."""
        is_new, self._last_firing[kind] = self.has_room(kind, step), step
        self._admitted[kind] += is_new
        return is_new


class Incidents:
    """The writer of a launch's incidents.

    Attributes:
        rings: The recorder's monitors in the current plan.
        keeps_batches: For a file or for an autopsy.
        why_no_autopsy: What keeps the rules that ask for one from getting it.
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
        self.is_on = any("ring" in spec.to or spec.writes_incidents for spec in config.monitors)
        self.saves_weights = config.options.save_weights and loop.rank == 0
        self._saves_batches = self.is_on and (config.options.save_batch or config.options.save_weights)
        self.keeps_batches = self._saves_batches
        self.why_no_autopsy: str | None = None
        self._replays: deque[tuple[int, list[Replay]]] = deque(maxlen=2)
        self._modules: list[nn.Module] = []
        self._autopsies: dict[int, Autopsy] = {}
        self._overflows: list[int] = []  # the steps that no rule fired at, and that an autopsy has found at fault
        self._quota = Quota()
        self._last_step: int | None = None

    def note_batch(self, step: int, batch: Any, sources: Sources) -> None:
        """This step's batches and the last one's are kept."""
        if not self._replays or self._replays[-1][0] != step:
            self._replays.append((step, []))
        self._modules = self._modules or list(self._loop.model.modules())
        try:
            self._replays[-1][1].append(Replay.of(batch, sources, self._modules))
        except Exception as error:
            self._replays.clear()
            self._messages.failed("Keeping the batch for an incident", error)

    def replays_of(self, step: int) -> list[Replay]:
        return next((replays for at, replays in self._replays if at == step), [])

    def note_autopsy(self, step: int, autopsy: Autopsy, is_overflow: bool) -> None:
        self._autopsies[step] = autopsy
        self._overflows += [step] * is_overflow

    def save_weights(self, step: int, replay: Replay) -> None:
        """At once, since the next update may come before the rest of the incident is written."""
        try:
            with replay.sandbox(WriteGuard()):
                tensors = {name: x.detach().cpu().contiguous() for name, x in tensors_of(replay.model).items()}
                write_whole(self._folder_of(step) / WEIGHTS, save({name: x.clone() for name, x in tensors.items()}))
        except Exception as error:
            self._messages.failed("Saving the weights for an incident", error)

    def on_reports(self, reports: Sequence[Report], last_step: int) -> None:
        """`last_step` is the latest whose readings have all been taken."""
        firings = [(x, x.firing) for x in reports if x.firing and x.job.spec.writes_incidents]
        for report, firing in sorted(firings, key=lambda pair: pair[1].threshold is not None):
            is_spike = firing.threshold is not None
            same_step = [other for other, at in firings if other.step == report.step and at.threshold is None]
            kind = "spike" if is_spike else "non-finite" if self._reached_gradients(same_step) else "harmless"
            if report.step == self._last_step:
                continue
            if self._quota.admit(kind, report.step) or report.step in self._autopsies:
                self._write(report.step, report.message, {"monitor": report.job.label, **asdict(firing)}, is_spike)
            elif self._quota.is_spent(kind):
                text = f"{MOST_OF_A_KIND} incidents have been written for {_KINDS[kind]}; further ones are not."
                self._messages.once(text)
        while self._overflows and self._overflows[0] <= last_step:
            if (step := self._overflows.pop(0)) in self._autopsies:
                cause = f"The GradScaler skipped step {step}, but the loss scale was not the cause."
                self._write(step, cause, {"monitor": "GradScaler", "threshold": None}, is_spike=False)

    def _reached_gradients(self, reports: Sequence[Report]) -> bool:
        """Whether the non-finite values of one step did, or may have."""
        if any(report.job.spec.source_info.is_weight_gradient for report in reports):
            return True
        rings = [ring for ring in self.rings if ring.job.spec.source_info.is_weight_gradient]
        if rings:
            frames = [frame for ring in rings for frame in ring.dump(reports[0].step, steps=1)]
            return any(not x.is_finite for x in seen_in(frames))
        return not any(x.source_info.is_weight_gradient and x.writes_incidents for x in self._config.monitors)

    def on_exception(self, step: int, error: BaseException) -> None:
        """An interrupt is the user's or the scheduler's own doing, and no incident."""
        if isinstance(error, MonitorError) and error.step is not None:
            step = error.step
        if self.is_on and isinstance(error, Exception) and step != self._last_step:
            self._write(step, f"{type(error).__name__} at step {step}: {error}", None, is_spike=False)

    def _folder_of(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def _write(self, step: int, cause: str, rule: dict[str, Any] | None, is_spike: bool) -> None:
        self._last_step = step
        folder, rank = self._folder_of(step), self._loop.rank
        autopsy = self._autopsies.pop(step, None)
        if self.why_no_autopsy and rule is not None:
            autopsy = Autopsy(f"The step was not replayed: {self.why_no_autopsy}.")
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
                "autopsy": autopsy and asdict(autopsy),
                **evidence,
            }
            if self._saves_batches and (replays := self.replays_of(step)):
                incident["batches"] = [_description(index, replay) for index, replay in enumerate(replays)]
                write_whole(folder / f"rank{rank}.safetensors", save(_tensors_of(replays)))
            # Last, since readers go by this file.
            write_whole(folder / f"rank{rank}.json", json.dumps(incident, separators=(",", ":")).encode())
        except Exception as error:  # whatever ended the run must stay the error that the user sees
            self._messages.once(f"The incident at step {step} could not be written: {type(error).__name__}: {error}")
            return
        if autopsy is not None and autopsy.phase is not None:
            finding, text = autopsy.text, f"{autopsy.text}\n  The incident is in {folder}"
        else:
            finding = " ".join([evidence["origin"]["text"], *([autopsy.text] if autopsy else [])])
            finding = finding if self._loop.world_size == 1 else "`monitorkit explain` compares the ranks."
            text = f"Incident at step {step}, in {folder}. {finding}"
        log.warning("%s", text)
        self._announce(folder, f"{cause} {finding}")

    def _evidence(self, step: int, is_spike: bool) -> dict[str, Any]:
        try:
            ring = self._dump(step)
            facts = self._facts(ring, step)
        except RuntimeError:  # as after a device-side assertion
            self._replays.clear()
            origin = Origin("The device could not be read any more, so the evidence does not tell where it began.")
            return {"lr": None, "loss_scale": None, "origin": asdict(origin), "ring": []}
        return facts | {"origin": asdict(find_origin(ring, step, is_spike, self._weighted_leaves())), "ring": ring}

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

    def _weighted_leaves(self) -> list[str]:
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


def _tensors_of(replays: Sequence[Replay]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for index, replay in enumerate(replays):
        tensors |= {".".join([str(index), "batch", *path]): tensor for path, tensor in tensors_in(replay.batch)}
        tensors |= {f"{index}.rng.{device}": state for device, state in replay.generators.tensors.items()}
    return {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}


def _description(index: int, replay: Replay) -> dict[str, Any]:
    """What it takes, besides its tensors, to run a micro-batch again."""
    device, modes = replay.generators.device.type, {id(module): mode for module, mode in replay.modes}
    with replay.rerun.precision():
        autocast = str(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    return {
        "structure": skeleton(replay.batch, f"{index}.batch"),
        "epoch": replay.epoch,
        "batch_idx": replay.rerun.batch_idx,
        "autocast": autocast and autocast.removeprefix("torch."),
        "in_eval_mode": [clean_name(name) for name, x in replay.model.named_modules() if not modes.get(id(x), True)],
    }
