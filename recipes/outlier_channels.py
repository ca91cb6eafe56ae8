"""python recipes/outlier_channels.py

Runs a pretrained language model over Python's own help text, prints each block's largest channels, and saves the
per-channel ranges and norms that quantisation and pruning need. It needs `transformers`. Some variations:

    python recipes/outlier_channels.py model.name=openai-community/gpt2 top=5
    python recipes/outlier_channels.py model.name=path/to/folder model.dtype=bfloat16
    python recipes/outlier_channels.py data.path=book.txt data.samples=128 data.context=512
    python recipes/outlier_channels.py monitors.channel_range=null +monitors=[capture_features]
"""

import sys
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import hydra
import lightning as L
import rich
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from rich.table import Column, Table
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import monitorkit


class BadInput(Exception):
    """A fault in what the user asked for, which needs no traceback."""


class LanguageModel(L.LightningModule):
    """In the saved files, a layer's name is `model.` and then its name in the Hugging Face model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def validation_step(self, batch: list[Tensor]) -> None:
        self.model(input_ids=batch[0], use_cache=False)


def read_text(path: str | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        return Path(path).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise BadInput(f"cannot read {path}: {error}") from error


def spread_samples(tokens: list[int], context: int, count: int) -> Tensor:
    """Up to `count` windows from all over the text. They are full, so no padding enters the statistics."""
    if len(tokens) < context:
        raise BadInput(f"the text has {len(tokens)} tokens, and data.context needs {context}")
    windows = torch.tensor(tokens).unfold(0, context, context)
    return windows[:: max(1, len(windows) // count)][:count]


def largest_channels(blocks: dict[str, dict[str, Tensor]], top: int) -> Table:
    numbers = ["median", "max/median", *(f"#{place + 1}" for place in range(top))]
    table = Table(
        Column("block", overflow="fold"),
        *(Column(header, justify="right", overflow="fold") for header in numbers),
        title="Largest magnitude in each block's output (channel: value)",
        title_justify="left",
        box=None,
        padding=(0, 2, 0, 0),
    )
    for name, stats in blocks.items():
        absmax = stats["absmax"]
        median = absmax.median()
        largest = (f"{channel}: {absmax[channel]:.4g}" for channel in absmax.argsort(descending=True)[:top].tolist())
        table.add_row(name, f"{median:.4g}", f"{absmax.max() / median:.1f}", *largest)
    return table


def calibrate(cfg: DictConfig) -> None:
    sizes = {"top": cfg.top} | {f"data.{name}": cfg.data[name] for name in ("context", "samples", "batch_size")}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise BadInput(f"{name} = {size}: expected a whole number, 1 or more")
    text = read_text(cfg.data.path)
    try:
        model = AutoModelForCausalLM.from_pretrained(cfg.model.name, dtype=cfg.model.dtype)
        tokenizer = AutoTokenizer.from_pretrained(cfg.model.name)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot load {cfg.model.name} as a causal language model: {error}") from error
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions and cfg.data.context > positions:
        raise BadInput(f"data.context = {cfg.data.context}: {cfg.model.name} has only {positions} positions")
    samples = spread_samples(tokenizer(text, verbose=False)["input_ids"], cfg.data.context, cfg.data.samples)

    orchestrator = instantiate(cfg.callbacks.monitorkit)
    trainer = instantiate(cfg.trainer, _partial_=True)(callbacks=[orchestrator])
    trainer.validate(LanguageModel(model), DataLoader(TensorDataset(samples), cfg.data.batch_size), verbose=False)

    if orchestrator.run_dir is not None:  # a dry run writes nothing
        if cfg.monitors.get("block_channels"):
            rich.print("", largest_channels(orchestrator.channels("block_channels"), cfg.top))
        print(f"\nCalibration files, from {samples.numel():,} tokens:")
        for path in sorted(orchestrator.run_dir.glob("*/*.safetensors")):
            print(f"  {path}")


@hydra.main(config_path="conf", config_name="outlier_channels", version_base="1.3")
def main(cfg: DictConfig) -> None:
    # The data is in memory, where workers would only slow it down.
    warnings.filterwarnings("ignore", ".*does not have many workers")
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning's own use of a name that torch deprecates
    try:
        calibrate(cfg)
    except monitorkit.ConfigError as error:
        sys.exit(str(error))
    except BadInput as error:
        sys.exit(f"Bad config: {error}")


if __name__ == "__main__":
    main()
