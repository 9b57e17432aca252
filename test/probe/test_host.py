"""onehop-probe on one host: the real one with no GPU, and simulated ones."""

import json
import os
import platform
import signal
import struct
from pathlib import Path

import descriptions
import pytest

ALL_NEEDS = ("--require", "gpu,peer-access,nvlink,multicast,fabric,nccl")


def uuid(gpu):
    return f"GPU-51d000{gpu:02x}-0000-4000-8000-0000000000{gpu:02x}"


def hwloc_sees(xml, folder):
    (folder / "host.xml").write_text(xml)
    return {"HWLOC_COMPONENTS": "xml,stop", "HWLOC_XMLFILE": folder / "host.xml"}


def test_with_no_gpu_cpu_ranks_are_checked(probe):
    report = probe("--json", "--check", "--require", "gpu", CUDA_VISIBLE_DEVICES="")
    assert (report.status, report.met, report.works) == (2, {"gpu": False}, {"cpu"})
    assert (report["host"], report["versions"]["linux"]) == (platform.node(), platform.release())
    assert (report["check"]["device"], report["check"]["times"]) == ("cpu", "measured")
    ranks = report["check"]["ranks"]
    assert {int(rank["label"][3:]) for rank in ranks} <= os.sched_getaffinity(0)
    assert len(report["check"]["pairs"]) == len(ranks) * (len(ranks) - 1) // 2 > 0
    for pair in report["check"]["pairs"]:
        assert pair["ok"]
        if ranks[0] != ranks[1] | {"rank": 0}:
            assert min(pair["latency_us"], pair["bandwidth_gbps"]) > 0


def test_h100x8(simulated, tmp_path):
    report = simulated(*ALL_NEEDS, **hwloc_sees(descriptions.h100x8(), tmp_path))
    assert report.matrix[1] == "NV18 X" + " NV18" * 6
    assert [(gpu["uuid"], gpu["cpus"], gpu["numa"]) for gpu in report["gpus"]] == [
        (uuid(gpu), ["0-7", "8-15"][gpu // 4], str(gpu // 4)) for gpu in range(8)
    ]
    assert report.works == {"vmm", "ipc", "host", "multicast"}
    assert "NOT_PERMITTED" in report["sharing"]["fabric"]["reason"]
    assert [need for need, met in report.met.items() if not met] == ["fabric"]
    assert (report.status, report.obstacles) == (2, {})
    assert None not in report["versions"].values()


@pytest.mark.parametrize(
    ("name", "first_row", "link", "met", "obstacles"),
    [
        ("nvl16", "X NV18 NV18 NV18", "nvswitch", "peer-access nvlink multicast fabric", []),
        ("nvlink-pairs", "X NV12 SYS SYS", "pcie", "peer-access", []),
        ("pcie-p2p", "X PIX SYS SYS", "pcie", "peer-access", []),
        ("pcie-nop2p", "X PHB NODE NODE", "host", "", ["no-peer-access"]),
        ("h100x1", "X", "same-gpu", "", []),
    ],
)
def test_each_simulated_machine(simulated, name, first_row, link, met, obstacles):
    report = simulated("--check", *ALL_NEEDS, CUDASIM_MACHINE=name)
    assert (report.matrix[0], report["paths"]["link"]) == (first_row, link)
    assert {need for need, is_met in report.met.items() if is_met} == {"gpu", "nccl", *met.split()}
    assert list(report.obstacles) == obstacles
    assert report["check"]["times"] == "simulated: no time"
    pairs = report["check"]["pairs"]
    assert len({(pair["a"], pair["b"]) for pair in pairs}) == (1 if name == "h100x1" else 6)
    assert {(pair["ok"], pair["latency_us"]) for pair in pairs} == {(True, None)}


def test_a_broken_link_is_named_by_its_gpus_and_not_by_ordinals(simulated):
    """CUDA's 0 and 2 are GPUs 3 and 1."""
    variables = {"CUDA_VISIBLE_DEVICES": f"3,0,{uuid(1)}", "CUDASIM_BROKEN_LINK": "1-3"}
    report = simulated("--check", "--require", "nvlink", ONEHOP_SHARING="vmm,host", **variables)
    assert (report.status, report.met, report.works) == (1, {"nvlink": False}, {"host"})
    assert [gpu["cuda_ordinal"] for gpu in report["gpus"][:5]] == [1, 2, None, 0, None]
    ranks = report["check"]["ranks"]
    [bad] = [pair for pair in report["check"]["pairs"] if not pair["ok"]]
    assert (ranks[bad["a"]]["uuid"], ranks[bad["b"]]["uuid"]) == (uuid(1), uuid(3))
    assert "stores from GPU3 did not reach GPU1" in bad["error"]
    assert "between GPU1 and GPU3" in report.obstacles["broken-link"]
    assert report["paths"]["link"] == "host"


def test_a_broken_link_to_a_hidden_gpu_is_not_in_the_way(simulated):
    report = simulated("--check", CUDA_VISIBLE_DEVICES="3,1", CUDASIM_BROKEN_LINK="0-1")
    assert (report.status, [rank["label"] for rank in report["ranks"]]) == (0, ["GPU1", "GPU3"])
    assert "unset CUDA_VISIBLE_DEVICES" in report.obstacles["hidden-gpus"]
    assert "hides it" in simulated("--gpus", "0,1", CUDA_VISIBLE_DEVICES="3,1").errors


def test_with_peer_access_disabled_a_broken_link_is_never_touched(simulated):
    report = simulated("--gpus", "0,1", "--check", NCCL_P2P_DISABLE=1, CUDASIM_BROKEN_LINK="0-1")
    assert (report.status, report.works) == (0, {"host"})
    assert report["check"]["pairs"][0]["sharing"] == "host"


@pytest.mark.parametrize(
    ("variables", "need", "obstacle", "words"),
    [
        ({"CUDASIM_NVLINKS_DOWN": "1,1"}, "nvlink", "nvlinks-down", "GPU1 has 16 NVLinks up"),
        ({"CUDASIM_FAIL": "cuMulticastBindMem"}, "multicast", "multicast", "fabric manager"),
        ({"CUDASIM_FAIL": "cuMemMap,cuIpcOpenMemHandle"}, "p2p", "handles-refused", "container"),
    ],
)
def test_a_fault_closes_the_gate_and_has_a_cure(simulated, variables, need, obstacle, words):
    report = simulated("--gpus", "0-2", "--require", need, **variables)
    assert (report.status, list(report.obstacles)) == (2, [obstacle])
    assert words in report.obstacles[obstacle]


@pytest.mark.parametrize(
    ("variables", "cure"),
    [
        ({"CUDASIM_FAIL": "cuInit:CUDA_ERROR_SYSTEM_NOT_READY"}, "nvidia-fabricmanager"),
        ({"CUDA_VISIBLE_DEVICES": "9"}, "Unset CUDA_VISIBLE_DEVICES"),
        ({"CUDASIM_FAIL": "cuInit", "KUBERNETES_SERVICE_HOST": "x"}, "docker run --gpus"),
    ],
)
def test_gpus_that_cuda_cannot_use_are_still_shown(simulated, variables, cure):
    report = simulated(**variables)
    assert (len(report.matrix), report.works) == (8, {"cpu"})
    assert cure in report.obstacles["no-cuda"]


def test_an_old_driver_gets_the_release_that_this_build_needs(simulated):
    needed = {"12": 550, "13": 580}[simulated("--gpus", "0")["versions"]["cuda_driver"][:2]]
    distractions = {"CUDA_VISIBLE_DEVICES": "0,1", "KUBERNETES_SERVICE_HOST": "x"}
    report = simulated("--require", "gpu", CUDASIM_CUDA_VERSION=11080, **distractions)
    assert (report.status, list(report.obstacles)) == (2, ["no-cuda"])
    assert "is for CUDA 11.8" in report.obstacles["no-cuda"]
    assert f"release {needed} or later" in report.obstacles["no-cuda"]


@pytest.mark.parametrize(
    ("name", "trial"),
    [
        ("NCCL_NVLS_ENABLE", "multicast"),
        ("NCCL_CUMEM_ENABLE", "vmm"),
        ("NCCL_MNNVL_ENABLE", "fabric"),
    ],
)
def test_what_a_site_has_turned_off_is_named_and_is_no_fault(simulated, name, trial):
    report = simulated("--gpus", "0,1", **{name: 0})
    assert (report.status, report.obstacles) == (0, {})
    assert f"{name} is 0" in report["sharing"][trial]["reason"]


def test_pairs_beyond_nccls_p2p_level_are_checked_in_host_memory(simulated):
    report = simulated(
        "--gpus", "0-2", "--check", NCCL_P2P_LEVEL="NVL", CUDASIM_MACHINE="nvlink-pairs"
    )
    assert (report.status, list(report.obstacles)) == (0, ["p2p-disabled"])
    assert [pair["sharing"] for pair in report["check"]["pairs"]] == ["vmm", "host", "host"]


def test_gpus_too_full_to_try_do_not_pass(simulated):
    full = {"CUDASIM_FAIL": "cuDevicePrimaryCtxRetain:CUDA_ERROR_OUT_OF_MEMORY"}
    report = simulated("--gpus", "0,1", **full)
    assert (report.status, report.works, report["paths"]["link"]) == (70, set(), "nvswitch")
    assert "OUT_OF_MEMORY" in report.obstacles["unfinished"]
    assert simulated("--gpus", "0,1", "--require", "nvlink", **full).status == 3


def read_stat(path):
    """A process's id and its parent's."""
    try:
        return int(path.parent.name), int(path.read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None, None


def test_a_rank_that_dies_ends_the_trials_with_no_false_diagnosis(start, simulator):
    """The broken link keeps the ranks in their second trial for two seconds."""
    variables = simulator | {"CUDASIM_BROKEN_LINK": "0-1", "ONEHOP_LOG": "info"}
    process = start(["--json", "--gpus", "0,1"], variables)
    # The first trial lists fabric handles as refused, and the second as left out.
    next(line for line in process.stderr if "not using fabric" in line and "left out" in line)
    stats = [read_stat(path) for path in Path("/proc").glob("[0-9]*/stat")]
    ranks = [pid for pid, parent in stats if parent == process.pid]
    os.kill(ranks[-1], signal.SIGKILL)
    document = json.loads(process.communicate(timeout=30)[0])
    assert [obstacle["id"] for obstacle in document["obstacles"]] == ["unfinished"]
    assert process.returncode == 70


def test_without_nvml_nvlink_is_unknown(simulated, tmp_path):
    seen = hwloc_sees(descriptions.h100x8(), tmp_path)
    report = simulated("--gpus", "0,4", "--require", "nvlink", CUDASIM_NVML=0, **seen)
    assert (report.status, report.matrix[0]) == (3, "X SYS?")


def test_a_containers_limits_are_named(simulated, machine, tmp_path):
    (tmp_path / "root/sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "root/sys/fs/cgroup/cpu.max").write_text("150000 100000\n")
    two = machine("h100x8", gpus_per_host=2, mig=True)
    report = simulated(CUDASIM_MACHINE=two, **hwloc_sees(descriptions.h100x8(), tmp_path))
    assert list(report.obstacles) == ["mig", "withheld-gpus", "cpu-limit"]
    assert "has 8 GPUs, and the driver shows 2" in report.obstacles["withheld-gpus"]
    assert "1.5 of" in report.obstacles["cpu-limit"]


def lay_out_sysfs(root, control, iommu_type, readable):
    """GPUs 0 and 1 under a bridge whose second extended capability is ACS."""
    bridge = root / "sys/devices/pci0000:00/0000:00:01.0"
    (root / "sys/bus/pci/devices").mkdir(parents=True)
    for address in ("0000:18:00.0", "0000:19:00.0"):
        (bridge / address / "iommu_group").mkdir(parents=True)
        (bridge / address / "iommu_group/type").write_text(iommu_type + "\n")
        (root / "sys/bus/pci/devices" / address).symlink_to(bridge / address)
    config = bytearray(4096)
    struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x0001)
    struct.pack_into("<IHH", config, 0x148, 0x1000D, 0x5F, control)
    (bridge / "config").write_bytes(config[:readable])


@pytest.mark.parametrize(
    ("name", "linux", "acs", "obstacles"),
    [
        ("pcie-p2p", (0x1D, "DMA-FQ", 4096), True, ["acs", "iommu"]),
        ("pcie-p2p", (0x00, "identity", 4096), False, []),
        ("pcie-p2p", (0x1D, "identity", 64), None, []),
        ("nvlink-pairs", (0x1D, "DMA", 4096), True, []),
    ],
)
def test_acs_and_the_iommu_matter_on_pcie(simulated, tmp_path, name, linux, acs, obstacles):
    lay_out_sysfs(tmp_path / "root", *linux)
    report = simulated("--gpus", "0,1", CUDASIM_MACHINE=name)
    assert (report["gpus"][0]["acs"], list(report.obstacles)) == (acs, obstacles)
    if obstacles:
        assert "setpci -s 0000:00:01.0" in report.obstacles["acs"]
        assert "iommu=pt" in report.obstacles["iommu"]
