"""What a program has asked of NCCL is kept, by onehop or by leaving the job to NCCL."""

import pytest
from dropin_jobs import NEVER, QUIET, SMALL_LIMITS, compile_library, counts, messages

# Offsets in ncclConfig_t, of fields that the toolkit's header may lack.
GRAPH_USAGE_MODE, LAUNCH_ORDER_IMPLICIT, NVLS_HOST_MODE = "newer80", "newer96", "newer112"


@pytest.mark.parametrize(
    ("making", "env", "cause"),
    [
        ("rank", {"CUDASIM_NCCL_VERSION": "21701"}, "2.18 or later"),
        ("rank", {"CUDASIM_NCCL_VERSION": "29900"}, "newer than the drop-in"),
        ("rank", {"CUDASIM_CUDA_VERSION": "12080"}, "Install driver 580"),
        ("rank", {"NCCL_ALGO": "allreduce:tree"}, "NCCL_ALGO"),
        ("rank", {"NCCL_PROTO": "Simple"}, "NCCL_PROTO"),
        ("rank", {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}, "NCCL_LAUNCH_ORDER_IMPLICIT"),
        (f"{LAUNCH_ORDER_IMPLICIT}=1", {}, "launchOrderImplicit"),
        ("rank", {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, "CUDA_DEVICE_MAX_CONNECTIONS=1"),
        ("rank", {"NCCL_COMM_SHRINK_SHARE_RESOURCES": "1"}, "NCCL_COMM_SHRINK_SHARE_RESOURCES"),
        ("config-shrink-share", {}, "shrinkShare"),
        (f"{GRAPH_USAGE_MODE}=0", {}, "graphUsageMode"),
        (f"{NVLS_HOST_MODE}=1", {}, "nvlsHostMode"),
        ("config-few-blocks", {}, "maxCTAs"),
        ("rank", {"NCCL_MAX_NCHANNELS": "2"}, "NCCL_MAX_NCHANNELS"),
        ("rank", {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, "NCCL_SHM_DISABLE"),
    ],
)
def test_a_rule_that_onehop_cannot_keep_leaves_the_job_to_nccl(jobs, making, env, cause):
    done = jobs.run("exercise", making=making, env=QUIET | env)
    [warning] = messages(done)
    assert counts(done) == (0, 3) and "runs on plain NCCL" in warning and cause in warning


def test_so_does_a_context_that_is_not_the_primary_one(jobs):
    """It makes no call, since the stand-in NCCL works only in the primary context."""
    [warning] = messages(jobs.run("nothing", making="own-context", env=QUIET))
    assert "runs on plain NCCL" in warning and "green context" in warning


@pytest.mark.parametrize(
    ("making", "env"),
    [
        (f"{GRAPH_USAGE_MODE}=2", {"CUDA_DEVICE_MAX_CONNECTIONS": "16", "NCCL_MAX_CTAS": "64"}),
        (f"{LAUNCH_ORDER_IMPLICIT}=1", {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}),
        ("config-split-share", {"VLLM_BATCH_INVARIANT": "0", "NCCL_P2P_DISABLE": "2"}),
    ],
)
def test_settings_that_ask_for_nothing_change_nothing(jobs, making, env):
    assert counts(jobs.run("exercise", making=making, env=env)) == (3, 0)


def test_a_rule_holds_from_nccls_file_and_the_counts_show_what_was_left(jobs, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_LAUNCH_ORDER_IMPLICIT=1\n")
    done = jobs.run("exercise", env={"HOME": str(tmp_path)})
    assert counts(done) == (0, 3) and done[1].passed == 3


def test_a_rule_holds_from_nccls_environment_plugin(jobs, tmp_path):
    source = """#include <string.h>
        static int succeed(void) { return 0; }
        static const char *get(const char *name) { return strcmp(name, "NCCL_ALGO") ? 0 : "Ring"; }
        const void *ncclEnvPlugin_v1[] = {"site", succeed, succeed, get};"""
    plugin = compile_library(source, tmp_path / "libsite.so")
    [warning] = messages(jobs.run("exercise", env=QUIET | {"NCCL_ENV_PLUGIN": str(plugin)}))
    assert "plain NCCL: NCCL_ALGO" in warning


def test_it_says_so_once_however_many_communicators_there_are(jobs):
    assert len(messages(jobs.run("splits", 4, env=QUIET | {"NCCL_ALGO": "Ring"}))) == 1


def test_a_parent_that_shares_with_its_splits_is_nccls_from_the_first_of_them(jobs):
    done = jobs.run("splits", 4, making="config-split-share", env=QUIET)
    assert [one.by_nccl for one in done] == [15, 15, 15, 15]
    assert messages(done) and all("splitShare" in line for line in messages(done))


@pytest.mark.parametrize(("size", "processes"), [(2, 1), (4, 2)])
def test_ranks_that_share_a_process_need_nccl_2_23(jobs, size, processes):
    env = QUIET | {"CUDASIM_NCCL_VERSION": "22203"}
    done = jobs.run("exercise", size, making="grouped", processes=processes, env=env)
    [warning] = messages(done)
    assert counts(done) == (0, 6) and "2.23" in warning


@pytest.mark.parametrize(
    ("env", "outcome", "calls"),
    [
        ({}, "other bits", (1, 1)),
        ({"VLLM_BATCH_INVARIANT": "1"}, "", (0, 2)),
        ({"VLLM_BATCH_INVARIANT": "1"} | NEVER, "the same bits, from 0x4381 0x4381 0x4381", (2, 0)),
    ],
)
def test_a_program_that_pins_the_arithmetic_gets_one_path_at_any_size(jobs, env, outcome, calls):
    run = jobs.run if outcome else jobs.compare
    done = run("same_bits_at_any_size", 3, env=SMALL_LIMITS | env)
    assert counts(done) == calls and done[0].out.startswith(outcome)
