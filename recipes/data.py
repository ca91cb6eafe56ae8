"""Any file as bytes, cut into windows for next-byte prediction."""

import math
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

HELD_OUT = 10  # one byte in this many, from the end of the text, is kept for validation


class Windows(Dataset[Tensor]):
    def __init__(self, tokens: Tensor, size: int, stride: int) -> None:
        self.windows = tokens.unfold(0, size, stride)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Tensor:
        return self.windows[index].long()


class ByteText(L.LightningDataModule):
    """Batches of `context + 1` bytes from `path`, or from the help text that ships with Python.

    Every rank draws the same batch and keeps its share, so a run is the same on any number of devices.
    """

    def __init__(self, path: str | None, context: int, batch_size: int, seed: int) -> None:
        super().__init__()
        text = _read(path)
        window = context + 1
        if len(text) < HELD_OUT * window:
            raise ValueError(
                f"{path or 'the text'} is too short: it has {len(text)} bytes, "
                f"and a context of {context} needs at least {HELD_OUT * window}"
            )
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        split = len(tokens) - len(tokens) // HELD_OUT
        self.train_set = Windows(tokens[:split], window, stride=1)
        self.val_set = Windows(tokens[split:], window, stride=context)
        self.batch_size = batch_size
        self.seed = seed

    def setup(self, stage: str) -> None:
        if self.trainer is not None and self.batch_size % self.trainer.world_size:
            raise ValueError(f"a batch of {self.batch_size} cannot be split over {self.trainer.world_size} ranks")

    def on_before_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor:
        # A last batch can be too short to give each rank a sample.
        if self.trainer is None or len(batch) < self.trainer.world_size:
            return batch
        return batch[self.trainer.global_rank :: self.trainer.world_size]

    def train_dataloader(self) -> DataLoader[Tensor]:
        # With replacement, so that a large file needs no permutation of all its offsets in memory.
        sampler = RandomSampler(self.train_set, replacement=True, generator=torch.Generator().manual_seed(self.seed))
        return DataLoader(self.train_set, self.batch_size, sampler=sampler)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size)


class NamedWindows(Dataset[dict[str, Any]]):
    def __init__(self, windows: Windows) -> None:
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"tokens": self.windows[index], "id": f"byte-{index}"}


class NamedText(ByteText):
    """Training batches are dicts, with an id for each window. For one device."""

    def __init__(self, **text: Any) -> None:
        super().__init__(**text)
        self.train_set = NamedWindows(self.train_set)  # type: ignore[assignment]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch


class CorruptText(ByteText):
    """Gives each training batch a loss weight. It is 1 but in a `corrupt` share of the steps after `clean_steps`.

    No token can make a NaN, so the damage is in the weight: NaN or `spike`, with equal chances.
    """

    def __init__(self, corrupt: float, spike: float, clean_steps: int, **text: Any) -> None:
        super().__init__(**text)
        if not 0 <= corrupt <= 1:
            raise ValueError(f"data.corrupt = {corrupt}: expected a share from 0 to 1")
        self.corrupt = corrupt
        self.spike = spike
        self.clean_steps = clean_steps

    def on_after_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor | tuple[Tensor, float]:
        if self.trainer is None or not self.trainer.training:
            return batch
        step = self.trainer.global_step
        # Seeded by the step alone, so that clean and corrupt runs see the same text, and a resume the same damage.
        dice = random.Random(f"{self.seed} {step}")
        is_corrupt = step >= self.clean_steps and dice.random() < self.corrupt
        return batch, dice.choice([math.nan, self.spike]) if is_corrupt else 1.0


def _read(path: str | None) -> bytes:
    if path is None:
        return "\n".join(topics.values()).encode()
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
