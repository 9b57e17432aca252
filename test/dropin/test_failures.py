"""Errors in NCCL's terms, and jobs that must run on plain NCCL."""

import re
import signal

import pytest
from dropin_jobs import NEVER, QUIET, SMALL_LIMITS, counts, messages

REMOTE = "remote process exited"
TWO_HOSTS = {
    index: {"CUDASIM_HOST": str(index // 2), "ONEHOP_HOST_ID": f"host{index // 2}"}
    for index in range(4)
}


def test_a_dead_rank_is_an_asynchronous_error_that_names_it(jobs):
    done = jobs.run("peer_dies", 3, ending="abort", statuses={2: -signal.SIGKILL})
    for one in done[:2]:
        state, last, following, later = one.out.splitlines()
        assert REMOTE in state and REMOTE in following
        assert re.match("last error: onehop: .*rank 2", last)
        assert "onehop" not in later and "group" in later


@pytest.mark.parametrize("ending", ["abort", "revoke", "destroy"])
def test_a_failed_call_is_logged_and_holds_its_stream_until_the_end(jobs, ending):
    done = jobs.run("peer_exits", ending=ending, env=QUIET)
    [cause] = messages(done)
    assert "rank 1" in cause and f"state: {REMOTE}" in done[0].out


@pytest.mark.parametrize("ending", ["destroy", "grouped-destroy", "finalize"])
def test_the_end_reports_a_failure_that_nobody_has_read(jobs, ending):
    assert re.match(
        f"{REMOTE}.*: onehop: .*rank 1", jobs.run("unread_failure", ending=ending)[0].out
    )


def test_ranks_that_disagree_see_both_sides_and_can_still_destroy(jobs):
    for one in jobs.run("ranks_disagree"):
        assert re.search(r"state: invalid usage.*\nlast error: onehop: .*64.*65", one.out)


def test_they_do_so_when_one_call_is_ours_and_the_other_nccls(jobs):
    for one in jobs.run("sizes_disagree", ending="abort", env=SMALL_LIMITS):
        assert re.search(r"state: invalid usage.*\nlast error: onehop: .*1023.*1024", one.out)


@pytest.mark.parametrize(
    "scenario", ["null_on_one_rank", "bad_type_on_one_rank", "null_in_a_group", "null_in_a_graph"]
)
def test_a_call_that_is_refused_on_one_rank_is_an_error_on_all(jobs, scenario):
    for one in jobs.run(scenario, ending="abort"):
        assert re.search(r"state: invalid usage.*\nlast error: onehop: .*refused", one.out)


def test_a_call_that_is_refused_on_all_ranks_does_no_harm(jobs):
    assert [one.ours for one in jobs.run("refused_on_all_ranks")] == [8, 8]


@pytest.mark.parametrize("scenario", ["peer_is_late", "peer_is_late_for_nccl"])
def test_a_late_rank_is_waited_for_and_named_once(jobs, scenario):
    done = jobs.run(scenario, env=QUIET | SMALL_LIMITS, own={0: {"ONEHOP_WARN_AFTER": "1s"}})
    [warning] = messages(done)
    assert "rank 1" in warning


def test_a_late_rank_is_an_error_only_with_a_timeout(jobs):
    done = jobs.run("peer_never_calls", env={"ONEHOP_TIMEOUT": "3s"})
    assert re.search(f"state: {REMOTE}.*\nlast error: onehop: .*rank 1", done[0].out)


@pytest.mark.parametrize(
    "scenario", ["abort_waiting", "abort_in_group", "abort_in_finalize", "replay_after_revoke"]
)
def test_abort_releases_our_kernels_and_all_that_we_hold(jobs, scenario):
    done = jobs.run(scenario, ending="abort", env={"CUDASIM_LEAKS": "report"})
    assert "last error: onehop: rank 0 aborted" in done[1].out
    assert not re.search("modules|events", done[0].log)


@pytest.mark.parametrize("making", ["rank", "nonblocking"])
def test_a_group_revokes_all_its_communicators_before_it_waits_for_any(jobs, making):
    assert jobs.run("revoke_two", making=making)[0].log.count("rank 0 aborted") == 2


def test_an_abort_after_the_last_call_troubles_nobody(jobs):
    done = jobs.run("abort_when_done", ending="abort", env=QUIET)
    assert re.search("last error: onehop: .*rank 0", done[1].out) and "abort" not in done[1].out
    assert not done[0].messages


def test_the_survivors_of_a_death_shrink_and_go_on_with_onehop(jobs):
    done = jobs.run("shrink_after_death", 3, ending="abort", statuses={2: -signal.SIGKILL})
    for one in done[:2]:
        assert "communicator 2: calls by path: one-shot 3," in one.log and one.by_nccl == 0


def test_a_creation_that_cannot_finish_can_be_aborted(jobs):
    assert jobs.compare("abort_creation")[0].ours == 3


@pytest.mark.parametrize(
    ("having", "making"), [((0, 2), "rank"), ((1, 2), "nonblocking"), ((1,), "grouped")]
)
def test_if_only_some_ranks_have_it_the_job_runs_on_nccl_and_says_so(jobs, having, making):
    done = jobs.run("exercise", 3, making=making, drop_in=having, env=QUIET)
    assert counts(done) == (0, 3)
    [warning] = messages(done)
    missing = min({0, 1, 2} - set(having))
    assert f"plain NCCL: only {len(having)} of its 3 ranks" in warning
    assert f"rank {missing} is not among them" in warning


def test_it_says_so_once_and_a_child_whose_ranks_all_have_it_is_ours(jobs):
    done = jobs.run("splits", 4, drop_in=(0, 1, 2), env=QUIET)
    assert len(messages(done)) == 1
    # Ranks 0 and 2 are together in three children. Rank 2 is also alone in one.
    assert [one.by_nccl for one in done] == [6, 15, 6, 15]


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"CUDASIM_FAIL": "cuModuleLoadData"}, "cuModuleLoadData"),
        ({"ONEHOP_ALGORITHM": "two-shot"}, "ONEHOP_ALGORITHM=two-shot"),
        ({"ONEHOP_SHARING": "fabric"}, "fabric"),
    ],
)
def test_if_set_up_fails_on_one_rank_all_run_on_nccl(jobs, own, cause):
    done = jobs.run("exercise", 3, own={1: own}, env=QUIET)
    assert [one.by_nccl for one in done] == [3] * 3
    [warning] = [line for line in messages(done) if "plain NCCL" in line]
    assert cause in warning


def test_a_bad_setting_is_named_once_and_nobody_waits_for_its_rank(jobs):
    bad = {"ONEHOP_TIMEOUT": "soon"}
    [warning] = messages(jobs.run("exercise", 3, env=QUIET | bad))
    assert 'plain NCCL: ONEHOP_TIMEOUT is "soon"' in warning
    assert [one.by_nccl for one in jobs.run("exercise", 3, own={1: bad})] == [3] * 3


@pytest.mark.parametrize("making", ["rank", "nonblocking", "grouped"])
def test_with_fallback_off_a_failed_set_up_is_an_error(jobs, making):
    own = {1: {"CUDASIM_FAIL": "cuModuleLoadData"}}
    for one in jobs.run("exercise", making=making, env=NEVER, own=own, statuses={0: 1, 1: 1}):
        assert re.search(
            "FAILED.* gave 2; last error: onehop: .*fall back.*cuModuleLoadData", one.log
        )


def test_with_fallback_off_a_rank_that_lacks_it_is_an_error(jobs):
    done = jobs.run("nothing", ending="never", drop_in=(0,), env=NEVER, statuses={0: 1})
    assert re.search("last error: onehop: .*only 1 of its 2 ranks", done[0].log)


def test_with_fallback_off_a_bad_setting_is_an_error(jobs):
    env = NEVER | {"ONEHOP_TIMEOUT": "soon"}
    done = jobs.run("nothing", ending="never", env=env, statuses={0: 1, 1: 1})
    assert re.search('last error: onehop: .*ONEHOP_TIMEOUT is "soon"', done[1].log)


def test_across_hosts_only_the_children_within_one_are_ours_unless_promised(jobs):
    env = QUIET | {"CUDASIM_MACHINE": "nvl16"}
    done = jobs.run("shrinks", 4, own=TWO_HOSTS, env=env)
    assert [one.by_nccl for one in done] == [3] * 4
    assert [line.count("ONEHOP_MULTI_HOST=1") for line in messages(done)] == [1, 1]


@pytest.mark.parametrize("making", ["rank", "nonblocking"])
def test_across_hosts_one_hidden_call_sets_it_up(jobs, making):
    env = {"CUDASIM_MACHINE": "nvl16", "ONEHOP_MULTI_HOST": "1", "NCCL_SOCKET_IFNAME": "lo"}
    done = jobs.run("shrinks", 4, making=making, own=TWO_HOSTS, env=env)
    assert [(one.ours, one.by_nccl) for one in done] == [(6, 2), (6, 2), (3, 2), (3, 2)]
    assert "sharing by fabric" in done[0].log


def test_across_hosts_one_ranks_bad_setting_sends_all_to_nccl(jobs):
    env = {"CUDASIM_MACHINE": "nvl16", "ONEHOP_MULTI_HOST": "1", "NCCL_SOCKET_IFNAME": "lo"}
    own = TWO_HOSTS | {3: TWO_HOSTS[3] | {"ONEHOP_TIMEOUT": "soon"}}
    for one in jobs.run("exercise", 4, own=own, env=env):
        assert one.by_nccl == 1 + 3 and "plain NCCL: rank 3: ONEHOP_TIMEOUT" in one.log
