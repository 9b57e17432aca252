"""The definition of a reduction, in NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np

# In the order of onehop_dtype and onehop_op.
TYPES = (
    *(np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64),
    *(np.float16, np.float32, np.float64),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
)
OPS = SUM, PROD, MAX, MIN, AVG = range(5)
COMBINE = {SUM: np.add, PROD: np.multiply, MAX: np.maximum, MIN: np.minimum, AVG: np.add}


def pairwise(combine, terms):
    """Neighbours are joined level by level, and an odd one out waits for the next level."""
    while len(terms) > 1:
        pairs = [combine(terms[i], terms[i + 1]) for i in range(0, len(terms) - 1, 2)]
        terms = pairs + list(terms[2 * len(pairs) :])
    return terms[0]


@np.errstate(all="ignore")
def rounded(values, dtype):
    """ml_dtypes' rounding, with onehop's saturation of fp8 put before it."""
    if np.dtype(dtype).itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        stays = np.isinf(values) & (dtype == ml_dtypes.float8_e5m2)
        values = np.where(stays, values, np.clip(values, -largest, largest))
    return values.astype(dtype)


@np.errstate(all="ignore")
def reduced(op, operands, dtype=None):
    """Along the first axis, into `dtype` if that is not the operands' own."""
    if np.issubdtype(operands.dtype, np.integer):
        result = pairwise(COMBINE[op], operands)
        return (result - np.fmod(result, len(operands))) // len(operands) if op == AVG else result
    wide = operands.astype(np.float64 if operands.itemsize == 8 else np.float32)
    result = pairwise(COMBINE[op], wide)
    if op == AVG:
        result = result / len(operands)
    if op in (MAX, MIN):
        # NumPy leaves the order of the two zeros open.
        negative = np.signbit(wide) | (wide < 0)
        sign = negative.all(axis=0) if op == MAX else negative.any(axis=0)
        result = np.copysign(result, np.where(sign, -1, 1).astype(wide.dtype))
    return rounded(result, dtype or operands.dtype)


@np.errstate(all="ignore")
def assert_same_bits(actual, expected, what):
    """Any NaN stands for any other."""
    assert actual.dtype == expected.dtype
    bits = f"u{expected.itemsize}"
    both_nan = np.isnan(actual) & np.isnan(expected)
    wrong = np.nonzero((actual.view(bits) != expected.view(bits)) & ~both_nan)
    assert wrong[0].size == 0, f"{what}: {actual[wrong]} for {expected[wrong]} at {wrong}"
