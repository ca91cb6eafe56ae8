"""`monitorkit report` on a record of ten million values."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import MIB, Result
from monitorkit.formats import FILE_NAME, FORMAT, VERSION

STEPS, STATS, LAYERS = 10_000, 10, 100

# `getrusage` would count the memory of the parent too, which holds torch.
COMMAND = """
import pathlib, monitorkit.cli
monitorkit.cli.main()
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def write_record(path: Path) -> None:
    rng = np.random.default_rng(0)
    stats, groups = [f"stat{i}" for i in range(STATS)], ["total", *(f"blocks.{i}" for i in range(LAYERS - 1))]
    with path.open("w") as file:
        print(json.dumps({"format": FORMAT, "version": VERSION, "monitors": {}}), file=file)
        print(json.dumps({"type": "layout", "id": 0, "monitor": "m", "stats": stats, "groups": groups}), file=file)
        for step in range(STEPS):
            values = rng.lognormal(size=(STATS, LAYERS)).tolist()
            print(json.dumps({"type": "values", "layout": 0, "step": step, "values": values}), file=file)


def run(backend: str) -> Iterator[Result]:
    title = f"report of {STEPS * STATS * LAYERS:,} values"
    if backend != "torch" or sys.platform != "linux":
        yield Result(title, [], "measured on Linux, under the backend torch")
        return
    with tempfile.TemporaryDirectory() as folder:
        write_record(Path(folder, FILE_NAME))
        page = Path(folder, "report.html")
        start = time.perf_counter()
        output = subprocess.check_output([sys.executable, "-c", COMMAND, "report", folder, "-o", str(page)], text=True)
        yield Result(title, [time.perf_counter() - start], "s", at_most=30)
        yield Result("  peak memory", [int(output.split()[-1]) * 1024 / MIB], "MiB", at_most=1024)
        yield Result("  page", [page.stat().st_size / 1e6], "MB", at_most=20)
