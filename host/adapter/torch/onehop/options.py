"""Where the fields of PyTorch's options lie in memory, so that shortcut.c can read them there.

Reading three of them through pybind11 takes as long as a small collective. No layout is assumed:
each field is found by changing it. Without one of them, a method has no common case.
"""

import ctypes
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as c10d

_MOST_BYTES = 256
# Each field's type in shortcut.c, and two values with the numbers that stand for them.
_FIELDS: dict[str, tuple[Any, dict[int, Any]]] = {
    "timeout": (ctypes.c_int64, {ms: timedelta(milliseconds=ms) for ms in (-1, 1 << 33)}),
    "asyncOp": (ctypes.c_uint8, {0: False, 1: True}),
    "reduceOp": (ctypes.c_uint8, {int(op): op for op in (c10d.ReduceOp.MIN, c10d.ReduceOp.MAX)}),
    "rootRank": (ctypes.c_int64, {root: root for root in (-1, 1 << 33)}),
}


def _offset(options: Any, field: str) -> int | None:
    """pybind11 keeps a pointer to the C++ object right after Python's header."""
    start = ctypes.c_size_t.from_address(id(options) + object.__basicsize__).value
    number_type, values = _FIELDS[field]

    def shows(offset: int, number: int) -> bool:
        setattr(options, field, values[number])
        return bool(number_type.from_address(start + offset).value == number)

    offsets = range(0, _MOST_BYTES, ctypes.sizeof(number_type))
    return next((at for at in offsets if all(shows(at, number) for number in values)), None)


def _layout(name: str, *own_fields: str) -> tuple[Any, ...]:
    """The class and its fields' offsets, with -1 for one that the method does not take."""
    kind = getattr(c10d, f"{name}Options")
    fields = "timeout", "asyncOp", *own_fields
    if type(kind).__name__ == "pybind11_type" and all(hasattr(kind, field) for field in fields):
        offsets = [_offset(kind(), field) if field in fields else -1 for field in _FIELDS]
        if None not in offsets:
            return kind, *offsets
    return None, -1, -1, -1, -1


# In the order of shortcut.c's options_class.
OPTIONS_LAYOUTS = (
    _layout("Allreduce", "reduceOp"),
    _layout("Broadcast", "rootRank"),
    _layout("Allgather"),
    _layout("ReduceScatter", "reduceOp"),
    _layout("AllToAll"),
    _layout("Gather", "rootRank"),
)
