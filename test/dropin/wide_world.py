"""wide_world.py SIZE: one thread makes every rank, copies the communicator by a split, and splits
the first and the last rank off the copy."""

import ctypes
import sys
from ctypes import byref, c_void_p

SIZE = int(sys.argv[1])
ctypes.CDLL("libnccl.so.2", ctypes.RTLD_GLOBAL)
nccl, cuda = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


def make_all(make):
    comms = [c_void_p() for _ in range(SIZE)]
    assert nccl.ncclGroupStart() == 0
    for rank, comm in enumerate(comms):
        assert make(rank, byref(comm)) == 0
    assert nccl.ncclGroupEnd() == 0
    return comms


def init(rank, comm):
    context = c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), rank) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    return nccl.ncclCommInitRank(comm, SIZE, unique_id, rank)


def split(parents, kept):
    return make_all(
        lambda rank, comm: nccl.ncclCommSplit(parents[rank], -(rank not in kept), rank, comm, None)
    )


unique_id = UniqueId()
assert cuda.cuInit(0) == 0 and nccl.ncclGetUniqueId(byref(unique_id)) == 0
split(split(make_all(init), range(SIZE)), (0, SIZE - 1))
