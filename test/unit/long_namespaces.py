"""A network namespace whose cable is pulled."""

import pytest
from bootstrap_jobs import by_hand, finish, ip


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
