"""The torch.distributed back end: from each of its calls to the library's, or else elsewhere.

Which of them gets a call may depend only on what all ranks share: never on strides, nor on a list
that only the root has.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from . import _native
from .communicator import (
    ALL_REDUCE,
    MAX,
    MIN,
    OPS,
    REDUCE_SCATTER,
    REDUCE_SCATTER_V,
    SUM,
    BadArgument,
    Communicator,
    Counts,
    OnehopError,
    expect,
    store,
    unrecorded,
)
from .devices import CPU, Cpu, GlooCpu, Gpu, LocalCpu, Members, Transfer, finish_streams, tensors_in
from .recorder import Log
from .rendezvous import meet, poll
from .work import Joined, mend_is_success

# A gather or a scatter moves more than it must as an all-gather or a broadcast.
_MOST_WASTED_BYTES = 1 << 20
_RESUMES_A_GPU = "a GPU resumes"
_NOT_PROFILED = contextlib.nullcontext()

# Runs a call on onehop, or gives False.
Attempt = Callable[[Communicator], bool]
Lists = list[list[Tensor]]


def _checked(method: Callable[..., dist.Work]) -> Callable[..., dist.Work]:
    """A call that is refused still takes its turn, or the peers would take the next one for it."""

    @functools.wraps(method)
    def call(self: OnehopBackend, *arguments: Any) -> dist.Work:
        try:
            return method(self, *arguments)
        except BadArgument:
            tensors = tensors_in(arguments)
            self._device(tensors[0].device if tensors else CPU).refuse()
            raise

    return call


class OnehopBackend(c10d.Backend):
    def __init__(
        self,
        keys: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        name: str,
        global_ranks: list[int],
        options: Any,
    ) -> None:
        super().__init__(rank, size)
        self._rank, self._size, self._process = rank, size, os.getpid()
        nccl_options = options if hasattr(options, "is_high_priority_stream") else None
        meeting = meet(keys, rank, size, timeout)
        self._members = Members(meeting, name, global_ranks, timeout, nccl_options)
        self.keys, self._first_keys = meeting.store, keys
        self._cpu = Cpu.connect(self._members)
        self._gpus: dict[torch.device, Gpu] = {}  # each is made by the first tensor on it
        self._calls = 0
        self._is_closed = self._is_suspended = False
        self._batch: tuple[list[dist.Work], list[Transfer]] | None = None
        # For the shortcut: the communicators' handles, by the GPU's ordinal or -1.
        self.ready = {-1: self._cpu.communicator.handle} if self._cpu.communicator else {}
        self.queue, self.log = self._cpu.queue, Log(timeout)
        mend_is_success()

    # From a call to its device

    def _device(self, device: torch.device) -> LocalCpu | GlooCpu | Gpu:
        if self._is_closed or self._process != os.getpid():
            self.check()
            raise OnehopError(f"{self._members.label}: the group has been destroyed, or forked")
        if self._is_suspended:
            raise OnehopError(f"{self._members.label}: the group is suspended")
        if device.type != "cuda":
            return self._cpu
        if device not in self._gpus:
            key = f"GPU {len(self._gpus)}"
            self._gpus[device] = Gpu(self._members, device, key)
        return self._gpus[device]

    def communicator(self, device: torch.device) -> Communicator | None:
        """Collective the first time. The calls made so far come before its next one."""
        place = self._device(device)
        if isinstance(place, Gpu):
            place.set_up()
        else:
            place.queue.finish()
        return place.communicator

    def _call(
        self, method: str, attempt: Attempt | None, like: Tensor | None, *arguments: Any
    ) -> dist.Work:
        """The first argument holds the outputs, and the last is the options. `like` is a tensor
        whose size all ranks share."""
        outputs, opts = tensors_in(arguments[0]), arguments[-1]
        tensors = outputs + tensors_in(arguments[1:-1])
        place = self._device(tensors[0].device if tensors else CPU)
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.is_quantized:
                attempt = None

        def job() -> None:
            if not (attempt and place.communicator and attempt(place.communicator)):
                place.leave(_summary(method, like, opts), method, *arguments)

        self._calls += 1
        with _profiled(method, tensors[len(outputs) :] or outputs):
            work = place.submit(job, outputs, tensors, opts)
        if self._batch:
            self._batch[0].append(work)
        if place is not self._cpu and place.communicator:
            gpu = place.communicator.device.index
            self.ready[gpu] = self.log.handles[gpu] = place.communicator.handle
        return work

    def _expect_one_each(self, what: str, parts: list[Tensor], ours: Tensor, even: bool) -> None:
        if len(parts) != self._size:
            raise BadArgument(
                f"onehop: {what} must be {self._size} tensors, one per rank, not {len(parts)}"
            )
        for rank, part in enumerate(parts):
            count = (ours if even or rank == self._rank else part).numel()
            expect(f"tensor {rank} of {what}", part, count, ours.dtype, ours.device)

    def _expect_whole(self, what: str, whole: Tensor, part: Tensor) -> None:
        expect(what, whole, self._size * part.numel(), part.dtype, part.device)

    def _is_root(self, opts: Any) -> bool:
        if not 0 <= opts.rootRank < self._size:
            raise BadArgument(f"onehop: invalid root rank {opts.rootRank} of {self._size} ranks")
        return bool(opts.rootRank == self._rank)

    def _as_it_is_now(self, input: Tensor, opts: Any) -> Tensor:
        """Gloo reads a reduce-scatter's input during the call, so programs reuse it at once."""
        return self._device(input.device).snapshot(input) if opts.asyncOp else input

    # Reductions

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        attempt = _all_reduce(tensors, tensors, opts.reduceOp) if len(tensors) == 1 else None
        return self._call("allreduce", attempt, _first(tensors), tensors, opts)

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        return self._call("allreduce_sparse", None, None, tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        attempt = _all_reduce(tensors, tensors, opts.reduceOp) if tensors else None
        return self._call("allreduce_coalesced", attempt, _first(tensors), tensors, opts)

    @_checked
    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        attempt = None
        if len(tensors) == 1:
            outputs = tensors if self._is_root(opts) else [None]
            attempt = _all_reduce(outputs, tensors, opts.reduceOp)
        return self._call("reduce", attempt, _first(tensors), tensors, opts)

    @_checked
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        self._expect_whole("a reduce-scatter's input", input, output)
        input = self._as_it_is_now(input, opts)
        attempt = _reduce_scatter([output], [input], opts.reduceOp)
        return self._call("reduce_scatter_single", attempt, output, output, input, opts)

    @_checked
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        for output, input in _paired(outputs, inputs):
            self._expect_whole("a reduce-scatter's input", input, output)
        inputs = [self._as_it_is_now(input, opts) for input in inputs]
        attempt = _reduce_scatter(outputs, inputs, opts.reduceOp)
        method = "reduce_scatter_single_coalesced"
        return self._call(method, attempt, _first(outputs), outputs, inputs, opts)

    @_checked
    def reduce_scatter(self, outputs: list[Tensor], inputs: Lists, opts: Any) -> dist.Work:
        if len(outputs) != 1 or len(inputs) != 1:
            return self._call("reduce_scatter", None, None, outputs, inputs, opts)
        self._expect_one_each("a reduce-scatter's inputs", inputs[0], outputs[0], even=False)
        [output], parts = outputs, [self._as_it_is_now(part, opts) for part in inputs[0]]
        counts, reduction = [part.numel() for part in parts], _Reduction(opts.reduceOp)

        def attempt(on: Communicator) -> bool:
            collective = REDUCE_SCATTER if len(set(counts)) == 1 else REDUCE_SCATTER_V
            if not reduction.is_taken(on, collective, max(counts), output):
                return False
            whole = reduction.scaled(_joined(parts))
            if collective == REDUCE_SCATTER:
                return on.reduce_scatter(output, whole, reduction.op)
            return on.reduce_scatter_v(output, whole, counts, reduction.op)

        return self._call("reduce_scatter", attempt, parts[0], outputs, [parts], opts)

    # Gathers

    @_checked
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        self._expect_whole("an all-gather's output", output, input)

        def attempt(on: Communicator) -> bool:
            return on.all_gather(output, input)

        return self._call("all_gather_single", attempt, input, output, input, opts)

    @_checked
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        for output, input in _paired(outputs, inputs):
            self._expect_whole("an all-gather's output", output, input)

        def attempt(on: Communicator) -> bool:
            if len(inputs) == 1:
                return on.all_gather(outputs[0], inputs[0])
            return on.all_gather_v(outputs, inputs, [1] * on.size)

        method = "all_gather_single_coalesced"
        return self._call(method, attempt, _first(inputs), outputs, inputs, opts)

    @_checked
    def allgather(self, outputs: Lists, inputs: list[Tensor], opts: Any) -> dist.Work:
        if len(outputs) != 1 or len(inputs) != 1:
            return self._call("allgather", None, None, outputs, inputs, opts)
        [parts], [input] = outputs, inputs
        self._expect_one_each("an all-gather's outputs", parts, input, even=False)
        counts = [part.numel() for part in parts]

        def attempt(on: Communicator) -> bool:
            whole = input.new_empty(sum(counts))
            if len(set(counts)) == 1:
                return on.all_gather(whole, input) and _split(whole, parts)
            return on.all_gather_v([whole], [input], counts) and _split(whole, parts)

        return self._call("allgather", attempt, parts[0], outputs, inputs, opts)

    @_checked
    def allgather_coalesced(self, outputs: Lists, inputs: list[Tensor], opts: Any) -> dist.Work:
        def attempt(on: Communicator) -> bool:
            wholes = [input.new_empty(on.size * input.numel()) for input in inputs]
            return on.all_gather_v(wholes, inputs, [1] * on.size) and all(
                map(_split, wholes, zip(*outputs, strict=True))
            )

        if not inputs or len(outputs) != self._size or {len(x) for x in outputs} != {len(inputs)}:
            raise BadArgument(
                f"onehop: an all-gather needs inputs, and {self._size} lists of as many outputs"
            )
        for parts, input in zip(zip(*outputs, strict=True), inputs, strict=True):
            self._expect_one_each("an all-gather's outputs", list(parts), input, even=True)
        return self._call("allgather_coalesced", attempt, inputs[0], outputs, inputs, opts)

    @_checked
    def gather(self, outputs: Lists, inputs: list[Tensor], opts: Any) -> dist.Work:
        if len(inputs) != 1:
            return self._call("gather", None, None, outputs, inputs, opts)
        [input], parts = inputs, []
        if self._is_root(opts):
            parts = tensors_in(outputs)
            self._expect_one_each("a gather's outputs", parts, input, even=True)

        def attempt(on: Communicator) -> bool:
            whole = _gathered(on, input, opts.rootRank)
            return whole is not None and (not parts or _split(whole, parts))

        return self._call("gather", attempt, input, outputs, inputs, opts)

    @_checked
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        if is_root := self._is_root(opts):
            self._expect_whole("a gather's output", output, input)

        def attempt(on: Communicator) -> bool:
            whole = _gathered(on, input, opts.rootRank)
            return whole is not None and (not is_root or _split(whole, [output]))

        return self._call("gather_single", attempt, input, output, input, opts)

    # Broadcasts, scatters and all-to-alls

    @_checked
    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        def attempt(on: Communicator) -> bool:
            return len(tensors) == 1 and on.broadcast(tensors[0], opts.rootRank)

        self._is_root(opts)
        return self._call("broadcast", attempt, _first(tensors), tensors, opts)

    @_checked
    def scatter(self, outputs: list[Tensor], inputs: Lists, opts: Any) -> dist.Work:
        if len(outputs) != 1:
            return self._call("scatter", None, None, outputs, inputs, opts)
        [output], parts = outputs, []
        if self._is_root(opts):
            parts = tensors_in(inputs)
            self._expect_one_each("a scatter's inputs", parts, output, even=True)

        def attempt(on: Communicator) -> bool:
            if on.size * output.nbytes > _MOST_WASTED_BYTES:
                return False
            whole = _joined(parts) if parts else output.new_empty(on.size * output.numel())
            ours = whole.view(on.size, output.numel())[on.rank]
            return on.broadcast(whole, opts.rootRank) and _split(ours, [output])

        return self._call("scatter", attempt, output, outputs, inputs, opts)

    @_checked
    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], opts: Any
    ) -> dist.Work:
        received_counts = self._counts("output", output, received)
        sent_counts = self._counts("input", input, sent)

        def attempt(on: Communicator) -> bool:
            return self._all_to_all(on, [output], [input], received_counts, sent_counts)

        method = "all_to_all_single"
        return self._call(method, attempt, None, output, input, received, sent, opts)

    def even_all_to_all(self, output: Tensor, input: Tensor, opts: Any) -> dist.Work:
        """For the operator, whose parts are even on every rank."""

        def attempt(on: Communicator) -> bool:
            return on.all_to_all(output, input)

        return self._call("all_to_all_single", attempt, input, output, input, [], [], opts)

    @_checked
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        for what, parts in ("outputs", outputs), ("inputs", inputs):
            if len(parts) != self._size or len({(x.dtype, x.device) for x in parts + inputs}) > 1:
                raise BadArgument(
                    f"onehop: an all-to-all's {what} must be {self._size} tensors, one per rank, "
                    "of one type and device"
                )
        received, sent = ([part.numel() for part in parts] for parts in (outputs, inputs))

        def attempt(on: Communicator) -> bool:
            return self._all_to_all(on, outputs, inputs, received, sent)

        return self._call("alltoall", attempt, None, outputs, inputs, opts)

    def _counts(self, what: str, tensor: Tensor, splits: list[int]) -> list[int]:
        if not tensor.dim():
            raise BadArgument(f"onehop: an all-to-all's {what} has no dimension to share out")
        rows = len(tensor)
        splits = splits or [rows // self._size] * self._size
        if len(splits) != self._size or sum(splits) != rows or min(splits) < 0:
            raise BadArgument(
                f"onehop: an all-to-all's {what} has {rows} rows, which {self._size} ranks cannot "
                f"share as {splits}"
            )
        return [split * (tensor.numel() // max(rows, 1)) for split in splits]

    def _all_to_all(
        self,
        on: Communicator,
        outputs: list[Tensor],
        inputs: list[Tensor],
        received: list[int],
        sent: list[int],
    ) -> bool:
        """A rank knows only its own parts: even one with no splits cannot tell that its peers have
        none. So ranks must first tell each other. On a GPU that would hold the host, so the call is
        NCCL's, which makes sends of it, wherever there is one."""
        if on.device == CPU:
            whole = outputs[0] if len(outputs) == 1 else outputs[0].new_empty(sum(received))
            on.all_to_all_v(
                whole, inputs[0] if len(inputs) == 1 else _joined(inputs), received, sent
            )
            return len(outputs) == 1 or _split(whole, outputs)
        if not (self._gpus[on.device].avoids_nccl and isinstance(self._cpu, LocalCpu)):
            return False
        self._cpu.queue.finish()
        form = struct.Struct(f"{on.size}q")
        table = [form.unpack(row) for row in self._cpu.exchange(form.pack(*sent))]
        for rank, row in enumerate(table):
            if row[on.rank] != received[rank]:
                on.abort()
                raise OnehopError(
                    f"{on.label}: in an all-to-all, rank {rank} sends {row[on.rank]} elements to "
                    f"rank {on.rank}, which expects {received[rank]}"
                )
        most, like = max(map(max, table)), inputs[0]
        if min(map(min, table)) == most and len(inputs) == len(outputs) == 1:
            return on.all_to_all(outputs[0], like)
        with unrecorded():
            send, recv = like.new_zeros((on.size, most)), like.new_empty((on.size, most))
            for row, part in zip(send, _joined(inputs).split(sent), strict=True):
                row[: len(part)] = part
            on.all_to_all(recv, send)
            return _split(_joined([recv[rank, :n] for rank, n in enumerate(received)]), outputs)

    # Barriers

    def barrier(self, opts: Any) -> dist.Work:
        """A rank arrives once the group's earlier calls have ended and, as with NCCL, its current
        stream has finished."""
        self._device(CPU)
        gpus = list(self._gpus.values())
        marks = [mark for gpu in gpus for mark in gpu.marks()]
        if not marks and torch.cuda.is_initialized():
            named = opts.device_ids[0] if opts.device_ids else None
            marks = [torch.cuda.current_stream(named).record_event()]

        def job() -> None:
            if marks:
                finish_streams(gpus, marks, opts.timeout)
            self._cpu.barrier(opts)

        self._calls += 1
        with _profiled("barrier", []):
            return self._cpu.submit(job, [], [], opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """The calls in the queue go first. If they cannot, the barrier says who is late."""
        self._device(CPU)
        timeout = opts.timeout if opts.timeout >= timedelta(0) else self._members.timeout
        self._cpu.queue.hurry()
        poll(lambda: not self._cpu.queue.waiting, timeout)
        self._cpu.monitored_barrier(timeout, wait_all_ranks)

    # Sends and receives

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work | None:
        return self._transfer(Transfer("send", tensors, (peer, tag)))

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work | None:
        return self._transfer(Transfer("recv", tensors, (peer, tag)))

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work | None:
        if tensors[0].is_cuda:
            raise OnehopError("onehop: as with NCCL, a receive on a GPU must name its source")
        return self._transfer(Transfer("recv_anysource", tensors, (tag,)))

    def _transfer(self, transfer: Transfer) -> dist.Work | None:
        if self._batch and transfer.tensors[0].is_cuda:
            self._batch[1].append(transfer)
            return None
        with _profiled(transfer.method, transfer.tensors):
            work = self._device(transfer.tensors[0].device).transfer(transfer)
        if self._batch:
            self._batch[0].append(work)
        return work

    @property
    def supports_coalescing(self) -> bool:
        """NCCL needs a batch of sends whole. On Gloo, programs expect a work for each."""
        return bool(torch.cuda.is_initialized())

    def start_coalescing(self) -> None:
        self._batch = [], []

    def end_coalescing(self) -> dist.Work:
        (works, transfers), self._batch = self._batch or ([], []), None
        if transfers:
            gpu = self._device(transfers[0].tensors[0].device)
            assert isinstance(gpu, Gpu)
            works.append(gpu.transfer_batch(transfers))
        return Joined(works)

    # The group

    def getBackendName(self) -> str:
        return "onehop"

    @property
    def options(self) -> Any:
        options = c10d.Backend.Options("onehop", self._members.timeout)
        options.global_ranks_in_group = self._members.global_ranks
        options.group_name = self._members.name
        return options

    supports_splitting = supports_abort_hooks = True

    def split(self, keys: dist.Store, ranks: list[int], opts: Any) -> OnehopBackend | None:
        if self._rank not in ranks:
            return None
        members = [(self._members.global_ranks or range(self._size))[rank] for rank in ranks]
        place = keys, ranks.index(self._rank), len(ranks)
        part = OnehopBackend(*place, opts._timeout, opts.group_name, members, opts)
        part._members.is_eager = self._members.is_eager
        return part

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing of the ranks that are not in it."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._members.is_eager = True
        self.communicator(device)

    def register_abort_hook(self, number: int, hook: Callable[[], None]) -> None:
        self._members.abort_hooks[number] = hook

    def unregister_abort_hook(self, number: int) -> None:
        self._members.abort_hooks.pop(number, None)

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._calls + _native.common_calls(self.log.native)

    def _places(self) -> list[LocalCpu | GlooCpu | Gpu]:
        return [self._cpu, *self._gpus.values()]

    def _communicators(self) -> list[Communicator]:
        return [place.communicator for place in self._places() if place.communicator]

    def activity(self) -> int:
        """Changes with every call that the host makes, an operator's too."""
        return self._calls + sum(_native.sequence_number(x.handle) for x in self._communicators())

    def counts(self) -> Counts:
        return Counts(*map(sum, zip(*(place.counts() for place in self._places()), strict=True)))

    def check(self) -> None:
        for communicator in self._communicators():
            communicator.check()

    def get_error(self) -> Any:
        try:
            self.check()
        except OnehopError as error:
            return c10d.ErrorType.TIMEOUT if "timeout" in str(error) else c10d.ErrorType.COMM_ERROR
        return c10d.ErrorType.SUCCESS

    def set_timeout(self, timeout: timedelta) -> None:
        self._members.timeout = self.log.timeout = timeout
        for each in self._communicators() + [x for place in self._places() for x in place.others()]:
            each.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        """Nothing here waits for a call, since any of them may be stuck."""
        if self._process != os.getpid():
            return
        for communicator in self._communicators():
            communicator.abort()
        for place in self._places():
            place.abort()
        self._close(is_aborted=True)

    def suspend(self) -> None:
        if not self._is_suspended:
            self._device(CPU)
        for gpu in self._gpus.values():
            gpu.check_can_suspend()
        self._is_suspended = True
        with contextlib.ExitStack() as steps:  # each even if another raises
            for place in self._places():
                steps.callback(place.suspend)

    def resume(self) -> None:
        """Takes the steps of a new group, so that a new process can take them too. That one sets up
        its GPU here, since the others' graphs will not wait for its first call."""
        members = self._members
        if not self._is_suspended:
            if members.meeting.read(_RESUMES_A_GPU):
                self.communicator(torch.device("cuda", torch.cuda.current_device()))
            return
        try:
            meeting = meet(self._first_keys, self._rank, self._size, members.timeout)
            if meeting.is_one_host != members.meeting.is_one_host:
                raise OnehopError(f"{members.label}: it cannot move between one host and several")
            members.meeting = meeting
            if any(gpu.is_set_up for gpu in self._gpus.values()):
                meeting.store.set(_RESUMES_A_GPU, "yes")
            for place in self._places():
                place.resume()
        except BaseException:
            with contextlib.suppress(OnehopError):
                self.suspend()
            raise
        self._is_suspended = False

    def shutdown(self) -> None:
        if self._process == os.getpid():
            self._close(is_aborted=False)

    def _close(self, is_aborted: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.ready.clear()
        with contextlib.ExitStack() as steps:  # in reverse, and each even if another raises
            for place in self._places():
                for other in place.others():
                    steps.callback(other.shutdown)
                if isinstance(place, Gpu):
                    steps.callback(place.close)
                if place.communicator:
                    steps.callback(place.communicator.close)
            if is_aborted:
                self._cpu.queue.stop()
            else:
                self._cpu.queue.close()


class _Reduction:
    def __init__(self, op: ReduceOp) -> None:
        self._factor = op.factor if hash(op) == int(ReduceOp.PREMUL_SUM) else None
        self.op = SUM if self._factor is not None else OPS.get(hash(op), -1)

    def is_taken(self, on: Communicator, collective: int, count: int, like: Tensor) -> bool:
        return self.is_ours(on, like) and on.takes(collective, count, like.dtype, self.op)

    def is_ours(self, on: Communicator, like: Tensor) -> bool:
        """NCCL's minimum and maximum drop a NaN and onehop's keep it, so on a GPU they are NCCL's
        at every size, unless onehop has every size."""
        if self.op in (MIN, MAX) and like.is_cuda and like.is_floating_point():
            return on.takes(ALL_REDUCE, 1 << 40, torch.uint8)
        return self.op >= 0 and (self._factor is None or like.is_floating_point())

    def scaled(self, input: Tensor) -> Tensor:
        factor = self._factor
        if factor is None:
            return input
        with unrecorded():
            return input * (factor.reshape(()) if isinstance(factor, Tensor) else factor)

    def run(
        self,
        on: Communicator,
        collective: int,
        outputs: Sequence[Tensor | None],
        inputs: list[Tensor],
    ) -> bool:
        """All of them or none. An output of None is thrown away."""
        parts = on.size if collective == REDUCE_SCATTER else 1
        if not all(self.is_ours(on, input) for input in inputs) or (
            len(inputs) > 1
            and not all(self.is_taken(on, collective, x.numel() // parts, x) for x in inputs)
        ):
            return False
        call = on.reduce_scatter if collective == REDUCE_SCATTER else on.all_reduce
        for output, input in zip(outputs, inputs, strict=True):
            output = input.new_empty(input.shape) if output is None else output
            if not call(output, self.scaled(input), self.op):
                return False
        return True


def _all_reduce(outputs: Sequence[Tensor | None], inputs: list[Tensor], op: ReduceOp) -> Attempt:
    return lambda on: _Reduction(op).run(on, ALL_REDUCE, outputs, inputs)


def _reduce_scatter(outputs: list[Tensor], inputs: list[Tensor], op: ReduceOp) -> Attempt:
    return lambda on: _Reduction(op).run(on, REDUCE_SCATTER, outputs, inputs)


def _gathered(on: Communicator, input: Tensor, root: int) -> Tensor | None:
    """Makes the same call as shortcut.c, which a peer may be in."""
    if on.size * input.nbytes > _MOST_WASTED_BYTES:
        return None
    if on.size == 2 and on.device == CPU:
        whole = _joined([input, input])
        return whole if on.broadcast(whole.view(2, input.numel())[1 - root], 1 - root) else None
    whole = input.new_empty(on.size * input.numel())
    return whole if on.all_gather(whole, input) else None


def _profiled(method: str, inputs: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """The profiler's event, named as Gloo and NCCL name theirs."""
    if not torch._C._autograd._profiler_enabled():
        return _NOT_PROFILED
    name = method.removesuffix("_coalesced").removesuffix("_single")
    name = name.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    event = f"onehop:{name.replace('alltoall', 'all_to_all')}"
    return torch._C._profiler._RecordFunctionFast(event, inputs)  # type: ignore[no-any-return]


def _paired(outputs: list[Tensor], inputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise BadArgument(f"onehop: there are {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def _first(tensors: list[Tensor]) -> Tensor | None:
    return tensors[0] if tensors else None


def _joined(parts: Sequence[Tensor]) -> Tensor:
    with unrecorded():
        return torch.cat([part.reshape(-1) for part in parts])


def _split(whole: Tensor, parts: Sequence[Tensor]) -> bool:
    """Fills the parts from a flat tensor."""
    for part, values in zip(parts, whole.split([part.numel() for part in parts]), strict=True):
        store(part, values)
    return True


def _summary(method: str, like: Tensor | None, opts: Any) -> str:
    """What all ranks must agree on about a call."""
    details = [] if like is None else [f"{like.numel() * like.element_size()} bytes"]
    if hasattr(opts, "reduceOp") and like is not None:
        details = [f"count {like.numel()}", str(like.dtype), opts.reduceOp.op.name]
    if hasattr(opts, "rootRank"):
        details.append(f"root {opts.rootRank}")
    return f"{method} ({', '.join(details)})" if details else method
