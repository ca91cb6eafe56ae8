"""Running each backend's trials in a child process, and putting their results in one table."""

import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from monitorkit.kernels import stored
from monitorkit.kernels.choice import why_not_triton
from monitorkit.selftest.trials import GUARD, PRESETS, REPLAY, VALUES

_CHECKS = (VALUES, GUARD, REPLAY)
_SPARE_SECS = 600  # for the imports, the compiler and the checks

Results = dict[str, dict[str, Any]]  # by trial: its `result`, or its `failure`


def selftest(device_name: str | None, secs: float) -> tuple[str, bool]:
    """Gives the report, and whether every trial passed. On a GPU it stores the backend that `auto` is to take."""
    device = _device(device_name)
    has_triton = device.type == "cuda" and why_not_triton(device) is None
    results = {
        backend: _trials(device, backend, secs) for backend in (["torch", "triton"] if has_triton else ["torch"])
    }
    lines = [f"{stored.setting(device)}, Python {platform.python_version()}, {platform.system()}", "", *_table(results)]
    for backend, trials in results.items():
        lines += [f"{backend}, {name}: {x['failure']}" for name, x in trials.items() if "failure" in x]
    if has_triton:
        stored.store_choice(device, choice := choice_from(results))
        lines.append(f"`backend: auto` takes {choice}'s kernels here. That is stored in {stored.file()}.")
    return "\n".join(lines).rstrip(), all(map(_has_passed, results.values()))


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.device(
            "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
        )
    try:
        is_there = torch.get_device_module((device := torch.device(name)).type).is_available()
    except RuntimeError:
        is_there = False
    if not is_there:
        raise ValueError(f"torch has no device {name!r} on this machine.")
    return device


def _trials(device: torch.device, backend: str, secs: float) -> Results:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "results.jsonl")).touch()
        command = [sys.executable, "-m", "monitorkit.selftest.trials", str(device), backend, str(secs), str(file)]
        try:
            limit = _SPARE_SECS + secs * len(PRESETS)
            child = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=limit, check=False
            )
            last_words = child.stderr.strip().rpartition("\n")[2]
            ending = f"the process ended with status {child.returncode}. {last_words}".rstrip()
        except subprocess.TimeoutExpired:
            ending = "the process took too long, and was ended"
        results = {line["trial"]: line for line in map(json.loads, file.read_bytes().splitlines())}
    if missing := [name for name in (*_CHECKS, *PRESETS) if name not in results]:
        results[missing[0]] = {"failure": ending}
    return results


def _has_passed(results: Results) -> bool:
    return all("result" in results.get(name, {}) for name in (*_CHECKS, *PRESETS))


def choice_from(results: dict[str, Results]) -> str:
    """Triton's kernels, if they passed every trial and the presets cost less in all with them."""
    if not all(map(_has_passed, results.values())):
        return "torch"
    costs = {backend: sum(trials[name]["result"]["share"] for name in PRESETS) for backend, trials in results.items()}
    return "triton" if costs["triton"] < costs["torch"] else "torch"


def _table(results: dict[str, Results]) -> list[str]:
    """In Markdown, with its columns aligned."""
    rows = [["", *(f"backend: {backend}" for backend in results)]]
    for name in (*_CHECKS, *PRESETS):
        title = name if name in _CHECKS else f"cost of {name}"
        rows.append([title, *(_cell(trials.get(name)) for trials in results.values())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return [*(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows), ""]


def _cell(line: dict[str, Any] | None) -> str:
    if line is None or "failure" in line:
        return "not run" if line is None else "FAILED"
    if isinstance(result := line["result"], str):
        return f"ok, {result}"
    return f"{result['share']:+.1%} of a {1000 * result['bare_secs']:.0f} ms step"
