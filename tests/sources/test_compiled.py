"""Activations inside compiled code: fresh on every due step, with a bounded number of compiles."""

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from monitorkit import MonitorOrchestrator
from tests.support.training import Block, Net, Task, batches, fit

MONITORS = {
    source: {"source": source, "stats": ["count", "rms"], "layers": r"[1-9]\.fc", "group_by": "module", "every": every}
    for source, every in [("input", 2), ("output", 3), ("output_grad", 2)]
}


class Deep(Net):
    """More blocks than the compiler would compile apart."""

    def __init__(self):
        super().__init__()
        self.h = nn.Sequential(*(Block(8) for _ in range(10)))


class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(self.h, self.stem(x), use_reentrant=False))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def make_task(net):
    return Task(net, lambda parameters: torch.optim.SGD(parameters, lr=0.01))


def assert_like_eager(task, net):
    eager = fit(MONITORS, make_task(net), batches(7))
    assert eager
    assert fit(MONITORS, task, batches(7)) == {key: pytest.approx(values, rel=1e-4) for key, values in eager.items()}


@pytest.mark.parametrize("net", [Net, Checkpointed])
def test_a_whole_model_that_ran_before_the_monitors_came(net):
    task, counter = make_task(net), CompileCounterWithBackend("aot_eager")
    task.net = torch.compile(task.net, backend=counter, fullgraph=True)
    task.net(batches(1)[0])
    assert_like_eager(task, net)
    assert counter.frame_count == 1 + 2


def test_the_flight_recorder_keeps_a_transformer_in_one_graph():
    """Its attention returns a tuple that holds more than the tensor."""
    task = make_task(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    counter = CompileCounterWithBackend("aot_eager")
    task.net = torch.compile(task.net, backend=counter, fullgraph=True)
    fit(MonitorOrchestrator.from_preset("flight_recorder", on_error="raise"), task, batches(3, (2, 3, 4)))
    assert counter.frame_count == 1


def test_the_compiler_stays_out_of_the_listeners_of_a_hugging_face_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, use_cache=False, **sizes)
    task = make_task(lambda: transformers.LlamaForCausalLM(config))
    task.loss = lambda batch: task.net(input_ids=batch).logits.square().mean()
    counter = CompileCounterWithBackend("aot_eager")
    task.net = torch.compile(task.net, backend=counter)
    fit(MonitorOrchestrator.from_preset("flight_recorder", on_error="raise"), task, [torch.arange(8)[None]] * 3)
    assert counter.frame_count == 1


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch compiles each hook object apart")
def test_blocks_share_their_graphs():
    task, counter = make_task(Deep), CompileCounterWithBackend("aot_eager")
    for block in task.net.h:
        block.compile(backend=counter, fullgraph=True)
    assert_like_eager(task, Deep)
    assert counter.frame_count == 2


def test_inductor_gives_true_values_and_the_same_random_numbers():
    def dropping():
        return nn.Sequential(nn.Dropout(0.5), Net())

    def run(monitors):
        task = make_task(dropping)
        task.net = torch.compile(task.net, fullgraph=True)
        return fit(monitors, task, batches(4)), task.state_dict(), torch.get_rng_state()

    record, weights, rng = run(MONITORS)
    _, plain_weights, plain_rng = run({})
    assert torch.equal(rng, plain_rng)
    torch.testing.assert_close(weights, plain_weights, rtol=1e-4, atol=1e-6)
    assert record["output/count/net.1.h.1.fc"] == {0: 48, 2: 48}
    assert len(set(record["output_grad/rms/net.1.h.1.fc"].values())) == 3


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this torch does not partition CUDA graphs")
def test_the_taps_stay_out_of_cuda_graphs():
    for op in (torch.ops.monitorkit.listen, torch.ops.monitorkit.pass_on):
        assert torch.Tag.cudagraph_unsafe in op.default.tags
