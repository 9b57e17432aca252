"""What the tests of launchers, addresses and onehop-run share."""

import socket
import subprocess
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


def sockets_of(process):
    sockets = set()
    for fd in Path(f"/proc/{process.pid}/fd").iterdir():
        try:
            sockets.add(str(fd.readlink()))
        except FileNotFoundError:
            continue
    return sockets


def table_of(process, protocol):
    path = Path(f"/proc/{process.pid}/net/{protocol}")
    return [line.split() for line in path.read_text().splitlines()[1:]] if path.exists() else []


def listening_ports(process):
    """The TCP addresses that this process listens at."""
    sockets, found = sockets_of(process), set()
    for family, protocol in ((socket.AF_INET, "tcp"), (socket.AF_INET6, "tcp6")):
        for row in table_of(process, protocol):
            if f"socket:[{row[9]}]" in sockets and row[3] == "0A":
                host, port = row[1].split(":")
                words = [bytes.fromhex(host[at : at + 8])[::-1] for at in range(0, len(host), 8)]
                found.add((socket.inet_ntop(family, b"".join(words)), int(port, 16)))
    return sorted(found)


def listening_names(process):
    """The abstract Unix names that this process listens at."""
    sockets, rows = sockets_of(process), table_of(process, "unix")
    return [row[7][1:] for row in rows if f"socket:[{row[6]}]" in sockets and int(row[3], 16)]


def wait_for_root(process):
    """The first rank to come listens at two names: the job's, and its own."""
    wait_until(lambda: len(listening_names(process)) == 2)
    return listening_names(process)


def ip(host, words):
    subprocess.run([*host, "ip", *words.split()], check=True)
