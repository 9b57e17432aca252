"""Sums the same parts on several numbers of ranks, through the C API, and saves every result.

    invariance.py LIBRARY cpu|cuda INPUTS.pickle RESULTS.pickle

A process of its own, since the driver reads its settings once.
"""

import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np

WORLD_SIZES = (1, 2, 4, 8, 16)
DTYPES = {np.dtype(np.float16): 6, np.dtype(np.float32): 7, np.dtype(ml_dtypes.bfloat16): 9}
DEVICE_CPU, FALLBACK_NEVER = -2, 3


def pairwise(combine, terms):
    """Neighbours are joined level by level, and an odd one out waits for the next level."""
    while len(terms) > 1:
        pairs = [combine(terms[i], terms[i + 1]) for i in range(0, len(terms) - 1, 2)]
        terms = pairs + list(terms[2 * len(pairs) :])
    return terms[0]


class Config(ctypes.Structure):
    _fields_ = (
        *(("size", c_size_t), ("rank", c_int), ("world_size", c_int), ("address", c_char_p)),
        *(("device", c_int), ("timeout_ms", c_int64), ("fallback", c_int), ("buffer", c_size_t)),
    )


class Rmsnorm(ctypes.Structure):
    _fields_ = (
        *((name, c_size_t) for name in ("size", "rows", "hidden_size")),
        *((name, c_int) for name in ("dtype", "fp8_dtype")),
        *((name, c_void_p) for name in ("input", "residual_in", "residual_out", "weight")),
        *((name, c_float) for name in ("weight_bias", "epsilon")),
        *((name, c_void_p) for name in ("output", "output_fp8", "fp8_scale")),
        *((name, c_int) for name in ("parts", "parts_dtype")),
    )


class Host:
    def __init__(self, _rank):
        self.device = DEVICE_CPU
        self.arrays = {}

    def put(self, array):
        copy = array.copy()
        self.arrays[copy.ctypes.data] = copy
        return c_void_p(copy.ctypes.data)

    def get(self, pointer, _like):
        return self.arrays[pointer.value]


class Gpu:
    def __init__(self, rank):
        self.device = rank
        self.cuda = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        assert self.cuda.cuInit(0) == 0
        assert self.cuda.cuDevicePrimaryCtxRetain(byref(context), rank) == 0
        assert self.cuda.cuCtxSetCurrent(context) == 0

    def put(self, array):
        pointer, size = c_void_p(), c_size_t(array.nbytes)
        assert self.cuda.cuMemAlloc_v2(byref(pointer), size) == 0
        assert self.cuda.cuMemcpyHtoD_v2(pointer, array.tobytes(), size) == 0
        return pointer

    def get(self, pointer, like):
        array = np.empty_like(like)
        assert self.cuda.cuMemcpyDtoH_v2(array.ctypes, pointer, c_size_t(array.nbytes)) == 0
        return array


def run_case(onehop, comm, memory, parts, weight):
    """Gives the sum alone, the sum in the fused call, and its norm."""
    blank = np.zeros(parts.shape[1:], weight.dtype)
    given, weights = memory.put(parts), memory.put(weight)
    outputs = [memory.put(blank) for _ in range(3)]
    source = (len(parts), DTYPES[parts.dtype])
    dtype = DTYPES[weight.dtype]
    norm = Rmsnorm(ctypes.sizeof(Rmsnorm), *blank.shape, dtype, input=given, weight=weights)
    norm.parts, norm.parts_dtype = source
    norm.residual_out, norm.output, norm.epsilon = outputs[1], outputs[2], 1e-6

    count = c_size_t(blank.size)
    status = onehop.onehop_all_reduce_partials(given, outputs[0], count, *source, dtype, comm, None)
    status = status or onehop.onehop_all_reduce_rmsnorm(byref(norm), comm, None)
    assert status == 0, onehop.onehop_last_error()
    return [memory.get(output, blank) for output in outputs]


def run_world(onehop, make_memory, world_size, cases):
    address = ctypes.create_string_buffer(256)
    assert onehop.onehop_make_address(address) == 0

    def run_rank(rank):
        memory, comm = make_memory(rank), c_void_p()
        config = Config(ctypes.sizeof(Config), rank, world_size, address.value, memory.device)
        config.timeout_ms, config.fallback, config.buffer = 300_000, FALLBACK_NEVER, 256 << 10
        assert not onehop.onehop_comm_create(byref(config), byref(comm)), onehop.onehop_last_error()
        results = [
            run_case(onehop, comm, memory, np.split(parts, world_size)[rank], weight)
            for parts, weight in cases
        ]
        assert onehop.onehop_comm_destroy(comm) == 0, onehop.onehop_last_error()
        return results

    with ThreadPoolExecutor(world_size) as threads:
        return list(threads.map(run_rank, range(world_size)))


def main(library, device, inputs, results):
    onehop = ctypes.CDLL(library)
    onehop.onehop_last_error.restype = c_char_p
    cases = pickle.loads(Path(inputs).read_bytes())
    make_memory = Gpu if device == "cuda" else Host
    worlds = {size: run_world(onehop, make_memory, size, cases) for size in WORLD_SIZES}
    Path(results).write_bytes(pickle.dumps(worlds))


if __name__ == "__main__":
    main(*sys.argv[1:])
