"""CPU sends and receives between the ranks of one host, over Unix sockets that only their user can
use.

As on Gloo, a send ends once it has been matched, so a fast sender cannot fill its peer's memory.
The sender offers a message with its first bytes. The receiver accepts the offer when a receive
matches it, and the rest then goes straight into that receive's tensor. Whoever waits
for a message moves the bytes, and a thread of ours does if nobody has within a millisecond.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import itertools
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from datetime import timedelta
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from .communicator import OnehopError, dense_copy, is_dense, store
from .rendezvous import poll
from .stalls import watched
from .work import NO_TIMEOUT, Pending

_HEADER = struct.Struct("4q")  # its kind, the message's number, its tag, its bytes
_HELLO, _OFFER, _ACCEPT, _REFUSE, _REST = range(5)  # In a hello, the number is the rank.
_FIRST_BYTES = 1 << 15
_SLICE_SECONDS = 0.05
_HAND_OVER_SECONDS = 0.001
# Programs' tags are not negative.
ROOTED_TAG, BARRIER_TAG = -1, -2

Reader = Generator[None, None, None]  # yields when its socket has no more


def describe_late(peer: int | None, is_send: bool) -> str:
    who = "any rank" if peer is None else f"rank {peer}"
    return f"{who} has yet to receive" if is_send else f"nothing has come from {who}"


class _Offer(NamedTuple):
    peer: int
    number: int
    size: int
    first: memoryview


_Item = TypeVar("_Item")


class _Unmatched(Generic[_Item]):
    """Offers or receives, in a queue for each tag and peer, so that a match needs no search."""

    def __init__(self) -> None:
        self._queues: defaultdict[tuple[int, int | None], deque[tuple[int, _Item]]]
        self._queues, self._order = defaultdict(deque), itertools.count()

    def add(self, tag: int, peer: int | None, item: _Item) -> None:
        self._queues[tag, peer].append((next(self._order), item))

    def take_oldest(self, tag: int, peers: Iterable[int | None]) -> _Item | None:
        keys = [(tag, peer) for peer in peers if (tag, peer) in self._queues]
        if not keys:
            return None
        key = min(keys, key=lambda key: self._queues[key][0][0])
        item = self._queues[key].popleft()[1]
        if not self._queues[key]:
            del self._queues[key]
        return item

    def remove(self, tag: int, peer: int | None, item: _Item) -> bool:
        """Whether it was there."""
        queue = self._queues.pop((tag, peer), deque())
        if rest := deque(each for each in queue if each[1] is not item):
            self._queues[tag, peer] = rest
        return len(rest) < len(queue)

    def drop(self, peer: int | None) -> None:
        for key in [key for key in self._queues if key[1] == peer]:
            del self._queues[key]


class Message(Pending):
    """A send or a receive. The peer of a receive from any rank is None until it is matched."""

    def __init__(
        self, sockets: Sockets, tensor: Tensor, peer: int | None, tag: int, is_send: bool
    ) -> None:
        super().__init__([tensor])
        self._sockets, self.peer, self.tag, self._is_send = sockets, peer, tag, is_send
        self._dense = tensor if is_dense(tensor) else dense_copy(tensor)
        array = (ctypes.c_char * self._dense.nbytes).from_address(self._dense.data_ptr())
        self.memory = memoryview(array).cast("B")
        self._ended = threading.Event()

    def end(self, failure: str = "") -> None:
        if self._ended.is_set():
            return
        if failure:
            self._error = OnehopError(f"{self._sockets.label}: {failure}")
        elif not self._is_send and self._dense is not self._outputs[0]:
            store(self._outputs[0], self._dense)
        self._ended.set()
        if self._listeners:
            self._sockets.to_notify.append(self)

    def late(self) -> str:
        return describe_late(self.peer, self._is_send)

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        timeout = timeout or self._sockets.timeout
        try:
            if not self._wait_for(min(_SLICE_SECONDS, timeout.total_seconds())):
                with watched(lambda: f"{self._sockets.label}: {self.late()}"):
                    # Slices are counted, so that time for which the process was stopped is not.
                    slices = int(timeout.total_seconds() / _SLICE_SECONDS)
                    if not any(self._wait_for(_SLICE_SECONDS) for _ in range(slices)):
                        self._sockets.cancel(self, f"timeout reached: {self.late()}")
        except BaseException:
            self._sockets.cancel(self, "this rank was interrupted in a send or a receive")
            raise
        if self._error:
            raise self._error
        return True

    def _wait_for(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while not self._ended.is_set() and (left := end - time.monotonic()) > 0:
            if not self._sockets.take_turn(0, left):
                self._ended.wait(left)
        return self._ended.is_set()

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def source_rank(self) -> int:
        return -1 if self.peer is None else self.peer


class _Link:
    """The socket on which this rank writes to a peer. It is closed only when that peer has gone."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.unwritten: deque[memoryview | Message] = deque()  # A message ends when it is reached.
        self.is_full = False


class Sockets:
    """A rank connects to a peer, and starts its thread, only when it first sends or receives."""

    def __init__(
        self, rank: int, label: str, timeout: timedelta, exchange: Callable[[bytes], list[bytes]]
    ) -> None:
        """Collective."""
        self.rank, self.label, self.timeout = rank, label, timeout
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(f"\0onehop-{secrets.token_hex(16)}")
        self._listener.listen(socket.SOMAXCONN)
        self._addresses = exchange(self._listener.getsockname())
        self._numbers = itertools.count()
        self._links: dict[int, _Link] = {}
        self._readers: dict[int, tuple[socket.socket, Reader]] = {}  # by descriptor
        self._gone: set[int] = set()
        self._failure = ""
        # The messages that have not ended, and then the same by what each waits for.
        self._open: set[Message] = set()
        self._offered: dict[int, Message] = {}  # by number
        self._unmatched: _Unmatched[Message] = _Unmatched()
        self._accepted: dict[tuple[int, int], Message] = {}  # by peer and number
        self._offers: _Unmatched[_Offer] = _Unmatched()
        self.to_notify: deque[Message] = deque()
        self._lock = threading.RLock()  # A signal's handler may destroy the group.
        self._polling = threading.Lock()
        self._wanted = threading.Event()
        self._events: select.epoll | None = None
        self._thread: threading.Thread | None = None
        _everyone.add(self)
        atexit.register(self.shutdown)

    # For any thread

    def send(self, tensor: Tensor, peer: int, tag: int) -> Message:
        message = Message(self, tensor, peer, tag, True)
        with self._lock:
            if self._begin(message, [peer]):
                number, memory = next(self._numbers), message.memory
                self._offered[number] = message
                header = _HEADER.pack(_OFFER, number, tag, len(memory))
                self._write(peer, memoryview(header + memory[:_FIRST_BYTES]))
        self._notify()
        return message

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Message:
        message = Message(self, tensor, peer, tag, False)
        others = [rank for rank in range(len(self._addresses)) if rank != self.rank]
        peers = others if peer is None else [peer]
        with self._lock:
            if self._begin(message, peers):
                if offer := self._offers.take_oldest(tag, peers):
                    self._accept(message, offer)
                else:
                    self._unmatched.add(tag, peer, message)
        self._notify()
        return message

    def take_turn(self, patience: float, seconds: float) -> bool:
        """Waits up to `seconds` for the sockets, and serves them. False if another thread has been
        doing so for `patience`."""
        if not self._polling.acquire(timeout=patience):
            return False
        try:
            ready = self._events.poll(seconds) if self._events and self._open else []
            with self._lock:
                self._handle_all(ready)
        except ValueError:
            pass  # Another thread has just closed them.
        finally:
            self._polling.release()
        self._notify()
        return True

    def cancel(self, message: Message, reason: str) -> None:
        """Once a peer knows of a message, only closing the sockets can take it back."""
        with self._lock:
            if self._unmatched.remove(message.tag, message.peer, message):
                self._end(message, reason)
            elif message in self._open:
                self._fail(reason)
        self._notify()

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def shutdown(self, reason: str = "the group has been destroyed") -> None:
        atexit.unregister(self.shutdown)
        with self._lock:
            self._fail(reason)
        # The thread needs the lock to end, and a signal's handler may have come here under it.
        is_locked = self._lock._is_owned()  # type: ignore[attr-defined]
        if not self._thread:
            self.close_descriptors()
        elif self._thread is not threading.current_thread() and not is_locked:
            self._thread.join()
        self._notify()

    def close_descriptors(self) -> None:
        for each in [self._listener, self._events, *(link.socket for link in self._links.values())]:
            if each:
                each.close()
        for connection, _ in self._readers.values():
            connection.close()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        """Rank 0 hears from the others, and then answers. As on Gloo, the timeout is rank 0's
        alone, and its sockets close after a failure. Programs look for the words of Gloo's errors.
        """
        token, peers = Tensor(), range(1, len(self._addresses))
        milliseconds, longest = timeout // timedelta(milliseconds=1), max(timeout, self.timeout)
        if self.rank:
            try:
                self.send(token, 0, BARRIER_TAG).wait(longest)
                self.receive(token, 0, BARRIER_TAG).wait(longest)
            except OnehopError as error:
                raise OnehopError(
                    f"Rank {self.rank} successfully reached monitoredBarrier, but received errors "
                    f"while waiting for send/recv from rank 0, which knows who is late: {error}"
                ) from None
            return
        arrivals = [self.receive(token, peer, BARRIER_TAG) for peer in peers]
        poll(lambda: all(each.is_completed() for each in arrivals), timeout)
        late = [str(each.peer) for each in arrivals if not each.is_completed() or each.exception()]
        if late or (peers and not milliseconds):
            self.shutdown("a monitored barrier has failed")
            if not milliseconds:
                raise OnehopError("Rank 0 timed out in monitoredBarrier after 0 ms")
            who = f"Ranks {', '.join(late)}" if wait_all_ranks else f"Rank {late[0]}"
            raise OnehopError(f"{who} failed to pass monitoredBarrier in {milliseconds} ms")
        for answer in [self.send(token, peer, BARRIER_TAG) for peer in peers]:
            answer.wait(longest)

    def _notify(self) -> None:
        """Outside the lock, since a future's callback may send."""
        with contextlib.suppress(IndexError):
            while self.to_notify:
                self.to_notify.popleft().notify()

    # But for the thread's loop, the rest run under the lock.

    def _begin(self, message: Message, peers: list[int]) -> bool:
        if not all(0 <= peer < len(self._addresses) for peer in peers):
            raise ValueError(f"onehop: there is no rank {peers[0]} among {len(self._addresses)}")
        if not self._failure:
            self._start()
            for peer in peers:
                if peer not in self._links:
                    self._connect(peer)
        if self._failure or self._gone.issuperset(peers):
            message.end(self._failure or self._left(message))
            return False
        self._open.add(message)
        if not self._wanted.is_set():
            self._wanted.set()
        return True

    def _left(self, message: Message) -> str:
        return "every other rank has left" if message.peer is None else f"rank {message.peer} left"

    def _end(self, message: Message, failure: str = "") -> None:
        self._open.discard(message)
        message.end(failure)

    def _start(self) -> None:
        if not self._thread:
            self._events = select.epoll()
            self._events.register(self._listener, select.EPOLLIN)
            self._thread = threading.Thread(target=self._serve, name="onehop-sends", daemon=True)
            self._thread.start()

    def _connect(self, peer: int) -> None:
        """The peer's listener need not accept it yet."""
        assert self._events
        link = self._links[peer] = _Link()
        if link.socket.connect_ex(self._addresses[peer]) or not _is_this_users(link.socket):
            self._lose(peer)
            return
        link.socket.setblocking(False)
        self._events.register(link.socket, 0)  # Its closing is always reported.
        self._write(peer, memoryview(_HEADER.pack(_HELLO, self.rank, 0, 0)))

    def _write(self, peer: int, *items: memoryview | Message) -> None:
        assert self._events
        link = self._links[peer]
        unwritten = link.unwritten
        unwritten.extend(items)
        try:
            while unwritten and peer not in self._gone:
                if isinstance(item := unwritten[0], Message):
                    self._end(item)
                elif (count := link.socket.send(item, socket.MSG_NOSIGNAL)) < len(item):
                    unwritten[0] = item[count:]
                    continue
                unwritten.popleft()
        except (BlockingIOError, ConnectionError):
            pass  # The thread hears when there is room, or that the peer has gone.
        if link.is_full != bool(unwritten) and peer not in self._gone:
            link.is_full = bool(unwritten)
            self._events.modify(link.socket, select.EPOLLOUT if unwritten else 0)

    def _match(self, tag: int, offer: _Offer) -> None:
        if message := self._unmatched.take_oldest(tag, [offer.peer, None]):
            self._accept(message, offer)
        else:
            self._offers.add(tag, offer.peer, offer)

    def _accept(self, message: Message, offer: _Offer) -> None:
        peer, number, size, first = offer
        message.peer, room = peer, len(message.memory)
        if size > room:
            self._write(peer, memoryview(_HEADER.pack(_REFUSE, number, 0, room)))
            self._end(message, f"rank {peer} sent {size} bytes to a receive of {room}")
            return
        message.memory[: len(first)] = first
        answer = memoryview(_HEADER.pack(_ACCEPT, number, 0, 0))
        if size > len(first):
            self._accepted[peer, number] = message
            self._write(peer, answer)
        else:
            self._write(peer, answer, message)

    def _read(self, connection: socket.socket) -> Reader:
        def fill(memory: memoryview) -> Reader:
            while memory:
                try:
                    count = connection.recv_into(memory)
                except BlockingIOError:
                    yield
                    continue
                if not count:
                    raise ConnectionError
                memory = memory[count:]

        # By itself, or the loop's variable would keep the tensor until the next large message.
        def take_rest(message: Message, size: int) -> Reader:
            yield from fill(message.memory[_FIRST_BYTES:size])
            self._end(message)

        header, peer = memoryview(bytearray(_HEADER.size)), -1
        while True:
            yield from fill(header)
            kind, number, tag, size = _HEADER.unpack(header)
            if kind == _HELLO:
                peer = number
            elif kind == _OFFER:
                first = memoryview(bytearray(min(size, _FIRST_BYTES)))
                yield from fill(first)
                self._match(tag, _Offer(peer, number, size, first))
            elif kind == _REST:
                yield from take_rest(self._accepted.pop((peer, number)), size)
            else:
                self._answered(peer, kind, number, size)

    def _answered(self, peer: int, kind: int, number: int, room: int) -> None:
        message = self._offered.pop(number)
        size = len(message.memory)
        if kind == _REFUSE:
            self._end(message, f"rank {peer} has a receive of {room} bytes for a send of {size}")
        elif size > _FIRST_BYTES:
            header = memoryview(_HEADER.pack(_REST, number, 0, size))
            self._write(peer, header, message.memory[_FIRST_BYTES:], message)
        else:
            self._end(message)

    def _admit(self) -> None:
        assert self._events
        with contextlib.suppress(BlockingIOError):
            while True:
                connection = self._listener.accept()[0]
                if not _is_this_users(connection):
                    connection.close()
                    continue
                connection.setblocking(False)
                self._readers[connection.fileno()] = connection, self._read(connection)
                self._events.register(connection, select.EPOLLIN)

    def _advance(self, descriptor: int) -> None:
        assert self._events
        connection, reader = self._readers[descriptor]
        try:
            next(reader)
        except ConnectionError:
            self._events.unregister(connection)
            del self._readers[descriptor]
            connection.close()

    def _lose(self, peer: int) -> None:
        """What the peer wrote before it left still counts, but for its offers."""
        self._gone.add(peer)
        self._admit()
        for descriptor in list(self._readers):
            self._advance(descriptor)
        self._links[peer].unwritten.clear()
        self._offers.drop(peer)
        for lost in [peer, None] if len(self._gone) == len(self._addresses) - 1 else [peer]:
            self._unmatched.drop(lost)
            for message in [each for each in self._open if each.peer == lost]:
                self._end(message, self._left(message))

    def _fail(self, reason: str) -> None:
        """Wakes the thread, which closes the sockets, and so the peers hear of it."""
        if not self._failure:
            self._failure = reason
            self._wanted.set()
            self._listener.shutdown(socket.SHUT_RDWR)
        for message in list(self._open):
            self._end(message, reason)

    def _handle(self, descriptor: int, events: int) -> None:
        assert self._events
        if descriptor in self._readers:
            self._advance(descriptor)
        elif descriptor == self._listener.fileno():
            self._admit()
        for peer, link in self._links.items():
            if link.socket.fileno() == descriptor and events == select.EPOLLOUT:
                self._write(peer)
            elif link.socket.fileno() == descriptor and events & select.EPOLLHUP:
                self._events.unregister(descriptor)
                self._lose(peer)

    def _handle_all(self, ready: list[tuple[int, int]]) -> None:
        try:
            for descriptor, events in [] if self._failure else ready:
                self._handle(descriptor, events)
        except BaseException as error:  # A message may be half read.
            self._fail(f"sends and receives have failed: {error!r}")
            if not isinstance(error, Exception):
                raise

    def _serve(self) -> None:
        while not self._failure:
            self._wanted.wait()
            time.sleep(_HAND_OVER_SECONDS)
            self._wanted.clear()
            while self._open:
                self.take_turn(_SLICE_SECONDS, _SLICE_SECONDS)
        with self._lock:
            self.close_descriptors()


def _is_this_users(connection: socket.socket) -> bool:
    """An abstract address has no permissions, so both ends ask the kernel."""
    form = struct.Struct("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, form.size)
    return bool(form.unpack(credentials)[1] == os.geteuid())


_everyone: weakref.WeakSet[Sockets] = weakref.WeakSet()


def _close_inherited() -> None:
    """Or a forked child would hide its parent's death from the peers."""
    for sockets in _everyone:
        atexit.unregister(sockets.shutdown)
        sockets.close_descriptors()


os.register_at_fork(after_in_child=_close_inherited)
