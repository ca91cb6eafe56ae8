"""The backend that `monitorkit selftest` has found to be right and fastest, for each card and set of versions."""

import json
import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from monitorkit.formats import write_whole

_VERSION = 1


def file() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "monitorkit", "selftest.json")


def setting(device: torch.device) -> str:
    """All that a result depends on, in words."""
    words = [torch.cuda.get_device_name(device) if device.type == "cuda" else device.type, f"torch {torch.__version__}"]
    for package in ("triton", "monitorkit"):
        with suppress(PackageNotFoundError):
            words.append(f"{package} {version(package)}")
    return ", ".join(words)


def _choices() -> dict[str, str]:
    """A file that cannot be read, or is a later release's, counts as none: torch's kernels are always right."""
    with suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        stored = json.loads(file().read_bytes())
        if stored["version"] == _VERSION:
            return dict(stored["backends"])
    return {}


def stored_choice(device: torch.device) -> str | None:
    choices = _choices()
    return choices.get(setting(device)) if choices else None


def store_choice(device: torch.device, backend: str) -> None:
    stored = {"version": _VERSION, "backends": _choices() | {setting(device): backend}}
    write_whole(file(), json.dumps(stored, indent=2).encode())
