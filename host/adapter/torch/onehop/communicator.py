"""A communicator on one device, and what it makes of tensors."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native

# These have onehop.h's values.
MAX_RANKS = 72
CPU = -2
FOREVER = -1
ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER = range(3)
SUM, PRODUCT, MAX, MIN, AVG = range(5)
DTYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.uint32: 3,
    torch.int64: 4,
    torch.uint64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
    torch.float8_e4m3fn: 10,
    torch.float8_e5m2: 11,
}
BYTES = DTYPES[torch.uint8]

# As in PyTorch's NCCL back end, a sum of booleans is their "or".
_BOOLEAN_OPS = {SUM: MAX, MAX: MAX, PRODUCT: MIN, MIN: MIN}

# For copies, and writes to `.data`, that autograd must not see. It suits tensors made in any mode.
unrecorded = torch.inference_mode

Call = tuple[int, int, int, int]  # collective, count, type, operation


class OnehopError(dist.DistBackendError):
    """A dead, absent or mismatched rank, or another failure of the library's."""


_native.set_up(torch._C.__file__, OnehopError, threading.main_thread().ident or 0)


def poll(done: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """Waits in a way that Ctrl-C can end, and oversleeps by a tenth at most."""
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(waited / 10, 0.05))
    return True


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements are in memory. Those of sparse and fake tensors and DTensors are not."""
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and not tensor.is_quantized
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def describe(collective: int, count: int, dtype: torch.dtype, op: int = SUM) -> Call | None:
    """None if onehop has no such reduction. It gathers any type, as bytes."""
    if dtype in DTYPES:
        return collective, count, DTYPES[dtype], op
    if collective == ALL_GATHER:
        return collective, count * dtype.itemsize, BYTES, op
    if dtype is torch.bool and op in _BOOLEAN_OPS:
        return collective, count, BYTES, _BOOLEAN_OPS[op]
    return None


def _is_dense(tensor: Tensor) -> bool:
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


class Communicator:
    def __init__(self, handle: _native.Handle, rank: int, device: torch.device) -> None:
        self.handle = handle
        self.rank = rank
        self.device = device
        self.closed = False

    def takes(self, call: Call) -> bool:
        """The answer is the same on every rank."""
        return _native.takes(self.handle, *call)

    def run(self, call: Call, output: Tensor, input: Tensor) -> None:
        """Runs a call that it takes, on tensors of any strides and overlap."""
        if _is_dense(input) and (
            output is input or _is_dense(output) and not self._clash(call, output, input)
        ):
            _native.run(self.handle, *call, input.data_ptr(), output.data_ptr())
            return
        with unrecorded():
            send = torch.empty(input.shape, dtype=input.dtype, device=input.device).copy_(input)
            direct = _is_dense(output)
            recv = output if direct else send if output is input else send.new_empty(output.shape)
            _native.run(self.handle, *call, send.data_ptr(), recv.data_ptr())
            if not direct:
                output.data.copy_(recv)

    def _clash(self, call: Call, output: Tensor, input: Tensor) -> bool:
        """Whether they overlap in another way than the library's "in place"."""
        whole, part = (output, input) if call[0] == ALL_GATHER else (input, output)
        offset = part.data_ptr() - whole.data_ptr()
        in_place = 0 if call[0] == ALL_REDUCE else self.rank * part.nbytes
        return bool(offset != in_place and -part.nbytes < offset < whole.nbytes)

    def check(self) -> None:
        """Raises the first failure, a kernel's included."""
        _native.check(self.handle)

    def abort(self) -> None:
        _native.abort(self.handle)

    def close(self) -> None:
        poll(lambda: not _native.is_running(self.handle))
        self.closed = True
        _native.close(self.handle)


def timeout_ms(timeout: timedelta | None) -> int:
    """ONEHOP_TIMEOUT replaces PyTorch's default and None, but not a time that the script chose."""
    if timeout in (None, dist.default_pg_timeout) and os.environ.get("ONEHOP_TIMEOUT", "").strip():
        return 0
    return FOREVER if timeout is None else max(1, timeout // timedelta(milliseconds=1))


def connect(
    rank: int,
    size: int,
    device: torch.device,
    share: Callable[[str], str],
    timeout: timedelta | None,
    label: str,
    every_size: bool = False,
) -> Communicator | None:
    """Collective. `share` gives every rank rank 0's string. None if onehop cannot serve."""
    opened: Future[_native.Handle | str] = Future()

    def join(address: str) -> None:
        ordinal = CPU if device.type == "cpu" else device.index
        try:
            limit = timeout_ms(timeout)
            opened.set_result(_native.open(rank, size, address, ordinal, limit, every_size, label))
        except Exception as error:
            opened.set_exception(error)

    if size > MAX_RANKS:
        opened.set_result(f"{label}: it has more than {MAX_RANKS} ranks")
    else:
        # On another thread, so that Ctrl-C ends the wait for absent ranks.
        address = share(_native.make_address() if rank == 0 else "")
        threading.Thread(target=join, args=[address], name="onehop-join", daemon=True).start()
    handle = opened.result()
    if not isinstance(handle, str):
        return Communicator(handle, rank, device)
    if rank == 0:
        logging.getLogger("onehop").warning(
            "%s, so onehop leaves its %s calls", handle, device.type
        )
    return None
