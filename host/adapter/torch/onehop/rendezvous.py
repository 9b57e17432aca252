"""How ranks agree on an address, through a PyTorch store or an existing process group."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from . import _native
from .stalls import watched

_MESSAGE_BYTES = 512
_LONGEST_SLEEP = 0.05


class OnehopError(dist.DistBackendError):
    """A dead, absent or mismatched rank, or another failure of the library's."""


def poll(done: Callable[[], object], timeout: timedelta | None = None) -> bool:
    """Waits in a way that Ctrl-C can end, and oversleeps by a tenth at most. Time for which the
    process was stopped does not count."""
    waited, before = 0.0, time.monotonic()
    while not done():
        if timeout is not None and waited > timeout.total_seconds():
            return False
        time.sleep(min(waited / 10, _LONGEST_SLEEP))
        now = time.monotonic()
        waited, before = waited + min(now - before, 10 * _LONGEST_SLEEP), now
    return True


def _host() -> str:
    """Equal for processes that can meet at a Unix socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    network = os.stat("/proc/self/ns/net").st_ino
    facts = boot, network, os.geteuid(), os.environ.get("ONEHOP_HOST_ID", "").strip()
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _make_address(is_one_host: bool) -> str:
    """On one host it opens no port, and only this user can connect to it. A failure is given as
    text, so that it can reach the other ranks."""
    try:
        return _native.make_address(is_one_host)
    except OnehopError as error:
        return f"!on rank 0: {error}"


def _checked(answer: str) -> str:
    if answer.startswith("!"):
        raise OnehopError(f"onehop: {answer[1:]}")
    return answer


def address_from_group(group: dist.ProcessGroup, device: torch.device) -> str:
    """Collective. `device` is used only if the group has no back end for the CPU."""
    if torch.device("cpu") in getattr(group, "_device_types", [torch.device("cpu")]):
        device = torch.device("cpu")

    def gather(text: str) -> list[str]:
        padded = text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        ours = torch.tensor(list(padded), dtype=torch.uint8, device=device)
        parts = [torch.empty_like(ours) for _ in range(group.size())]
        group.allgather([parts], [ours]).wait()
        return [bytes(part.tolist()).decode(errors="replace").rstrip() for part in parts]

    is_one_host = len(set(gather(_host()))) == 1
    return _checked(gather(_make_address(is_one_host) if group.rank() == 0 else "")[0])


def _read(store: dist.Store, key: str) -> str:
    return str(store.get(key).decode()) if store.check([key]) else ""


def _await(done: Callable[[], object], timeout: timedelta | None, late: Callable[[], str]) -> str:
    """Gives "", or else the failure in the form that _checked takes."""
    with watched(lambda: f"onehop: {late()}"):
        return "" if poll(done, timeout) else f"!timeout reached after {timeout}: {late()}"


class Meeting(NamedTuple):
    """Ranks that have found each other in a store."""

    store: dist.Store  # holds no key of any earlier group
    rank: int
    size: int
    is_one_host: bool

    def read(self, key: str) -> str:
        return _read(self.store, key)

    def address(self, key: str, timeout: timedelta | None) -> str:
        """Collective, with a new key each time."""
        if self.rank == 0:
            self.store.set(key, _make_address(self.is_one_host))
        late = f"rank 0 has not come to set up {key}"
        failure = _await(lambda: self.store.check([key]), timeout, lambda: late)
        return _checked(failure or _read(self.store, key))


def meet(store: dist.Store, rank: int, size: int, timeout: timedelta | None) -> Meeting:
    """Collective. A store outlives its groups, and a restarted job finds the keys of one that ended
    at any point. So each side trusts only a message that repeats a number it has just drawn."""
    store, ours = dist.PrefixStore("onehop", store), secrets.token_hex(8)
    answer = _follow(store, rank, ours, timeout) if rank else _lead(store, size, ours, timeout)
    prefix, hosts = _checked(answer).split()
    return Meeting(dist.PrefixStore(prefix, store), rank, size, hosts == "1")


def _lead(store: dist.Store, size: int, ours: str, timeout: timedelta | None) -> str:
    hosts = {_host()}
    numbers: dict[int, str] = {}

    def all_have_come() -> bool:
        for rank in set(range(1, size)) - set(numbers):
            hello = _read(store, f"hello {rank}").split()
            if hello and hello[0] == ours:
                numbers[rank] = hello[1]
                hosts.add(hello[2])
        return len(numbers) == size - 1

    def late() -> str:
        return f"rank {min(set(range(1, size)) - set(numbers), default=0)} has not joined the group"

    store.set("invitation", ours)
    answer = _await(all_have_come, timeout, late) or f"{ours} {len(hosts)}"
    for rank, number in numbers.items():
        store.set(f"answer {rank}", f"{number} {answer}")
    return answer


def _follow(store: dist.Store, rank: int, ours: str, timeout: timedelta | None) -> str:
    accepted = answer = ""

    def is_answered() -> bool:
        nonlocal accepted, answer
        # In this order, since rank 0 may have answered and gone on to its next group.
        invitation = _read(store, "invitation")
        number, _, answer = _read(store, f"answer {rank}").partition(" ")
        if number != ours and invitation != accepted:
            accepted = invitation
            store.set(f"hello {rank}", f"{invitation} {ours} {_host()}")
        return number == ours

    # Rank 0 knows who is absent, so it gets a little longer to say so.
    limit = timeout and timeout + timedelta(seconds=1)
    return _await(is_answered, limit, lambda: "rank 0 has not gathered the group") or answer
