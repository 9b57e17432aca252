"""Hosts as network namespaces of our own, joined by a virtual cable."""

import shutil
import subprocess

import pytest
from bootstrap_jobs import by_hand, finish


@pytest.fixture
def make_host(start):
    """Gives the words that run a command on a new host, and the process that keeps it."""

    def make():
        if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
            pytest.skip("needs unshare, nsenter and ip")
        keeper = start(["unshare", "--net", "sh", "-c", "echo ready; read line"])
        if not keeper.stdout.readline():
            pytest.skip(f"no network namespace can be made: {keeper.stderr.read().strip()}")
        return ["nsenter", "--net", "--target", str(keeper.pid)]

    return make


def ip(host, words):
    subprocess.run([*host, "ip", *words.split()], check=True)


@pytest.fixture
def hosts(make_host):
    pair = [make_host(), make_host()]
    try:
        ip(pair[0], f"link add name eth0 type veth peer name eth0 netns {pair[1][-1]}")
    except subprocess.CalledProcessError:
        pytest.skip("this kernel makes no veth devices")
    for number, host in enumerate(pair, 1):
        ip(host, f"address add 10.0.0.{number}/24 dev eth0")
        ip(host, "link set lo up")
        ip(host, "link set eth0 up")
    return pair


@pytest.mark.parametrize("loopback", ["up", "down"])
def test_a_made_address_needs_no_network(start, make_host, rank_program, loopback):
    host = make_host()
    ip(host, f"link set lo {loopback}")
    first = start([*host, rank_program, "make"], by_hand(0, 2))
    address = first.stdout.readline()
    second = start([*host, rank_program], by_hand(1, 2, ONEHOP_ADDRESS=address))
    assert finish(second)[0].endswith("|yy")


@pytest.mark.parametrize("interface", ["", "^lo"])
def test_a_made_address_spans_two_hosts(start, hosts, rank_program, interface):
    first = start([*hosts[0], rank_program, "make"], by_hand(0, 4, NCCL_SOCKET_IFNAME=interface))
    address = first.stdout.readline()
    assert "@10.0.0.1:" in address
    variables = {"ONEHOP_ADDRESS": address, "NCCL_SOCKET_IFNAME": interface}
    rest = [start([*hosts[r % 2], rank_program], by_hand(r, 4, **variables)) for r in (1, 2, 3)]
    assert [finish(rank)[0][-4:] for rank in rest] == ["nyny", "ynyn", "nyny"]


def test_a_host_name_that_means_loopback_on_its_own_host(start, hosts, rank_program, tmp_path):
    def rank(number):
        table = tmp_path / f"hosts-{number}"
        table.write_text(f"{'10.0.0.1' if number % 2 else '127.0.1.1'} first-host\n")
        script = f'mount --bind {table} /etc/hosts && exec "$0"'
        command = [*hosts[number % 2], "unshare", "--mount", "sh", "-c", script, rank_program]
        return start(
            command, by_hand(number, 4, ONEHOP_ADDRESS="first-host:4000", ONEHOP_TOKEN="a")
        )

    ranks = [rank(number) for number in range(4)]
    assert [finish(one)[0][-4:] for one in ranks] == ["ynyn", "nyny"] * 2


def test_rank_0_on_the_wrong_host_is_told_so(start, hosts, rank_program):
    variables = by_hand(0, 2, ONEHOP_ADDRESS="10.0.0.2:4000", ONEHOP_TOKEN="a")
    [line] = finish(start([*hosts[0], rank_program], variables), status=1)
    assert "not an address of its host" in line


@pytest.mark.parametrize("sent", ["before", "after"])
def test_a_host_that_vanishes_is_noticed(start, hosts, rank_program, sent):
    """Keep-alive covers a quiet link, and the limit on retransmission a busy one."""
    tcp = {"ONEHOP_ADDRESS": "10.0.0.1:4000", "ONEHOP_TOKEN": "a", "ONEHOP_TIMEOUT": "forever"}
    steps = ["barrier"] if sent == "before" else ["hold", "barrier"]
    first = start([*hosts[0], rank_program, *steps], by_hand(0, 2, **tcp))
    second = start([*hosts[1], rank_program, "hold"], by_hand(1, 2, **tcp))
    assert first.stdout.readline() and second.stdout.readline()
    ip(hosts[1], "address flush dev eth0")
    assert "peer lost: rank 1 died or was cut off" in finish(first, status=1)[0]
