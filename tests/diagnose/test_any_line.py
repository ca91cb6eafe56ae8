"""The line of a NaN in a loss outside the model, in code that the tracer cannot see into, and in unusual ops."""

import linecache
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import flex_attention

import monitorkit
from benchmarks.autopsy import batch_at, faulty_line
from benchmarks.planted import PLANTED, ROW, decoys
from monitorkit.report.explain import verdicts
from monitorkit.report.findings import assess

BAD_STEP = 2


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 16))


def examined(model, loss_of, presets="autopsy", scaler=None, micro_batches=1):
    """The verdict on a loop that has no `step`. The last micro-batch of one step has a bad row."""
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), scaler or torch.amp.GradScaler("cpu", enabled=False)
    with monitorkit.attach(model, presets, on_error="raise") as monitor:
        for step in range(BAD_STEP + 2):
            for batch in [*[batch_at(0)] * (micro_batches - 1), batch_at(step)]:
                scaler.scale(loss := loss_of(batch)).backward()
            monitor.observe(loss)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert torch._C._len_torch_function_stack() == 0
    return next((verdict for verdict in verdicts(".") if verdict["step"] == BAD_STEP), None)


def source_of(verdict):
    return linecache.getline(verdict["file"], verdict["line"]).strip()


@pytest.mark.parametrize("name", PLANTED)
def test_a_fault_in_a_hand_written_loss_gets_its_line_with_no_step_function(name):
    (loss, has_row), model = PLANTED[name], mlp()
    verdict = examined(model, lambda batch: decoys(h := model(batch["x"]), batch) + loss(h, batch))
    assert (verdict["file"], verdict["line"]) == (loss.__code__.co_filename, faulty_line(loss))
    assert verdict["samples"] in ([None, [ROW]] if has_row else [None])


@pytest.mark.parametrize("setting", [{"micro_batches": 3}, {"scaler": torch.amp.GradScaler("cpu", init_scale=8.0)}])
def test_two_calls_of_the_model_before_one_backward_are_one_replay(setting):
    def siamese(batch):
        distances = (model(batch["x"]) - model(batch["x"].flip(1))).square().sum(1)
        return (distances * batch["ok"]).sqrt().mean()

    verdict = examined(model := mlp(), siamese, **setting)
    assert (verdict["op"], verdict["samples"], verdict["micro_batch"]) == (
        "sqrt",
        [ROW],
        setting.get("micro_batches", 1) - 1,
    )


def test_a_nan_from_before_the_models_call_is_named_where_it_enters_and_hardware_is_not_blamed():
    def policy_loss(batch):
        advantage = batch["ok"] / batch["ok"]
        return -(advantage * model(batch["x"])[:, 0]).mean()

    verdict = examined(model := mlp(), policy_loss)
    assert (verdict["phase"], verdict["samples"]) == ("input", [ROW])
    assert source_of(verdict).startswith("return -(advantage")
    assert "from before the model's call" in verdict["text"]


def accumulating(model, batch):
    total, targets = torch.zeros(()), batch["x"].abs() + 3
    h = model(batch["x"])
    targets -= 2
    total += (h[:, :4] * targets.log()).mean()
    total += (h * batch["ok"][:, None]).square().sum(1).sqrt().log().mean()  # fault
    return total


def infinite_weights(model, batch):
    weights = 1 / batch["ok"]
    losses = weights * model(batch["x"]).square().sum(1)  # fault
    return losses.mean()


def from_numpy(model, batch):
    values = model(batch["x"])[:, 0]
    advantages = torch.tensor(np.where(batch["ok"].numpy(), 1, np.nan), dtype=torch.float32)  # fault
    return (values * advantages).mean()


def gradient_penalty(model, batch):
    score, mixed = model(batch["x"]).mean(), batch["x"] * 0.5
    mixed.requires_grad = True
    (slope,) = torch.autograd.grad((model(mixed) * batch["ok"][:, None]).sum(), mixed, create_graph=True)
    return score + slope.square().sum(1).sqrt().mean()  # fault


@pytest.mark.parametrize("loss", [accumulating, infinite_weights, from_numpy, gradient_penalty])
def test_a_loss_that_works_in_place_or_takes_values_from_elsewhere(loss):
    verdict = examined(model := mlp(), lambda batch: loss(model, batch))
    assert (verdict["line"], verdict["batch_idx"]) == (faulty_line(loss), BAD_STEP)


def test_a_term_from_before_the_models_call_is_named_as_a_gap():
    def regularised(batch):
        penalty = (model[0].bias * batch["ok"].min()).square().sum().sqrt()
        return model(batch["x"]).mean() + penalty

    line = regularised.__code__.co_firstlineno + 2
    verdict = examined(model := mlp(), regularised)
    assert f"used at test_any_line.py:{line} was computed off the tape" in verdict["text"]


def test_what_the_tape_does_not_cover_is_said():
    def hooked(batch):
        (h := model(batch["x"])).register_hook(lambda gradient: gradient / batch["ok"].min())
        return h.mean()

    text = examined(model := mlp(), hooked)["text"]
    assert ("It does not cover" in text, "hardware" in text) == (True, False)


def test_a_compiled_loss_still_compiles_whole_and_once():
    graphs = CompileCounterWithBackend("aot_eager")
    loss = torch.compile(lambda h, ok: (h * ok[:, None]).square().sum(1).sqrt().mean(), backend=graphs, fullgraph=True)
    verdict = examined(model := mlp(), lambda batch: loss(model(batch["x"]), batch["ok"]))
    assert (graphs.frame_count, "give `attach` a `step`" in verdict["text"]) == (1, True)


def test_the_doctors_probes_see_the_loss_too():
    def over_samples(batch):
        return F.nll_loss(model(batch["x"]).log_softmax(0), torch.arange(8))

    examined(model := mlp(), over_samples, "doctor")
    (finding,) = [x for x in assess(".").findings if x.kind == "sample_mixing"]
    assert (
        f"softmax over the samples of the batch, at test_any_line.py:{over_samples.__code__.co_firstlineno + 1}"
        in finding.text
    )


class Blend(torch.autograd.Function):
    """It divides by `keep` through NumPy, as a kernel would through pointers, in one direction."""

    @staticmethod
    def forward(ctx, x, keep, where):
        ctx.save_for_backward(keep)
        ctx.where = where
        return divided(x, keep if where == "forward" else torch.ones_like(keep))

    @staticmethod
    def backward(ctx, gradient):
        (keep,) = ctx.saved_tensors
        return divided(gradient, keep if ctx.where == "backward" else torch.ones_like(keep)), None, None


def divided(x, keep):
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    with np.errstate(all="ignore"):
        out.numpy()[:] = x.detach().numpy() * keep.numpy() / keep.numpy()
    return out


class Custom(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.encode, self.decode, self.middle = nn.Linear(4, 8), nn.Linear(8, 1), middle

    def forward(self, x, ok):
        return self.decode(self.middle(self.encode(x), ok[:, None])).square().mean()


def with_middle(middle):
    model = Custom(middle)
    return examined(model, lambda batch: model(batch["x"], batch["ok"]))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_custom_function_that_makes_a_nan_is_named_in_either_direction(where):
    verdict = with_middle(lambda h, ok: Blend.apply(Blend.apply(h, ok, where), ok, "neither"))
    assert (verdict["op"], verdict["phase"], verdict["samples"]) == ("Blend", where, [ROW])
    assert "Blend.apply" in source_of(verdict)
    assert "All that it was given was finite" in verdict["text"]


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_so_is_one_in_the_loss(where):
    model = mlp()
    verdict = examined(model, lambda batch: Blend.apply(model(batch["x"]), batch["ok"][:, None], where).mean())
    assert (verdict["op"], verdict["phase"], verdict["samples"]) == ("Blend", where, [ROW])
    assert "Blend.apply" in source_of(verdict)


@pytest.mark.parametrize(
    ("middle", "op"),
    [
        (lambda h, ok: Blend.apply(h * ok / ok, ok, "neither"), "div"),
        (lambda h, ok: (Blend.apply(h, ok, "neither").square() * ok).sqrt(), "sqrt"),
        (lambda h, ok: h + divided(h * ok / ok, torch.ones_like(ok)), "div"),
    ],
)
def test_one_that_only_passes_a_nan_on_is_not(middle, op):
    assert with_middle(middle)["op"] == op


def test_a_kernel_with_no_function_around_it_is_named_by_the_line_that_made_its_output():
    verdict = with_middle(lambda h, ok: h + divided(h, ok))
    assert (verdict["op"], verdict["samples"]) == ("a custom kernel", [ROW])
    assert source_of(verdict).startswith("out = torch.empty_like")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("is_inside", [True, False])
def test_flex_attention(is_inside):
    def attend(h, ok):
        q = h.detach()[:, None, None].repeat(1, 1, 4, 2)
        sink = ok[:, 0] if is_inside else torch.ones(8)
        attended = flex_attention(q, q, q, lambda score, b, *_: score * sink[b] / sink[b])[:, 0, 0, :8]
        return h + attended * (1 if is_inside else ok / ok)

    verdict = with_middle(attend)
    assert (verdict["op"], verdict["samples"]) == ("flex_attention" if is_inside else "div", [ROW])


def test_data_parallel_is_replayed_on_one_device():
    model = nn.DataParallel(Custom(lambda h, ok: h * ok / ok))
    verdict = examined(model, lambda batch: model(batch["x"], batch["ok"]))
    assert (verdict["op"], verdict["samples"]) == ("div", [ROW])


def test_ctc_with_an_input_that_is_too_short():
    def ctc(batch):
        scores = model(batch["x"]).view(8, 4, 4).log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(scores, torch.tensor([[1, 2, 3]] * 8), (2 + 2 * batch["ok"]).long(), torch.full([8], 3))

    verdict = examined(model := mlp(), ctc)
    assert (verdict["op"], verdict["samples"]) == ("ctc_loss", [ROW])
    assert "too short for its target" in verdict["text"]


@pytest.mark.parametrize(("ignored", "advice"), [(-100, "Every target was ignored"), (0, "It divided 0 by 0")])
def test_a_division_of_zero_by_zero_gets_the_remedy_of_its_cause(ignored, advice):
    def summed(batch):
        count, targets = batch["ok"].min(), torch.full([8], 0 if batch["ok"].all() else ignored)
        return F.cross_entropy(model(batch["x"]), targets, reduction="sum") * count / count

    model = mlp()
    assert advice in examined(model, summed)["text"]


def test_a_tape_that_never_ends_stays_small():
    model = mlp()
    with monitorkit.attach(model, "autopsy") as monitor:
        h = model(torch.ones(2, 4))
        for _ in range(5000):
            h = h.detach() * math.pi / 3
        assert len(monitor._loop.taping.tape) == 2000
