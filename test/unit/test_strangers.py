"""Where and how long a job listens, who gets in, and where its secret goes."""

import os
import socket
import subprocess
import sys
import uuid

import pytest
from bootstrap_jobs import (
    by_hand,
    finish,
    free_port,
    listening_names,
    listening_ports,
    sockets_of,
    table_of,
    wait_for_root,
    wait_until,
)

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def as_nobody(code, *arguments):
    """Python, as another user, with an abstract Unix socket `s` and its name `name`."""
    prelude = (
        f"import os, socket, sys; os.setuid({NOBODY}); name = '\\0' + sys.argv[1];"
        "s = socket.socket(socket.AF_UNIX); s.settimeout(30);"
    )
    return [sys.executable, "-S", "-u", "-c", prelude + code, *arguments]


@needs_root
def test_another_users_process_gets_nothing(start, rank_program):
    place = {"ONEHOP_ADDRESS": uuid.uuid4().hex}
    first = start([rank_program], by_hand(0, 2, **place))
    visit = "s.connect(name); print('in'); print(s.recvmsg(100, 100)[:2])"
    visitors = [start(as_nobody(visit, name)) for name in wait_for_root(first)]
    assert [visitor.stdout.readline() for visitor in visitors] == ["in\n"] * 2
    assert finish(start([rank_program], by_hand(1, 2, **place)))[0].endswith("|yy")
    assert [visitor.stdout.readline() for visitor in visitors] == ["(b'', [])\n"] * 2


@needs_root
def test_another_user_who_has_the_jobs_name_is_told_nothing(start, rank_program):
    place = {"ONEHOP_ADDRESS": uuid.uuid4().hex}
    names = []
    for _ in range(2):
        earlier = start([rank_program], by_hand(0, 2, **place))
        names.append(set(wait_for_root(earlier)))
        earlier.kill()
        earlier.wait()
    [name] = names[0] & names[1]
    squat = (
        "s.bind(name); s.listen(); print('in'); print(s.accept()[0].recvmsg(100, 100)[:2]); input()"
    )
    squatter = start(as_nobody(squat, name))
    assert squatter.stdout.readline() == "in\n"
    rank = start([rank_program], by_hand(0, 2, ONEHOP_TIMEOUT="100ms", **place))
    assert "another user's process listens there" in finish(rank, status=1)[0]
    assert squatter.stdout.readline() == "(b'', [])\n"


def test_a_job_within_a_host_opens_no_port(start, rank_program):
    first = start([rank_program], by_hand(0, 2, ONEHOP_ADDRESS=uuid.uuid4().hex))
    wait_for_root(first)
    assert listening_ports(first) == []


def test_ranks_on_the_roots_host_use_no_tcp(start, rank_program):
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{free_port()}", "ONEHOP_TOKEN": "a"}
    root = start([rank_program], by_hand(0, 3, NCCL_SOCKET_IFNAME="lo", **tcp))
    wait_for_root(root)
    peer = start([rank_program], by_hand(1, 3, NCCL_SOCKET_IFNAME="lo", **tcp))
    wait_until(lambda: listening_names(peer))
    assert not sockets_of(peer) & {f"socket:[{row[9]}]" for row in table_of(peer, "tcp")}
    assert len(listening_ports(root)) == 1


def test_ranks_listen_only_at_the_address_and_only_while_they_join(start, rank_program):
    port = free_port()
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{port}", "ONEHOP_TOKEN": "a"}

    def rank(number):
        return start([rank_program, "hold"], by_hand(number, 3, ONEHOP_HOST_ID=number, **tcp))

    ranks = [rank(0), rank(1)]
    assert wait_until(lambda: listening_ports(ranks[0])) == [("127.0.0.1", port)]
    assert [host for host, _ in wait_until(lambda: listening_ports(ranks[1]))] == ["127.0.0.1"]
    ranks.append(rank(2))
    assert all(one.stdout.readline() for one in ranks)
    assert [listening_ports(one) + listening_names(one) for one in ranks] == [[]] * 3


def test_silent_connections_are_bounded(start, rank_program):
    port = free_port()
    tcp = {"ONEHOP_ADDRESS": f"127.0.0.1:{port}", "ONEHOP_TOKEN": "a"}
    first = start([rank_program], by_hand(0, 2, **tcp))
    wait_until(lambda: listening_ports(first))
    strangers = [socket.create_connection(("127.0.0.1", port), 30) for _ in range(300)]
    assert strangers[-1].recv(100)
    assert len(os.listdir(f"/proc/{first.pid}/fd")) < 128 + 10
    assert finish(start([rank_program], by_hand(1, 2, **tcp)))[0].endswith("|yy")
    for stranger in strangers:
        stranger.close()


SECRET = "5ec2e75ec2e75ec2e75ec2e75ec2e7ab"


@pytest.mark.parametrize(
    "address",
    [
        "onehop://{secret}@127.0.0.1:{port}",
        "onehop://{secret}",
        "onehop:/{secret}@127.0.0.1:{port}",
        "{secret}@127.0.0.1:{port}",
        "{secret}@127.0.0.1",
        "'onehop://{secret}@127.0.0.1:{port}'",
        "onehop://{secret}@127.0.0.1",
        "onehop://{secret}@onehop://{secret}@127.0.0.1:{port}",
        "127.0.0.1:{port}",
        "a-name-{port}",
    ],
)
def test_no_log_or_error_shows_the_secret(rank_program, clean_env, address):
    variables = {
        "ONEHOP_ADDRESS": address.format(secret=SECRET, port=free_port()),
        "ONEHOP_TOKEN": SECRET,
        "ONEHOP_Token": SECRET,
        "ONEHOP_TIMEOUT": "30ms",
        "ONEHOP_LOG": "info",
        **by_hand("0", "2"),
    }
    done = subprocess.run([rank_program], env=clean_env | variables, capture_output=True, text=True)
    assert done.returncode == 1 and done.stdout
    assert SECRET[:8] not in done.stdout + done.stderr
