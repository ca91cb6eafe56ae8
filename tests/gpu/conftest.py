"""`make test-gpu` runs this folder on a GPU. Without one, `test_interpreter.py` runs it under Triton's interpreter."""

import os
from contextlib import contextmanager

import pytest
import torch

from monitorkit.kernels.backend import Backend


@pytest.fixture
def device():
    if os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    return torch.device("cuda", 0)


@pytest.fixture(params=["torch", "triton"])
def backend_name(request, device):
    if request.param == "torch" and device.type == "cpu":
        pytest.skip("the rest of the suite covers the torch backend on CPU")
    return request.param


@pytest.fixture
def backend(backend_name, device):
    if backend_name == "torch":
        return Backend()
    from monitorkit.kernels.fused.launch import Fused

    return Fused(device.type)


@pytest.fixture
def no_sync(device):
    @contextmanager
    def strict():
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")

    return strict
