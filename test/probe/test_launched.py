"""onehop-probe as the ranks of a launcher's job."""

import pytest

TWO_HOSTS = [(0, {}), (0, {}), (1, {})]


def outcomes(report):
    return [(pair["link"], pair["sharing"], pair["ok"]) for pair in report["check"]["pairs"]]


def test_hosts_of_one_domain_are_checked_over_the_fabric(launch, simulator):
    needs = ("--require", "nvlink,multicast,fabric")
    report = launch(TWO_HOSTS, "--check", *needs, **simulator, CUDASIM_MACHINE="nvl72")
    assert (report.status, report.works, report.obstacles) == (0, {"fabric", "multicast"}, {})
    assert [rank["label"] for rank in report["ranks"]] == ["node0:GPU0", "node0:GPU1", "node1:GPU0"]
    assert outcomes(report) == [("nvswitch", "fabric", True)] + [("fabric", "fabric", True)] * 2


def test_an_engines_command_names_the_gpus_of_one_host(launch, simulator):
    ranks = [(0, {}), (0, {}), (1, {}), (1, {})]
    engines = launch(ranks, "--gpus", "1,2", **simulator, CUDASIM_MACHINE="nvl72")["engines"]
    assert " CUDA_VISIBLE_DEVICES=1,2 VLLM_PLUGINS" in engines["vllm"]
    assert engines["vllm"].endswith(" -tp 4")


def test_hosts_without_nvlink_are_checked_through_nccl(launch, simulator, machine):
    report = launch(TWO_HOSTS, "--check", **simulator, CUDASIM_MACHINE=machine("h100x8", hosts=2))
    assert (report.status, list(report.obstacles)) == (0, ["no-domain"])
    assert {each["path"] for each in report["paths"]["ranges"]} == {"nccl"}
    assert outcomes(report) == [("nvswitch", "vmm", True)] + [("none", "nccl", True)] * 2


@pytest.mark.parametrize(
    ("name", "variables"), [("h100x8", {"CUDASIM_NVML": 0}), ("nvl16", {"NCCL_P2P_DISABLE": 1})]
)
def test_so_are_hosts_whose_nvlink_is_unknown_or_ruled_out(
    launch, simulator, machine, name, variables
):
    hosts = machine(name, hosts=2)
    report = launch(TWO_HOSTS[1:], "--check", **simulator, CUDASIM_MACHINE=hosts, **variables)
    assert (report.status, outcomes(report)) == (0, [("none", "nccl", True)])


def test_so_are_hosts_that_a_site_has_put_in_two_cliques(launch, simulator):
    ranks = [(host, {"NCCL_MNNVL_CLIQUE_ID": host}) for host in (0, 1)]
    report = launch(ranks, "--check", **simulator, CUDASIM_MACHINE="nvl16")
    assert (report.status, outcomes(report)) == (0, [("none", "nccl", True)])


def test_one_host_without_nccl_leaves_such_a_job_no_path(launch, simulator, machine):
    ranks = [(0, {}), (1, {"ONEHOP_NCCL_LIBRARY": "/nonexistent"})]
    report = launch(ranks, "--check", **simulator, CUDASIM_MACHINE=machine("h100x8", hosts=2))
    assert (report.status, report["paths"]["ranges"]) == (1, [])
    assert "rank 1: no NCCL" in report.obstacles["no-nccl"]


@pytest.mark.parametrize("has_channel", [False, True])
def test_the_cure_for_refused_fabric_handles_is_imex(
    launch, simulator, machine, tmp_path, has_channel
):
    if has_channel:
        (tmp_path / "root/dev/nvidia-caps-imex-channels").mkdir(parents=True)
        (tmp_path / "root/dev/nvidia-caps-imex-channels/channel0").touch()
    rack = machine("nvl72", fabric="no-imex")
    report = launch([(0, {}), (1, {})], "--require", "fabric", **simulator, CUDASIM_MACHINE=rack)
    assert (report.status, list(report.obstacles)) == (2, ["imex"])
    assert ("mknod" in report.obstacles["imex"]) != has_channel
    assert "nvidia-imex service" in report.obstacles["imex"]


def test_ranks_that_see_one_gpu_each_are_told_the_cure(launch, simulator):
    ranks = [(0, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in (5, 2)]
    report = launch(ranks, "--check", **simulator)
    assert [rank["label"] for rank in report["ranks"]] == ["GPU5", "GPU2"]
    assert outcomes(report) == [("nvswitch", "vmm", True)]
    assert "in place of --gpus-per-task" in report.obstacles["hidden-peers"]


def test_different_ordinals_may_be_one_gpu(launch, simulator):
    ranks = [(0, {"CUDA_VISIBLE_DEVICES": gpus}) for gpus in ("2,3", "3,2")]
    report = launch(ranks, "--check", **simulator, CUDASIM_MACHINE="pcie-nop2p")
    assert outcomes(report) == [("same-gpu", "vmm", True)]
    assert list(report.obstacles) == ["shared-gpu"]


def test_a_rank_with_no_gpu_is_named(launch, simulator):
    report = launch([(0, {}), (0, {"CUDA_VISIBLE_DEVICES": ""})], **simulator)
    assert report.status == 70
    assert "rank 1: on node0 it has no GPU" in report.errors


def test_cpu_ranks_are_checked_within_each_host(launch):
    report = launch(TWO_HOSTS, "--check", CUDA_VISIBLE_DEVICES="")
    assert [pair["ok"] for pair in report["check"]["pairs"]] == [True, None, None]
    assert "cpu-hosts" in report.obstacles
