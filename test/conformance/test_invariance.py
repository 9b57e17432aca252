"""16 parts give the same bits on 1, 2, 4, 8 and 16 ranks, on both back ends, and NumPy's sums."""

import functools
import json
import pickle
import subprocess
import sys

import invariance
import numpy as np
import pytest
from invariance import WORLD_SIZES
from matrix import ALGORITHMS
from ml_dtypes import bfloat16
from numpy_reference import SUM, pairwise, reduced

pytestmark = pytest.mark.timeout(600)

PARTS = 16
SIXTEEN_GPUS = {
    **{"name": "H100", "architecture": 90, "sms": 8, "memory_mib": 81559, "gpus_per_host": 16},
    **{"peer_access": True, "multicast": True, "virtual_memory": True},
}


def make_case(seed, parts_dtype, dtype, hidden_size):
    """In each column two large parts cancel, so that even a 16-bit result shows the order."""
    random = np.random.default_rng(seed)
    parts = random.normal(0, 0.01, (PARTS, 3, hidden_size))
    parts[:2] = np.multiply.outer([1, -1], random.uniform(10_000, 30_000, parts.shape[1:]))
    weight = random.normal(size=hidden_size)
    return random.permuted(parts, axis=0).astype(parts_dtype), weight.astype(dtype)


CASES = (
    make_case(1, np.float32, bfloat16, 256),
    make_case(2, bfloat16, bfloat16, 131),
    make_case(3, np.float16, np.float32, 128),
    make_case(4, np.float32, np.float16, 37),
)


def bits(array):
    return array.tobytes()


@pytest.mark.parametrize(("parts", "weight"), CASES)
def test_the_inputs_tell_other_orders_and_roundings_apart(parts, weight):
    expected = bits(reduced(SUM, parts, weight.dtype))
    wide = parts.astype(np.float32)
    assert bits(functools.reduce(np.add, wide).astype(weight.dtype)) != expected
    for ranks in WORLD_SIZES[1:3]:
        in_turn = [functools.reduce(np.add, own) for own in np.split(wide, ranks)]
        assert bits(pairwise(np.add, in_turn).astype(weight.dtype)) != expected
        rounded = [reduced(SUM, own, bfloat16) for own in np.split(wide, ranks)]
        assert bits(reduced(SUM, np.array(rounded), weight.dtype)) != expected


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_16_parts_give_one_answer_on_any_number_of_ranks(suite, tmp_path, device, algorithm):
    inputs, results, machine = (tmp_path / name for name in ("inputs", "results", "machine.json"))
    inputs.write_bytes(pickle.dumps(CASES))
    machine.write_text(json.dumps(SIXTEEN_GPUS))
    env = suite.env | {"ONEHOP_ALGORITHM": algorithm}
    if device == "cuda":
        env |= suite.simulator() | {"CUDASIM_MACHINE": str(machine)}
        del env["CUDASIM_LEAKS"]
    library = suite.build / "lib/libonehop.so"
    command = [sys.executable, invariance.__file__, library, device, inputs, results]
    subprocess.run(command, env=env, check=True)

    worlds = pickle.loads(results.read_bytes())
    assert [len(ranks) for ranks in worlds.values()] == list(WORLD_SIZES)
    for index, (parts, weight) in enumerate(CASES):
        expected = reduced(SUM, parts, weight.dtype)
        exact = expected.astype(np.float64)
        exact *= weight.astype(np.float64) / np.sqrt((exact**2).mean(-1, keepdims=True) + 1e-6)
        first_norm = worlds[1][0][index][2]
        np.testing.assert_allclose(first_norm.astype(np.float64), exact, rtol=2**-7, atol=1e-6)
        for size, ranks in worlds.items():
            for rank, outputs in enumerate(ranks):
                alone, fused, norm = outputs[index]
                where = f"case {index}, rank {rank} of {size}"
                assert bits(alone) == bits(expected), where
                assert bits(fused) == bits(expected), where
                assert bits(norm) == bits(first_norm), where
