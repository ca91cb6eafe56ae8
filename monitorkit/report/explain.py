"""The verdict on a run's incidents, across its ranks."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monitorkit.formats import INCIDENT_FORMAT, INCIDENT_VERSION, INCIDENTS, check_header
from monitorkit.report import words
from monitorkit.report.load import find_record, lineage

_LOST_THE_OTHERS = re.compile(r"^Dist(Backend|Network|Store)?Error\b|^RuntimeError\b.*(gloo/transport|NCCL|by peer)")


def verdicts(dir: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """One for each incident of the latest launch under `dir` and of those it resumed, or for the one that `dir` is."""
    path = _folder_of(dir)
    if any(path.glob("rank*.json")):
        return [_verdict(path, [*map(_read, sorted(path.glob("rank*.json")))])]
    return verdicts_along(lineage(find_record(path)))


def verdicts_along(chain: list[tuple[Path, float]]) -> list[dict[str, Any]]:
    """Also those of steps that a resume went back on, since they are often why it did."""
    found = []
    for record, end in chain:
        for verdict in _readable_verdicts(record.parent / INCIDENTS):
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
    launch = find_record(_folder_of(dir)).absolute().parent
    if (launch / INCIDENTS).exists():
        return "None of this run's incidents can be read."
    if others := sorted(launch.parent.glob(f"*/{INCIDENTS}")):
        return f"This launch has no incident. The latest that has one is {others[-1].parent}"
    return "This run has no incident. The presets autopsy and flight_recorder write them, as does `then: incident`."


def _folder_of(dir: str | os.PathLike[str]) -> Path:
    """A rank's file stands for its incident, and `incidents/` for its launch."""
    path = Path(dir)
    return path.absolute().parent if path.match("rank*.json") or path.absolute().name == INCIDENTS else path


def _readable_verdicts(incidents: Path) -> Iterator[dict[str, Any]]:
    for folder in sorted(incidents.glob("step-*")):
        ranks = []
        for file in sorted(folder.glob("rank*.json")):
            try:
                ranks.append(_read(file))
            except (OSError, ValueError) as error:
                warnings.warn(f"{error} It is left out.", stacklevel=2)
        if ranks:
            yield _verdict(folder, ranks)


def _read(file: Path) -> dict[str, Any]:
    try:
        incident = json.loads(file.read_bytes())
    except ValueError:
        incident = {}
    check_header(incident, file, INCIDENT_FORMAT, INCIDENT_VERSION)
    return incident


def _verdict(folder: Path, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    # A rank that lost the others only echoes what happened to one of them.
    witnesses = [incident for incident in ranks if not _LOST_THE_OTHERS.search(incident["cause"])]
    raised = [incident for incident in witnesses if incident["rule"] is None]
    located = [incident for incident in witnesses if (incident.get("autopsy") or {}).get("is_located")]
    first = min(located or raised or witnesses or ranks, key=lambda incident: incident["origin"]["position"])
    origin, world, autopsy = first["origin"], first["world_size"], first.get("autopsy") or {}
    rank = first["rank"] if world == 1 or len(located) == 1 else _rank_at_fault(first, witnesses, raised)
    is_replayed = bool(located) and autopsy["phase"] is not None

    story = [autopsy["text"]] if is_replayed else [origin["text"], *([autopsy["text"]] if autopsy else [])]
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


def _kind(incident: dict[str, Any]) -> str:
    if (rule := incident["rule"]) is None:
        return "exception"
    name = words.monitor_name(rule["monitor"], incident["monitors"])
    return words.kind_of(rule, name, incident["monitors"].get(name, {}))


def _circumstances(incident: dict[str, Any]) -> Iterator[str]:
    for departure in incident["origin"]["departures"][1:4]:
        name = "{layer} ({source})" if departure["layer"] else "the batch"
        yield f"  then {name} from step {{step}}: {{factor:.3g}} times its baseline".format(**departure)
    facts = {"Learning rate": incident["lr"], "loss scale": incident["loss_scale"]}
    if known := [f"{name} {value:g}" for name, value in facts.items() if value is not None]:
        yield ", ".join(known) + "."


def _rank_at_fault(first: dict[str, Any], witnesses: list[dict[str, Any]], raised: list[dict[str, Any]]) -> int | None:
    if len(raised) == 1 and len(witnesses) == 1:
        return first["rank"]
    position = first["origin"]["position"]
    # Gradients are shared, so a fault that several ranks saw at the same point is none's in particular.
    is_alone = sum(incident["origin"]["position"] == position for incident in witnesses) == 1
    is_in_own_batch = position[1:2] == [1]
    return first["rank"] if is_alone and (is_in_own_batch or len(witnesses) == first["world_size"]) else None
