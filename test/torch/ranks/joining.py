"""Making groups: what they need of the network, and what they leave in a store."""

import contextlib
import os
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from harness import fold, new_group, on_onehop, raises, same, wait_until
from onehop import _native


def sum_on_onehop(me, group):
    inputs = me.draw([4])
    tensor = me.mine(inputs)
    with on_onehop(1, group):
        dist.all_reduce(tensor, group=group)
    same(tensor, fold(inputs))
    dist.destroy_process_group(group)


def listening_addresses():
    """Those of this process's TCP sockets, in the kernel's hexadecimal."""
    ours = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            ours.add(os.readlink(descriptor))
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}


def check_one_host_needs_no_network(me):
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="nothing0", GLOO_SOCKET_IFNAME="nothing0"):
        group = dist.new_group()
    sum_on_onehop(me, group)


def check_one_host_opens_no_port_while_it_joins(me):
    """Rank 0 looks at its sockets while it waits for a rank that is held back."""
    store, join, before = dist.group.WORLD.get_group_store(), _native.open, listening_addresses()
    key, during = f"looked {me.draws}", []

    def look():
        during.extend(listening_addresses())
        store.set(key, "")

    def held_back(rank, *rest):
        if rank == 0:
            threading.Timer(0.3, look).start()
        wait_until(lambda: rank == 0 or store.check([key]))
        return join(rank, *rest)

    with mock.patch.object(_native, "open", held_back):
        group = dist.new_group()
    wait_until(lambda: store.check([key]))
    assert set(during) <= before, during
    # What is left is Gloo, for sends and receives.
    assert all(each.startswith("0100007F:") for each in listening_addresses() - before)
    sum_on_onehop(me, group)


def check_one_ranks_failure_to_join_reaches_all_at_once(me):
    for culprit in {0, me.size - 1}:
        variables = {"ONEHOP_ALGORITHM": "fastest"} if me.rank == culprit else {}
        with raises(dist.DistBackendError, "ONEHOP_ALGORITHM"):
            new_group(**variables)
    sum_on_onehop(me, dist.new_group())


def check_a_store_serves_one_world_after_another(me):
    store = dist.PrefixStore(f"again {me.draws}", dist.group.WORLD.get_group_store())
    for _ in range(4):
        dist.destroy_process_group()
        dist.init_process_group("onehop", store=store, rank=me.rank, world_size=me.size)
        bits = torch.tensor([1 << me.rank])
        dist.all_reduce(bits, dist.ReduceOp.BOR)
        assert bits.item() == (1 << me.size) - 1
        sum_on_onehop(me, dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("onehop", store=store, rank=me.rank, world_size=me.size)
