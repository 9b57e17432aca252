"""ask_nccl.py LIBRARY [SYMBOL...]: prints, as JSON, where each symbol is found through LIBRARY, and
the answers to the calls that need no GPU. With "-", the symbols are the process's own, and
libnccl.so.2 is loaded privately."""

import ctypes
import json
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Place(ctypes.Structure):
    _fields_ = [("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("start", c_void_p)]


class Preloaded:
    """Binds as an extension does: to the global scope first, and then to its own NCCL."""

    def __init__(self):
        self.own, self.everyone = ctypes.CDLL("libnccl.so.2"), ctypes.CDLL(None)

    def __getattr__(self, name):
        return getattr(self.everyone, name, None) or getattr(self.own, name)


def file_of(function):
    place = Place()
    assert ctypes.CDLL(None).dladdr(function, byref(place))
    return place.file.decode()


def answers(nccl):
    version, state, comm, unique_id = c_int(), c_int(), c_void_p(), UniqueId()
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = c_char_p
    one = c_size_t(1)
    calls = [
        ("ncclGroupStart",),
        ("ncclGroupEnd",),
        ("ncclGroupEnd",),
        ("ncclGetVersion", byref(version)),
        ("ncclGetUniqueId", byref(unique_id)),
        *[("ncclGetErrorString", code) for code in range(9)],
        ("ncclCommGetAsyncError", None, byref(state)),
        ("ncclCommCount", None, byref(state)),
        ("ncclCommFinalize", None),
        ("ncclCommDestroy", None),
        ("ncclCommAbort", None),
        ("ncclAllReduce", None, None, one, 7, 0, None, None),
        ("ncclAllGather", None, None, one, 7, None, None),
        ("ncclGroupStart",),
        ("ncclGroupStart",),
        ("ncclReduceScatter", None, None, one, 7, 0, None, None),
        ("ncclSend", None, one, 7, 0, None, None),
        ("ncclGroupEnd",),
        ("ncclGroupEnd",),
        ("ncclBcast", None, one, 7, 0, None, None),
        ("ncclCommInitRank", byref(comm), 2, unique_id, 0),
        ("ncclCommInitAll", byref(comm), 1, None),
        ("ncclCommSplit", None, 0, 0, byref(comm), None),
    ]
    if nccl.ncclGetVersion(byref(version)) == 0 and version.value >= 23200:
        calls += [
            ("ncclAllReduceConfig", None, None, one, 7, 0, None, None, None),
            ("ncclCommGrow", None, 2, byref(unique_id), 5, byref(comm), None),
            ("ncclCommGrow", None, 2, byref(unique_id), 1, None, None),
        ]
    said = [
        [name, str(getattr(nccl, name)(*arguments)), str(nccl.ncclGetLastError(None))]
        for name, *arguments in calls
    ]
    return {"version": version.value, "has_id": any(unique_id.internal), "calls": said}


if __name__ == "__main__":
    library = Preloaded() if sys.argv[1] == "-" else ctypes.CDLL(sys.argv[1])
    files = {name: file_of(getattr(library, name)) for name in sys.argv[2:]}
    print(json.dumps({"files": files, "answers": answers(library)}))
