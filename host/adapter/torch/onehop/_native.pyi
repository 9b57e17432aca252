"""The extension: see module.c and handle.h. Collectives, types and operations are onehop.h's.

A collective gives False if it is declined. Buffers are addresses, and 0 is NULL.
"""

from collections.abc import Callable, Mapping
from typing import Any

class Handle: ...
class Log: ...
class Queue: ...

def set_up(torch_library: str, error: type[Exception], main_thread: int, /) -> None: ...
def set_up_shortcut(
    tensor: type,
    strided: object,
    options_layouts: tuple[tuple[Any, ...], ...],
    dtypes: dict[Any, int],
    ops: Mapping[int, int],
    tools: tuple[Callable[[], object], ...],
    tools_keys: tuple[int, ...],
    /,
) -> None:
    """Each of `tools` gives something true while one of PyTorch's tools is watching."""

def register_kernels() -> None: ...
def fail_operator(exception: BaseException, message: str, from_signal: bool, /) -> None: ...
def is_nccl_pinned() -> bool: ...
def warn_after() -> float:
    """ONEHOP_WARN_AFTER in seconds, or -1 if no warning is wanted."""

def make_address(is_local: bool, /) -> str: ...
def open(
    rank: int,
    size: int,
    address: str,
    device: int,
    timeout_ms: int,
    every_size: bool,
    error_handling: int,
    name: str,
    label: str,
    peer_failure: Callable[[], str],
    /,
) -> Handle | str:
    """Gives the reason instead, if onehop cannot serve these ranks."""

def close(handle: Handle, /) -> None: ...
def publish(handle: Handle, name: str, /) -> None: ...
def check(handle: Handle, /) -> None: ...
def stop_watchdog(handle: Handle, /) -> None: ...
def abort(handle: Handle, /) -> None: ...
def suspend(handle: Handle, /) -> None: ...
def resume(handle: Handle, address: str, /) -> None: ...
def set_timeout(handle: Handle, timeout_ms: int, /) -> None: ...
def set_has_hooks(handle: Handle, has_hooks: bool, /) -> None: ...
def has_failed_call(handle: Handle, /) -> bool: ...
def is_busy(handle: Handle, /) -> bool: ...
def sequence_number(handle: Handle, /) -> int:
    """Grows with each call that the host makes."""

def uncount(handle: Handle, calls: int, /) -> None:
    """Takes calls that were only steps of another out of `counts`."""

def unfinished(handle: Handle, /) -> int:
    """How many GPU calls have yet to end, or have failed. After a graph's replay, 1 at most."""

def counts(handle: Handle, /) -> tuple[int, int]: ...
def takes(handle: Handle, collective: int, count: int, dtype: int, op: int, /) -> bool: ...
def run(
    handle: Handle,
    collective: int,
    count: int,
    dtype: int,
    op_or_root: int,
    send: int,
    recv: int,
    /,
) -> bool: ...
def run_tensors(
    handle: Handle, collective: int, op_or_root: int, output: object, input: object, /
) -> bool:
    """Gives False, and has made no call, unless it is the common case."""

def all_to_all_v(
    handle: Handle, send: int, sent: list[int], recv: int, received: list[int], /
) -> None:
    """On the CPU. The sizes are in bytes."""

def all_gather_many(
    handle: Handle, send: list[int], recv: list[int], row_bytes: list[int], rows: list[int], /
) -> bool: ...
def reduce_scatter_v(
    handle: Handle, send: int, recv: int, counts: list[int], dtype: int, op: int, /
) -> bool: ...
def all_reduce_partials(
    handle: Handle, send: int, recv: int, count: int, parts: int, parts_dtype: int, dtype: int, /
) -> None: ...
def all_reduce_experts(
    handle: Handle,
    send: int,
    recv: int,
    rows: int,
    hidden_size: int,
    dtype: int,
    experts: tuple[float, ...],
    /,
) -> None:
    """`experts` has input_rows, top_k, weights_dtype, scale, indices, weights and shared."""

def rmsnorm(
    handle: Handle,
    scatters: bool,
    rows: int,
    hidden_size: int,
    dtype: int,
    fp8_dtype: int,
    parts: int,
    parts_dtype: int,
    format: int,
    layout: int,
    eps: float,
    weight_bias: float,
    experts: tuple[float, ...] | None,
    /,
    *buffers: int,
) -> None:
    """The buffers are input, residual, weight, the given scale, residual_out, output, codes and
    scales."""

def exchange(handle: Handle, ours: bytes, /) -> bytes:
    """On the CPU: every rank's bytes, end to end. It is not counted."""

def external(handle: Handle, starts: bool, /) -> None: ...
def find_operator(name: str, /) -> int: ...
def operate(operator: int, arguments: tuple[Any, ...], /) -> Any:
    """Runs an operator's common case without the dispatcher, or gives False."""

# group.c

def shortcut(
    log: Log,
    ready: dict[int, Handle],
    queue: object,
    general: Callable[[int, tuple[Any, ...]], Any],
    method: int,
    arguments: tuple[Any, ...],
    /,
) -> Any:
    """Makes a process group's call without the dispatcher, or gives False. The common case is
    logged, and runs at once and gives None, or if it is asynchronous joins work.py's `queue` and
    gives a work. Any other goes to `general`."""

def new_log() -> Log: ...
def log_call(log: Log, details: object, /) -> None: ...
def common_calls(log: Log, /) -> int: ...
def read_log(log: Log, /) -> list[tuple[int, int, int, Any]]:
    """The latest calls: each one's number, time, thread and details. Those of a common case are its
    method, type, two shapes, number of outputs, device, and whether it has returned."""

# queue.c

def new_queue(work_class: type, handle: Handle = ..., /) -> Queue:
    """While it has calls, the handle's operators and plain calls go behind them."""

def add_job(owner: object, job: Callable[[], None], outputs: list[Any], /) -> Any:
    """Gives a work with its `_queue`, `_outputs` and `_number`, which counts from 1."""

def finish(queue: Queue, last: int | None, /) -> None:
    """Runs the calls up to that number, or all. An exception becomes its work's `_error`."""

def ended_calls(queue: Queue, /) -> int: ...
def waiting_works(queue: Queue, /) -> list[Any]: ...
def wake_thread(queue: Queue, /) -> None: ...
def await_overdue(queue: Queue, /) -> None:
    """Returns once it is woken, or a call has waited for 1 to 16 ms."""
