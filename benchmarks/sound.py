"""Trainings with no bug, each of which resembles one."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.patients import (
    GAN,
    SAMPLES,
    WIDTH,
    WORDS,
    Case,
    Wired,
    adam,
    changed,
    classify,
    cnn,
    critic,
    hugging_face,
    images,
    mlp,
    next_token,
    own_loss,
    pretrained,
    recurrent,
    sequences,
    transformer,
    two_layers,
    warm_up,
    with_lora,
)


def _contrastive(net: Any, batch: Any) -> Tensor:
    a, b = (F.normalize(net(batch[0] + 0.1 * torch.randn_like(batch[0]))) for _ in range(2))
    return F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a), device=a.device))


def _mixup(net: Any, batch: Any) -> Tensor:
    x, y = batch
    order = torch.randperm(len(x))
    logits = net(0.7 * x + 0.3 * x[order])
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y[order])


def _masked_tokens(net: Any, batch: Any) -> Tensor:
    hidden = torch.rand(batch[0].shape, device=batch[0].device) < 0.3
    return net(input_ids=batch[0].masked_fill(hidden, 1), labels=batch[0].masked_fill(~hidden, -100)).loss


def _vae(net: Any, x: Tensor) -> Tensor:
    h = net.body(x)
    return net.head(h + 0.1 * torch.randn_like(h))


def _distil(net: Any, batch: Any) -> Tensor:
    with torch.no_grad():
        wanted = net.teacher(batch[0]).softmax(1)
    return F.kl_div(net(batch[0]).log_softmax(1), wanted, reduction="batchmean")


def _ranking(net: Any, batch: Any) -> Tensor:
    scores, wanted = net(batch[0]), batch[0][:, 0]
    return (1 - (scores - scores[:, 0]) * (wanted[:, None] - wanted).sign()).relu().mean()


def _frozen(is_held: bool) -> nn.Module:
    return nn.Sequential(cnn().eval().requires_grad_(is_held), nn.Linear(3, 3))


def _time_first(step: int) -> list[Tensor]:
    tokens = sequences(step)[0].T
    return [tokens[:-1], tokens[1:]]


def _over_time(net: Any, tokens: Tensor) -> Tensor:
    return net.head(net.rnn(net.embed(tokens))[0])


def _two_groups(net: Any) -> Any:
    return torch.optim.Adam([{"params": net[0].parameters(), "lr": 0.0}, {"params": net[2].parameters()}])


def _with_copy() -> nn.Module:
    net = mlp()
    return Wired(lambda both, x: both.now(x), now=net, later=copy.deepcopy(net))


def _encoder_and_head() -> nn.Module:
    layers = {"bert": hugging_face("BertModel"), "head": nn.Linear(WIDTH, 3)}
    return Wired(lambda net, x: net.head(net.bert(x).last_hidden_state[:, 0]), **layers)


CASES = [
    Case("an MLP", None),
    Case("dropout", None, lambda: mlp(nn.ReLU(), nn.Dropout(0.5))),
    Case(
        "functional dropout, done right",
        None,
        lambda: two_layers(lambda n, x: n.head(F.dropout(n.body(x), 0.2, n.training))),
    ),
    Case("a CNN with batch norm", None, cnn, data=images),
    Case("batch norm without running statistics", None, lambda: mlp(nn.BatchNorm1d(WIDTH, track_running_stats=False))),
    Case("batch norm with frozen statistics", None, lambda: changed(cnn(), lambda net: net[1].eval()), data=images),
    Case("a frozen backbone in eval mode", None, lambda: _frozen(False), data=images),
    Case(
        "the same, only left out of the optimizer",
        None,
        lambda: _frozen(True),
        data=images,
        optimizer=lambda net: adam(net[1]),
    ),
    Case("a teacher under no_grad", None, lambda: two_layers(lambda n, x: n.head(n.body(x)), teacher=mlp()), _distil),
    Case("BERT's unused pooler", None, _encoder_and_head, data=sequences),
    Case(
        "a target network by any name",
        None,
        _with_copy,
        lambda net, b: F.mse_loss(net(b[0]), net.later(b[0] + 1).detach()),
    ),
    Case("messages along a graph", None, lambda: two_layers(lambda n, x: n.head(n.body(x).roll(1, 0) + n.body(x)))),
    Case("quantiles in pairs", None, loss=lambda net, b: F.smooth_l1_loss(net(b[0])[:, :, None], b[0][:, None, :3])),
    Case("a contrastive loss", None, partial(mlp, outputs=8), _contrastive),
    Case("mixup", None, loss=_mixup),
    Case("centring over the batch", None, lambda: two_layers(lambda n, x: n.head((h := n.body(x)) - h.mean(0)))),
    Case("a VAE's noise", None, lambda: two_layers(_vae)),
    Case("a bidirectional encoder", None, lambda: transformer(None, pooled=True), data=sequences),
    Case("masked language modelling", None, lambda: hugging_face("BertForMaskedLM"), _masked_tokens, sequences),
    Case("a causal Transformer", None, lambda: transformer(0), next_token, sequences),
    Case("GPT-2", None, lambda: hugging_face("GPT2LMHeadModel"), own_loss, sequences),
    Case("Mixtral", None, lambda: hugging_face("MixtralForCausalLM", num_key_value_heads=2), own_loss, sequences),
    Case("LoRA's zero start", None, lambda: with_lora(hugging_face("GPT2LMHeadModel").eval()), own_loss, sequences),
    Case(
        "pretrained, with LoRA",
        None,
        lambda: with_lora(pretrained().train()),
        own_loss,
        lambda step: [sequences(step)[0][:2]],
        partial(adam, lr=1e-4),
    ),
    Case("a GRU that transposes", None, lambda: recurrent(lambda n, x: _over_time(n, x.T)[-1]), data=sequences),
    Case(
        "batches of (time, batch)",
        None,
        lambda: recurrent(_over_time, WORDS),
        lambda net, b: F.cross_entropy(net(b[0]).flatten(0, 1), b[1].flatten()),
        _time_first,
    ),
    Case(
        "log-softmax with NLL", None, lambda: mlp(last=(nn.LogSoftmax(1),)), lambda net, b: F.nll_loss(net(b[0]), b[1])
    ),
    Case("log-softmax with cross-entropy", None, lambda: mlp(last=(nn.LogSoftmax(1),))),
    Case(
        "sigmoid with BCE",
        None,
        lambda: mlp(last=(nn.Sigmoid(),)),
        lambda net, b: F.binary_cross_entropy(net(b[0]), F.one_hot(b[1], 3).float()),
    ),
    Case("a pairwise ranking loss", None, critic, _ranking),
    Case("a warm-up", None, optimizer=partial(warm_up, interval="step")),
    Case("a group at rate zero", None, optimizer=_two_groups),
    Case("accumulation", None, batches=240, trainer={"accumulate_grad_batches": 4}),
    Case("many epochs over a small set", None, batches=3, trainer={"max_epochs": 20}),
    Case("mixed precision", None, lambda: mlp(nn.LayerNorm(WIDTH)), trainer={"precision": "bf16-mixed"}),
    Case("sparse features", None, data=lambda step: [F.one_hot(y := torch.randint(3, (SAMPLES,)), 8).float(), y]),
    Case(
        "raw inputs into a norm",
        None,
        lambda: nn.Sequential(nn.BatchNorm1d(8), mlp()),
        lambda net, b: classify(net, [1e3 * b[0], b[1]]),
    ),
    Case("a GAN", None, critic, module=GAN),
]
