"""Data and models shared by the held-out cases, which were written without sight of the checks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, StackDataset, TensorDataset, random_split

Run = tuple[LightningModule, DataLoader, dict[str, Any]]
ROWS, FEATURES, CLASSES, VOCAB, LENGTH, WIDTH = 512, 16, 4, 40, 12, 32


class Case(NamedTuple):
    name: str
    kind: str | None
    build: Callable[[], Run]


def table(rows: int = ROWS) -> TensorDataset:
    x = torch.randn(rows, FEATURES)
    return TensorDataset(x, (x @ torch.randn(FEATURES, CLASSES)).argmax(1))


def prices() -> TensorDataset:
    x = torch.randn(ROWS, FEATURES)
    return TensorDataset(x, x @ torch.randn(FEATURES) / 4 + 0.1 * torch.randn(ROWS))


def tags() -> TensorDataset:
    x = torch.randn(ROWS, FEATURES)
    return TensorDataset(x, (x @ torch.randn(FEATURES, CLASSES) > 1).float())


def signals() -> TensorDataset:
    """Three noisy sine channels per sample, labelled by frequency."""
    y = torch.randint(CLASSES, (ROWS,))
    angle = 0.4 * (y + 1)[:, None, None] * torch.arange(LENGTH)[:, None] + torch.rand(ROWS, 1, 3)
    return TensorDataset(angle.sin() + 0.2 * torch.randn_like(angle), y)


def tokens() -> Tensor:
    """Random walks over the vocabulary, so that the next token is partly predictable. Id 0 is padding."""
    return (torch.randint(VOCAB, (ROWS, 1)) + torch.randint(1, 4, (ROWS, LENGTH)).cumsum(1)) % (VOCAB - 1) + 1


def shifted_text() -> TensorDataset:
    ids = tokens()
    return TensorDataset(ids[:, :-1], ids[:, 1:])


def columns(**tensors: Any) -> Dataset:
    return StackDataset(**tensors)


def plain_text() -> Dataset:
    ids = tokens()
    return columns(input_ids=ids, labels=ids.clone())


def reviews() -> Dataset:
    ids = tokens()
    mask = (torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (ROWS, 1))).long()
    return columns(input_ids=ids * mask, attention_mask=mask, labels=ids[:, 0] % CLASSES)


class Images(Dataset):
    """Noisy 8-bit pictures, scaled to [0, 1] on loading and then transformed."""

    def __init__(self, transform: Callable[[Tensor], Tensor] = lambda x: (x - 0.5) / 0.25) -> None:
        self.labels = torch.randint(CLASSES, (ROWS,))
        looks = 70 * torch.rand(CLASSES, 3, 1, 1) + 70 * torch.rand(CLASSES, 3, 8, 8)
        self.pixels = (looks[self.labels] + 115 * torch.rand(ROWS, 3, 8, 8)).byte()
        self.transform = transform

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.pixels[index] / 255), self.labels[index]


def mlp(inputs: int = FEATURES, outputs: int = CLASSES, dropout: float = 0.0) -> nn.Sequential:
    noise = [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), *noise, nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs)
    )


def cnn(outputs: int = CLASSES, norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in ((3, 8), (8, 16)):
        layers.append(nn.Conv2d(before, after, 3, padding=1, bias=not norm))
        if norm:
            layers.append(nn.BatchNorm2d(after))
        layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, outputs))


def hugging_face(family: str, task: str, **options: Any) -> Any:
    """A one-layer model with random weights, as in hugging_face("bert", "MaskedLM")."""
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, max_position_embeddings=LENGTH, **sizes, **special, **options
    )
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


class Recurrent(nn.Module):
    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn
        self.fc = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.rnn(x)[0][:, -1])


class SignalTransformer(nn.Module):
    def __init__(self, batch_first: bool = True) -> None:
        super().__init__()
        self.project = nn.Linear(3, WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.encoder = nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=batch_first)
        self.fc = nn.Linear(WIDTH, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.encoder(self.project(x) + self.position).mean(1))


class TinyGPT(nn.Module):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attend = attend
        self.embed, self.position = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position(torch.arange(ids.size(1), device=ids.device))
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attend(q, k, v).transpose(1, 2).flatten(2)
        return self.head(x + self.feed(x))


class ConvLM(nn.Module):
    def __init__(self, padding: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.conv = nn.Conv1d(WIDTH, 2 * WIDTH, 3, padding=padding)
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.conv(self.embed(ids).transpose(1, 2))[..., : ids.size(1)]
        return self.head(F.glu(hidden, dim=1).transpose(1, 2))


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.reshape(-1, VOCAB), targets.reshape(-1))


class Task(LightningModule):
    """A network, a criterion and an optimizer, for batches of (*inputs, target)."""

    def __init__(
        self,
        net: nn.Module,
        criterion: Callable[..., Tensor] = F.cross_entropy,
        lr: float = 3e-3,
        optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    ) -> None:
        super().__init__()
        self.net, self.criterion, self.lr, self.make_optimizer = net, criterion, lr, optimizer

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.net(*inputs)

    def loss(self, batch: Any) -> Tensor:
        *inputs, target = batch
        return self.criterion(self(*inputs), target)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        loss = self.loss(batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad], lr=self.lr)


class Validated(Task):
    held_out: Dataset

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, batch_size=16)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch))


class FineTuner(LightningModule):
    """A Hugging Face model that computes its own loss, with an optional warm-up."""

    def __init__(self, model: nn.Module, lr: float = 1e-3, warmup: int = 0, interval: str | None = None) -> None:
        super().__init__()
        self.model, self.lr, self.warmup, self.interval = model, lr, warmup, interval

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> dict[str, Tensor]:
        return {"loss": self.model(**batch).loss}

    def configure_optimizers(self) -> Any:
        from transformers import get_linear_schedule_with_warmup

        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        if not self.warmup:
            return optimizer
        schedule = get_linear_schedule_with_warmup(optimizer, self.warmup, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": self.interval} if self.interval else schedule]


def run(module: LightningModule, data: Dataset, batch_size: int = 16, epochs: int = 2, **trainer: Any) -> Run:
    return module, DataLoader(data, batch_size=batch_size, shuffle=True), {"max_epochs": epochs, **trainer}


def validated_run(module: Validated, data: Dataset) -> Run:
    train, module.held_out = random_split(data, [ROWS - 32, 32])
    return run(module, train, batch_size=15)


def cases(*groups: tuple[str | None, list[Callable[[], Run]]]) -> list[Case]:
    return [Case(build.__name__, kind, build) for kind, builds in groups for build in builds]
