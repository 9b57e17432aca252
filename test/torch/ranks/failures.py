"""Failures and signals, on the CPU. Each case spends a group of its own."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from harness import across_hosts, fold, logged, new_group, raises, same, wait_until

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


def check_a_work_tells_of_its_failure(me):
    tensor = torch.ones(3 + (me.rank == 1))
    with spare_group() as group:
        work = dist.all_reduce(tensor, group=group, async_op=True)
        wait_until(work.is_completed)
        assert not work.is_success() and "rank 1" in str(work.exception())
    for backend in "onehop", "cpu:onehop,cuda:gloo":  # A reduce passes through the dispatcher.
        group = dist.new_group(backend=backend)
        works = [dist.reduce(x, 0, group=group, async_op=True) for x in (torch.ones(2), tensor)]
        wait_until(works[1].is_completed)
        assert [work.is_success() for work in works] == [True, False]
        dist.barrier()
        dist.destroy_process_group(group)


def check_an_all_to_all_whose_parts_do_not_match_is_an_error(me):
    sent = [1 + (me.rank == 1)] * me.size
    with spare_group() as group, raises(dist.DistBackendError, "rank 1 sends 8 bytes|aborted"):
        dist.all_to_all_single(torch.ones(me.size), torch.ones(sum(sent)), None, sent, group)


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


def check_a_new_timeout_holds(me):
    short = timedelta(milliseconds=300)
    for variables in {}, across_hosts(me):
        for call in CALLS[:3] + BARRIER + [None]:
            with mock.patch.dict(os.environ, variables):
                group = dist.new_group()
            if call:
                dist.set_timeout(short, group)
            if me.rank != 1:
                with raises(RuntimeError, "timeout reached: rank 1|Timed out|closed by peer"):
                    call(torch.ones(3), group) if call else dist.barrier(group, timeout=short)
            dist.barrier()
            dist.destroy_process_group(group)


def check_a_calls_own_timeout_holds(me):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(milliseconds=100)
    with spare_group() as group:
        if me.rank == 0:
            with raises(RuntimeError, "timeout reached: rank"):
                group.allreduce([torch.ones(3)], options).wait(timedelta(seconds=60))
            assert group._get_backend(torch.device("cpu")).get_error().name == "TIMEOUT"


def check_a_barriers_timeout_is_its_own(me):
    for variables in {}, {"ONEHOP_TIMEOUT": "100s"}:
        group = new_group(**variables)
        dist.barrier(group, timeout=timedelta(seconds=60))
        time.sleep(0.1 * (me.rank == 0))  # So rank 0 finds the others there.
        dist.barrier(group, timeout=timedelta(seconds=1) if me.rank == 0 else None)
        time.sleep(1.3 * (me.rank == 1))
        dist.barrier(group)
        dist.destroy_process_group(group)


def check_a_call_that_one_rank_refused_is_a_mismatch(me):
    for bad in [
        lambda x, group: dist.all_gather_into_tensor(x, x, group),
        lambda x, group: dist.all_to_all_single(x, x, [1], [1], group),
        lambda x, group: dist.all_to_all_single(x[0], x[0], group=group),
        lambda x, group: group.all_gather_single_coalesced([x, x], [x[: 6 // me.size]]),
        lambda x, group: torch.ops.onehop.all_reduce(x, "mean", group.group_name),
    ]:
        with spare_group() as group:
            if me.rank == 1:
                with raises(RuntimeError, "onehop"):
                    bad(torch.ones(6), group)
            with raises(dist.DistBackendError, "rank 1"):
                dist.all_reduce(torch.ones(6), group=group)


def check_composed_calls_are_compared(me):
    bits = torch.ones(500_000 - 4 * (me.rank == 1), dtype=torch.int32)
    with spare_group() as group, raises(dist.DistBackendError, "rank 1 called .*count 499996"):
        dist.all_reduce(bits, dist.ReduceOp.BOR, group)
    with spare_group() as group, raises(dist.DistBackendError, "rank 1 called barrier"):
        dist.barrier(group) if me.rank == 1 else dist.all_reduce(bits, dist.ReduceOp.BOR, group)
    with spare_group() as group, raises(dist.DistBackendError, "rank 1"):
        dist.barrier(group) if me.rank == 1 else dist.all_reduce(bits, group=group)


def check_every_long_wait_names_the_late_rank(me):
    """Rank 1 comes only once rank 0 has been warned about it."""
    store, bits = dist.group.WORLD.get_group_store(), torch.ones(4, dtype=torch.int32)
    soon = {"ONEHOP_WARN_AFTER": "600ms"}
    ours = new_group(**soon)
    with mock.patch.dict(os.environ, soon | across_hosts(me)):
        remote = dist.new_group()

    def transfer():
        if me.rank < 2:
            (dist.send if me.rank else dist.recv)(bits, 1 - me.rank)

    def announce(log, key):
        wait_until(lambda: re.search("rank 1", log()))
        store.set(key, "")

    for number, call in enumerate(
        [
            lambda: dist.all_reduce(bits, dist.ReduceOp.BOR, ours),
            lambda: dist.all_reduce(bits, group=remote),
            lambda: dist.destroy_process_group(dist.new_group()),
            transfer,
        ]
    ):
        key = f"warned {number}"
        with mock.patch.dict(os.environ, soon), logged() as log:
            if me.rank == 0:
                threading.Thread(target=announce, args=[log, key], daemon=True).start()
            if me.rank == 1:
                wait_until(lambda key=key: store.check([key]))
            call()
        dist.barrier()
    dist.destroy_process_group(ours)
    dist.destroy_process_group(remote)


def check_a_forked_child_gets_errors_and_does_no_harm(me):
    inputs = me.draw([4])
    tensor = me.mine(inputs)
    dist.all_reduce(tensor.clone(), async_op=True).wait()
    if not (child := os.fork()):
        status = 1
        try:
            for call in CALLS + BARRIER + [lambda x, group: dist.send(x, 1 - bool(me.rank))]:
                with raises(RuntimeError, "forked"):
                    call(torch.ones(2, 3), dist.group.WORLD)
            dist.group.WORLD.abort()
            dist.group.WORLD.shutdown()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    dist.all_reduce(tensor)
    same(tensor, fold(inputs))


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
    tensor = inputs[me.rank].clone()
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


def check_an_exit_ends_the_calls_that_nobody_waited_for_unless_it_is_by_an_exception(me):
    for has_raised in False, True:
        with spare_group() as group:
            inputs = me.draw([4])
            tensor = inputs[me.rank].clone()
            if me.rank == 0:
                dist.broadcast(tensor, 0, group, async_op=True)
                exception = {"last_value": KeyError()} if has_raised else {}
                with mock.patch.dict(vars(sys), exception):
                    group._get_backend(tensor.device)._cpu.queue._leave()  # as atexit does
            if has_raised:
                with raises(RuntimeError, "rank 0 aborted"):
                    wait_until(group.check)
            elif me.rank:
                time.sleep(0.3)
                dist.broadcast(tensor, 0, group)
                same(tensor, inputs[0])


def check_a_bad_setting_is_named(me):
    os.environ["ONEHOP_ALGORITHM"] = "fastest"
    try:
        with raises(dist.DistBackendError, "ONEHOP_ALGORITHM"):
            dist.new_group([me.rank], use_local_synchronization=True)
    finally:
        del os.environ["ONEHOP_ALGORITHM"]
