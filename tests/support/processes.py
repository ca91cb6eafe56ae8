"""Runs programs the way a user does: in a process of their own."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

REPO = Path(__file__).resolve().parents[2]
FSDP2_RUNS_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # not in torch 2.6


def loopback() -> dict[str, str]:
    """The environment in which ranks talk over the loopback interface, and meet at a free port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


def run(
    *command: str | Path,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    exit_code: int = 0,
    timeout: float = 180,
) -> str:
    """Run `command`, with `env` added to the environment, and return its stdout and stderr together."""
    argv = [str(part) for part in command]
    with subprocess.Popen(
        argv,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # a process group of its own, so that a timeout also ends its workers
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
            raise AssertionError(f"{shlex.join(argv)} still ran after {timeout} s:\n{output}") from None
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == exit_code, (
        f"{shlex.join(argv)} exited with {process.returncode}, not {exit_code}:\n{output}"
    )
    return output


def run_python(*args: str | Path, **options) -> str:
    """`run` with this interpreter: `run_python("train.py", "seed=1")` or `run_python("-c", source)`."""
    return run(sys.executable, *args, **options)
