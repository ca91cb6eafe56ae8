"""The verdict on one incident, from the files of its ranks."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from monitorkit.events import EXCEPTION
from monitorkit.findings import words
from monitorkit.findings.lines import event_of
from monitorkit.formats import INCIDENT_FORMAT, INCIDENT_VERSION, check_header

Incident = dict[str, Any]  # one rank's file

# In an exception's type and message. torch gives most such failures no type of their own.
_LOST_THE_OTHERS = re.compile(r"^Dist(Backend|Network|Store)?Error\b|^RuntimeError\b.*(gloo/transport|NCCL|by peer)")


def read(file: Path) -> Incident:
    try:
        incident = json.loads(file.read_bytes())
    except ValueError:
        incident = {}
    check_header(incident, file, INCIDENT_FORMAT, INCIDENT_VERSION)
    return incident


def readable(files: Iterable[Path]) -> list[Incident]:
    incidents = []
    for file in sorted(files):
        try:
            incidents.append(read(file))
        except (OSError, ValueError) as error:
            warnings.warn(f"{error} It is left out.", stacklevel=2)
    return incidents


def verdict_on(folder: Path, ranks: Sequence[Incident]) -> dict[str, Any]:
    # A rank that lost the others only echoes what happened to one of them.
    witnesses = [incident for incident in ranks if not _LOST_THE_OTHERS.search(incident["cause"])]
    raised = [incident for incident in witnesses if incident["rule"] is None]
    located = [incident for incident in witnesses if (incident.get("autopsy") or {}).get("is_located")]
    first = min(located or raised or witnesses or ranks, key=lambda incident: incident["origin"]["position"])
    origin, world, autopsy = first["origin"], first["world_size"], first.get("autopsy") or {}
    rank = first["rank"] if world == 1 or len(located) == 1 else _rank_at_fault(first, witnesses, raised)
    # A replay starts from the weights that the update left, and so cannot see a cause within it.
    is_replayed = bool(located) and autopsy["phase"] is not None and origin["phase"] != "update"

    story = [] if is_replayed else [origin["text"]]
    if autopsy and (is_replayed or autopsy["phase"] != "weights"):
        story.append(autopsy["text"])
    if is_replayed and autopsy["phase"] == "weights" and origin.get("suspicion"):
        story.append(origin["suspicion"])
    if world > 1 and not witnesses:
        story[0] = f"Rank {first['rank']} lost contact with another rank, whose own log has the cause."
    elif world > 1:
        story.append("The evidence points to no rank in particular." if rank is None else f"That was on rank {rank}.")
    if len(ranks) < world:
        story.append(f"Only {len(ranks)} of {world} ranks left a record of it.")
    lines = story if is_replayed else [first["cause"], *story]
    place = autopsy if is_replayed else origin
    return {
        "step": first["step"] if is_replayed or origin["step"] is None else origin["step"],
        "incident_step": first["step"],
        "resumed_from": None,
        "layer": place["layer"],
        "phase": place["phase"],
        "rank": rank,
        "micro_batch": place["micro_batch"],
        **{field: autopsy.get(field) for field in ("op", "file", "line", "samples", "ids", "epoch", "batch_idx")},
        "kind": _kind(first),
        "is_replayed": is_replayed,
        "cause": first["cause"],
        "story": ("\n" if is_replayed else " ").join(story),
        "text": "\n".join([*lines, *_circumstances(first)]),
        "folder": str(folder),
    }


def _kind(incident: Incident) -> str:
    if (rule := incident["rule"]) is None:
        return EXCEPTION
    name = words.monitor_name(rule["monitor"], incident["monitors"])
    return event_of(rule, name, incident["monitors"].get(name, {})).kind


def _circumstances(incident: Incident) -> Iterator[str]:
    for departure in incident["origin"]["departures"][1:4]:
        name = "{layer} ({source})" if departure["layer"] else "the batch"
        yield f"  then {name} from step {{step}}: {{factor:.3g}} times its baseline".format(**departure)
    facts = {"Learning rate": incident["lr"], "loss scale": incident["loss_scale"]}
    if known := [f"{name} {value:g}" for name, value in facts.items() if value is not None]:
        yield ", ".join(known) + "."


def _rank_at_fault(first: Incident, witnesses: list[Incident], raised: list[Incident]) -> int | None:
    if len(raised) == 1 and len(witnesses) == 1:
        return first["rank"]
    position = first["origin"]["position"]
    # Gradients are shared, so a fault that several ranks saw at the same point is none's in particular.
    is_alone = sum(incident["origin"]["position"] == position for incident in witnesses) == 1
    is_in_own_batch = position[1:2] == [1]
    return first["rank"] if is_alone and (is_in_own_batch or len(witnesses) == first["world_size"]) else None
