"""--topology, on real machines' files and on our own descriptions."""

import gzip
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import descriptions
import pytest

RECORDED = Path(__file__).parents[3] / "shared/topologies"


@pytest.fixture
def read(probe, tmp_path):
    def read(content, *arguments, **variables):
        file = tmp_path / "a machine.xml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return probe("--topology", file, *arguments, **variables)

    return read


def recorded(name):
    if not RECORDED.is_dir():
        pytest.skip(f"the recorded machines are not in {RECORDED}")
    return (RECORDED / f"{name}.xml").read_text()


@pytest.mark.parametrize(
    ("name", "first_row", "numa", "nvlink"),
    [
        ("nvidiaDGX2", "X" + " NV6" * 15, "0" * 8 + "1" * 8, True),
        ("power8gpudistances", "X NV2 SYS SYS", "0011", False),
        ("coral-lassen", "X PIX? SYS? SYS?", "0088", None),
        ("g4dnmetal", "X PHB? NODE? NODE? SYS? SYS? SYS? SYS?", "00001111", None),
        ("cts1-pascal", "X PIX?", "00", None),
        ("32em64t-2n8c2t-pci-normalio", "X SYS? SYS?", "011", None),
    ],
)
def test_a_recorded_machine_reads_as_its_notes_say(read, name, first_row, numa, nvlink):
    xml = recorded(name)
    report = read(xml, "--json", "--require", "nvlink")
    assert report.matrix[0] == first_row
    assert report["matrix"] == [list(column) for column in zip(*report["matrix"], strict=True)]
    assert "".join(gpu["numa"] for gpu in report["gpus"]) == numa
    assert (report.met["nvlink"], report.status) == (nvlink, {True: 0, False: 2, None: 3}[nvlink])
    assert ("old-gpu" in report.obstacles) == (name != "g4dnmetal")
    assert bool(report["engines"]["vllm"]) == (name == "g4dnmetal")
    for device in ET.fromstring(xml).iterfind(".//info[@name='NVIDIAUUID']/.."):
        uuid = device.find("info[@name='NVIDIAUUID']").get("value")
        assert report["gpus"][int(device.get("name").removeprefix("nvml"))]["uuid"] == uuid


def test_a_subset_has_its_own_matrix_paths_and_verdict(read):
    xml = recorded("power8gpudistances")
    pair = read(xml, "--json", "--gpus", "2,3", "--require", "nvlink")
    assert (pair.matrix, pair.status) == (["X NV2", "NV2 X"], 0)
    assert (pair["paths"]["link"], pair["paths"]["ranks"]) == ("nvlink", 2)
    assert read(xml, "--json", "--gpus", "1,2")["paths"]["link"] == "pcie"


def test_the_pcie_paths_of_a_dgx2_are_nested_as_its_switches_are(read):
    links = read(recorded("nvidiaDGX2"), "--json", "--gpus", "0,1,2,4,8")["links"]
    assert [link["pcie"] for link in links if link["a"] == 0] == ["PIX", "PXB", "NODE", "SYS"]


def test_h100x8(read):
    report = read(descriptions.h100x8(), "--gpus", "0,1,4,5")
    assert "GPU4 NV18 NV18 X NV18 8-15 1" in report.words
    assert "The 4 GPUs are joined by NVSwitch. onehop runs the small calls" in report.words
    assert "fitted" in report.words
    assert "assumes that peer access and multicast work" in report.words


def test_what_no_file_records_is_unknown(read):
    report = read(
        descriptions.h100x8(), "--json", "--require", "gpu,nvlink,multicast,fabric,nccl,p2p"
    )
    unknown = dict.fromkeys(["multicast", "fabric", "nccl", "peer-access"])
    assert (report.met, report.status) == ({"gpu": True, "nvlink": True} | unknown, 3)
    assert {trial["works"] for trial in report["sharing"].values()} == {None}
    assert {report["gpus"][0][key] for key in ("domain", "acs", "iommu", "mig")} == {None}
    assert (report["host"], report["versions"]["linux"]) == ("hgx", None)


def test_a_tray_of_an_nvl72_is_not_said_to_lack_nvlink(read):
    report = read(descriptions.nvl72_tray(), "--json")
    assert report.matrix[2] == "SYS? SYS? X NODE?"
    assert report["gpus"][2]["cpus"] == "72-143"
    assert list(report.obstacles) == ["unrecorded-nvlink"]
    assert "unknown" in report["verdict"]


def test_a_rack_of_72_is_read_and_one_more_gpu_is_refused(read):
    report = read(descriptions.nvl72_rack(), "--json")
    assert report.matrix[71] == "NV18 " * 71 + "X"
    assert (report["paths"]["ranks"], report["paths"]["link"]) == (72, "nvswitch")
    refused = read(descriptions.nvl72_rack(73))
    assert refused.status == 64
    assert "more than 72 GPUs" in refused.errors


def test_a_two_socket_box_has_every_kind_of_pcie_path(read):
    report = read(descriptions.pcie_box(), "--json")
    assert report.matrix[0] == "X PIX? PXB? PHB? NODE? SYS?"
    assert [gpu["cpus"] for gpu in report["gpus"]] == ["0-3"] * 5 + ["4-7"]


def test_links_of_an_unknown_model_are_not_counted(read):
    report = read(descriptions.h100x8().replace("H100", "Z9"), "--json", "--gpus", "0,1")
    assert report.matrix == ["X NV", "NV X"]
    assert report["links"][0]["nvlinks"] is None


def test_a_file_without_pci_devices_does_not_deny_gpus(read):
    report = read(descriptions.Description("bare", 1, 2).text(), "--json", "--require", "gpu")
    assert (report.status, list(report.obstacles)) == (3, ["unrecorded-pci"])


def test_names_from_a_file_stay_text(read):
    xml = descriptions.pcie_box('"%s%n" \\ <é>\t')
    assert read(xml, "--json")["gpus"][0]["model"] == '"%s%n" \\ <é>?'


@pytest.mark.parametrize("gpus", ["0,1,4,5", " 0-1, 4 - 5 ,\r", "GPU0,gpu1,GPU-51D00004,5"])
def test_gpus_may_be_typed_in_several_ways(read, gpus):
    report = read(descriptions.h100x8(), "--json", "--gpus", gpus)
    assert [gpu["index"] for gpu in report["gpus"]] == [0, 1, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpus", "8"], "0 to 7"),
        (["--gpus", "-1"], '"-1"'),
        (["--gpus", "0-"], '"0-"'),
        (["--gpus", "1,0-2"], "GPU1 twice"),
        (["--gpus", "3-1"], "backwards"),
        (["--gpus", "GPU-51d"], "starts 8 UUIDs"),
        (["--gpus", ""], "empty"),
        (["--gpus", "0", "1"], "commas"),
        (["--require", "nvlink,infiniband"], '"infiniband"'),
        (["--require", " "], "empty"),
        (["--check"], "--topology"),
    ],
)
def test_bad_options_are_refused_by_name(read, arguments, cause):
    report = read(descriptions.h100x8(), *arguments)
    assert (report.status, report.output) == (64, "")
    assert cause in report.errors


GOOD = descriptions.pcie_box()
BROKEN = {
    "is empty": " \n",
    "cut short": GOOD[: len(GOOD) // 2],
    "not hwloc's XML": "\tGPU0\tGPU1\nGPU0\t X \tNV18\n",
    "NCCL's topology": '<system version="1">\n</system>\n',
    "compressed": gzip.compress(GOOD.encode(), mtime=0)[:100],
    "Corr": GOOD.replace('"Core"', '"Corr"', 1),
    "version 9": GOOD.replace('version="2.0"', 'version="9.0"'),
    "two GPUs at 0000:18:00.0": GOOD.replace("0000:19:00.0", "0000:18:00.0"),
}


@pytest.mark.parametrize("libxml", "01")
@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_refused_with_the_cause(read, cause, libxml):
    report = read(BROKEN[cause], HWLOC_LIBXML=libxml)
    assert (report.status, report.output) == (64, "")
    assert re.fullmatch(rf"onehop-probe: .*a machine.xml: .*({cause}).*\n", report.errors)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/nonexistent", "No such file"), ("/", "directory"), ("/dev/zero", "64 MiB")],
)
def test_what_is_no_file_is_refused(probe, path, cause):
    report = probe("--topology", path)
    assert report.status == 64
    assert cause in report.errors


@pytest.mark.parametrize("libxml", "01")
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_file_that_passed_through_windows_reads_alike_or_has_a_cure(read, mark, libxml):
    report = read(mark + GOOD.replace("\n", "\r\n"), HWLOC_LIBXML=libxml)
    assert report.output == read(GOOD).output != "" or "dos2unix" in report.errors
