"""Training monitors for Lightning: configured with Hydra, computed on the device, logged to W&B."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monitorkit.errors import ConfigError, MonitorError
    from monitorkit.orchestrator import MonitorOrchestrator
    from monitorkit.report.load import load

__all__ = ["ConfigError", "MonitorError", "MonitorOrchestrator", "load"]

# Imported on first use: the Hydra plugin and the readers of a finished run must not pay for torch.
_HOMES = {
    "ConfigError": "errors",
    "MonitorError": "errors",
    "MonitorOrchestrator": "orchestrator",
    "load": "report.load",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
