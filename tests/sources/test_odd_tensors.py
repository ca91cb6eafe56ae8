"""Whatever a model holds gives right values, or one warning that names it."""

import pytest
import torch
from torch import nn

from monitorkit import MonitorError
from tests.support import reference
from tests.support.training import Spy, Task, batches, fit, gradients, warnings_in

STATS = ["l2", "mean", "std", "min", "zero_frac"]


def per_tensor(source, **fields):
    return {"m": {"source": source, "stats": STATS, "group_by": "tensor", "every": 1, **fields}}


def test_buffers_of_every_dtype_and_layout(caplog):
    task = Task()
    odd = {
        "halves": torch.randn(50).half(),
        "integers": torch.arange(50),
        "flags": torch.arange(50) > 9,
        "sparse": torch.eye(5).to_sparse(),
        "rotary": torch.randn(50, dtype=torch.complex64),
        "strided": torch.randn(9, 9)[::2, ::3],
    }
    for name, tensor in (odd | {"nothing": torch.empty(0)}).items():
        task.register_buffer(name, tensor)
    record = fit(per_tensor("buffer"), task, batches(1))
    assert record == {f"m/{stat}/{name}": {0: reference.expect(stat, t)} for name, t in odd.items() for stat in STATS}
    assert warnings_in(caplog) == ["Stats of complex tensors describe their magnitudes: rotary"]


def test_a_buffer_that_is_replaced_is_read_afresh():
    class Counts(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.seen = torch.full((batch_idx + 2,), float(batch_idx))

    task = Counts()
    task.register_buffer("seen", torch.zeros(1))
    assert fit(per_tensor("buffer"), task, batches(3))["m/mean/seen"] == {0: 0, 1: 1, 2: 2}


def test_sparse_gradients_count_their_implicit_zeros():
    task = Task(lambda: nn.Embedding(10, 3, sparse=True), lambda p: torch.optim.SGD(p, lr=0.1))
    spy = Spy("on_before_optimizer_step", gradients)
    record = fit(per_tensor("grad"), task, [torch.tensor([1, 1, 4])], callbacks=[spy])
    assert record == {f"m/{stat}/net.weight": {0: reference.expect(stat, spy.seen[0]["net.weight"])} for stat in STATS}


def test_a_lazy_module_is_read_once_it_has_weights():
    record = fit(per_tensor("param", stats="count"), Task(lambda: nn.LazyLinear(2)), batches(1))
    assert record["m/count/net.weight"] == {0: 8}


class Opaque(torch.Tensor):
    """Stands for quantised or offloaded weights that refuse ordinary ops."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.cat, torch._foreach_copy_, torch.linalg.vector_norm):
            raise NotImplementedError("packed storage")
        return super().__torch_function__(func, types, args, kwargs)


def task_with_an_opaque_buffer():
    task = Task()
    task.register_buffer("plain", torch.tensor([3.0, 4.0]))
    task.register_buffer("packed", torch.ones(4).as_subclass(Opaque))
    return task


def test_an_unreadable_tensor_is_named_once_and_the_rest_is_read(caplog):
    record = fit(
        per_tensor("buffer", stats="l2", group_by=["total", "tensor"]),
        task_with_an_opaque_buffer(),
        batches(3),
        on_error="warn",
    )
    assert record == {"m/l2/plain": {0: 5, 1: 5, 2: 5}}, "a total without it would be false"
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Monitor m, reading packed, failed: NotImplementedError: packed storage")


@pytest.mark.parametrize("fields", [{"stats": "p50", "exact": True}, {"stats": "p50"}, {"stats": "absmax"}])
def test_a_total_is_never_that_of_the_layers_that_are_left(fields):
    def refuse_ones(tensor):
        if (tensor == 1).all():
            raise ValueError("not this one")
        return tensor

    task = Task()
    task.register_buffer("plain", torch.tensor([3.0, 4.0]))
    task.register_buffer("ones", torch.ones(4))
    monitors = per_tensor("buffer", group_by=["total", "tensor"], transform=refuse_ones, **fields)
    assert list(fit(monitors, task, batches(1), on_error="warn")) == [f"m/{fields['stats']}/plain"]


def test_on_error_raise_ends_the_run():
    with pytest.raises(MonitorError, match="reading packed"):
        fit(per_tensor("buffer"), task_with_an_opaque_buffer(), on_error="raise")
