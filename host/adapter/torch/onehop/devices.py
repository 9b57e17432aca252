"""A group's life on one device: its communicator, whatever takes the calls that the library leaves,
and the one order of them all."""

import atexit
import contextlib
import ctypes
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from . import _native
from .communicator import (
    ALL_REDUCE,
    BadArgument,
    Communicator,
    Counts,
    OnehopError,
    Unavailable,
    dense_copy,
    is_dense,
    store,
)
from .composed import Composed
from .recorder import completing_file
from .rendezvous import Meeting, poll
from .sockets import Sockets, describe_late
from .stalls import watched
from .work import NO_TIMEOUT, Done, Enqueued, GlooTransfer, Queue, StreamWork

CPU = torch.device("cpu")
_SUMMARY_BYTES = 96
_WATCH_SECONDS = 0.1
_RELAXED_CAPTURE_MODE = 2

Job = Callable[[], None]


@dataclass
class Members:
    """What a group's devices share."""

    meeting: Meeting
    name: str
    global_ranks: list[int]  # empty for the default group
    timeout: timedelta
    nccl_options: Any
    abort_hooks: dict[int, Callable[[], None]] = field(default_factory=dict)
    is_eager: bool = False  # It was given a device_id.

    @property
    def label(self) -> str:
        if self.global_ranks:
            return f"onehop, in the group whose ranks 0, 1, ... are {self.global_ranks}"
        return "onehop"

    def connect(self, key: str, device: torch.device) -> Communicator | None:
        every_size = _native.is_nccl_pinned() or not dist.is_nccl_available()
        try:
            communicator = Communicator.from_meeting(
                self.meeting, key, device, self.name, self.timeout, every_size, self.label
            )
        except Unavailable as reason:
            if self.meeting.rank == 0:
                other = "Gloo" if device == CPU else "NCCL"
                message = "%s: %s gets every %s call, since %s"
                logging.getLogger("onehop").warning(message, self.label, other, device.type, reason)
            return None
        if not self.global_ranks:
            communicator.publish("")
        return communicator


class Transfer(NamedTuple):
    """A send or a receive."""

    method: str
    tensors: list[Tensor]
    place: tuple[int, ...]  # the peer and the tag, or only the tag

    @property
    def when_late(self) -> str:
        peer = None if self.method == "recv_anysource" else self.place[0]
        return describe_late(peer, self.method == "send")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def _hand_over(other: Any, method: str, *arguments: Any) -> tuple[dist.Work | None, Job | None]:
    """Calls Gloo or NCCL, which misread or refuse strides. The first argument holds the outputs.
    Gives its work, and what must follow that, if anything."""

    def densify(value: Any) -> Any:
        if isinstance(value, list):
            return [densify(each) for each in value]
        if isinstance(value, Tensor) and value.layout is torch.strided and not is_dense(value):
            return torch.empty_like(value, memory_format=torch.contiguous_format).copy_(value.data)
        return value

    def copy_back() -> None:
        for output, copy in copies:
            store(output, copy)

    dense = [densify(argument) for argument in arguments]
    pairs = zip(tensors_in(arguments[0]), tensors_in(dense[0]), strict=True)
    copies = [(output, copy) for output, copy in pairs if output is not copy and method != "send"]
    return getattr(other, method)(*dense), copy_back if copies else None


def _run_elsewhere(other: Any, method: str, *arguments: Any) -> None:
    arguments[-1].asyncOp = False
    work, copy_back = _hand_over(other, method, *arguments)
    if work:
        work.wait()
    if copy_back:
        copy_back()


def _outside_modes(job: Job) -> Job:
    """The thread that waits may be in a mode or a transform, which is not for our copies."""

    def run() -> None:
        with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
            job()

    return run


class Cpu:
    """What the two kinds below share."""

    def __init__(self, members: Members, communicator: Communicator | None) -> None:
        self._members, self.communicator = members, communicator
        self.queue = Queue(communicator)

    @staticmethod
    def connect(members: Members) -> "LocalCpu | GlooCpu":
        communicator = members.connect("cpu", CPU)
        return LocalCpu(members, communicator) if communicator else GlooCpu(members)

    def submit(self, job: Job, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Done:
        if opts.timeout > NO_TIMEOUT and self.communicator:
            job = self.communicator.limited(opts.timeout)(job)
        if opts.asyncOp:
            return self.queue.add(_outside_modes(job), outputs)
        self.queue.finish()
        job()
        return Done(outputs)

    def refuse(self) -> None:
        if self.communicator and self.queue.waiting:
            self.queue.add(self.communicator.refuse, [])
        elif self.communicator:
            self.communicator.refuse()

    def snapshot(self, input: Tensor) -> Tensor:
        """An input as it is now, unless an earlier call has yet to write it."""
        return input if self.queue.will_write(input) else dense_copy(input)


class LocalCpu(Cpu):
    """Ranks of one host. They use shared memory and Unix sockets alone."""

    communicator: Communicator

    def __init__(self, members: Members, communicator: Communicator) -> None:
        self.communicator = communicator
        # Before the queue, so that at exit the calls that wait there still have the sockets.
        self._sockets = Sockets(communicator.rank, members.label, members.timeout, self.exchange)
        super().__init__(members, communicator)
        self._composed = Composed(communicator, self._sockets)

    def exchange(self, ours: bytes) -> list[bytes]:
        """Every rank's bytes."""
        everyone = _native.exchange(self.communicator.handle, ours)
        return [everyone[at : at + len(ours)] for at in range(0, len(everyone), len(ours))]

    def _agree(self, summary: str) -> None:
        """Waits for the peers in the library, which names a late rank, and checks that they are
        making the same call."""
        try:
            summaries = self.exchange(summary.encode()[:_SUMMARY_BYTES].ljust(_SUMMARY_BYTES))
        except OnehopError as error:
            rank = self.communicator.rank
            raise OnehopError(f"{error} (rank {rank} is in {summary})") from None
        if len(set(summaries)) > 1:
            usual = max(summaries, key=summaries.count)
            odd = next(each for each in summaries if each != usual)
            calls = [
                f"rank {summaries.index(x)} called {x.decode().rstrip()}" for x in (odd, usual)
            ]
            raise OnehopError(f"{self._members.label}: {' but '.join(calls)}")

    def barrier(self, opts: Any) -> None:
        self._agree("barrier")
        _native.uncount(self.communicator.handle, -1)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        self._sockets.monitored_barrier(timeout, wait_all_ranks)

    def leave(self, summary: str, method: str, *arguments: Any) -> None:
        self._agree(summary)
        try:
            with self.communicator.as_one_call():
                _run_elsewhere(self._composed, method, *arguments)
        except (RuntimeError, ValueError):
            self.communicator.refuse()
            raise

    def transfer(self, transfer: Transfer) -> dist.Work:
        """As on Gloo, it keeps no order with the collectives."""
        method, tensors, (*peer, tag) = transfer
        if len(tensors) != 1 or tensors[0].layout is not torch.strided or tag < 0:
            raise BadArgument("onehop: a send or a receive takes one dense tensor, and a tag >= 0")
        if method == "send":
            return self._sockets.send(tensors[0], peer[0], tag)
        return self._sockets.receive(tensors[0], peer[0] if peer else None, tag)

    def counts(self) -> Counts:
        return self.communicator.counts()

    def others(self) -> list[Any]:
        return [self._sockets]

    def abort(self) -> None:
        self._sockets.shutdown("the group has been aborted")

    def suspend(self) -> None:
        self.queue.close()
        self._sockets.shutdown("the group has been suspended")
        self.communicator.suspend()

    def resume(self) -> None:
        members = self._members
        self.communicator.resume(members.meeting.address("cpu", members.timeout))
        self._sockets = Sockets(members.meeting.rank, members.label, members.timeout, self.exchange)
        self._composed = Composed(self.communicator, self._sockets)
        self.queue.open()


class GlooCpu(Cpu):
    """Ranks that the library cannot serve, such as those of several hosts."""

    def __init__(self, members: Members) -> None:
        super().__init__(members, None)
        self._left = 0
        self._connect()

    def _connect(self) -> None:
        members, meeting = self._members, self._members.meeting
        self._gloo_calls = 0
        place = dist.PrefixStore("gloo", meeting.store), meeting.rank, meeting.size
        if meeting.is_one_host:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = members.timeout
            self.gloo = dist.ProcessGroupGloo(*place, options)
        else:
            self.gloo = dist.ProcessGroupGloo(*place, members.timeout)

    def barrier(self, opts: Any) -> None:
        self.leave("barrier", "barrier", opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        self.gloo.monitored_barrier(timeout, wait_all_ranks)

    def leave(self, summary: str, method: str, *arguments: Any) -> None:
        self._left += 1
        self._gloo_calls += 1
        meeting, ours = self._members.meeting, f"{self._gloo_calls} {summary}"

        def announce() -> None:
            meeting.store.set(f"waiting {meeting.rank}", ours)

        try:
            with watched(lambda: self._late_rank(ours), announce):
                _run_elsewhere(self.gloo, method, *arguments)
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise OnehopError(f"{self._late_rank(ours)}: {error}") from None
            raise

    def _late_rank(self, ours: str) -> str:
        """Ranks that wait in Gloo say so in the store."""
        meeting, (number, _, summary) = self._members.meeting, ours.partition(" ")
        text = f"{self._members.label}: rank {meeting.rank} called {summary}"
        with contextlib.suppress(dist.DistError):
            for rank in range(meeting.size):
                theirs = ours if rank == meeting.rank else meeting.read(f"waiting {rank}")
                if theirs.partition(" ")[0] != number:
                    return f"{text}, but rank {rank} has not"
                if theirs != ours:
                    return f"{text}, but rank {rank} called {theirs.partition(' ')[2]}"
        return text

    def transfer(self, transfer: Transfer) -> dist.Work:
        """As on Gloo, it keeps no order with the collectives."""
        self._left += 1
        work, copy_back = _hand_over(self.gloo, transfer.method, transfer.tensors, *transfer.place)
        return GlooTransfer(work, f"{self._members.label}: {transfer.when_late}", copy_back)

    def counts(self) -> Counts:
        return Counts(0, self._left)

    def others(self) -> list[Any]:
        return [self.gloo] if hasattr(self, "gloo") else []

    def abort(self) -> None:
        for gloo in self.others():
            gloo.abort()

    def suspend(self) -> None:
        """Gloo closes its sockets when nothing refers to it."""
        self.queue.close()
        vars(self).pop("gloo", None)

    def resume(self) -> None:
        self._connect()
        self.queue.open()


class Gpu:
    """A synchronous call runs on the current stream. As with NCCL, an asynchronous one runs on the
    group's own stream, which first waits for the current one."""

    def __init__(self, members: Members, device: torch.device, key: str) -> None:
        self._members, self._device, self._key = members, device, key
        self.communicator: Communicator | None = None
        self.is_set_up = self._is_aborted = self._is_in_nccl = self._has_captured_nccl = False
        self.avoids_nccl = False  # It cannot serve these ranks, or the user has said never.
        self._left = self._early_refusals = 0
        is_urgent = getattr(members.nccl_options, "is_high_priority_stream", False)
        self._stream = torch.cuda.Stream(device, priority=-is_urgent)
        self._latest: Enqueued | None = None  # on that stream
        self._nccl: dict[tuple[int, ...], Any] = {}  # by its two ranks, or () for all
        self._running: deque[Enqueued] = deque()
        self._pair_streams: dict[tuple[int, ...], torch.cuda.Stream] = {}
        self._transfers: dict[Enqueued, contextlib.ExitStack] = {}  # on those, with their watches
        self._start_watching()

    def _start_watching(self) -> None:
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="onehop-gpu", daemon=True)
        self._watcher.start()
        atexit.register(self.close)

    def set_up(self) -> None:
        """Collective the first time."""
        if self.is_set_up:
            return
        if torch.cuda.is_current_stream_capturing():
            raise OnehopError(
                f"{self._members.label}: a group's first call on {self._device} sets it up, so it "
                "cannot be captured; make one call before the capture"
            )
        self.communicator = self._members.connect(self._key, self._device)
        self.is_set_up = True
        self._start_calls()

    def _start_calls(self) -> None:
        on = self.communicator
        if on:
            _native.set_has_hooks(on.handle, True)
        # NCCL cannot start in a capture, where its first call may well come. But it refuses ranks
        # that share a GPU, and then onehop takes every size.
        takes_all = bool(on and on.takes(ALL_REDUCE, 1 << 40, torch.uint8))
        self.avoids_nccl = takes_all and not _native.is_nccl_pinned()
        if not takes_all:
            # Its first call holds the host until all ranks have made it, deaf to an abort.
            options, other = c10d.AllreduceOptions(), self._other()
            _run_elsewhere(other, "allreduce", [torch.zeros(1, device=self._device)], options)
        for _ in range(self._early_refusals):
            self.refuse()
        self._early_refusals = 0

    def check_can_suspend(self) -> None:
        if self._has_captured_nccl:
            raise OnehopError(
                f"{self._members.label}: a call that went to NCCL has been captured, and its graph "
                "would not outlive NCCL's communicator; set ONEHOP_FALLBACK=never"
            )

    def suspend(self) -> None:
        """NCCL's communicators end, and are made again. Their calls are waited for first, unless
        the group has failed."""
        on = self.communicator

        def have_ended() -> bool:
            if on:
                on.check()
            return all(
                call.event.query() for call in [*self._running.copy(), *self._transfers.copy()]
            )

        if on:
            _native.stop_watchdog(on.handle)
        has_failed = True
        with contextlib.suppress(OnehopError):
            has_failed = not poll(have_ended, self._members.timeout)
        self.close()
        if on and has_failed:
            on.abort()
        while self._nccl and not has_failed:
            self._nccl.popitem()[1].shutdown()
        self.abort()
        result = c10d.WorkResult.COMM_ERROR if has_failed else c10d.WorkResult.SUCCESS
        while self._running:
            future = self._running.popleft().result
            if not future.done():
                future.set_result(int(result))
        self._latest = None
        if on:
            on.suspend()

    def resume(self) -> None:
        members = self._members
        self._is_aborted = False
        if self.communicator:
            self.communicator.resume(members.meeting.address(self._key, members.timeout))
        elif self.is_set_up:
            self.communicator = members.connect(self._key, self._device)
        self._start_watching()
        if self.is_set_up:
            self._start_calls()

    def _other(self, *pair: int) -> Any:
        """NCCL for all ranks, or for two. Collective over those the first time."""
        if not dist.is_nccl_available():
            raise OnehopError(f"{self._members.label}: the call needs NCCL, which PyTorch lacks")
        if (nccl := self._nccl.get(pair)) is None:
            members, meeting = self._members, self._members.meeting
            ranks = list(pair or range(meeting.size))
            options = dist.ProcessGroupNCCL.Options()
            if members.nccl_options and not pair:
                options = members.nccl_options
            options._timeout = members.timeout
            options.global_ranks_in_group = [
                (members.global_ranks or range(meeting.size))[r] for r in ranks
            ]
            options.group_name = members.name + (f" {pair}" if pair else "")
            keys = dist.PrefixStore(f"{self._key} nccl {pair}", meeting.store)
            nccl = dist.ProcessGroupNCCL(keys, ranks.index(meeting.rank), len(ranks), options)
            self._nccl[pair] = nccl
            if self._is_aborted:  # while that waited for the peers
                self.abort()
                raise OnehopError(f"{members.label}: the group has been aborted")
            nccl.eager_connect_single_device(self._device)
        return nccl

    def submit(self, job: Job, outputs: list[Tensor], tensors: list[Tensor], opts: Any) -> Done:
        self.set_up()
        return self._enqueue(job, outputs, tensors, opts.asyncOp)

    def _enqueue(
        self, job: Job, outputs: list[Tensor], tensors: list[Tensor], is_asynchronous: bool
    ) -> Done:
        current = torch.cuda.current_stream(self._device)
        if is_asynchronous:
            self._stream.wait_stream(current)
            with torch.cuda.stream(self._stream):
                job()
                call = self._latest = Enqueued(self._stream, tensors)
        else:
            # The library orders the kernels. This also covers the copies that follow them.
            latest, self._latest = self._latest, None
            is_capturing = torch.cuda.is_current_stream_capturing()
            if latest and not latest.is_awaited and latest.is_captured == is_capturing:
                current.wait_event(latest.event)
            job()
            call = Enqueued(current, [])
        if not call.is_captured:
            self._running.append(call)
        return StreamWork(call, outputs, self.check)

    def refuse(self) -> None:
        if self.communicator:
            self.communicator.refuse()
        elif not self.is_set_up:
            self._early_refusals += 1

    def snapshot(self, input: Tensor) -> Tensor:
        return input

    @contextlib.contextmanager
    def _in_nccl(self) -> Iterator[None]:
        self._has_captured_nccl |= torch.cuda.is_current_stream_capturing()
        self._is_in_nccl = True
        try:
            yield
        finally:
            self._is_in_nccl = False

    @contextlib.contextmanager
    def _external(self) -> Iterator[None]:
        self._left += not self.communicator
        external = self.communicator.external() if self.communicator else contextlib.nullcontext()
        with external, self._in_nccl():
            yield

    def leave(self, summary: str, method: str, *arguments: Any) -> None:
        self.check()
        other = self._other()
        try:
            with self._external():
                _run_elsewhere(other, method, *arguments)
        except Exception:
            self.refuse()  # NCCL may have refused it on this rank alone.
            raise

    def transfer(self, transfer: Transfer) -> dist.Work:
        """As with NCCL, a pair's lone transfers have a communicator and a stream of their own, and
        hold up nothing else, unless the group was given a device_id."""
        if self._members.is_eager:
            return self.transfer_batch([transfer])
        self.check()
        method, tensors, (peer, tag) = transfer
        pair = tuple(sorted({self._members.meeting.rank, peer}))
        if pair not in self._pair_streams:
            self._pair_streams[pair] = torch.cuda.Stream(self._device)
        stream = self._pair_streams[pair]
        with contextlib.ExitStack() as watch:
            watch.enter_context(watched(lambda: f"{self._members.label}: {transfer.when_late}"))
            other = self._other(*pair)
            stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(stream), self._in_nccl():
                work, copy_back = _hand_over(other, method, tensors, pair.index(peer), tag)
                if work:
                    work.wait()
                if copy_back:
                    copy_back()
                call = Enqueued(stream, tensors)
            if not call.is_captured:
                self._transfers[call] = watch.pop_all()
        self._left += 1
        return StreamWork(call, tensors, self.check)

    def transfer_batch(self, transfers: list[Transfer]) -> dist.Work:
        """A send concerns two ranks, so it cannot start NCCL for all. Until something else has,
        each pair has its own, and ranks start theirs in one order."""
        self.check()
        rank = self._members.meeting.rank
        batches: dict[tuple[int, ...], list[Transfer]] = {}
        for method, tensors, place in transfers:
            pair = tuple(sorted({rank, place[0]}))
            if () in self._nccl:
                batches.setdefault((), []).append(Transfer(method, tensors, place))
            else:
                place = pair.index(place[0]), *place[1:]
                batches.setdefault(pair, []).append(Transfer(method, tensors, place))
        others = {pair: self._other(*pair) for pair in sorted(batches)}

        def job() -> None:
            works, copies = [], []
            with self._external():
                for pair, other in others.items():
                    is_batch = len(batches[pair]) > 1 and other.supports_coalescing
                    if is_batch:
                        other._start_coalescing()
                    begun = [
                        _hand_over(other, x.method, x.tensors, *x.place) for x in batches[pair]
                    ]
                    works += [other._end_coalescing()] if is_batch else [work for work, _ in begun]
                    copies += [copy_back for _, copy_back in begun if copy_back]
                for work in filter(None, works):
                    work.wait()
            for copy_back in copies:
                copy_back()

        tensors = tensors_in([each.tensors for each in transfers])
        return self._enqueue(job, tensors, tensors, True)

    def marks(self) -> list[torch.cuda.Event]:
        """Events that follow the current stream, and all of the group's calls."""
        return [torch.cuda.current_stream(self._device).record_event(), *self._events()]

    def _events(self) -> list[torch.cuda.Event]:
        return [call.event for call in self._running.copy()]

    def check(self) -> None:
        if self.communicator:
            self.communicator.check()

    def _watch(self) -> None:
        """Lets go of ended calls, and runs PyTorch's abort hooks after a failed one."""
        torch.cuda.set_device(self._device)
        # Or asking about an event would spoil another thread's capture.
        mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        while not self._closed.wait(_WATCH_SECONDS):
            on = self.communicator
            for call in list(self._transfers):
                if call.event.query():
                    self._transfers.pop(call).close()
                    call.result.set_result(int(c10d.WorkResult.SUCCESS))
            while self._running and self._running[0].event.query():
                if on and _native.has_failed_call(on.handle):
                    break
                self._running.popleft().result.set_result(int(c10d.WorkResult.SUCCESS))
            if on and _native.has_failed_call(on.handle):
                # The flight recorder's hook cannot get the interpreter's lock for stack traces.
                os.environ.setdefault("TORCH_INCLUDE_STACK_TRACE", "0")
                rank, ranks = self._members.meeting.rank, self._members.global_ranks
                with completing_file(ranks[rank] if ranks else rank):
                    for hook in list(self._members.abort_hooks.values()):
                        hook()
                for call in self._running.copy():
                    call.result.set_result(int(c10d.WorkResult.COMM_ERROR))
                _native.set_has_hooks(on.handle, False)
                if on.recovers:
                    self.abort()  # The call that failed may be NCCL's.
                return

    def counts(self) -> Counts:
        ours, left = self.communicator.counts() if self.communicator else (0, 0)
        return Counts(ours, left + self._left)

    def others(self) -> list[Any]:
        return list(self._nccl.values())

    def abort(self) -> None:
        """NCCL's abort waits for a call that holds the host, such as a pair's first send, and for
        the graphs that hold its calls to be destroyed. We then leave it to end by itself."""
        self._is_aborted = True
        others, self._nccl = self.others(), {}

        def end() -> None:
            for other in others:
                other.abort()

        ending = threading.Thread(target=end, name="onehop-abort", daemon=True)
        ending.start()
        poll(lambda: self._is_in_nccl or self._has_captured_nccl or not ending.is_alive())

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closed.set()
        self._watcher.join()
        while self._transfers:
            self._transfers.popitem()[1].close()
        if self.communicator:
            _native.set_has_hooks(self.communicator.handle, False)


def finish_streams(gpus: list[Gpu], marks: list[torch.cuda.Event], timeout: timedelta) -> None:
    """Waits on the host, and raises if a call before the marks has failed."""

    def have_ended() -> bool:
        ended = all(mark.query() for mark in marks)
        for gpu in gpus:
            gpu.check()
        return ended

    if not poll(have_ended, timeout if timeout > NO_TIMEOUT else None):
        raise OnehopError(
            f"onehop: timeout reached: this rank's GPU has not finished after {timeout}"
        )
