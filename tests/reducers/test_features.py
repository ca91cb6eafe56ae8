import torch
from safetensors.torch import load_file

from monitorkit.reducers import features
from tests.support.training import Passes, Task, batches, validate, warnings_in

MONITOR = {"source": "output", "stats": ["first5", "mean_tensor"], "stage": "validate", "over": "run"}


def saved(orchestrator):
    return load_file(orchestrator.run_dir / "features/m.safetensors")


def test_first_samples_and_the_mean_with_a_short_last_batch():
    a, b, c = data = [*batches(2, (3, 4)), *batches(1, (1, 4), 5)]
    mean = torch.cat([(a[:1] + b[:1] + c) / 3, (a[1:] + b[1:]) / 2])
    expected = {"probe/first5": torch.cat(data)[:5], "probe/mean_tensor": mean}
    torch.testing.assert_close(saved(validate({"m": MONITOR | {"layers": "probe"}}, Passes(), data)), expected)


def test_shorter_sequences_are_padded_with_nan_and_keep_their_dtype():
    data = [torch.ones(1, 2).bfloat16(), torch.full((1, 3), 2.0).bfloat16()]
    first = saved(validate({"m": MONITOR | {"layers": "probe"}}, Passes(), data))["probe/first5"]
    torch.testing.assert_close(first, torch.tensor([[1, 1, torch.nan], [2, 2, 2]]).bfloat16(), equal_nan=True)


def test_layers_beyond_the_cap_are_named_and_left_out_whole(monkeypatch, caplog):
    monkeypatch.setattr(features, "FEATURE_CAP_MIB", 1000 / 2**20)
    orchestrator = validate({"m": MONITOR | {"layers": "fc"}}, Task(), batches(3), on_error="warn")
    assert set(saved(orchestrator)) == {"net.h.0.fc/first5", "net.h.0.fc/mean_tensor"}
    (warning,) = warnings_in(caplog)
    assert "net.h.1.fc" in warning
