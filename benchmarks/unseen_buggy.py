"""Runs with exactly one bug each. These cases were written without sight of the checks."""

import math
from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks import unseen_common as c
from benchmarks.unseen_common import FineTuner, Run, Task, Validated, run


def head_replaced_after_optimizer() -> Run:
    class Transfer(Task):
        def __init__(self) -> None:
            backbone = c.cnn(outputs=10, norm=True)
            super().__init__(backbone)
            self.sgd = torch.optim.SGD(backbone.parameters(), lr=0.02, momentum=0.9)
            backbone[-1] = nn.Linear(64, c.CLASSES)

        def configure_optimizers(self) -> Any:
            return self.sgd

    return run(Transfer(), c.Images())


def decay_groups_miss_positions() -> Run:
    class Grouped(Task):
        def configure_optimizers(self) -> Any:
            decay = [p for name, p in self.named_parameters() if name.endswith("weight")]
            no_decay = [p for name, p in self.named_parameters() if name.endswith("bias")]
            groups: list[dict[str, Any]] = [{"params": decay}, {"params": no_decay, "weight_decay": 0.0}]
            return torch.optim.AdamW(groups, lr=self.lr)

    return run(Grouped(c.SignalTransformer()), c.signals())


def hidden_state_data() -> Run:
    class LastState(c.Recurrent):
        def forward(self, x: Tensor) -> Tensor:
            _, (hidden, _) = self.rnn(x)
            return self.fc(hidden.data[-1])

    return run(Task(LastState(nn.LSTM(3, c.WIDTH, batch_first=True))), c.signals())


def leftover_no_grad_on_image_tower() -> Run:
    class Fusion(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.image, self.meta, self.head = c.cnn(8), c.mlp(outputs=8), nn.Linear(16, c.CLASSES)

        @torch.no_grad()
        def encode_image(self, image: Tensor) -> Tensor:
            return self.image(image)

        def forward(self, image: Tensor, meta: Tensor) -> Tensor:
            return self.head(torch.cat([self.encode_image(image), self.meta(meta)], dim=1))

    images = c.Images()
    meta = torch.randn(c.ROWS, c.FEATURES) + F.one_hot(images.labels, c.FEATURES)
    return run(Task(Fusion()), TensorDataset(images.pixels / 255, meta, images.labels))


def llama_in_true_bf16() -> Run:
    module = FineTuner(c.hugging_face("llama", "CausalLM"), lr=1e-5)
    return run(module, c.plain_text(), batch_size=8, epochs=1, precision="bf16-true")


def embedding_table_in_bf16() -> Run:
    class WordModel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Embedding(c.VOCAB, c.WIDTH, dtype=torch.bfloat16)
            self.gru = nn.GRU(c.WIDTH, c.WIDTH, batch_first=True)
            self.head = nn.Linear(c.WIDTH, c.VOCAB)

        def forward(self, ids: Tensor) -> Tensor:
            return self.head(self.gru(self.embed(ids).float())[0])

    return run(Task(WordModel(), c.token_loss, lr=1e-4), c.shifted_text())


def manual_step_without_zero_grad() -> Run:
    class Manual(Task):
        def training_step(self, batch: Any, batch_idx: int) -> None:
            optimizer: Any = self.optimizers()
            loss = self.loss(batch)
            self.manual_backward(loss)
            optimizer.step()
            self.log("loss", loss)

    module = Manual(c.mlp(), lr=1e-3)
    module.automatic_optimization = False
    return run(module, c.table())


def warmup_stepped_per_epoch() -> Run:
    module = FineTuner(c.hugging_face("gpt2", "CausalLM"), warmup=10)
    return run(module, c.plain_text(), batch_size=8, epochs=1)


def from_pretrained_never_set_to_train() -> Run:
    source = c.hugging_face("bert", "SequenceClassification", num_labels=c.CLASSES)
    with TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        model = type(source).from_pretrained(folder)
    return run(FineTuner(model), c.reviews())


def preview_leaves_eval_mode() -> Run:
    class Previewing(Task):
        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            if batch_idx % 10 == 9:
                self.eval()
                with torch.no_grad():
                    self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    return run(Previewing(c.cnn(norm=True)), c.Images())


def functional_dropout() -> Run:
    class Net(c.Recurrent):
        def forward(self, x: Tensor) -> Tensor:
            return self.fc(F.dropout(self.rnn(x)[0].mean(1), p=0.3))

    return c.validated_run(Validated(Net(nn.GRU(3, c.WIDTH, batch_first=True))), c.signals())


def attention_dropout_always_on() -> Run:
    net = c.TinyGPT(partial(F.scaled_dot_product_attention, dropout_p=0.1, is_causal=True))
    return c.validated_run(Validated(net, c.token_loss), c.shifted_text())


def softmax_before_cross_entropy() -> Run:
    class Classifier(Task):
        def forward(self, *inputs: Tensor) -> Tensor:
            return F.softmax(self.net(*inputs), dim=1)

    return run(Classifier(c.cnn(), nn.CrossEntropyLoss(label_smoothing=0.05)), c.Images())


def sigmoid_before_bce_with_logits() -> Run:
    return run(Task(c.mlp(dropout=0.1).append(nn.Sigmoid()), nn.BCEWithLogitsLoss()), c.tags())


def column_against_vector() -> Run:
    return run(Task(c.mlp(outputs=1), nn.MSELoss()), c.prices())


def encoder_without_batch_first() -> Run:
    return run(Task(c.SignalTransformer(batch_first=False)), c.signals())


def view_in_place_of_transpose() -> Run:
    class TimeMajor(c.Recurrent):
        def forward(self, x: Tensor) -> Tensor:
            output, _ = self.rnn(x.view(x.size(1), x.size(0), -1))
            return self.fc(output[-1])

    return run(Task(TimeMajor(nn.LSTM(3, c.WIDTH))), c.signals())


def float_causal_mask() -> Run:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A float mask is added to the scores, so ones and zeros hide nothing.
        return F.scaled_dot_product_attention(q, k, v, attn_mask=q.new_ones(q.size(2), q.size(2)).tril())

    return run(Task(c.TinyGPT(attend), c.token_loss), c.shifted_text())


def centred_convolution_language_model() -> Run:
    return run(Task(c.ConvLM(padding=1), c.token_loss), c.shifted_text())


def images_divided_twice() -> Run:
    return run(Task(c.cnn()), c.Images(lambda image: image / 255.0))


def raw_currency_columns() -> Run:
    x, y = c.table().tensors
    x[:, 0] = 52_000 + 14_000 * x[:, 0]
    x[:, 1] = 310_000 + 70_000 * x[:, 1]
    return run(Task(c.mlp(), lr=1e-3), TensorDataset(x, y))


def stream_rereads_first_page() -> Run:
    class Pages(IterableDataset):
        def __init__(self) -> None:
            self.rows = c.table(1024)

        def fetch(self, limit: int, offset: int = 0) -> Iterator[tuple[Tensor, ...]]:
            return (self.rows[i] for i in range(offset, offset + limit))

        def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
            for _offset in range(0, len(self.rows), 128):
                yield from self.fetch(limit=128)

    return Task(c.mlp()), DataLoader(Pages(), batch_size=16), {"max_epochs": 1}


def prior_bias_on_hidden_layer() -> Run:
    net = c.cnn()
    # The focal-loss prior is meant for the output layer, but lands on the last convolution.
    last: Any = [layer for layer in net if isinstance(layer, nn.Conv2d)][-1]
    nn.init.constant_(last.bias, -math.log(99))
    return run(Task(net, lr=1e-3), c.Images())


def summed_loss_with_rate_for_mean() -> Run:
    net = nn.Sequential(nn.Linear(c.FEATURES, 1), nn.Flatten(0))
    module = Task(net, nn.MSELoss(reduction="sum"), lr=0.023, optimizer=torch.optim.SGD)
    return run(module, c.prices(), batch_size=32, epochs=4)


BUGGY = c.cases(
    ("not_in_optimizer", [head_replaced_after_optimizer, decay_groups_miss_positions]),
    ("no_gradient", [hidden_state_data, leftover_no_grad_on_image_tower]),
    ("updates_lost", [llama_in_true_bf16, embedding_table_in_bf16]),
    ("stale_gradients", [manual_step_without_zero_grad]),
    ("zero_lr", [warmup_stepped_per_epoch]),
    ("eval_mode", [from_pretrained_never_set_to_train, preview_leaves_eval_mode]),
    ("random_eval", [functional_dropout, attention_dropout_always_on]),
    ("softmax_twice", [softmax_before_cross_entropy, sigmoid_before_bce_with_logits]),
    ("loss_broadcast", [column_against_vector]),
    ("sample_mixing", [encoder_without_batch_first, view_in_place_of_transpose]),
    ("future_leak", [float_causal_mask, centred_convolution_language_model]),
    ("input_scale", [images_divided_twice, raw_currency_columns]),
    ("repeated_batches", [stream_rereads_first_page]),
    ("dead_units", [prior_bias_on_hidden_layer]),
    ("diverging", [summed_loss_with_rate_for_mean]),
)
