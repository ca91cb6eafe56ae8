"""A small GPT over bytes. Nothing in it knows that it is monitored."""

import math

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

VOCABULARY = 256


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qk_layernorm: bool) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot be split into {heads} heads")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = nn.LayerNorm(width // heads, bias=False) if qk_layernorm else None
        self.k_norm = nn.LayerNorm(width // heads, bias=False) if qk_layernorm else None
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each of the three is (batch, heads, time, width / heads).
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(attended.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc = nn.Linear(width, 4 * width)
        self.act = nn.GELU()
        self.proj = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.act(self.fc(x)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, qk_layernorm: bool) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.attn = Attention(width, heads, qk_layernorm)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = MLP(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Transformer(nn.Module):
    """Bytes to hidden states, under GPT-2's layer names."""

    def __init__(self, context: int, width: int, depth: int, heads: int, qk_layernorm: bool = False) -> None:
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, width)
        self.wpe = nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(width, heads, qk_layernorm) for _ in range(depth))
        self.ln_f = nn.LayerNorm(width)
        # The default of 1 would drown out what the blocks add to the residual stream.
        nn.init.normal_(self.wte.weight, std=0.1)
        nn.init.normal_(self.wpe.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)


class GPT(L.LightningModule):
    """Predicts the next byte. Trains with AdamW: a linear warm-up, then a cosine down to a tenth of `lr`.

    Args:
        qk_layernorm: Normalise each head's queries and keys, which keeps the attention logits small.
        z_loss: The weight of (log Z)^2 in the training loss, which keeps the output logits from drifting.
        eps: Adam's epsilon.
        independent_decay: At the peak of the schedule a step decays the weights by `weight_decay`, whatever the rate.
            Otherwise it is by `lr * weight_decay`, as in torch.
    """

    def __init__(
        self,
        context: int,
        width: int,
        depth: int,
        heads: int,
        lr: float,
        weight_decay: float,
        warmup_steps: int,
        qk_layernorm: bool = False,
        z_loss: float = 0.0,
        eps: float = 1e-8,
        independent_decay: bool = False,
    ) -> None:
        super().__init__()
        if independent_decay and lr <= 0:
            raise ValueError(f"a decay that is independent of the rate needs a rate above 0, not {lr}")
        self.transformer = Transformer(context, width, depth, heads, qk_layernorm)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        self.lr = lr
        self.weight_decay = weight_decay / lr if independent_decay else weight_decay
        self.warmup_steps = warmup_steps
        self.z_loss = z_loss
        self.eps = eps

    def configure_model(self) -> None:
        if self.device_mesh is not None:  # only `ModelParallelStrategy` makes one
            for module in (*self.transformer.h, self.transformer, self.lm_head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lm_head(self.transformer(tokens))

    def loss(self, tokens: Tensor, z_loss: float = 0.0) -> Tensor:
        logits = self(tokens[:, :-1]).flatten(0, 1)
        loss = F.cross_entropy(logits, tokens[:, 1:].flatten())
        return loss + z_loss * logits.float().logsumexp(-1).square().mean() if z_loss else loss

    def training_step(self, batch: Tensor | tuple[Tensor, float]) -> Tensor:
        tokens, weight = (batch, 1.0) if isinstance(batch, Tensor) else batch
        loss = weight * self.loss(tokens, self.z_loss)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val/loss", self.loss(tokens), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        matrices = [p for p in self.parameters() if p.ndim >= 2]
        vectors = [p for p in self.parameters() if p.ndim < 2]
        optimizer = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": self.weight_decay}, {"params": vectors, "weight_decay": 0.0}],
            lr=self.lr,
            betas=(0.9, 0.95),
            eps=self.eps,
        )
        decay_steps = max(1, self.trainer.estimated_stepping_batches - self.warmup_steps)

        def factor(step: int) -> float:
            if step < self.warmup_steps:
                return (step + 1) / self.warmup_steps
            return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - self.warmup_steps) / decay_steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
