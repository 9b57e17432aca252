"""An engine in miniature: opens NCCL at the path in VLLM_NCCL_SO_PATH, and sums over two
GPUs from one thread. Given a file, it first loads that as its NCCL, as PyTorch does."""

import ctypes
import os
import sys
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

if len(sys.argv) > 1:
    ctypes.CDLL(sys.argv[1])
nccl = ctypes.CDLL(os.environ["VLLM_NCCL_SO_PATH"])
cuda = ctypes.CDLL("libcuda.so.1")
# Where it is preloaded too, groups begun through one door must hold calls made through the other.
groups = ctypes.CDLL(None) if "LD_PRELOAD" in os.environ else nccl


def check(result):
    assert result == 0, result


comms, size = (c_void_p * 2)(), c_int()
check(nccl.ncclCommInitAll(comms, 2, None))
check(nccl.ncclCommCount(c_void_p(comms[0]), byref(size)))
contexts, buffers = [c_void_p(), c_void_p()], [c_void_p(), c_void_p()]
for rank in range(2):
    check(cuda.cuDevicePrimaryCtxRetain(byref(contexts[rank]), rank))
    check(cuda.cuCtxSetCurrent(contexts[rank]))
    check(cuda.cuMemAlloc_v2(byref(buffers[rank]), c_size_t(4)))
    check(cuda.cuMemcpyHtoD_v2(buffers[rank], byref(c_float(20 + rank * 2)), c_size_t(4)))
check(groups.ncclGroupStart())
for buffer, comm in zip(buffers, comms, strict=True):
    check(nccl.ncclAllReduce(buffer, buffer, c_size_t(1), 7, 0, c_void_p(comm), None))
check(groups.ncclGroupEnd())
for context, buffer in zip(contexts, buffers, strict=True):
    result = c_float()
    check(cuda.cuCtxSetCurrent(context))
    check(cuda.cuMemcpyDtoH_v2(byref(result), buffer, c_size_t(4)))
    print(size.value, result.value)
