"""Warnings about long waits that the library cannot see: those in Gloo, and in a store."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from . import _native

_PERIOD_SECONDS = 0.25


@dataclass
class _Wait:
    describe: Callable[[], str]
    on_slow: Callable[[], object]
    periods: int = 0  # counted, so that time for which the process was stopped is not


_waits: dict[int, _Wait] = {}
_watching = threading.Lock()  # held by the thread that watches


@contextlib.contextmanager
def watched(describe: Callable[[], str], on_slow: Callable[[], object] = bool) -> Iterator[None]:
    """Logs `describe()` if the wait inside lasts for ONEHOP_WARN_AFTER. `on_slow` runs well before
    that. Both run on another thread."""
    wait = _Wait(describe, on_slow)
    _waits[id(wait)] = wait
    if _watching.acquire(blocking=False):
        threading.Thread(target=_watch, name="onehop-stalls", daemon=True).start()
    try:
        yield
    finally:
        _waits.pop(id(wait), None)


def _watch() -> None:
    """Runs while anything waits."""
    while _waits or not _has_handed_over():
        time.sleep(_PERIOD_SECONDS)
        for wait in list(_waits.values()):
            wait.periods += 1
            with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
                _look(wait)


def _has_handed_over() -> bool:
    _watching.release()
    return not (_waits and _watching.acquire(blocking=False))


def _look(wait: _Wait) -> None:
    if wait.periods == 2:
        wait.on_slow()
    seconds = _native.warn_after() if wait.periods > 2 else -1
    if 0 <= seconds <= (wait.periods - 1) * _PERIOD_SECONDS:
        _waits.pop(id(wait), None)
        logging.getLogger("onehop").warning(
            "%s; still waiting after %g s", wait.describe(), seconds
        )


def _forget() -> None:
    global _watching
    _waits.clear()
    _watching = threading.Lock()


os.register_at_fork(after_in_child=_forget)
