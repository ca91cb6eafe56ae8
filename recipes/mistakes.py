"""The recipe's GPT with the mistakes that people make, for the autopsy and the doctor to find."""

from typing import Any

import torch
import torch.nn.functional as F
from gpt import GPT
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor


class LettersOnly(GPT):
    """Scores each window on its letters alone. That is 0/0 for the rare one that has none, as in a table's border."""

    def training_step(self, batch: Any) -> Tensor:
        inputs, targets = batch["tokens"][:, :-1], batch["tokens"][:, 1:]
        losses = F.cross_entropy(self(inputs).mT, targets, reduction="none")
        is_letter = (targets >= ord("a")) & (targets <= ord("z"))
        per_window = (losses * is_letter).sum(1) / is_letter.sum(1)
        return per_window.mean()


class ThreeBugs(GPT):
    """It trains without an error, and its loss even falls."""

    def forward(self, tokens: Tensor) -> Tensor:
        body = self.transformer
        x = body.wte(tokens) + body.wpe(torch.arange(tokens.size(1), device=tokens.device)).detach()
        for block in body.h:
            x = block(x)
        return self.lm_head(body.ln_f(x)).softmax(-1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return torch.optim.AdamW(self.transformer.parameters(), lr=self.lr)
