"""An unmodified program gets NCCL's answers, and its qualifying calls run on onehop."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from dropin_jobs import NEVER, SMALL_LIMITS, counts

HERE = Path(__file__).parent
BOTH_KINDS = pytest.mark.parametrize("making", ["rank", "nonblocking"])


@pytest.mark.parametrize("version", ["22809", "23007"])
def test_queries_refusals_and_other_collectives_are_as_without_it(jobs, version):
    done = jobs.compare("answers", 3, env={"CUDASIM_NCCL_VERSION": version})
    assert f"version {version}, rank 2 of 3, device 2" in done[2].out
    # One of NCCL's eight has no communicator to be counted on, and four more are of other kinds.
    assert counts(done) == (8, 8) and done[0].passed == 11


def test_large_calls_go_to_nccl_and_the_log_says_why(jobs):
    done = jobs.compare("sizes", env=SMALL_LIMITS)
    assert counts(done) == (4, 6) and done[0].passed == 6
    for collective in ("all-reduce", "all-gather", "reduce-scatter", "broadcast"):
        assert re.search(f"communicator 1: {collective} of 4 KiB: declined, since", done[1].log)
        assert re.search(f"communicator 1: {collective} of 4092 B: (one|two)-shot", done[1].log)


def test_with_fallback_off_every_size_is_ours(jobs):
    assert counts(jobs.run("sizes", env=SMALL_LIMITS | NEVER)) == (8, 2)


@pytest.mark.parametrize(("making", "processes"), [("rank", 3), ("nonblocking", 3), ("all", 1)])
def test_broadcasts_from_every_root_are_ours_and_all_to_alls_are_nccls(jobs, making, processes):
    done = jobs.compare("moves", 3, making=making, processes=processes)
    assert counts(done) == (6 * 3 // processes, 3 // processes)


def test_an_all_to_all_pairs_with_other_ranks_sends_and_receives(jobs):
    done = jobs.compare("all_to_all_meets_sends", 3)
    assert [(one.ours, one.by_nccl) for one in done] == [(3, 1), (3, 0), (3, 0)]


def test_a_nan_or_a_huge_average_acts_as_in_nccl_at_any_size(jobs):
    assert jobs.compare("nans", env=SMALL_LIMITS)[1].out == "1 1 3e+38 " * 2


@pytest.mark.parametrize("env", [{}, {"ONEHOP_MULTI_HOST": "1", "NCCL_SOCKET_IFNAME": "absent"}])
def test_ranks_of_one_host_need_no_network_and_listen_on_none(jobs, env):
    done = jobs.run("exercise", 3, env=env)
    assert counts(done) == (3, 0)
    assert {*re.findall("listening on (.*)", "".join(one.log for one in done))} == {"a Unix socket"}


def test_it_is_silent_by_default(jobs):
    done = jobs.run("exercise", env={"ONEHOP_LOG": ""})
    assert [(one.messages, one.by_nccl) for one in done] == [([], 0)] * 2


@pytest.mark.parametrize(
    ("making", "ending", "size", "processes"),
    [
        ("rank", "destroy", 3, 3),
        ("rank", "never", 2, 2),
        ("config", "finalize", 2, 2),
        ("scalable", "abort", 3, 3),
        ("grouped", "revoke", 2, 2),
        ("nonblocking", "finalize", 2, 2),
        ("nonblocking-scalable", "revoke-abort", 2, 2),
        ("all", "destroy", 4, 1),
        ("grouped-all", "grouped-abort", 2, 1),
        ("grouped", "grouped-finalize", 4, 2),
        ("nonblocking", "grouped-finalize", 3, 1),
        ("grouped-nonblocking", "abort", 4, 2),
    ],
)
def test_every_way_to_make_and_end_a_communicator(jobs, making, ending, size, processes):
    leaks = {} if ending == "never" else {"CUDASIM_LEAKS": "report"}
    done = jobs.compare(
        "exercise", size, making=making, ending=ending, processes=processes, env=leaks
    )
    each = size // processes * (3 + ("finalize" in ending))
    assert counts(done) == (each, "revoke" in ending)
    assert not any(re.search("modules|events", one.log) for one in done)


@pytest.mark.parametrize("sharing", ["vmm", "ipc"])
def test_the_device_may_be_reset_under_a_live_communicator(jobs, sharing):
    assert [one.by_nccl for one in jobs.run("reset_device", env={"ONEHOP_SHARING": sharing})] == [
        0,
        0,
    ]


@pytest.mark.parametrize("ending", ["abort", "destroy"])
def test_a_replay_after_the_end_gives_nan_and_harms_nothing(jobs, ending):
    assert counts(jobs.run("replay_after_abort", ending=ending)) == (1 + 3, 0)


def test_a_forked_child_gets_an_error(jobs):
    done = jobs.run("forks")
    assert counts(done) == (6, 0) and re.search(r": 4\nonehop: .* forked", done[0].out)


@pytest.mark.parametrize(("making", "processes"), [("rank", 4), ("nonblocking", 4), ("all", 1)])
def test_splits_of_every_shape_run_on_onehop(jobs, making, processes):
    done = jobs.compare("splits", 4, making=making, processes=processes)
    # Four communicators of all 4 ranks and one of 3. The one of a single rank is plain NCCL.
    assert sum(one.ours for one in done) == 3 * (4 * 4 + 3)
    assert sum(one.by_nccl for one in done) == 3
    assert "its size is 1, not 2 to 72" in "".join(one.log for one in done)


@BOTH_KINDS
def test_a_shrink_runs_on_onehop_and_so_does_a_later_split(jobs, making):
    done = jobs.compare("shrinks", 4, making=making)
    assert [(one.ours, one.by_nccl) for one in done] == [(6, 0), (6, 0), (3, 0), (3, 0)]


def test_shrinks_by_different_ranks_in_turn_all_run_on_onehop(jobs):
    done = jobs.compare("uneven_shrinks", 3)
    assert [(one.ours, one.by_nccl) for one in done] == [(9, 0), (9, 0), (6, 0)]


def test_a_grown_communicator_and_its_child_are_ours_only_if_promised(jobs):
    done = jobs.run("grows", 3)
    assert counts(done) == (0, 6) and done[0].log.count("plain NCCL: the ranks of a grown") == 2
    env = {"ONEHOP_MULTI_HOST": "1", "NCCL_SOCKET_IFNAME": "lo"}
    assert counts(jobs.compare("grows", 3, env=env)) == (6, 1)


def test_a_call_is_nccls_if_it_has_a_configuration(jobs):
    done = jobs.compare("configured")
    assert [(one.ours, one.passed) for one in done] == [(3, 6)] * 2
    assert done[0].out.count("&spoiled): 4") == 3


def test_a_world_too_large_for_onehop_has_children_that_are_not(jobs, build, tmp_path):
    machine = json.loads((HERE.parent / "sim/machines/h100x8.json").read_text())
    (tmp_path / "wide.json").write_text(json.dumps(machine | {"gpus_per_host": 74}))
    env = jobs.env | {"CUDASIM_MACHINE": str(tmp_path / "wide.json"), "ONEHOP_FALLBACK": "never"}
    command = [build / "bin/onehop-run", "--nccl", sys.executable, HERE / "wide_world.py", "74"]
    log = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True, check=True).stderr
    assert log.count("plain NCCL: its size is 74, not 2 to 72") == 2 * 74
    assert log.count("of 2 ranks, runs on onehop") == 2


def test_each_of_dozens_costs_its_buffer_and_leaves_nothing(jobs):
    def bytes_each(done):
        return int(re.search(r"bytes each: (\d+)", done[0].log)[1])

    plain = jobs.run("dozens", drop_in=())
    done = jobs.run("dozens", env={"ONEHOP_MAX_BUFFER_BYTES": ""})
    assert counts(done) == (24 + 3, 0)
    assert 0 <= bytes_each(done) - bytes_each(plain) - (32 << 20) < 96 << 10
    assert done[0].out == plain[0].out == "left over: 0 bytes, 0 things\n"


@pytest.mark.parametrize(("making", "processes"), [("rank", 3), ("all", 1), ("nonblocking", 1)])
def test_nested_groups_wait_for_the_outermost_end(jobs, making, processes):
    done = jobs.compare("nested_groups", 3, making=making, processes=processes)
    assert counts(done) == (60 // processes, 0)


@pytest.mark.parametrize(
    ("making", "processes", "version"),
    [("rank", 3, "22809"), ("nonblocking", 3, "22809"), ("all", 1, "22304"), ("rank", 3, "21805")],
)
def test_groups_mixed_with_sends_keep_the_fast_path(jobs, making, processes, version):
    env = {"CUDASIM_NCCL_VERSION": version}
    assert counts(jobs.run("mixed_groups", 3, making=making, processes=processes, env=env)) == (
        3,
        0,
    )


@pytest.mark.parametrize("multiprocessors", ["132", "4"])
def test_ranks_may_group_six_communicators_in_opposite_orders(jobs, multiprocessors):
    assert counts(jobs.run("crossed_groups", env={"CUDASIM_SMS": multiprocessors})) == (6, 0)


def test_a_failed_or_simulated_group_runs_nothing(jobs):
    done = jobs.compare("spoiled_groups")
    assert "ncclGroupEnd(): 4" in done[0].out and done[0].ours == 3


@pytest.mark.parametrize(("version", "groups"), [("22809", []), ("23007", ["20"])])
def test_an_nccl_that_leaks_in_empty_groups_is_given_none(jobs, version, groups):
    done = jobs.run("many_groups", env={"CUDASIM_NCCL_VERSION": version})
    assert counts(done) == (20, 0)
    assert re.findall(r"NCCL count: ncclGroupEnd (\d+)", done[0].log) == groups


@BOTH_KINDS
def test_calls_stay_in_order_as_streams_change(jobs, making):
    assert counts(jobs.compare("streams", making=making)) == (16, 5)


def test_they_do_so_while_a_watchdog_polls(jobs):
    assert counts(jobs.run("watched_streams", making="nonblocking")) == (16, 5)


@BOTH_KINDS
def test_graphs_stay_in_order_with_eager_calls_and_their_replays_are_counted(jobs, making):
    assert counts(jobs.compare("graphs", making=making)) == (1 + 3 * 6, 2)


def test_without_graph_mixing_a_graph_gets_no_event_nodes(jobs):
    env = {"NCCL_GRAPH_MIXING_SUPPORT": "0", "CUDASIM_FAIL": "cuGraphAddEventRecordNode"}
    assert counts(jobs.run("one_graph", env=env)) == (3, 0)


@pytest.mark.parametrize("ending", ["destroy", "abort"])
def test_ending_a_communicator_does_not_spoil_a_capture(jobs, ending):
    assert counts(jobs.compare("end_in_capture", ending=ending)) == (7, 0)
