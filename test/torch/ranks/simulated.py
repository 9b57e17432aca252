"""The extension's GPU path, on the simulated driver. PyTorch cannot run there, so these checks
call the driver themselves, and a stand-in tells the extension which stream is current."""

import ctypes
import subprocess
import tempfile
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import fold, raises, same
from onehop import _native
from onehop.communicator import ALL_REDUCE, DTYPES, SUM, OnehopError, connect

STAND_IN = """
void *current;
int aoti_torch_get_current_cuda_stream(int device, void **stream) { *stream = current; return 0; }
"""
NON_BLOCKING = THREAD_LOCAL = 1
Pointer, Size = ctypes.c_void_p, ctypes.c_size_t


def cu(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), f"cu{name}")(*arguments) == 0, name


def make(name, *arguments):
    made = Pointer()
    cu(name, ctypes.byref(made), *arguments)
    return made


class Gpu:
    def __init__(self, me):
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/stream.so"
            command = ["cc", "-shared", "-fPIC", "-o", library, "-Wl,--no-as-needed"]
            command += [torch._C.__file__, "-xc", "-"]
            subprocess.run(command, input=STAND_IN, text=True, check=True)
            self.current = Pointer.in_dll(ctypes.CDLL(library), "current")
            _native.set_up(library, OnehopError, threading.get_ident())
        cu("Init", 0)
        cu("CtxSetCurrent", make("DevicePrimaryCtxRetain", me.rank))
        self.streams = [make("StreamCreate", NON_BLOCKING) for _ in range(2)]
        device, limit = torch.device("cuda", me.rank), timedelta(seconds=60)
        self.communicator = connect(me.rank, me.size, device, self.share, limit, "onehop")

    @staticmethod
    def share(address):
        shared = [address]
        dist.broadcast_object_list(shared)
        return shared[0]

    def upload(self, tensor, to=None):
        to = to or make("MemAlloc_v2", Size(tensor.nbytes))
        cu("MemcpyHtoD_v2", to, Pointer(tensor.data_ptr()), Size(tensor.nbytes))
        cu("CtxSynchronize")
        return to

    def download(self, pointer, count):
        tensor = torch.empty(count)
        cu("CtxSynchronize")
        cu("MemcpyDtoH_v2", Pointer(tensor.data_ptr()), pointer, Size(tensor.nbytes))
        return tensor

    def all_reduce(self, pointer, count, stream):
        self.current.value = self.streams[stream].value
        call = ALL_REDUCE, count, DTYPES[torch.float32], SUM
        return _native.run(self.communicator.handle, *call, pointer.value, pointer.value)


def check_streams_captures_and_a_declined_call(me):
    gpu, inputs = Gpu(me), me.draw([300])
    buffer = gpu.upload(inputs[me.rank])
    assert not gpu.all_reduce(buffer, 1 << 30, 0)
    for turn in range(4):
        assert gpu.all_reduce(buffer, 300, (turn + me.rank) % 2)
    same(gpu.download(buffer, 300), fold(inputs) * 8)

    graph = Pointer()
    cu("StreamBeginCapture_v2", gpu.streams[0], THREAD_LOCAL)
    assert gpu.all_reduce(buffer, 300, 0) and gpu.all_reduce(buffer, 300, 0)
    gpu.communicator.check()
    cu("StreamEndCapture", gpu.streams[0], ctypes.byref(graph))
    replay = make("GraphInstantiateWithFlags", graph, Size(0))
    for _ in range(2):
        inputs = me.draw([300])
        gpu.upload(inputs[me.rank], buffer)
        cu("GraphLaunch", replay, gpu.streams[0])
        assert gpu.all_reduce(buffer, 300, 1)
        same(gpu.download(buffer, 300), fold(inputs) * 4)
    assert _native.calls(gpu.communicator.handle) == 10
    gpu.communicator.close()


def check_a_kernels_failure_is_raised_later(me):
    gpu = Gpu(me)
    buffer = gpu.upload(torch.ones(16))
    assert gpu.all_reduce(buffer, 8 + 8 * me.rank, 0)
    assert gpu.download(buffer, 8).isnan().all()
    with raises(OnehopError, "rank 1"):
        gpu.communicator.check()
    with raises(OnehopError, "rank 1"):
        gpu.all_reduce(buffer, 8, 1)
    gpu.communicator.close()
