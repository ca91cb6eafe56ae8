"""What has to happen before any of the libraries is imported. pytest loads it with `-p`."""

import os
import sys

import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL's trainers would report that they were made

try:
    import torchvision
except RuntimeError:
    # Its CUDA build cannot load its compiled ops beside a CPU build of torch, yet insists on two. No case calls any.
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchvision"]:
        del sys.modules[name]
    import torchvision  # noqa: F401
