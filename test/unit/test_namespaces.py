"""Hosts as network namespaces of our own, joined by a virtual cable."""

import pytest
from bootstrap_jobs import by_hand, finish, ip, listening_ports, wait_until

ROUTER = "10.0.0.9"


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


@pytest.mark.parametrize(
    ("at_home", "listens_at"),
    [("10.0.0.1", {"10.0.0.1"}), ("127.0.1.1", {"::", "0.0.0.0"}), (ROUTER, {"::", "0.0.0.0"})],
    ids=["its address", "loopback", "a router"],
)
def test_a_host_name_may_mean_another_address_on_its_own_host(
    start, hosts, rank_program, tmp_path, at_home, listens_at
):
    def rank(number):
        table = tmp_path / f"hosts-{number}"
        is_home = number == 0 or (number == 2 and at_home != ROUTER)
        table.write_text(f"{at_home if is_home else '10.0.0.1'} first-host\n")
        script = f'mount --bind {table} /etc/hosts && exec "$0"'
        command = [*hosts[number % 2], "unshare", "--mount", "sh", "-c", script, rank_program]
        return start(
            command, by_hand(number, 4, ONEHOP_ADDRESS="first-host:4000", ONEHOP_TOKEN="a")
        )

    ranks = [rank(0)]
    [(host, _)] = wait_until(lambda: listening_ports(ranks[0]))
    assert host in listens_at
    ranks += [rank(number) for number in range(1, 4)]
    assert [finish(one)[0][-4:] for one in ranks] == ["ynyn", "nyny"] * 2


def test_rank_0_on_the_wrong_host_is_told_so(start, hosts, rank_program):
    variables = by_hand(0, 2, ONEHOP_ADDRESS="10.0.0.2:4000", ONEHOP_TOKEN="a")
    [line] = finish(start([*hosts[0], rank_program], variables), status=1)
    assert "not an address of its host" in line
