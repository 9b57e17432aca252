"""The CPU back end's small floats against ml_dtypes, through the shared library's public API."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import ml_dtypes
import numpy as np
import pytest

TYPES = {
    "fp16": (6, np.float16),
    "fp32": (7, np.float32),
    "bf16": (9, ml_dtypes.bfloat16),
    "e4m3": (10, ml_dtypes.float8_e4m3fn),
    "e5m2": (11, ml_dtypes.float8_e5m2),
}
OPS = ["sum", "prod", "max", "min", "avg"]
DEVICE_CPU = -2
ERR_UNSUPPORTED = 2
HIDDEN_SIZE = 16384

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fields(*groups):
    return [(name, kind) for kind, names in groups for name in names.split()]


class Config(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "size"),
        (c_int, "rank world_size"),
        (c_char_p, "address"),
        (c_int, "device"),
        (c_int64, "timeout_ms"),
        (c_int, "fallback"),
        (c_size_t, "max_buffer_bytes"),
    )


class Norm(ctypes.Structure):
    _fields_ = fields(
        (c_size_t, "size rows hidden_size"),
        (c_int, "dtype fp8_dtype"),
        (c_void_p, "input residual_in residual_out weight"),
        (c_float, "weight_bias epsilon"),
        (c_void_p, "output output_fp8"),
        (POINTER(c_float), "fp8_scale"),
    )


class World:
    """Ranks as threads of this process."""

    def __init__(self, library, size):
        self.library = library
        self.comms = [c_void_p() for _ in range(size)]

    def each(self, call):
        def checked(rank):
            status = call(rank, self.comms[rank])
            return status, self.library.onehop_last_error().decode() if status else ""

        with ThreadPoolExecutor(len(self.comms)) as pool:
            for status, error in pool.map(checked, range(len(self.comms))):
                if status == ERR_UNSUPPORTED and "which this CPU lacks" in error:
                    pytest.skip(error)
                assert status == 0, error

    def join(self, rank, comm):
        address = f"small-floats-{os.getpid()}-{id(self)}".encode()
        config = Config(ctypes.sizeof(Config), rank, len(self.comms), address, DEVICE_CPU, 60000)
        return self.library.onehop_comm_create(byref(config), byref(comm))

    def all_reduce(self, name, op, inputs):
        buffers = [np.array(values) for values in inputs]

        def call(rank, comm):
            data, count = c_void_p(buffers[rank].ctypes.data), c_size_t(buffers[rank].size)
            return self.library.onehop_all_reduce(
                data, data, count, TYPES[name][0], OPS.index(op), comm, None
            )

        self.each(call)
        return buffers

    def scale_ones(self, name, fp8_name, weight, bias, scale):
        """RMSNorm of a row of ones, which only converts: y = round(weight + bias)."""
        ones = np.ones_like(weight)
        output, fp8 = np.empty_like(weight), np.empty(weight.size, TYPES[fp8_name][1])
        norm = Norm(ctypes.sizeof(Norm), 1, weight.size, TYPES[name][0], TYPES[fp8_name][0])
        norm.input, norm.weight, norm.weight_bias = ones.ctypes.data, weight.ctypes.data, bias
        norm.output, norm.output_fp8 = output.ctypes.data, fp8.ctypes.data
        norm.fp8_scale = ctypes.pointer(c_float(scale))
        assert self.library.onehop_all_reduce_rmsnorm(byref(norm), self.comms[0], None) == 0
        return output, fp8


@pytest.fixture(params=["scalar", "avx2", "avx512"])
def make_world(request, build, clean_env, monkeypatch):
    for name in os.environ.keys() - clean_env.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("ONEHOP_CPU_ISA", request.param)
    library = ctypes.CDLL(str(build / "lib" / "libonehop.so"))
    library.onehop_last_error.restype = c_char_p
    worlds = []

    def make(size):
        worlds.append(World(library, size))
        worlds[-1].each(worlds[-1].join)
        return worlds[-1]

    yield make
    for world in worlds:
        world.each(lambda rank, comm: library.onehop_comm_destroy(comm))


def every_value(name):
    kind = np.dtype(TYPES[name][1])
    return np.arange(256**kind.itemsize).astype(f"u{kind.itemsize}").view(kind)


def rounded(name, values):
    """ml_dtypes' rounding, with onehop's saturation of fp8 put before it."""
    kind = TYPES[name][1]
    if np.dtype(kind).itemsize == 1:
        largest = np.float32(ml_dtypes.finfo(kind).max)
        stays = np.isinf(values) & (name == "e5m2")
        values = np.where(stays, values, np.clip(values, -largest, largest))
    return values.astype(kind)


def reduced(name, op, inputs):
    total, *rest = (values.astype(np.float32) for values in inputs)
    for term in rest:
        if op in ("max", "min"):
            extreme = np.maximum(total, term) if op == "max" else np.minimum(total, term)
            tie = np.where(np.signbit(term) == (op == "min"), term, total)
            total = np.where(total == term, tie, extreme)
        else:
            total = total * term if op == "prod" else total + term
    return rounded(name, total / np.float32(len(inputs)) if op == "avg" else total)


def assert_same_bits(actual, expected, what):
    bits = f"u{expected.itemsize}"
    both_nan = np.isnan(actual.astype(np.float32)) & np.isnan(expected.astype(np.float32))
    wrong = np.flatnonzero((actual.view(bits) != expected.view(bits)) & ~both_nan)
    assert wrong.size == 0, f"{what}: {actual[wrong]} for {expected[wrong]} at {wrong}"


def check_every_op(world, name, inputs):
    for op in OPS:
        expected = reduced(name, op, inputs)
        for actual in world.all_reduce(name, op, inputs):
            assert_same_bits(actual, expected, f"{name} {op}")


def test_every_pair_of_fp8_values_reduces_exactly(make_world):
    world = make_world(2)
    for name in ("e4m3", "e5m2"):
        values = every_value(name)
        check_every_op(world, name, [np.repeat(values, 256), np.tile(values, 256)])


def test_every_16_bit_value_reduces_exactly_with_near_and_far_ones(make_world):
    world = make_world(3)
    random = np.random.default_rng(1)
    for name in ("fp16", "bf16"):
        values = every_value(name)
        check_every_op(world, name, [values, np.roll(values, 32768 + 3), np.roll(values, -129)])
        check_every_op(world, name, [random.permutation(values) for _ in range(3)])


def fp32_around_every_tie():
    """Every tie between fp8 neighbours has a low half of zero: those, and their neighbours."""
    high = np.arange(65536, dtype=np.uint32) << 16
    return np.concatenate([high - np.uint32(1), high, high + np.uint32(1)]).view(np.float32)


@pytest.mark.parametrize("fp8_name", ["e4m3", "e5m2"])
def test_rmsnorm_rounds_every_value_to_its_outputs(make_world, fp8_name):
    world = make_world(1)
    for name in ("fp16", "bf16", "fp32"):
        weights = fp32_around_every_tie() if name == "fp32" else every_value(name)
        for bias, scale in ((0.0, 1.0), (1.0, 0.37)):
            for weight in weights.reshape(-1, HIDDEN_SIZE):
                output, fp8 = world.scale_ones(name, fp8_name, weight, bias, scale)
                y = rounded(name, weight.astype(np.float32) + np.float32(bias))
                assert_same_bits(output, y, name)
                quotient = y.astype(np.float32) / np.float32(scale)
                assert_same_bits(fp8, rounded(fp8_name, quotient), f"{name} to {fp8_name}")
