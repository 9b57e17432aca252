"""onehop-run's binding: for real on this machine, and as reported for machines that hwloc makes up
or has recorded."""

import os
import re
from pathlib import Path

import pytest
from bootstrap_jobs import finish

# CPUs 0-15 are the cores' first threads and 16-31 their second, as Linux numbers them.
SERVER = {"HWLOC_SYNTHETIC": "package:2 numa:2 core:4 pu:2(indexes=2*16:1*2)"}
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
RECORDED = Path(__file__).resolve().parents[3] / "shared/topologies"
ALLOWED = sorted(os.sched_getaffinity(0))


def numbers(ranges):
    ends = (item.split("-") for item in ranges.split(","))
    return {number for pair in ends for number in range(int(pair[0]), int(pair[-1]) + 1)}


def cores(first, count):
    return {core + thread for core in range(first, first + count) for thread in (0, 16)}


@pytest.fixture
def places(start, onehop_run):
    """Each rank's CPUs and NUMA nodes."""

    def report(ranks, *options, **variables):
        command = [onehop_run, "-n", ranks, "--report-bindings", *options, "true"]
        errors = start(command, variables).communicate()[1]
        found = re.findall(r"rank \d+: CPUs (\S+), NUMA nodes (\S+)", errors)
        assert len(found) == ranks == len(errors.splitlines()), errors
        return [(numbers(cpus), numbers(nodes)) for cpus, nodes in found]

    return report


@pytest.fixture
def affinities(start, onehop_run):
    """What the kernel says in each rank, when onehop-run is held to the CPUs `within`."""

    def run(ranks, within, *options):
        script = "echo $ONEHOP_RANK $(grep Cpus_allowed_list /proc/self/status)"
        command = [onehop_run, "-n", ranks, *options, "sh", "-c", script]
        process = start(command, NO_GPUS, preexec_fn=lambda: os.sched_setaffinity(0, within))
        return [numbers(line.split()[2]) for line in finish(process)]

    return run


@pytest.mark.parametrize(
    ("ranks", "binding", "expected"),
    [
        (1, "auto", [cores(0, 16)]),
        (2, "auto", [cores(0, 8), cores(8, 8)]),
        (4, "share", [cores(4 * node, 4) for node in range(4)]),
        (16, "share", [cores(core, 1) for core in range(16)]),
        (64, "share", [cores(rank // 16 * 4, 4) for rank in range(64)]),
        (2, " NUMA", [cores(0, 4), cores(8, 4)]),
        (8, "numa", [cores(rank // 2 * 4, 4) for rank in range(8)]),
        (4, "Socket", [cores(rank // 2 * 8, 8) for rank in range(4)]),
        (35, "core", [{rank % 32} for rank in range(35)]),
        (2, "none", [cores(0, 16)] * 2),
    ],
)
def test_ranks_get_their_part_of_a_server(places, ranks, binding, expected):
    found = places(ranks, "--bind-to", binding, **SERVER, **NO_GPUS)
    assert found == [(cpus, {cpu % 16 // 4 for cpu in cpus}) for cpus in expected]


@pytest.mark.parametrize("ranks", [3, 5, 7, 13])
def test_uneven_shares_use_every_core_and_split_none(places, ranks):
    shares = [cpus for cpus, _ in places(ranks, **SERVER, **NO_GPUS)]
    assert sorted(cpu for share in shares for cpu in share) == list(range(32))
    assert all(cpu ^ 16 in share for share in shares for cpu in share)


@pytest.mark.parametrize("name", ["coral-lassen", "cts1-pascal", "g4dnmetal"])
def test_two_ranks_get_a_node_each_on_a_recorded_server(places, name):
    if not RECORDED.exists():
        pytest.skip(f"{RECORDED} is absent")
    first, second = places(2, HWLOC_XMLFILE=RECORDED / f"{name}.xml", **NO_GPUS)
    assert len(first[0]) == len(second[0]) > 1
    assert not first[0] & second[0] and not first[1] & second[1]


def test_a_job_that_may_use_gpus_is_bound_only_when_asked(places, simulator):
    driver = SERVER | simulator
    assert places(2, **driver)[1][0] == cores(0, 16)
    assert places(2, **driver, **NO_GPUS)[1][0] == cores(8, 8)
    assert places(2, "--bind-to=socket", **driver)[1][0] == cores(8, 8)


@pytest.mark.skipif(len(ALLOWED) < 2, reason="it needs two CPUs")
def test_the_kernel_holds_each_rank_to_its_cpus(affinities):
    two = set(ALLOWED[:2])
    assert sorted(map(sorted, affinities(2, two))) == [[cpu] for cpu in sorted(two)]
    first, second, third = affinities(3, two, "--bind-to", "core")
    assert first == third == two - second
    assert affinities(2, two, "--bind-to", "none") == [two, two]


@pytest.mark.parametrize("binding", ["share", "core", "numa", "socket"])
def test_no_rank_leaves_the_launchers_cpus(affinities, binding):
    assert affinities(3, {ALLOWED[-1]}, "--bind-to", binding) == [{ALLOWED[-1]}] * 3
