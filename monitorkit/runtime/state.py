"""monitorkit's part of a Lightning checkpoint: plain containers and tensors, so that `weights_only` loads it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from monitorkit.devices import CPU
from monitorkit.errors import MonitorError, abridge
from monitorkit.messages import log
from monitorkit.runtime.track import Track

VERSION = 1


def check_version(state: dict[str, Any]) -> None:
    if state.get("version", 0) > VERSION:
        raise MonitorError(
            f"The checkpoint has monitorkit state of version {state['version']}, and this monitorkit reads up to "
            f"{VERSION}. Upgrade monitorkit."
        )


def _name(track: Track) -> str:
    # A monitor's own functions run as a job apart, under the same label.
    functions = " (functions)" * (track.job.own_read.probe.kind == "function")
    return f"{track.job.label}{functions} at {track.job.hook.name}"


def _subject(track: Track) -> dict[str, object]:
    """What a track's numbers are about. State is only valid for the same subject."""
    job = track.job
    spec = job.spec.resolved()
    fields = ("source", "transform", "mask", "channel_dim", "layers", "exclude", "types", "trainable")
    return {field: spec[field] for field in fields} | {"select": job.own_read.probe.select, "groups": list(job.groups)}


def save_tracks(tracks: Sequence[Track], pooled: Mapping[Track, Any]) -> dict[str, Any]:
    states = {
        _name(track): {"subject": _subject(track), **state}
        for track in tracks
        if (state := track.state(pooled.get(track)))
    }
    return move_data_to_device(states, CPU)


def restore_tracks(tracks: Sequence[Track], saved: dict[str, Any], device: torch.device, rank: int) -> None:
    """Monitors that are new, or that now watch something else, start afresh."""
    changed = []
    for track in tracks:
        if state := saved.get(_name(track)):
            if state["subject"] == _subject(track):
                track.restore(move_data_to_device(state, device), rank == 0)
            else:
                changed.append(track.job.label)
    if changed:
        log.warning(
            "These monitors watch something else than in the checkpoint, and start afresh: %s", abridge(changed, 8)
        )
