"""by_path.py LIBRARY [FIRST [alone]]: opens NCCL by name or path, as JAX and vLLM do, and sums
over two GPUs from one thread. FIRST is an NCCL that is loaded before, as PyTorch's is."""

import ctypes
import os
import sys
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

if len(sys.argv) > 2:
    ctypes.CDLL(sys.argv[2])
nccl = ctypes.CDLL(sys.argv[1])
cuda = ctypes.CDLL("libcuda.so.1")
# A group that a linked library begins must hold the calls that are made through the handle.
groups = ctypes.CDLL(None) if "LD_PRELOAD" in os.environ and "alone" not in sys.argv else nccl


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
if "alone" in sys.argv:  # NCCL makes this one by calling its own ncclBroadcast
    check(nccl.ncclGroupStart())
    for buffer, comm in zip(buffers, comms, strict=True):
        check(nccl.ncclBcast(buffer, c_size_t(1), 7, 1, c_void_p(comm), None))
    check(nccl.ncclGroupEnd())
for context, buffer in zip(contexts, buffers, strict=True):
    result = c_float()
    check(cuda.cuCtxSetCurrent(context))
    check(cuda.cuMemcpyDtoH_v2(byref(result), buffer, c_size_t(4)))
    print(size.value, result.value)
