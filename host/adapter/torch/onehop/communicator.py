"""A communicator on one device, with tensors for buffers. The back end, the operators and the
engines' plugins all stand on it."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from . import _native
from .fusions import FORMATS, LAYOUTS, Experts, Quantiser, check_parts, shape_of_share, shape_of_sum
from .options import OPTIONS_LAYOUTS
from .rendezvous import Meeting, address_from_group, poll
from .rendezvous import OnehopError as OnehopError

# These have onehop.h's values.
MAX_RANKS = 72
MAX_TENSORS = 8
MAX_HIDDEN_SIZE = 16384
_CPU = -2
_FOREVER = -1
(
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_TO_ALL,
    ALL_GATHER_V,
    REDUCE_SCATTER_V,
) = range(7)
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
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_BYTES = DTYPES[torch.uint8]
_REDUCTIONS = ALL_REDUCE, REDUCE_SCATTER, REDUCE_SCATTER_V
# As in PyTorch's NCCL back end, a sum of booleans is their "or".
_BOOLEAN_OPS = {SUM: MAX, MAX: MAX, PRODUCT: MIN, MIN: MIN}
# And these have handle.h's.
_HOLD_STREAM, _END_PROCESS, _ABORT_COMMUNICATOR = range(3)

# By a ReduceOp's hash, which is the number of its kind, and far quicker to get than its `op`.
OPS = {
    int(dist.ReduceOp.SUM): SUM,
    int(dist.ReduceOp.PRODUCT): PRODUCT,
    int(dist.ReduceOp.MAX): MAX,
    int(dist.ReduceOp.MIN): MIN,
    int(dist.ReduceOp.AVG): AVG,
}
# Each gives something true while a tool needs calls to pass through PyTorch's dispatcher.
TOOLS = (
    torch._C._autograd._profiler_enabled,
    torch._C._len_torch_dispatch_stack,
    torch._C._are_functorch_transforms_active,
    torch._C._is_tracing,
    functools.partial(
        torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
    ),
    c10d._allow_inflight_collective_as_graph_input,
)
# Four of them put these among a thread's dispatch keys.
_TOOLS_KEYS = "Python", "FuncTorchDynamicLayerFrontMode", "Tracer", "PreDispatch"

# For copies, and writes to `.data`, that autograd must not see. It suits tensors made in any mode.
unrecorded = torch.inference_mode

_native.set_up(torch._C.__file__, OnehopError, threading.main_thread().ident or 0)
_native.set_up_shortcut(
    Tensor,
    torch.strided,
    OPTIONS_LAYOUTS,
    DTYPES,
    OPS,
    TOOLS,
    tuple(int(torch._C._parse_dispatch_key(name)) for name in _TOOLS_KEYS),
)


class Unavailable(OnehopError):
    """onehop cannot serve these ranks. Every one of them gets this."""


class BadArgument(ValueError, RuntimeError):
    """Gloo and NCCL raise now one of these and now the other."""


class Counts(NamedTuple):
    onehop: int  # the calls that onehop ran, a graph's at each replay
    others: int  # those that it left to another library


def setting(*names: str) -> str:
    """The first of these environment variables that is set, or ""."""
    return next(filter(None, (os.environ.get(name, "").strip().lower() for name in names)), "")


def waits_on_host() -> bool:
    return setting("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT") in ("1", "y", "yes", "true")


def _error_handling() -> int:
    modes = {"": _END_PROCESS, "0": _HOLD_STREAM, "1": _END_PROCESS, "3": _END_PROCESS}
    modes["2"] = _ABORT_COMMUNICATOR
    value = setting("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
    if value not in modes:
        raise ValueError(f'TORCH_NCCL_ASYNC_ERROR_HANDLING is "{value}", not 0, 1, 2 or 3')
    return _ABORT_COMMUNICATOR if waits_on_host() else modes[value]


def _milliseconds(timeout: timedelta | None) -> int:
    return _FOREVER if timeout is None else max(1, timeout // timedelta(milliseconds=1))


def _describe(
    collective: int, count: int, dtype: torch.dtype, op: int
) -> tuple[int, int, int] | None:
    """The library's count, type and operation, or None if it has no such reduction. Any type can be
    moved as bytes. FP8 is, since PyTorch turns it into bytes on the ranks that have older GPUs."""
    if collective not in _REDUCTIONS and (dtype in _FP8 or dtype not in DTYPES):
        return count * dtype.itemsize, _BYTES, op
    if dtype in DTYPES:
        return count, DTYPES[dtype], op
    if dtype is torch.bool and op in _BOOLEAN_OPS:
        return count, _BYTES, _BOOLEAN_OPS[op]
    return None


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements lie in order at its address, ready to be read."""
    return bool(
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def dense_copy(tensor: Tensor) -> Tensor:
    with unrecorded():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def store(output: Tensor, values: Tensor) -> None:
    """Writes as a collective does, which autograd does not count as a change."""
    with unrecorded():
        output.data.copy_(values.view(output.shape))


def expect(what: str, tensor: Tensor, count: int, dtype: torch.dtype, device: torch.device) -> None:
    if (tensor.numel(), tensor.dtype, tensor.device) != (count, dtype, device):
        raise BadArgument(
            f"onehop: {what} must have {count} elements of {dtype} on {device}, "
            f"but has {tensor.numel()} of {tensor.dtype} on {tensor.device}"
        )


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(-b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes)


def _to_send(input: Tensor, outputs: Sequence[Tensor]) -> Tensor:
    """The input, or a copy if it is not dense or lies in an output."""
    is_apart = is_dense(input) and not any(is_dense(x) and _overlap(x, input) for x in outputs)
    return input if is_apart else dense_copy(input)


def _all_dense(*tensors: Tensor | None) -> list[Any]:
    return [each if each is None or is_dense(each) else dense_copy(each) for each in tensors]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else int(tensor.data_ptr())


def _dense_experts(experts: Experts) -> Experts:
    indices = experts.indices
    if indices.dtype is torch.int64:  # A bad index must not wrap round to a good one.
        indices = indices.clamp(-2, torch.iinfo(torch.int32).max).int()
    indices, weights, shared = _all_dense(indices, experts.weights, experts.shared)
    return Experts(indices, weights, shared, experts.scale)


def _fields(input: Tensor, experts: Experts) -> tuple[float, ...]:
    indices, weights, shared, scale = experts
    weights_dtype = DTYPES[torch.float32 if weights is None else weights.dtype]
    return (
        len(input),
        indices.shape[-1],
        weights_dtype,
        scale,
        *map(_address, (indices, weights, shared)),
    )


class Communicator:
    """Any thread may call. On a GPU a call goes to the current stream, after the earlier calls of
    every stream, and a watchdog follows TORCH_NCCL_ASYNC_ERROR_HANDLING if one fails.

    Tensors may have any strides and overlap. A collective gives False if onehop declines it, as it
    then does on every rank: make the call elsewhere, inside `external()`.
    """

    # Those that are open, by each of their names and their device.
    named: ClassVar[dict[tuple[str, torch.device], Communicator]] = {}

    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        name: str,
        address: Callable[[], str],
        timeout: timedelta | None = None,
        every_size: bool = False,
        label: str = "",
        peer_failure: Callable[[], str] = str,
    ) -> None:
        """Collective. Errors start with `label`. Joining ends when `peer_failure` gives a text."""
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.rank, self.size, self.name = rank, size, name
        self.device = device if device.type == "cuda" else torch.device(device.type)
        self.label = label or f"onehop, in {name}"
        self.stands_alone = not label  # rather than in a process group, which has Gloo or NCCL too
        if size > MAX_RANKS:
            raise Unavailable(f"it has more than {MAX_RANKS} ranks")
        if device.type not in ("cpu", "cuda"):
            raise Unavailable(f"it has no back end for {device.type}")
        # ONEHOP_TIMEOUT replaces PyTorch's default and None, but not a time that the script chose.
        is_default = timeout in (None, dist.default_pg_timeout) and setting("ONEHOP_TIMEOUT")
        self._timeout_ms = 0 if is_default else _milliseconds(timeout)
        self._is_aborted = False
        self.recovers = _error_handling() == _ABORT_COMMUNICATOR
        arguments = (
            device.index if device.type == "cuda" else _CPU,
            self._timeout_ms,
            every_size or setting("ONEHOP_FALLBACK") == "never",
            _error_handling(),
            name,
            self.label,
        )
        try:
            handle = _native.open(rank, size, address(), *arguments, peer_failure)
        except OnehopError as error:
            raise OnehopError(peer_failure() or str(error)) from None
        if isinstance(handle, str):
            raise Unavailable(handle)
        self.handle = handle
        self.publish(name)
        atexit.register(self._leave)

    @classmethod
    def from_group(
        cls,
        group: dist.ProcessGroup,
        device: torch.device,
        name: str,
        timeout: timedelta | None = None,
        every_size: bool = False,
    ) -> Communicator:
        """Collective over any process group. Operators take `name` as their `group_name`. With
        `every_size` no call is declined for its size. A timeout of None waits without limit."""

        def address() -> str:
            return address_from_group(group, device)

        return cls(group.rank(), group.size(), device, name, address, timeout, every_size)

    @classmethod
    def from_meeting(
        cls,
        meeting: Meeting,
        key: str,
        device: torch.device,
        name: str,
        timeout: timedelta | None,
        every_size: bool,
        label: str = "",
    ) -> Communicator:
        """A rank that fails before it can join tells the others through the store."""
        failure, rank = f"{key} failure", meeting.rank

        def address() -> str:
            return meeting.address(key, timeout)

        def peer_failure() -> str:
            return meeting.read(failure)

        if device.type == "cpu" and not meeting.is_one_host:
            raise Unavailable("its ranks are on several hosts")
        try:
            place = rank, meeting.size, device, name
            return cls(*place, address, timeout, every_size, label, peer_failure)
        except Unavailable:
            raise
        except Exception as error:
            meeting.store.compare_set(failure, "", f"rank {rank} could not join: {error}")
            raise

    def publish(self, name: str) -> None:
        """Lets operators reach it by this name."""
        _native.publish(self.handle, name)
        self.named[name, self.device] = self

    # Collectives. One that is declined is still made, with no buffers, so that the library can
    # compare it with the peers' calls.

    def takes(self, collective: int, count: int, dtype: torch.dtype, op: int = SUM) -> bool:
        """`count` is that of one rank's part, or of the largest. All ranks get the same answer."""
        call = _describe(collective, count, dtype, op)
        return call is not None and _native.takes(self.handle, collective, *call)

    def all_reduce(self, output: Tensor, input: Tensor, op: int = SUM) -> bool:
        if _native.run_tensors(self.handle, ALL_REDUCE, op, output, input):
            return True
        count = input.numel()
        self._expect("an all-reduce's output", output, count, input)
        return self._run(ALL_REDUCE, count, op, output, input, 0)

    def all_gather(self, output: Tensor, input: Tensor) -> bool:
        if _native.run_tensors(self.handle, ALL_GATHER, SUM, output, input):
            return True
        count = input.numel()
        self._expect("an all-gather's output", output, self.size * count, input)
        return self._run(ALL_GATHER, count, SUM, output, input, self.rank * count)

    def reduce_scatter(self, output: Tensor, input: Tensor, op: int = SUM) -> bool:
        if _native.run_tensors(self.handle, REDUCE_SCATTER, op, output, input):
            return True
        count = output.numel()
        self._expect("a reduce-scatter's input", input, self.size * count, output)
        return self._run(REDUCE_SCATTER, count, op, output, input, -self.rank * count)

    def broadcast(self, tensor: Tensor, root: int) -> bool:
        if _native.run_tensors(self.handle, BROADCAST, root, tensor, tensor):
            return True
        self._expect("a broadcast's tensor", tensor, tensor.numel(), tensor)
        return self._run(BROADCAST, tensor.numel(), root, tensor, tensor, 0)

    def all_to_all(self, output: Tensor, input: Tensor) -> bool:
        if _native.run_tensors(self.handle, ALL_TO_ALL, SUM, output, input):
            return True
        count = input.numel() // self.size
        self._expect("an all-to-all's input", input, self.size * count, input)
        self._expect("an all-to-all's output", output, self.size * count, input)
        return self._run(ALL_TO_ALL, count, SUM, output, input, None)

    def all_to_all_v(
        self, output: Tensor, input: Tensor, received: Sequence[int], sent: Sequence[int]
    ) -> None:
        """On the CPU. A rank needs only the counts of its own parts, which lie end to end."""
        self._expect("an all-to-all's input", input, sum(sent), input)
        self._expect("an all-to-all's output", output, sum(received), input)
        ours, size = _to_send(input, [output]), input.element_size()
        with self._outputs([output]) as [recv]:
            send = ours.data_ptr(), [count * size for count in sent]
            _native.all_to_all_v(self.handle, *send, recv, [count * size for count in received])

    def all_gather_v(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], rows: Sequence[int]
    ) -> bool:
        """Gathers several tensors at once. Rank r gives rows[r] rows of each."""
        rows, total = self._checked_rows(rows), sum(rows)
        row_bytes = []
        for output, input in zip(outputs, inputs, strict=True):
            each = output.numel() // max(total, 1)
            self._expect("a gather's output", output, total * each, input)
            self._expect("a gather's input", input, rows[self.rank] * each, input)
            row_bytes.append(each * input.element_size())
        batches = [slice(at, at + MAX_TENSORS) for at in range(0, len(inputs), MAX_TENSORS)]
        largest = max((row_bytes[batch] for batch in batches), key=sum, default=[])
        if not self.takes(ALL_GATHER_V, max(rows) * sum(largest), torch.uint8):
            nulls = [0] * len(largest)
            return bool(largest) and _native.all_gather_many(
                self.handle, nulls, nulls, largest, rows
            )

        with self._outputs(outputs) as recv:
            sent = [_to_send(each, outputs) for each in inputs]
            send = [each.data_ptr() for each in sent]
            for batch in batches:
                _native.all_gather_many(
                    self.handle, send[batch], recv[batch], row_bytes[batch], rows
                )
        return True

    def reduce_scatter_v(
        self, output: Tensor, input: Tensor, rows: Sequence[int], op: int = SUM
    ) -> bool:
        """Rank r gets rows[r] rows."""
        rows, each = self._checked_rows(rows), input.numel() // max(sum(rows), 1)
        self._expect("a reduce-scatter's input", input, sum(rows) * each, input)
        self._expect("a reduce-scatter's output", output, rows[self.rank] * each, input)
        call = _describe(REDUCE_SCATTER_V, max(rows) * each, input.dtype, op)
        counts = [count * each for count in rows]
        if not call:
            return False
        if not _native.takes(self.handle, REDUCE_SCATTER_V, *call):
            return _native.reduce_scatter_v(self.handle, 0, 0, counts, *call[1:])
        sent = _to_send(input, [output])
        with self._outputs([output]) as [recv]:
            return _native.reduce_scatter_v(self.handle, sent.data_ptr(), recv, counts, *call[1:])

    def all_reduce_partials(self, output: Tensor, parts: Tensor) -> None:
        """`parts` has this rank's partial sums along dimension 0. It is never declined."""
        with self._refusing():
            check_parts(parts, output.dtype)
            expect("the sum", output, parts[0].numel(), output.dtype, self.device)
            expect("the parts", parts, parts.numel(), parts.dtype, self.device)
        sent = _to_send(parts, [output])
        with self._outputs([output]) as [recv]:
            shape = output.numel(), len(parts), DTYPES[parts.dtype], DTYPES[output.dtype]
            _native.all_reduce_partials(self.handle, sent.data_ptr(), recv, *shape)

    def all_reduce_experts(self, output: Tensor, input: Tensor, experts: Experts) -> None:
        """It is never declined. `output` overlaps nothing."""
        with self._refusing():
            shape = experts.shape_of_sum(input)
            expect("the experts' rows", input, input.numel(), input.dtype, self.device)
            expect("the sum", output, math.prod(shape), input.dtype, self.device)
        [sent], experts = _all_dense(input), _dense_experts(experts)
        with self._outputs([output]) as [recv]:
            rows = math.prod(shape[:-1]), shape[-1], DTYPES[input.dtype]
            _native.all_reduce_experts(
                self.handle, sent.data_ptr(), recv, *rows, _fields(input, experts)
            )

    def rmsnorm(
        self,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        eps: float,
        weight_bias: float = 0,
        *,
        residual_out: Tensor | None = None,
        output: Tensor | None = None,
        quantiser: Quantiser | None = None,
        codes: Tensor | None = None,
        scales: Tensor | None = None,
        has_parts: bool = False,
        experts: Experts | None = None,
        scatters: bool = False,
    ) -> None:
        """As onehop_all_reduce_rmsnorm or onehop_reduce_scatter_rmsnorm, over the last dimension;
        it is never declined. `output` and `residual_out` may each be `input` or `residual`. With
        `has_parts`, `input` is as for all_reduce_partials. `scales` is as it lies in memory."""
        dtype = weight.dtype
        with self._refusing():
            shape = shape_of_sum(input, dtype, has_parts, experts)
            own = shape_of_share(shape, self.rank, self.size) if scatters else shape
            count = math.prod(own)
            wanted = [
                ("input", input, input.numel(), input.dtype if has_parts else dtype),
                ("residual", residual, count, dtype),
                ("weight", weight, shape[-1], dtype),
                ("residual_out", residual_out, count, dtype),
                ("output", output, count, dtype),
            ]
            if quantiser:
                quantiser.check(shape[-1], self.device)
                for what, tensor, (sizes, kind) in [
                    ("codes", codes, quantiser.codes_form(own)),
                    ("scales", scales, quantiser.scales_form(own)),
                ]:
                    wanted.append((what, tensor, math.prod(sizes), kind))
            for what, tensor, elements, kind in wanted:
                if tensor is not None:
                    expect(f"RMSNorm's {what}", tensor, elements, kind, self.device)
        format, layout, scale = quantiser or Quantiser("fp8_static")
        read, experts = (
            _all_dense(input, residual, weight, scale),
            experts and _dense_experts(experts),
        )
        outputs = [residual_out, output, *((codes, scales) if quantiser else (None, None))]
        with self._outputs(outputs) as written:
            _native.rmsnorm(
                self.handle,
                scatters,
                math.prod(shape[:-1]),
                shape[-1],
                DTYPES[dtype],
                DTYPES[torch.float8_e4m3fn],
                len(input) if has_parts else 0,
                DTYPES[input.dtype],
                list(FORMATS).index(format),
                list(LAYOUTS).index(layout),
                eps,
                weight_bias,
                experts and _fields(input, experts),
                *map(_address, read),
                *written,
            )

    @contextlib.contextmanager
    def external(self) -> Iterator[None]:
        """Counts a call that another library makes on the current stream, and gives it its place in
        this communicator's order."""
        _native.external(self.handle, True)
        try:
            yield
        finally:
            _native.external(self.handle, False)

    def refuse(self) -> None:
        """Stands in for a call that this rank cannot make, so that its peers see a mismatch rather
        than take its next call for that one."""
        with contextlib.suppress(OnehopError):
            _native.run(self.handle, ALL_REDUCE, 0, -1, SUM, 0, 0)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError:
            self.refuse()
            raise

    def _expect(self, what: str, tensor: Tensor, count: int, like: Tensor) -> None:
        if (
            tensor.numel() != count
            or tensor.dtype != like.dtype
            or not (tensor.device == like.device == self.device)
        ):
            with self._refusing():
                expect(what, tensor, count, like.dtype, self.device)
                expect("the other tensor", like, like.numel(), like.dtype, self.device)

    def _checked_rows(self, rows: Sequence[int]) -> list[int]:
        with self._refusing():
            if len(rows) != self.size or min(rows) < 0:
                raise ValueError(f"onehop: {list(rows)} are not the rows of {self.size} ranks")
        return [int(count) for count in rows]

    def _run(
        self,
        collective: int,
        count: int,
        op_or_root: int,
        output: Tensor,
        input: Tensor,
        in_place: int | None,
    ) -> bool:
        """The library lets the input overlap the output only `in_place` elements from its start."""
        call = _describe(collective, count, input.dtype, op_or_root)
        if not call:
            return False
        if is_dense(input) and (output is input or is_dense(output)):
            send, recv = input.data_ptr(), output.data_ptr()
            is_in_place = in_place is not None and send - recv == in_place * input.element_size()
            if is_in_place or not _overlap(output, input):
                return _native.run(self.handle, collective, *call, send, recv)
        if not _native.takes(self.handle, collective, *call):
            return _native.run(self.handle, collective, *call, 0, 0)
        sent = dense_copy(input)
        with self._outputs([output]) as [recv]:
            return _native.run(self.handle, collective, *call, sent.data_ptr(), recv)

    @staticmethod
    @contextlib.contextmanager
    def _outputs(outputs: Sequence[Tensor | None]) -> Iterator[list[int]]:
        """Gives an address to write each at, and afterwards fills those that are not dense."""
        written = [
            each
            if each is None or is_dense(each)
            else torch.empty(each.shape, dtype=each.dtype, device=each.device)
            for each in outputs
        ]
        yield list(map(_address, written))
        for output, values in zip(outputs, written, strict=True):
            if output is not values:
                store(output, values)

    # Its state

    def counts(self) -> Counts:
        return Counts(*_native.counts(self.handle))

    @contextlib.contextmanager
    def as_one_call(self) -> Iterator[None]:
        """Counts the CPU calls inside as one."""
        before = self.counts().onehop
        yield
        _native.uncount(self.handle, self.counts().onehop - before - 1)

    def check(self) -> None:
        """Raises the first failure, a kernel's included."""
        _native.check(self.handle)

    def set_timeout(self, timeout: timedelta | None) -> None:
        self._timeout_ms = _milliseconds(timeout)
        _native.set_timeout(self.handle, self._timeout_ms)

    @contextlib.contextmanager
    def limited(self, timeout: timedelta) -> Iterator[None]:
        """Gives the CPU calls inside a timeout of their own."""
        _native.set_timeout(self.handle, _milliseconds(timeout))
        try:
            yield
        finally:
            _native.set_timeout(self.handle, self._timeout_ms)

    def abort(self) -> None:
        """Ends its calls, here and on the peers."""
        self._is_aborted = True
        _native.stop_watchdog(self.handle)
        _native.abort(self.handle)

    def suspend(self) -> None:
        """As onehop_comm_suspend."""
        _native.suspend(self.handle)

    def resume(self, address: str) -> None:
        _native.resume(self.handle, address)
        self._is_aborted = False

    def close(self) -> None:
        """Waits for this rank's calls. Raises if one has failed, and nobody has heard of it."""
        poll(lambda: self._has_failed() or not _native.is_busy(self.handle))
        atexit.unregister(self._leave)
        for key in [key for key, each in self.named.items() if each is self]:
            del self.named[key]
        _native.close(self.handle)

    def _has_failed(self) -> bool:
        return self._is_aborted or _native.has_failed_call(self.handle)

    def _leave(self) -> None:
        """The watchdog must not outlive CUDA, nor a held stream keep the process from ending."""
        _native.stop_watchdog(self.handle)
        if _native.has_failed_call(self.handle):
            self.abort()
