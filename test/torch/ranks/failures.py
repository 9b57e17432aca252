"""Failures and signals, on the CPU. Each case spends a group of its own."""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from harness import fold, raises, same

CALLS = [
    lambda tensor, group: dist.all_reduce(tensor, group=group),
    lambda tensor, group: dist.all_reduce(tensor, group=group, async_op=True).wait(),
    lambda tensor, group: torch.ops.onehop.all_reduce(tensor, "sum", group.group_name),
    lambda tensor, group: torch.ops.onehop.all_reduce(tensor.t(), "sum", group.group_name),
]
BARRIER = [lambda tensor, group: dist.barrier(group)]
FUTURE = [lambda tensor, group: group.allreduce([tensor]).get_future().wait()]


@contextlib.contextmanager
def spare_group():
    group = dist.new_group()
    yield group
    dist.barrier()
    dist.destroy_process_group(group)


def interrupt_soon():
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()


def wait_once_the_thread_has_it(tensor, group):
    work = dist.all_reduce(tensor, group=group, async_op=True)
    time.sleep(0.02)
    interrupt_soon()
    work.wait()


def check_a_mismatch_names_the_rank(me):
    for call in CALLS + FUTURE:
        with spare_group() as group, raises(RuntimeError, "rank 1"):
            call(torch.ones(2, 3 + (me.rank == 1)), group)


def check_a_rank_that_has_left_is_named(me):
    for call in CALLS + BARRIER:
        group = dist.new_group()
        if me.rank != 1:
            with raises(RuntimeError, r"ranks 0, 1, \.\.\. are \[0, 1.*rank 1"):
                call(torch.ones(2, 3), group)
        dist.destroy_process_group(group)


def check_the_groups_timeout_names_the_late_rank(me):
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if me.rank != 1:
        with raises(dist.DistBackendError, "rank 1"):
            dist.all_reduce(torch.ones(3), group=group)
    dist.barrier()
    dist.destroy_process_group(group)


def check_ctrl_c_ends_a_wait_and_peers_hear_of_it(me):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for call in [*CALLS, *BARRIER, wait_once_the_thread_has_it]:
        with spare_group() as group:
            if me.rank == 0:
                with raises(KeyboardInterrupt):
                    if call is not wait_once_the_thread_has_it:
                        interrupt_soon()
                    call(torch.ones(2, 3), group)
                    raise AssertionError("the call returned")
            dist.barrier()
            with raises(RuntimeError, "rank 0 (was interrupted|aborted)"):
                for _ in range(6000):
                    group.check()
                    time.sleep(0.01)


def check_a_handler_that_returns_leaves_the_call_alone(me):
    store, inputs = dist.group.WORLD.get_group_store(), me.draw([5])
    key = f"handled {me.draws}"
    signal.signal(signal.SIGINT, lambda *_: store.set(key, ""))
    if me.rank == 0:
        interrupt_soon()
    while me.rank != 0 and not store.check([key]):
        time.sleep(0.01)
    tensor = me.mine(inputs)
    dist.all_reduce(tensor)
    same(tensor, fold(inputs))
    signal.signal(signal.SIGINT, signal.default_int_handler)


def check_abort_from_another_thread_ends_a_wait(me):
    with spare_group() as group:
        if me.rank == 0:
            aborter = threading.Timer(0.1, group.abort)
            aborter.start()
            with raises(RuntimeError, "rank 0 aborted|destroyed"):
                dist.all_reduce(torch.ones(3), group=group)
            aborter.join()
            rows = torch.ones(2, 8)
            with raises(RuntimeError, "destroyed"):
                torch.ops.onehop.all_reduce_rmsnorm(rows, rows, rows[0], 1, 0, group.group_name)


def check_a_bad_setting_is_named(me):
    os.environ["ONEHOP_ALGORITHM"] = "fastest"
    try:
        with raises(dist.DistBackendError, "ONEHOP_ALGORITHM"):
            dist.new_group([me.rank], use_local_synchronization=True)
    finally:
        del os.environ["ONEHOP_ALGORITHM"]
