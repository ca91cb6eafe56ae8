"""Correct runs that resemble bugs. These cases were written without sight of the checks."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from benchmarks import unseen_common as c
from benchmarks.unseen_common import FineTuner, Run, Task, Validated, run


def frozen_backbone_in_eval_mode() -> Run:
    class Probe(Task):
        def __init__(self) -> None:
            super().__init__(nn.Linear(64, c.CLASSES))
            self.backbone = c.cnn(norm=True)[:-1].requires_grad_(False).eval()

        def forward(self, *inputs: Tensor) -> Tensor:
            with torch.no_grad():
                features = self.backbone(*inputs)
            return self.net(features)

    return run(Probe(), c.Images())


def batch_norm_with_validation() -> Run:
    sgd = partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4)
    return c.validated_run(Validated(c.cnn(norm=True), lr=0.01, optimizer=sgd), c.Images(lambda image: image))


def contrastive_pairs() -> Run:
    class SimCLR(Task):
        def loss(self, batch: Any) -> Tensor:
            left, right = (F.normalize(self(batch[0] + 0.3 * torch.randn_like(batch[0]))) for _ in range(2))
            return F.cross_entropy(left @ right.T / 0.2, torch.arange(len(left), device=self.device))

    return run(SimCLR(c.mlp(outputs=16)), c.table())


def masked_language_model() -> Run:
    def collate(rows: list[tuple[Tensor]]) -> dict[str, Tensor]:
        ids = torch.stack([row[0] for row in rows])
        hidden = torch.rand(ids.shape) < 0.2
        return {"input_ids": ids.masked_fill(hidden, c.VOCAB - 1), "labels": ids.masked_fill(~hidden, -100)}

    text = TensorDataset(c.tokens().clamp(max=c.VOCAB - 2))
    loader = DataLoader(text, batch_size=16, shuffle=True, collate_fn=collate)
    return FineTuner(c.hugging_face("bert", "MaskedLM")), loader, {"max_epochs": 2}


def bidirectional_tagger() -> Run:
    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(c.VOCAB, 16)
            self.lstm = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
            self.head = nn.Linear(32, c.CLASSES)

        def forward(self, ids: Tensor) -> Tensor:
            return self.head(self.lstm(self.embed(ids))[0]).transpose(1, 2)

    ids = c.tokens()
    return run(Task(Tagger()), TensorDataset(ids, ids.roll(-1, 1) * c.CLASSES // c.VOCAB))


def log_softmax_with_nll() -> Run:
    return run(Task(c.cnn().append(nn.LogSoftmax(dim=1)), nn.NLLLoss()), c.Images())


def sigmoid_with_plain_bce() -> Run:
    return run(Task(c.mlp(dropout=0.2).append(nn.Sigmoid()), nn.BCELoss()), c.tags())


def warmup_stepped_per_batch() -> Run:
    module = FineTuner(c.hugging_face("gpt2", "CausalLM"), warmup=25, interval="step")
    return run(module, c.plain_text(), batch_size=8, epochs=1, gradient_clip_val=1.0)


def trainer_accumulation() -> Run:
    net = nn.Sequential(c.mlp(outputs=1), nn.Flatten(0))
    return run(Task(net, nn.HuberLoss()), c.prices(), batch_size=8, epochs=3, accumulate_grad_batches=3)


def manual_accumulation() -> Run:
    class Manual(Task):
        def training_step(self, batch: Any, batch_idx: int) -> None:
            optimizer: Any = self.optimizers()
            self.manual_backward(self.loss(batch) / 2)
            if batch_idx % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    module = Manual(c.mlp())
    module.automatic_optimization = False
    return run(module, c.table(), batch_size=8)


def lora_from_zero() -> Run:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=4, lora_dropout=0.05, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(c.hugging_face("llama", "CausalLM"), adapters)
    return run(FineTuner(model), c.plain_text(), batch_size=8, epochs=1)


def many_epochs_over_small_set() -> Run:
    return Task(c.mlp()), DataLoader(c.table(48), batch_size=16), {"max_epochs": 22}


def gan() -> Run:
    class GAN(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = c.mlp(8, c.FEATURES), c.mlp(outputs=1)

        def judge(self, x: Tensor, label: float) -> Tensor:
            score = self.critic(x)
            return F.binary_cross_entropy_with_logits(score, torch.full_like(score, label))

        def update(self, optimizer: Any, loss: Tensor) -> None:
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

        def training_step(self, batch: list[Tensor], batch_idx: int) -> None:
            optimizers: Any = self.optimizers()
            fake = self.generator(torch.randn(len(batch[0]), 8, device=self.device))
            self.update(optimizers[1], self.judge(batch[0], 1.0) + self.judge(fake.detach(), 0.0))
            self.update(optimizers[0], self.judge(fake, 1.0))

        def configure_optimizers(self) -> Any:
            return [torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)) for net in (self.generator, self.critic)]

    return run(GAN(), c.table(), epochs=1)


def mean_teacher() -> Run:
    class MeanTeacher(Task):
        def __init__(self) -> None:
            super().__init__(c.mlp(dropout=0.1))
            self.teacher = deepcopy(self.net).requires_grad_(False).eval()

        def loss(self, batch: Any) -> Tensor:
            x, y = batch
            logits = self(x)
            return F.cross_entropy(logits, y) + F.mse_loss(logits.softmax(1), self.teacher(x).softmax(1))

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            for average, current in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                average.lerp_(current.detach(), 0.05)

    return run(MeanTeacher(), c.table())


def mixup_with_soft_targets() -> Run:
    class Mixup(Task):
        def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
            share, order = 0.5 + torch.rand(()) / 2, torch.randperm(len(batch[0]))
            return [share * t + (1 - share) * t[order] for t in (batch[0], F.one_hot(batch[1], c.CLASSES))]

    return run(Mixup(c.cnn()), c.Images())


def mixed_precision_with_small_rate() -> Run:
    return run(Task(c.mlp(), lr=5e-5, optimizer=torch.optim.AdamW), c.table(), precision="bf16-mixed")


def guarded_attention_dropout() -> Run:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 if net.training else 0.0, is_causal=True)

    net = c.TinyGPT(attend)
    return c.validated_run(Validated(net, c.token_loss), c.shifted_text())


def causal_convolution_language_model() -> Run:
    return run(Task(c.ConvLM(padding=2), c.token_loss), c.shifted_text())


def time_major_encoder() -> Run:
    class TimeMajor(c.SignalTransformer):
        def forward(self, x: Tensor) -> Tensor:
            return self.fc(self.encoder((self.project(x) + self.position).transpose(0, 1)).mean(0))

    return run(Task(TimeMajor(batch_first=False)), c.signals(), batch_size=c.LENGTH, max_steps=64)


def packed_sequences() -> Run:
    class Packed(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gru, self.head = nn.GRU(3, c.WIDTH), nn.Linear(c.WIDTH, c.CLASSES)

        def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
            _, hidden = self.gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            return self.head(hidden[-1])

    x, y = c.signals().tensors
    lengths = torch.randint(4, c.LENGTH + 1, (c.ROWS,))
    x[torch.arange(c.LENGTH) >= lengths[:, None]] = 0
    return run(Task(Packed()), TensorDataset(x, lengths, y))


def bytes_rescaled_in_forward() -> Run:
    class Rescaling(Task):
        def forward(self, *inputs: Tensor) -> Tensor:
            return self.net(inputs[0] / 127.5 - 1)

    images = c.Images()
    return run(Rescaling(c.cnn()), TensorDataset(images.pixels.float(), images.labels))


def oversampled_rare_class() -> Run:
    x = torch.randn(c.ROWS, c.FEATURES)
    y = (x[:, 0] > 1.6).long()
    sampler = WeightedRandomSampler((1 / y.bincount())[y].tolist(), c.ROWS)
    loader = DataLoader(TensorDataset(x, y), batch_size=16, sampler=sampler)
    return Task(c.mlp(outputs=2)), loader, {"max_epochs": 2}


def quantile_regression() -> Run:
    def pinball(predicted: Tensor, target: Tensor) -> Tensor:
        levels = predicted.new_tensor([0.1, 0.5, 0.9])
        error = target[:, None] - predicted
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return run(Task(c.mlp(outputs=3), pinball), c.prices())


def straight_through_quantizer() -> Run:
    class Quantized(Task):
        def __init__(self) -> None:
            super().__init__(c.mlp(outputs=8))
            self.decoder = c.mlp(8, c.FEATURES)

        def loss(self, batch: Any) -> Tensor:
            code = self(batch[0])
            code = code + ((code * 8).round() / 8 - code).detach()
            return F.mse_loss(self.decoder(code), batch[0])

    return run(Quantized(), c.table())


SOUND = c.cases(
    (None, [frozen_backbone_in_eval_mode, mean_teacher, lora_from_zero, straight_through_quantizer, gan]),
    (None, [batch_norm_with_validation, contrastive_pairs, mixup_with_soft_targets]),
    (None, [time_major_encoder, packed_sequences]),
    (None, [masked_language_model, bidirectional_tagger, causal_convolution_language_model, guarded_attention_dropout]),
    (None, [log_softmax_with_nll, sigmoid_with_plain_bce, quantile_regression]),
    (None, [warmup_stepped_per_batch, trainer_accumulation, manual_accumulation, mixed_precision_with_small_rate]),
    (None, [many_epochs_over_small_set, oversampled_rare_class, bytes_rescaled_in_forward]),
)
