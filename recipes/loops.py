"""python recipes/loops.py [plain | fabric | accelerate | transformers]

Trains the recipe's GPT under the same presets in a loop that is not Lightning's Trainer.
"""

import argparse
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from data import ByteText
from gpt import VOCABULARY, Transformer
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

import monitorkit

PRESETS = ["health", "doctor", "autopsy"]


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.transformer = Transformer(context=32, width=32, depth=2, heads=2)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.transformer(tokens[:, :-1]))
        return {"loss": F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())}


def plain(model: nn.Module, optimizer: Any, text: ByteText, steps: int, dir: str) -> None:
    with monitorkit.attach(model, optimizer, PRESETS, dir=dir) as monitor:
        for tokens in islice(text.train_dataloader(), steps):
            loss = model(tokens)["loss"]
            loss.backward()
            monitor.observe(loss)
            clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def fabric(model: Any, optimizer: Any, text: ByteText, steps: int, dir: str) -> None:
    from lightning import Fabric

    fabric = Fabric(devices=1, precision="bf16-mixed")
    model, optimizer = fabric.setup(model, optimizer)
    with monitorkit.attach(model, optimizer, PRESETS, dir=dir) as monitor:
        for tokens in islice(text.train_dataloader(), steps):
            loss = model(fabric.to_device(tokens))["loss"]
            fabric.backward(loss)
            monitor.observe(loss)
            optimizer.step()
            optimizer.zero_grad()


def accelerate(model: Any, optimizer: Any, text: ByteText, steps: int, dir: str) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, optimizer)
    with monitorkit.attach(model, optimizer, PRESETS, dir=dir) as monitor:
        for tokens in islice(text.train_dataloader(), 2 * steps):
            with accelerator.accumulate(model):
                loss = model(tokens.to(accelerator.device))["loss"]
                accelerator.backward(loss)
                monitor.observe(loss)
                optimizer.step()
                optimizer.zero_grad()


def transformers(model: nn.Module, optimizer: Any, text: ByteText, steps: int, dir: str) -> None:
    from transformers import Trainer, TrainingArguments

    Trainer(
        model,
        TrainingArguments(dir, max_steps=steps, save_strategy="no", report_to="none", dataloader_pin_memory=False),
        train_dataset=torch.utils.data.StackDataset(tokens=text.train_set),
        optimizers=(optimizer, None),
        callbacks=[monitorkit.TransformersCallback.from_preset(PRESETS, dir=dir)],
    ).train()


def main() -> None:
    loops = {loop.__name__: loop for loop in (plain, fabric, accelerate, transformers)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("loop", choices=loops, nargs="?", default="plain")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    torch.manual_seed(0)
    model, folder = LanguageModel(), f"outputs/{args.loop}"
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loops[args.loop](model, optimizer, ByteText(None, context=32, batch_size=8, seed=0), args.steps, folder)
    print(f"To see it: monitorkit status {folder}")


if __name__ == "__main__":
    main()
