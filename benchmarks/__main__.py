"""python -m benchmarks [SUITE ...]"""

import argparse
import logging
import warnings
from importlib import import_module

import torch

from benchmarks.measure import DEVICE

SUITES = ("weights", "activations", "guards")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"torch {torch.__version__}, {hardware}")
    for suite in suites:
        print(f"\n{suite}")
        for result in import_module(f"benchmarks.{suite}").run():
            print(f"  {result}", flush=True)


if __name__ == "__main__":
    main()
