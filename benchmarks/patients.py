"""Small trainings for the doctor: each buggy one has the `kind` of its bug, and each sound one resembles some bug."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn

WORDS, TIME, WIDTH, SAMPLES = 24, 10, 16, 16


def vectors(step: int) -> list[Tensor]:
    x = torch.randn(SAMPLES, 8)
    return [x, x[:, :3].argmax(1)]


def images(step: int) -> list[Tensor]:
    x = torch.rand(SAMPLES, 3, 6, 6)
    return [x, x.mean((2, 3)).argmax(1)]


def sequences(step: int) -> list[Tensor]:
    x = torch.randint(WORDS, (SAMPLES, TIME))
    return [x, x[:, 0] % 3]


def classify(net: Any, batch: Any) -> Tensor:
    return F.cross_entropy(net(batch[0]), batch[1])


def next_token(net: Any, batch: Any) -> Tensor:
    return F.cross_entropy(net(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())


def mlp(*middle: nn.Module, last: tuple[nn.Module, ...] = (), outputs: int = 3) -> nn.Sequential:
    return nn.Sequential(nn.Linear(8, WIDTH), *(middle or [nn.ReLU()]), nn.Linear(WIDTH, outputs), *last)


def cnn(*middle: nn.Module) -> nn.Sequential:
    stem = nn.Conv2d(3, 8, 3), *(middle or [nn.BatchNorm2d(8), nn.ReLU()])
    return nn.Sequential(*stem, nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))


class Wired(nn.Module):
    """Named layers, and a function that calls them."""

    def __init__(self, wiring: Callable[[Any, Tensor], Tensor], **layers: Any) -> None:
        super().__init__()
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x: Tensor) -> Tensor:
        return self.wiring(self, x)


def two_layers(wiring: Callable[[Any, Tensor], Tensor], **more: Any) -> Wired:
    return Wired(wiring, body=nn.Linear(8, WIDTH), head=nn.Linear(WIDTH, 3), **more)


def transformer(reach: int | None, batch_first: bool = True, pooled: bool = False) -> Wired:
    """A position sees `reach` tokens ahead, or all of them."""

    def wiring(net: Any, tokens: Tensor) -> Tensor:
        mask = None if reach is None else tokens.new_ones(2 * [tokens.size(1)], dtype=torch.bool).triu(1 + reach)
        h = net.block(net.embed(tokens), src_mask=mask)
        return net.head(h.mean(1) if pooled else h)

    block = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=batch_first)
    return Wired(wiring, embed=nn.Embedding(WORDS, WIDTH), block=block, head=nn.Linear(WIDTH, 3 if pooled else WORDS))


def recurrent(wiring: Callable[[Any, Tensor], Tensor], outputs: int = 3, **options: Any) -> Wired:
    head = nn.Linear(WIDTH * (1 + options.get("bidirectional", False)), outputs)
    return Wired(wiring, embed=nn.Embedding(WORDS, WIDTH), rnn=nn.GRU(WIDTH, WIDTH, **options), head=head)


def hugging_face(name: str, **options: Any) -> nn.Module:
    import transformers

    model = getattr(transformers, name)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    return model(model.config_class(**sizes, vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **options))


def pretrained() -> nn.Module:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def with_lora(model: Any) -> nn.Module:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))


def own_loss(net: Any, batch: Any) -> Tensor:
    return net(input_ids=batch[0], labels=batch[0]).loss


def changed(net: nn.Module, change: Callable[[Any], object]) -> nn.Module:
    with torch.no_grad():
        change(net)
    return net


def adam(net: nn.Module, lr: float = 3e-3) -> Any:
    return torch.optim.Adam([x for x in net.parameters() if x.requires_grad], lr=lr)


def sgd(net: nn.Module, lr: float) -> Any:
    return torch.optim.SGD(net.parameters(), lr=lr)


def warm_up(net: nn.Module, interval: str) -> Any:
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer := adam(net), lambda step: min(1.0, step / 1000))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": interval}}


@dataclass
class Case:
    """`kind` is that of the bug, or `None`."""

    name: str
    kind: str | None
    net: Callable[[], nn.Module] = mlp
    loss: Callable[[Any, Any], Tensor] = classify
    data: Callable[[int], Any] = vectors
    optimizer: Callable[[Any], Any] = adam
    module: Callable[["Case"], LightningModule] | None = None
    batches: int = 60
    trainer: dict[str, Any] = field(default_factory=dict)


class Patient(LightningModule):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.case, self.net = case, case.net()

    def training_step(self, batch: Any) -> Any:
        return self.case.loss(self.net, batch)

    def configure_optimizers(self) -> Any:
        return self.case.optimizer(self.net)


class NeverClears(Patient):
    def optimizer_zero_grad(self, *args: Any) -> None:
        pass


class GAN(Patient):
    def __init__(self, case: Case, clears: bool = True, detaches: bool = False) -> None:
        super().__init__(case)
        self.automatic_optimization, self.clears, self.detaches = False, clears, detaches
        self.generator = mlp(outputs=8)

    def training_step(self, batch: Any) -> None:
        fake = self.generator(torch.randn(SAMPLES, 8, device=self.device))
        ones = fake.new_ones(SAMPLES, 1)
        to_fool = fake.detach() if self.detaches else fake
        turns = [(torch.cat([batch[0], fake.detach()]), torch.cat([ones, 0 * ones])), (to_fool, ones)]
        for optimizer, (samples, labels) in zip(self.optimizers(), turns, strict=True):
            if self.clears:
                optimizer.zero_grad()
            self.manual_backward(F.binary_cross_entropy_with_logits(self.net(samples), labels))
            optimizer.step()

    def configure_optimizers(self) -> Any:
        return adam(self.net), adam(self.generator)


critic = partial(mlp, outputs=1)
