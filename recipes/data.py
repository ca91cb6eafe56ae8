"""Any file as bytes, cut into windows for next-byte prediction."""

from pathlib import Path
from pydoc_data.topics import topics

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
    """Batches of `context + 1` bytes from `path`, or from the help text that ships with Python."""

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

    def train_dataloader(self) -> DataLoader[Tensor]:
        # With replacement, so that a large file needs no permutation of all its offsets in memory.
        sampler = RandomSampler(self.train_set, replacement=True, generator=torch.Generator().manual_seed(self.seed))
        return DataLoader(self.train_set, self.batch_size, sampler=sampler)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.val_set, self.batch_size)


def _read(path: str | None) -> bytes:
    if path is None:
        return "\n".join(topics.values()).encode()
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
