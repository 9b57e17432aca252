"""What the tests of launchers, addresses and onehop-run share."""

import socket
import time
from pathlib import Path


def finish(process, status=0):
    """The lines that it printed, sorted."""
    output, errors = process.communicate(timeout=60)
    assert process.returncode == status, output + errors
    return sorted(output.splitlines())


def by_hand(rank, size, **variables):
    return {"RANK": rank, "WORLD_SIZE": size, **variables}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def listening_names(process):
    """The abstract Unix names that this process listens at."""
    sockets = set()
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        try:
            sockets.add(str(fd.readlink()))
        except FileNotFoundError:
            continue
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:]]
    return [row[7][1:] for row in rows if f"socket:[{row[6]}]" in sockets and int(row[3], 16)]


def wait_for_chair(process):
    """The first rank to come listens at two names: the job's, and its own."""
    wait_until(lambda: len(listening_names(process)) == 2)
    return listening_names(process)
