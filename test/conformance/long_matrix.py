"""The configurations of `make test-long`."""

import pytest
from matrix import ALGORITHMS, DATA, FOUR_HOSTS, ISA_FLAGS, MODES, NVSWITCH, RACK, Gpus

pytestmark = pytest.mark.timeout(3600)

SMALL = "--max-buffer-bytes 128K --timeout 600"


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("isa", ISA_FLAGS)
def test_wide_sweeps_on_the_cpu(suite, isa, algorithm):
    suite.on_cpu("-n 3 --effort wide", algorithm, isa)


@pytest.mark.parametrize("ranks", [1, 2, 5, 7, 8, 16])
def test_each_world_size_on_the_cpu(suite, ranks):
    suite.on_cpu(f"-n {ranks} --seed {ranks}")


def test_72_ranks_on_the_cpu(suite):
    suite.on_cpu(
        "-n 72 --effort quick reuse/*random* shapes/each* rmsnorm/a_nan* failures/*killed*"
    )


def test_the_order_in_every_world_on_the_cpu(suite):
    suite.on_cpu("-n 72 --effort quick worlds values/sums*")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_counts_past_2_to_the_31_on_the_cpu(suite, algorithm):
    suite.on_cpu("-n 2 --timeout 600 huge", algorithm)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("gpus", MODES, ids=str)
def test_the_whole_suite_in_each_mode(suite, gpus, algorithm):
    suite.on_gpus(gpus, f"-n 3 {SMALL}", algorithm)


@pytest.mark.parametrize("seed", range(100, 132))
def test_many_schedules(suite, seed):
    layout = ("one-thread", "processes")[seed // 2 % 2]
    tests = "values reuse graphs/graphs_of* rmsnorm/batches* shapes/*rounds* epochs"
    gpus = MODES[seed // 4 % len(MODES)]
    ranks = max(2 + seed % 3, 3 if gpus.multicast else 2)  # two ranks do without multicast
    arguments = f"-n {ranks} --layout {layout} {SMALL} --effort quick {tests}"
    suite.on_gpus(gpus, arguments, ALGORITHMS[seed % 2], seed)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("gpus", "ranks"), [(NVSWITCH, 7), (NVSWITCH, 8), (FOUR_HOSTS, 16)], ids=str
)
def test_larger_worlds_of_gpus(suite, gpus, ranks, algorithm):
    suite.on_gpus(gpus, f"-n {ranks} {SMALL} --effort quick {DATA} mismatch failures", algorithm)


def test_the_order_in_every_world_of_gpus(suite):
    gpus = Gpus("h100x8", "ipc", forced=True, sms=16)
    suite.on_gpus(gpus, "-n 34 --effort quick --max-buffer-bytes 256K --timeout 600 worlds")


def test_the_default_buffer(suite):
    suite.on_gpus(Gpus("h100x1", "vmm"), "-n 4 --layout threads --effort quick --timeout 600")


def test_the_reference_workload_up_to_1024_tokens(suite):
    suite.on_gpus(FOUR_HOSTS, "-n 16 --effort wide --timeout 600 workload")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_72_gpus(suite, algorithm):
    tests = "shapes/a_small* shapes/a_count* rmsnorm/a_nan* failures/*killed_amid*"
    suite.on_gpus(RACK, f"-n 72 --max-buffer-bytes 256K --timeout 600 {tests}", algorithm)
