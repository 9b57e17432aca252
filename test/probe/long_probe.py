"""Larger worlds, and faults that take seconds to notice."""

import pytest


@pytest.mark.timeout(400)
def test_every_pair_of_four_trays_is_checked(launch, simulator):
    ranks = [(rank // 4, {}) for rank in range(16)]
    report = launch(ranks, "--check", **simulator, CUDASIM_MACHINE="nvl16")
    assert (report.status, [pair["ok"] for pair in report["check"]["pairs"]]) == (0, [True] * 120)


def test_every_broken_link_of_eight_gpus_is_found(simulated):
    report = simulated("--check", CUDASIM_BROKEN_LINK="1-2,0-7")
    failed = [(pair["a"], pair["b"]) for pair in report["check"]["pairs"] if not pair["ok"]]
    assert (report.status, failed) == (1, [(0, 7), (1, 2)])


def test_a_broken_pcie_link_points_to_acs_without_a_check(simulated):
    report = simulated(CUDASIM_MACHINE="pcie-p2p", CUDASIM_BROKEN_LINK="1-2")
    assert report.status == 1
    assert "stores from GPU2 did not reach GPU1" in report.obstacles["broken-link"]
    assert "ACS or the IOMMU" in report.obstacles["broken-link"]


def test_multicast_that_loses_stores_is_found(simulated):
    report = simulated("--gpus", "0-2", CUDASIM_BROKEN_LINK="multicast")
    assert (report.status, report.works) == (1, {"vmm", "ipc", "host"})
    assert "did not arrive" in report.obstacles["multicast"]


def test_a_broken_link_between_hidden_peers_is_found(launch, simulator):
    ranks = [(0, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in (5, 2, 0)]
    report = launch(ranks, "--check", **simulator, CUDASIM_BROKEN_LINK="2-5")
    assert [pair["ok"] for pair in report["check"]["pairs"]] == [False, True, True]
    assert "between GPU5 and GPU2" in report.obstacles["broken-link"]


def test_a_broken_link_between_hosts_is_named(launch, simulator):
    variables = {"CUDASIM_MACHINE": "nvl72", "CUDASIM_BROKEN_LINK": "0-4"}
    report = launch([(0, {}), (1, {})], "--check", **simulator, **variables)
    assert (report.status, list(report.obstacles)) == (1, ["broken-link"])
    assert "between node0:GPU0 and node1:GPU0" in report.obstacles["broken-link"]
