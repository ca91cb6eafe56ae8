"""The verdict on a run's incidents, across its ranks."""

import json
import os
from pathlib import Path
from typing import Any

from monitorkit.record_format import INCIDENT_FORMAT, INCIDENT_VERSION, INCIDENTS
from monitorkit.report.load import find_record, lineage


def verdicts(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One for each incident of the latest launch under `dir` and of those it resumed, or for the one that `dir` is."""
    path = Path(dir)
    return _verdicts([path]) if any(path.glob("rank*.json")) else verdicts_along(lineage(find_record(path)))


def verdicts_along(chain: list[tuple[Path, float]]) -> list[dict[str, Any]]:
    """Also those of steps that a resume went back on, since they are often why it did."""
    found = []
    for record, end in chain:
        for verdict in _verdicts(sorted((record.parent / INCIDENTS).glob("step-*"))):
            if verdict["step"] >= end:
                verdict["text"] += f"\nThe run was then resumed from step {end}."
            found.append(verdict)
    return found


def explain(dir: str | os.PathLike[str], as_json: bool = False) -> str:
    found = verdicts(dir)
    if as_json:
        return json.dumps(found, indent=2)
    if found:
        return "\n\n".join(f"{verdict['text']}\n{verdict['folder']}" for verdict in found)
    if others := sorted(find_record(Path(dir)).absolute().parents[1].glob(f"*/{INCIDENTS}")):
        return f"This launch has no incident. The latest that has one is {others[-1].parent}"
    return "This run has no incident. They are written under the preset flight_recorder, or by `then: incident`."


def _verdicts(folders: list[Path]) -> list[dict[str, Any]]:
    files = {folder: sorted(folder.glob("rank*.json")) for folder in folders}
    return [_verdict(folder, [*map(_read, ranks)]) for folder, ranks in files.items() if ranks]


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
