"""python -m tests.distributed.ranks RANKS [PATTERN]

Runs the cases for that many ranks in turn, each in a folder of its own under the current one.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import re
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from tests.distributed import cases


def run_case(folder, case, rank):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    started = time.monotonic()
    try:
        outcome = case(), None
    except Exception:
        outcome = None, traceback.format_exc()
    (folder / f"outcome{rank}.pickle").write_bytes(pickle.dumps(outcome))
    print(f"{folder.name} on rank {rank}: {time.monotonic() - started:.1f} s", flush=True)


def run_rank(root, rank, ranks, pattern):
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes exist
    store = (root / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60))
    for name, (size, case) in cases.CASES.items():
        if size == ranks and re.search(pattern, name):
            run_case(root / name, case, rank)
            dist.barrier()
    dist.destroy_process_group()


def main(ranks, pattern=""):
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    # A fork saves each rank the seconds that the imports take.
    gc.freeze()
    fork = multiprocessing.get_context("fork")
    workers = [
        fork.Process(target=run_rank, args=(Path.cwd(), rank, int(ranks), pattern)) for rank in range(int(ranks))
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
