"""Sums the same parts on several numbers of ranks, through the C API, and saves every result.

    invariance.py LIBRARY cpu|cuda INPUTS.pickle RESULTS.pickle

A process of its own, since the driver reads its settings once.
"""

import ctypes
import pickle
import sys
from pathlib import Path

import numpy as np
from api import Gpu, Host, Rmsnorm, dtype_of, run_ranks

WORLD_SIZES = (1, 2, 4, 8, 16)


def run_case(rank, parts, weight):
    """Gives the sum alone, the sum in the fused call, and its norm."""
    blank = np.zeros(parts.shape[1:], weight.dtype)
    given, weights = rank.memory.put(parts), rank.memory.put(weight)
    outputs = [rank.memory.put(blank) for _ in range(3)]
    source, dtype = (len(parts), dtype_of(parts)), dtype_of(weight)
    norm = Rmsnorm(ctypes.sizeof(Rmsnorm), *blank.shape, dtype, input=given, weight=weights)
    norm.parts, norm.parts_dtype = source
    norm.residual_out, norm.output, norm.epsilon = outputs[1], outputs[2], 1e-6

    rank.call("all_reduce_partials", given, outputs[0], ctypes.c_size_t(blank.size), *source, dtype)
    rank.call("all_reduce_rmsnorm", ctypes.byref(norm))
    return [rank.memory.get(output, blank) for output in outputs]


def main(library, device, inputs, results):
    cases = pickle.loads(Path(inputs).read_bytes())
    worlds = {}
    for size in WORLD_SIZES:

        def run_cases(rank, size=size):
            return [run_case(rank, np.split(p, size)[rank.number], weight) for p, weight in cases]

        worlds[size] = run_ranks(library, size, run_cases, Gpu if device == "cuda" else Host)
    Path(results).write_bytes(pickle.dumps(worlds))


if __name__ == "__main__":
    main(*sys.argv[1:])
