"""The suite's own arithmetic, against NumPy and ml_dtypes."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy_reference import OPS, SUM, TYPES, assert_same_bits, reduced


@pytest.fixture(scope="module")
def reduce(build):
    function = ctypes.CDLL(str(build / "test/conformance/numbers.so")).number_reduce
    function.restype = ctypes.c_uint64

    def reduce_columns(op, operands):
        unsigned = f"u{operands.itemsize}"
        columns = np.ascontiguousarray(operands.view(unsigned).T, np.uint64)
        dtype = TYPES.index(operands.dtype.type)
        bits = [function(dtype, op, column.ctypes, len(column)) for column in columns]
        return np.array(bits, unsigned).view(operands.dtype)

    return reduce_columns


def random_operands(dtype, ranks):
    """Any bits; then bits that differ little, which cancel and tie; then subnormals and zeros."""
    random = np.random.default_rng(ranks)
    width = np.dtype(dtype).itemsize
    bits = random.integers(0, 1 << 8 * width, (ranks, 1500), f"u{width}")
    sign = bits.dtype.type(1 << 8 * width - 1)
    bits[:, 500:1000] = bits[0, 500:1000] ^ bits[:, 500:1000] & (sign | 0x1F)
    bits[:, 1000:] &= sign | 3
    return bits.view(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_operation_agrees(reduce, dtype):
    for ranks in (1, 2, 7, 12):
        operands = random_operands(dtype, ranks)
        for op in OPS:
            assert_same_bits(reduce(op, operands), reduced(op, operands), (ranks, op))


def test_sums_are_pairwise_and_round_once(reduce):
    # From left to right, the first would lose every 1; in halves, the second would give 2.
    assert reduce(SUM, np.array([[2**24], [1], [1], [1]], np.float32))[0] == 2**24 + 2
    assert reduce(SUM, np.array([[2**24], [0], [0], [1], [1], [-(2**24)]], np.float32))[0] == 1
    assert reduce(SUM, np.array([[256]] + [[1]] * 7, ml_dtypes.bfloat16))[0] == 264
