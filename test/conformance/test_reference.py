"""The suite's own arithmetic, against NumPy and ml_dtypes."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from invariance import pairwise

# In the order of onehop_dtype and onehop_op.
TYPES = (
    *(np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64),
    *(np.float16, np.float32, np.float64),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
)
SUM, PROD, MAX, MIN, AVG = range(5)
FOLDS = {SUM: np.add, PROD: np.multiply, MAX: np.maximum, MIN: np.minimum, AVG: np.add}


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


def expected_integers(op, operands):
    result = pairwise(FOLDS[op], operands)
    if op != AVG:
        return result
    return (result - np.fmod(result, len(operands))) // len(operands)


def expected_floats(op, operands):
    wide = operands.astype(np.float64 if operands.itemsize == 8 else np.float32)
    result = pairwise(FOLDS[op], wide)
    if op == AVG:
        result /= len(operands)
    if op in (MAX, MIN):
        # NumPy leaves the order of the two zeros open.
        negative = np.signbit(wide) | (wide < 0)
        sign = negative.all(axis=0) if op == MAX else negative.any(axis=0)
        result = np.copysign(result, np.where(sign, -1, 1).astype(wide.dtype))
    if operands.itemsize == 1:
        largest = float(ml_dtypes.finfo(operands.dtype).max)
        keeps = np.isinf(result) & (operands.dtype == ml_dtypes.float8_e5m2)
        result = np.where(keeps, result, np.clip(result, -largest, largest))
    return result.astype(operands.dtype)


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
        integer = np.issubdtype(dtype, np.integer)
        for op in FOLDS:
            with np.errstate(all="ignore"):
                expected = (expected_integers if integer else expected_floats)(op, operands)
                actual = reduce(op, operands)
                nan = np.isnan(expected)
                assert (np.isnan(actual) == nan).all()
            assert actual[~nan].tobytes() == expected[~nan].tobytes(), (ranks, op)


def test_sums_are_pairwise_and_round_once(reduce):
    # From left to right, the first would lose every 1; in halves, the second would give 2.
    assert reduce(SUM, np.array([[2**24], [1], [1], [1]], np.float32))[0] == 2**24 + 2
    assert reduce(SUM, np.array([[2**24], [0], [0], [1], [1], [-(2**24)]], np.float32))[0] == 1
    assert reduce(SUM, np.array([[256]] + [[1]] * 7, ml_dtypes.bfloat16))[0] == 264
