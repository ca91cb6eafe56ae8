"""Routers and experts, against plain references."""

import math

import pytest
import torch
import transformers
from torch import nn

import monitorkit
from monitorkit import ConfigError, MonitorOrchestrator
from monitorkit.report.findings import assess
from tests.support.mixture import EXPERTS, Mixture
from tests.support.simulated import Meter, on_device
from tests.support.training import Spy, Task, batches, fit, gradients, warnings_in, weights

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16}
SIZES |= {"intermediate_size": 8, "num_experts_per_tok": 2, "use_cache": False}
FAMILIES = {
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8},
    "Mixtral": {"num_local_experts": EXPERTS},
    "Qwen2Moe": {"num_experts": EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}


def moe(*overrides):
    return MonitorOrchestrator.from_preset("moe", overrides, on_error="raise")


def language_model(family, **options):
    model = getattr(transformers, f"{family}ForCausalLM")
    task = Task(lambda: model(model.config_class(**SIZES | FAMILIES[family] | options)))
    task.loss = lambda batch: task.net(**batch, labels=batch["input_ids"]).loss
    return task


def text(count):
    mask = (torch.arange(6) < torch.tensor([[6], [3], [5]])).long()
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(16, (3, 6), generator=generator), "attention_mask": mask} for _ in range(count)]


def assert_routing(record, router, logits, indices, experts=EXPERTS):
    loads = torch.bincount(indices.flatten(), minlength=experts).double()
    expected = {
        "max_violation": loads.max() / loads.mean() - 1,
        "load_entropy": torch.distributions.Categorical(loads).entropy(),
        "idle_frac": (loads == 0).double().mean(),
        "routing_entropy": torch.distributions.Categorical(logits=logits).entropy().mean(),
        "router_log_z": logits.exp().sum(-1).log().mean(),
    }
    assert record[f"expert_load/load/{router}"][0] == {"low": -0.5, "high": experts - 0.5, "counts": loads.tolist()}
    found = {stat: record[f"expert_load/{stat}/{router}"][0] for stat in expected}
    assert found == pytest.approx({stat: value.item() for stat, value in expected.items()}, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hugging_face_mixture_with_accumulation_padding_and_checkpointing(family):
    task, data, outputs = language_model(family), text(2), []
    task.net.gradient_checkpointing_enable()
    task.net.model.layers[1].mlp.gate.register_forward_hook(lambda *args: outputs.append(args[2]))
    before, grads = weights(task), Spy("on_before_optimizer_step", gradients)
    orchestrator = moe("monitors.expert_load.mask=attention_mask")
    record = fit(orchestrator, task, data, accumulate_grad_batches=2, callbacks=[grads])

    assert len(outputs) == 4  # each micro-batch, and its recomputation
    keep = data[0]["attention_mask"].flatten() == 1
    logits, indices = (torch.cat([output[i][keep].detach() for output in outputs[::2]]) for i in (0, 2))
    assert_routing(record, "net.model.layers.1.mlp.gate", logits, indices)

    experts, after = "net.model.layers.1.mlp.experts", weights(task)
    assert len([key for key in record if key.startswith("expert_grad_norm")]) == 2 * EXPERTS
    for i in range(EXPERTS):
        grad, old, new = (
            torch.cat([x[f"{experts}.{name}"][i].flatten() for name in ("gate_up_proj", "down_proj")]).double()
            for x in (grads.seen[0], before, after)
        )
        assert record[f"expert_grad_norm/l2/{experts}.{i}"][0] == pytest.approx(grad.norm().item(), rel=1e-4)
        ratio = record[f"expert_update_ratio/rms_over_param.rms/{experts}.{i}"][0]
        assert ratio == pytest.approx(((new - old).norm() / new.norm()).item(), rel=1e-4)


def resting(net):
    return Task(net, lambda parameters: torch.optim.SGD(parameters, lr=1e-6))


def test_a_hand_written_list_of_experts_is_read_from_the_top_k_of_its_logits():
    task, data = resting(Mixture), batches(1, (9, 4))
    assert "if it returns none, from the top 2 of its logits" in moe().describe(task)
    logits, grads = task.net.gate(data[0]).detach(), Spy("on_before_optimizer_step", gradients)
    record = fit(moe(), task, data, callbacks=[grads])
    assert_routing(record, "net.gate", logits, logits.topk(2).indices)
    grad = torch.cat([grads.seen[0][f"net.experts.3.{name}"].flatten() for name in ("weight", "bias")])
    assert record["expert_grad_norm/l2/net.experts.3"][0] == pytest.approx(grad.norm().item(), rel=1e-4)


def test_the_indices_that_a_router_returns_count_and_not_its_logits():
    class Contrary(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmin(-1), super().forward(x)

    task, data = resting(Mixture), batches(1, (9, 4))
    task.net.gate = Contrary(4, EXPERTS)
    task.loss = lambda batch: task.net.gate(batch)[1].mean() + task.net.experts[0](batch).mean()
    indices, logits = task.net.gate(data[0])
    assert_routing(fit(moe(), task, data), "net.gate", logits.detach(), indices)


def test_dense_weights_and_a_one_hot_mask_beside_the_logits_are_not_counted():
    class Wordy(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return nn.functional.one_hot(logits.argmax(-1), EXPERTS), logits.sigmoid(), logits

    task, data = resting(Mixture), batches(1, (9, 4))
    task.net.gate = Wordy(4, EXPERTS)
    task.loss = lambda batch: task.net.gate(batch)[2].mean() + task.net.experts[0](batch).mean()
    logits = task.net.gate(data[0])[2].detach()
    assert_routing(fit(moe(), task, data), "net.gate", logits, logits.topk(2).indices)


def test_a_run_that_is_too_short_for_the_rule_gets_no_all_clear():
    fit(orchestrator := moe(), resting(lambda: Mixture((9, 9, 0, 0))), batches(30, (32, 4)))
    assert assess(orchestrator.run_dir).unchecked == {"dead_experts": "it needs 2 readings in a row"}


def test_dead_experts_are_named_within_150_steps_of_the_collapse(caplog):
    def collapse(task):
        if task.global_step == 51:
            task.net.gate.bias.data[[1, 3]] = -20

    orchestrator = moe()
    fit(orchestrator, resting(Mixture), batches(200, (8, 4)), callbacks=[Spy("on_train_batch_end", collapse)])
    (finding,) = monitorkit.findings(orchestrator.run_dir)
    assert (finding["kind"], finding["layer"], 51 < finding["step"] <= 201) == ("dead_experts", "net.gate", True)
    assert "Experts 1, 3, of 4, got almost no tokens." in finding["text"]


@pytest.mark.parametrize(
    ("bias", "tokens", "unchecked"), [((0, 0, 0, -1), 16, []), ((9, 9, 0, 0), 1, ["dead_experts"])]
)
def test_a_balanced_router_or_too_few_tokens_raise_no_alarm(bias, tokens, unchecked, caplog):
    orchestrator = moe()
    fit(orchestrator, resting(lambda: Mixture(bias)), batches(110, (tokens, 4)))
    assessment = assess(orchestrator.run_dir)
    assert (assessment.findings, list(assessment.unchecked), warnings_in(caplog)) == ([], unchecked, [])


def test_a_model_without_routers_is_told_so():
    with pytest.raises(ConfigError, match=r"'@router': finds no module"):
        moe().describe(Task())


def test_48_layers_of_128_experts_fit_the_default_keys():
    with torch.device("meta"):
        task = language_model("Qwen3Moe", num_hidden_layers=48, num_experts=128)
    assert moe().describe(task).startswith("5 monitors, 288 chart keys")


class Fused(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate = nn.Linear(4, experts)
        self.experts = type("Experts", (nn.Module,), {})()
        self.experts.up, self.experts.down = (nn.Parameter(torch.randn(experts, 4, 4) / 4) for _ in range(2))

    def forward(self, x):
        return torch.einsum("te,ti,eij,ejk->tk", self.gate(x).softmax(-1), x, self.experts.up, self.experts.down)


def test_on_a_device_it_reads_nothing_and_its_launches_do_not_grow_with_the_experts(device):
    def added(experts):
        meters = Meter(), Meter()
        for meter, orchestrator in zip(meters, [moe("monitorkit.every=1"), MonitorOrchestrator({})], strict=True):
            task = resting(lambda: nn.Sequential(*(Fused(experts) for _ in range(12))))
            record = fit(orchestrator, task, batches(4), callbacks=[meter], **on_device())
            assert all(math.isfinite(x[3]) for key, x in record.items() if "grad_norm" in key)
        return [meters[0].added_to(meters[1], what)[2] for what in ("launches", "host_reads")]

    launches, host_reads = added(4)
    assert (launches <= 12 * 12, host_reads) == (True, 0), launches
    assert added(32) == [launches, 0]


@pytest.mark.skipif(not hasattr(transformers, "Gemma4TextConfig"), reason="this transformers has no Gemma 4")
def test_a_router_that_returns_probabilities_gets_their_entropy_and_no_log_z():
    mixture = {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2, "moe_intermediate_size": 4}
    per_layer = {"vocab_size_per_layer_input": 16, "hidden_size_per_layer_input": 8, "head_dim": 4}
    sizes = {name: size for name, size in SIZES.items() if name != "num_experts_per_tok"}
    task = Task(lambda: transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**sizes, **mixture, **per_layer)))
    task.loss = lambda batch: task.net(**batch, labels=batch["input_ids"]).loss
    router, outputs = task.net.model.layers[0].router, []
    router.proj.weight.data *= 500
    router.register_forward_hook(lambda *args: outputs.append(args[2][0].detach()))
    record = fit(moe(), task, text(1))
    entropy = torch.distributions.Categorical(outputs[0].double()).entropy().mean().item()
    assert entropy < math.log(16) / 2
    assert record["expert_load/routing_entropy/net.model.layers.0.router"] == {0: pytest.approx(entropy, rel=1e-4)}
    assert "expert_load/router_log_z/net.model.layers.0.router" not in record


@pytest.mark.parametrize(("level", "found"), [(-8, []), (-60, ["net.model.layers.1.mlp.gate"])])
def test_logits_that_all_sink_are_a_finding_and_low_ones_are_not(level, found):
    task = language_model("Mixtral")
    task.net.model.layers[1].mlp.gate.register_forward_hook(lambda *args: (args[2][0] + level, *args[2][1:]))
    fit(orchestrator := moe("monitorkit.every=1"), task, text(3))
    assert [x["layer"] for x in monitorkit.findings(orchestrator.run_dir)] == found
