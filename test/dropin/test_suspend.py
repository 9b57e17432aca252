"""ncclCommSuspend and ncclCommResume cover onehop's share."""

import re

import pytest
from dropin_jobs import counts


@pytest.mark.parametrize(
    ("making", "processes", "ending", "sharing"),
    [
        ("rank", 3, "destroy", "vmm"),
        ("nonblocking", 3, "abort", "ipc"),
        ("all", 1, "destroy", "vmm"),
        ("nonblocking", 1, "destroy", "vmm"),
    ],
)
def test_graphs_outlive_a_sleep_with_nccls_answers(jobs, making, processes, ending, sharing):
    env = {"ONEHOP_SHARING": sharing}
    done = jobs.compare("sleeps", 3, making=making, ending=ending, processes=processes, env=env)
    assert counts(done) == (8 * 3 // processes, 0)


def test_ranks_of_two_hosts_resume_at_a_new_address(jobs):
    env = {"CUDASIM_MACHINE": "nvl16", "ONEHOP_MULTI_HOST": "1", "NCCL_SOCKET_IFNAME": "lo"}
    own = {host: {"CUDASIM_HOST": str(host), "ONEHOP_HOST_ID": str(host)} for host in (0, 1)}
    done = jobs.run("sleeps", env=env, own=own)
    assert done[0].ours == 8 and len(re.findall("joined at 127", done[0].log)) == 3


def test_a_call_or_a_replay_while_suspended_is_an_error(jobs):
    for one in jobs.run("uses_while_suspended"):
        assert len(re.findall(r"\): 5$", one.out, re.MULTILINE)) == 2
        assert "is suspended" in one.out and "replayed" in one.out and one.by_nccl == 0


@pytest.mark.parametrize("making", ["rank", "nonblocking"])
def test_a_resume_that_fails_says_why_and_can_be_tried_again(jobs, making):
    own = {1: {"CUDASIM_FAIL": "cuMemCreate@2"}}
    done = jobs.run("resumes_twice", making=making, env={"ONEHOP_SHARING": "vmm"}, own=own)
    assert all(re.search("could not resume.*rank 1: cuMemCreate", one.out) for one in done)
    assert counts(done) == (3, 0)


def test_a_group_that_names_a_communicator_twice_ends_with_nccls_answers(jobs):
    jobs.compare("suspends_twice_in_a_group")


@pytest.mark.parametrize(("making", "processes"), [("rank", 2), ("nonblocking", 2), ("all", 1)])
def test_a_suspend_and_a_resume_in_one_group_leave_onehop_on(jobs, making, processes):
    done = jobs.compare("sleeps_and_wakes_in_a_group", making=making, processes=processes)
    assert counts(done) == (6 * 2 // processes, 0)


def test_a_destroy_just_after_a_resume_frees_everything_before_it_returns(jobs):
    """It races with the thread that resumed, so it is tried many times."""
    for _ in range(15):
        for one in jobs.run("sleeps_and_wakes_in_a_group", env={"CUDASIM_LEAKS": "report"}):
            assert one.ours == 6 and "leaked mappings" not in one.log
