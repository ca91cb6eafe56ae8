"""Collectives for the simulated accelerator, which refuse what NCCL does. The other rank is a twin of this one."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.support.simulated import DeviceTensor

_BACKEND = "simccl"
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_BITWISE = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)


class Twins(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.collectives = 0

    def getBackendName(self):
        return _BACKEND

    def _take(self, tensors):
        for tensor in tensors:
            if not isinstance(tensor, DeviceTensor):
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if tensor.dtype not in _DTYPES or not tensor.is_contiguous():
                raise ValueError(f"A collective cannot take {tensor.dtype} with strides {tensor.stride()}")
        self.collectives += 1
        (done := torch.futures.Future()).set_result(tensors)
        return _create_work_from_future(done)

    def broadcast(self, tensors, options=None):
        return self._take(tensors)

    def allreduce(self, tensors, options):
        if options.reduceOp in _BITWISE:
            raise ValueError(f"A collective cannot reduce with {options.reduceOp}")
        work = self._take(tensors)
        if options.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                tensor.held.mul_(self.size())
        return work


@contextmanager
def two_ranks():
    """Makes this process rank 0 of a group that serves the simulated device alone."""
    dist.Backend.register_backend(_BACKEND, Twins, devices=["sim"])
    dist.init_process_group(_BACKEND, rank=0, world_size=2, store=dist.HashStore())
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()
