"""Prints the path that onehop_explain gives each call on stdin, on the first argv[2] GPUs."""

import ctypes
import json
import sys

COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "all-to-all"]
COLLECTIVES += ["all-gather-v", "reduce-scatter-v"]
PATHS = ["one-shot", "two-shot", "nccl", "declined"]
TYPES = {"i8": 0, "f16": 6}


class Plan(ctypes.Structure):
    _fields_ = [
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_int),
        ("grid", ctypes.c_int * 2),
        ("reason", ctypes.c_char_p),
    ]


def main():
    onehop = ctypes.CDLL(sys.argv[1])
    comms = (ctypes.c_void_p * int(sys.argv[2]))()
    assert onehop.onehop_comm_create_all(None, len(comms), None, comms) == 0
    for collective, dtype, count in json.load(sys.stdin):
        plan = Plan(ctypes.sizeof(Plan))
        call = (COLLECTIVES.index(collective), ctypes.c_size_t(count), TYPES[dtype], 0)
        assert onehop.onehop_explain(ctypes.c_void_p(comms[0]), *call, ctypes.byref(plan)) == 0
        print(PATHS[plan.path])


main()
