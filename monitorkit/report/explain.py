"""The verdict on a run's incidents, across its ranks."""

import json
import os
from pathlib import Path
from typing import Any

from monitorkit.record_format import INCIDENT_FORMAT, INCIDENT_VERSION, INCIDENTS
from monitorkit.report.load import find_record


def verdicts(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One for each incident of the latest launch under `dir`, or for the incident that `dir` is."""
    path = Path(dir)
    is_one = any(path.glob("rank*.json"))
    folders = [path] if is_one else sorted((find_record(path).parent / INCIDENTS).glob("step-*"))
    return [
        _verdict(folder, ranks) for folder in folders if (ranks := [*map(_read, sorted(folder.glob("rank*.json")))])
    ]


def explain(dir: str | os.PathLike[str], as_json: bool = False) -> str:
    found = verdicts(dir)
    if as_json:
        return json.dumps(found, indent=2)
    if not found:
        return "This run has no incident. They are written under +monitorkit=flight_recorder, or by `then: incident`."
    return "\n\n".join(f"{verdict['text']}\n{verdict['folder']}" for verdict in found)


def _read(file: Path) -> dict[str, Any]:
    try:
        incident = json.loads(file.read_bytes())
    except ValueError:
        incident = None
    if not isinstance(incident, dict) or incident.get("format") != INCIDENT_FORMAT:
        raise ValueError(f"{file} is not a monitorkit incident.")
    if incident["version"] > INCIDENT_VERSION:
        raise ValueError(
            f"{file} has format version {incident['version']}, and this monitorkit reads up to {INCIDENT_VERSION}. "
            "Upgrade it."
        )
    return incident


def _verdict(folder: Path, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    first = min(ranks, key=lambda incident: incident["origin"]["position"])
    origin, world = first["origin"], first["world_size"]
    # Gradients are shared, so a fault that all ranks saw at the same point is none's in particular.
    is_alone = sum(incident["origin"]["position"] == origin["position"] for incident in ranks) == 1
    rank = first["rank"] if is_alone else None

    lines = [first["cause"], origin["text"]]
    if world > 1:
        lines.append("Several ranks saw it at the same point." if rank is None else f"That was on rank {rank}.")
    if len(ranks) < world:
        lines.append(f"Only {len(ranks)} of {world} ranks left a record of it.")
    for departure in origin["departures"][1:4]:
        lines.append("  then {layer} ({source}) from step {step}: {factor:.3g} times its median".format(**departure))
    facts = {"Learning rate": first["lr"], "loss scale": first["loss_scale"]}
    if known := [f"{name} {value:g}" for name, value in facts.items() if value is not None]:
        lines.append(", ".join(known) + ".")
    return {
        "step": first["step"] if origin["step"] is None else origin["step"],
        "layer": origin["layer"],
        "phase": origin["phase"],
        "rank": rank,
        "micro_batch": origin["micro_batch"],
        "text": "\n".join(lines),
        "folder": str(folder),
    }
