"""The checks of ranks/ on CUDA tensors: PyTorch's CUDA wheel, on simulated GPUs."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

HERE = Path(__file__).resolve().parent
CPU_ONLY = {"hosts", "sends"}
# Every other module that has checks runs, so a new one cannot be forgotten.
MODULES = sorted(
    path.stem
    for path in HERE.glob("ranks/*.py")
    if "\ndef check_" in path.read_text() and path.stem not in CPU_ONLY
)
# Any other skip is a failure.
NEEDS_CPU_RANKS = ["collectives/large_calls_use_pytorchs_threads"]
NEEDS_FOUR_RANKS = ["others/a_mesh_of_two_dimensions", "ordering/a_send_holds_up_no_other_pairs"]


def verdicts(output, verdict):
    return set(re.findall(rf"^{verdict} ([\w/]+)", output, re.MULTILINE))


def test_every_check_on_two_gpus(run_checks):
    output = run_checks(2, *MODULES, simulated=True)
    assert verdicts(output, "SKIP") == {*NEEDS_CPU_RANKS, *NEEDS_FOUR_RANKS}


def test_four_gpus_which_use_multicast(run_checks):
    checks = (
        "operators/*[!k]",
        "collectives/*some_ranks*",
        "ordering/*stream*",
        "ordering/*captur*",
        "ordering/*first_call_may_be_a_send*",
        *NEEDS_FOUR_RANKS,
    )
    assert not verdicts(run_checks(4, *checks, simulated=True), "SKIP")


@pytest.mark.parametrize(
    ("check", "nth"),
    [
        ("backend/every_type_and_operation", 40),
        ("operators/rmsnorm", 1),
        ("ordering/calls_are_captured_and_mix_with_eager_ones", 2),
    ],
)
def test_a_check_fails_if_one_result_is_corrupted(run_checks, check, nth):
    failure = f"kernelResult@{nth}"
    output = run_checks(2, check, simulated=True, status=1, CUDASIM_FAIL=failure)
    assert "a kernel's result was corrupted" in output and "AssertionError" in output
    assert verdicts(output, "FAIL") == {check}


def test_the_watchdog_ends_a_process_before_it_can_use_a_failed_call(torch_python, tmp_path):
    script = HERE / "ranks/killed.py", tmp_path / "meeting", "cuda"
    output = torch_python(*script, simulated=True, XDG_CACHE_HOME=str(tmp_path))
    assert "rank 0 has 3" in output and "used:" not in output
    if "caught: " not in output:  # as it is if rank 1 had gone before the call
        assert re.search("rank 1.*This process will end", output)
        assert "exit codes: [-6, -9]" in output


def test_a_driver_that_is_too_old_leaves_every_call_to_nccl(torchrun):
    script = HERE / "ranks/restarted.py", "cuda"
    failure = "cuModuleLoadData:CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
    output = torchrun(2, *script, simulated=True, CUDASIM_FAIL=failure)
    assert output.count("right, with 1 calls on onehop") == 4  # the one on the CPU
    assert re.search("NCCL gets every cuda call.*Install a driver for CUDA", output)


def test_the_stand_ins_for_pytorchs_kernels(torch_python):
    assert "all hold" in torch_python(HERE / "stand_ins.py", simulated=True)


@pytest.fixture
def nccl_job(torch_python, build, tmp_path):
    """An ordinary job on PyTorch's own ProcessGroupNCCL, under the drop-in."""

    def run(**keywords):
        name_ranks = 'RANK=$ONEHOP_RANK WORLD_SIZE=$ONEHOP_WORLD_SIZE exec "$@"'
        launcher = build / "bin/onehop-run", "--nccl", "-n", "2", "--bind-to", "none"
        return torch_python(
            HERE.parent / "dropin/torch_job.py",
            tmp_path / "store",
            before=[*launcher, "sh", "-c", name_ranks, "sh"],
            simulated=True,
            CUDASIM_NCCL_COUNTS="1",
            **keywords,
        )

    return run


def test_process_group_nccl_runs_on_our_kernels_under_the_drop_in(nccl_job):
    output = nccl_job()
    assert output.count("right with PyTorch") == 2
    reached_nccl = set(re.findall(r"NCCL count: (\w+)", output))
    assert {"ncclCommInitRankConfig", "ncclAlltoAll"} <= reached_nccl
    assert not [name for name in reached_nccl if re.search("AllReduce|AllGather|Scatter", name)]


def test_that_job_fails_if_one_result_is_corrupted(nccl_job):
    assert "all-reduce is wrong" in nccl_job(status=1, CUDASIM_FAIL="kernelResult@1")
