"""Asynchronous calls."""

import atexit
import threading
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from .communicator import Communicator, OnehopError, poll

_NO_TIMEOUT = timedelta(0)
_GRACE_SECONDS = 0.001
_EXIT_SECONDS = 5


class _Work(dist.Work):
    def __init__(self, communicator: Communicator, outputs: list[Tensor]) -> None:
        super().__init__()
        self._communicator = communicator
        self._outputs = outputs

    def _await(self, timeout: timedelta) -> None:
        if not poll(self.is_completed, timeout.total_seconds()):
            rank = self._communicator.rank
            raise OnehopError(f"onehop: rank {rank}'s call has not finished after {timeout}")

    def result(self) -> list[Tensor]:
        return self._outputs

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


class StreamWork(_Work):
    """A call that has just been enqueued on the current stream."""

    def __init__(self, communicator: Communicator, outputs: list[Tensor], inputs: object) -> None:
        super().__init__(communicator, outputs)
        self._inputs = inputs  # kept from the allocator, which may know them on another stream
        self._stream = torch.cuda.current_stream(communicator.device)
        self._event = self._stream.record_event()

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        """As with NCCL, the current stream waits, and the host only if there is a timeout."""
        current = torch.cuda.current_stream(self._communicator.device)
        if current != self._stream:
            current.wait_event(self._event)
        if timeout:
            self._await(timeout)
        self._communicator.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def exception(self) -> BaseException | None:
        try:
            self._communicator.check()
        except OnehopError as error:
            return error
        return None

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future(devices=[self._communicator.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self._outputs)
        return future


class QueuedWork(_Work):
    """A CPU call in a Queue."""

    def __init__(self, queue: "Queue", job: Callable[[], None], outputs: list[Tensor]) -> None:
        super().__init__(queue.communicator, outputs)
        self._queue = queue
        self._job: Callable[[], None] | None = job
        self._error: BaseException | None = None
        self._futures: list[torch.futures.Future] = []

    def run(self) -> None:
        try:
            if self._job:
                self._job()
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                self._error = OnehopError(f"onehop: rank {self._communicator.rank} was interrupted")
                raise
        finally:
            self._job = None

    def notify(self) -> None:
        with self._queue.changing:
            futures, self._futures = self._futures, []
        for future in futures:
            if self._error:
                future.set_exception(self._error)
            else:
                future.set_result(self._outputs)

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        if timeout:
            self._queue.hurry()
            self._await(timeout)
        elif self._job:
            self._queue.finish(self)
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self._job is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        """Its callbacks run on the thread that ran the call."""
        inner = torch.futures.Future()
        # C++, and so DDP, sees a failure only in a future whose callback raised.
        future = inner.then(lambda done: done.value())
        with self._queue.changing:
            self._futures.append(inner)
        if self._job:
            self._queue.hurry(self)
        else:
            self.notify()
        return future


class Queue:
    """A CPU communicator's asynchronous calls, in order.

    Whoever waits for a call runs it. Compiled code and DTensor wait at once, and handing their
    calls to another thread would cost many times the call. A thread of ours runs those that nobody
    has waited for within a millisecond.
    """

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self._waiting: deque[QueuedWork] = deque()  # the first may be running
        self.changing = threading.Lock()
        self._running = threading.RLock()
        self._wanted = threading.Event()
        self._urgent = threading.Event()
        self._thread: threading.Thread | None = None
        self._closed = False

    def add(self, job: Callable[[], None], outputs: list[Tensor]) -> QueuedWork:
        work = QueuedWork(self, job, outputs)
        with self.changing:
            self._waiting.append(work)
            _native.set_queued(self.communicator.handle, True)
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="onehop", daemon=True)
                self._thread.start()
                atexit.register(self._leave)
        if not self._wanted.is_set():
            self._wanted.set()
        return work

    def hurry(self, work: QueuedWork | None = None) -> None:
        """A callback on our own thread has nobody else to run the call that it will wait for."""
        if threading.current_thread() is self._thread:
            self.finish(work)
        else:
            self._urgent.set()

    def finish(self, last: QueuedWork | None = None) -> None:
        """Runs the calls up to `last`, or all of them."""
        while self._waiting and not (last and last.is_completed()):
            work = None
            try:
                with self._running:
                    work = self._waiting[0] if self._waiting else None
                    if work and not (last and last.is_completed()):
                        self._run_first(work)
            except BaseException:
                # Ctrl-C ends the call, whichever thread was running it.
                self.communicator.abort()
                raise
            finally:
                # Outside the lock, since a callback may wait for another call.
                if work and work.is_completed():
                    work.notify()

    def _run_first(self, work: QueuedWork) -> None:
        try:
            work.run()
        finally:
            with self.changing:
                if self._waiting and self._waiting[0] is work:
                    self._waiting.popleft()
                _native.set_queued(self.communicator.handle, bool(self._waiting))

    def _serve(self) -> None:
        while not self._closed:
            self._wanted.wait()
            self._urgent.wait(_GRACE_SECONDS)
            self._urgent.clear()
            self._wanted.clear()
            self.finish()

    def _leave(self) -> None:
        """A thread that is inside PyTorch when Python ends can abort the process."""
        if not poll(lambda: not self._waiting, _EXIT_SECONDS):
            self.communicator.abort()
        self.close()

    def close(self) -> None:
        atexit.unregister(self._leave)
        self.finish()
        self._closed = True
        self._wanted.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
