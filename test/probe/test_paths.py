"""The table of paths, against what a real communicator's onehop_explain says."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

TUNING = """onehop-tuning 1
gpu = NVIDIA H100 80GB HBM3 (simulated)
links = nvswitch
multicast = on
ranks = 3
two-shot-above = 10 KiB
all-reduce-below = 3 MiB
all-gather-below = 0
reduce-scatter-below = unlimited
"""


def ends_of(ranges):
    """The calls at both ends of each range, with the range's path."""
    split = {each["collective"] for each in ranges if each["general"]}
    for each in ranges:
        if each["collective"] in ("all-reduce-rmsnorm", "all-reduce-partials"):
            continue
        types = {"i8": 1} if each["general"] else {"f16": 2}
        types |= {} if each["collective"] in split else {"i8": 1}
        most = 1 << 34 if each["max_bytes"] is None else each["max_bytes"]
        for dtype, size in types.items():
            for count in (-(-each["min_bytes"] // size), most // size):
                yield (each["collective"], dtype, count), each["path"]


@pytest.mark.parametrize(
    ("variables", "limits", "obstacle"),
    [
        ({}, "fitted", None),
        ({"ONEHOP_FALLBACK": "decline", "CUDASIM_MACHINE": "nvlink-pairs"}, "fitted", None),
        ({"ONEHOP_FALLBACK": "never", "ONEHOP_ALGORITHM": "two-shot"}, "fitted", None),
        ({"ONEHOP_NCCL_LIBRARY": "/nonexistent"}, "fitted", "no-nccl"),
        ({"NCCL_P2P_DISABLE": "1"}, "fitted", "p2p-disabled"),
        ({"NCCL_P2P_LEVEL": "NVL", "CUDASIM_MACHINE": "nvlink-pairs"}, "fitted", "p2p-disabled"),
        ({"NCCL_CUMEM_ENABLE": "0"}, "fitted", None),
        ({"CUDASIM_NVML": "0"}, "fitted", "no-nvml"),
        ({"ONEHOP_TUNING": "tuning"}, "measured", None),
        ({"ONEHOP_TUNING": "tuning", "ONEHOP_MULTICAST": "off"}, "fitted", "tuning"),
    ],
)
def test_the_table_is_what_the_library_does(
    simulated, simulator, build, clean_env, tmp_path, monkeypatch, variables, limits, obstacle
):
    build = build.resolve()
    monkeypatch.chdir(tmp_path)
    Path("tuning").write_text(TUNING)
    report = simulated("--gpus", "0-2", **variables)
    assert report["paths"]["limits"] == limits
    assert list(report.obstacles) == ([obstacle] if obstacle else [])

    calls, paths = zip(*ends_of(report["paths"]["ranges"]), strict=True)
    explained = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("explain.py"), build / "lib/libonehop.so", "3"],
        input=json.dumps(calls),
        env=clean_env | simulator | variables,
        text=True,
    )
    assert tuple(explained.split()) == paths
    assert len({collective for collective, _, _ in calls}) == 7


@pytest.mark.parametrize(("name", "keeps"), [("h100x8", False), ("pcie-p2p", True)])
def test_fp8_stays_with_onehop_on_gpus_where_nccl_has_none(probe, simulator, name, keeps):
    report = probe("--gpus", "0,1", **simulator, CUDASIM_MACHINE=name)
    assert ("NCCL cannot reduce fp8 here" in report.words) == keeps


def test_a_lone_gpu_is_not_told_to_tune(simulated, tmp_path):
    (tmp_path / "tuning").write_text(TUNING)
    report = simulated("--gpus", "0", ONEHOP_TUNING=tmp_path / "tuning")
    assert (report.obstacles, report["paths"]["limits"]) == ({}, "fitted")


def test_the_printed_table_has_the_tuning_files_sizes(probe, simulator, tmp_path):
    (tmp_path / "tuning").write_text(TUNING)
    report = probe("--gpus", "0-2", **simulator, ONEHOP_TUNING=tmp_path / "tuning")
    assert (
        "one-shot two-shot NCCL all-reduce up to 10 KiB below 3 MiB from 3 MiB "
        "other types and ops up to 10 KiB below 768 KiB from 768 KiB "
        "all-gather - - any size reduce-scatter any size - - "
        "broadcast - - any size all-to-all any size - - "
        "all-gather-v - - any size reduce-scatter-v any size - - "
        "all-reduce-rmsnorm up to 10 KiB above 10 KiB - "
        "all-reduce-partials up to 10 KiB above 10 KiB -"
    ) in report.words
    assert "measurements" in report.words


@pytest.mark.parametrize("variable", ["ONEHOP_TUNING", "ONEHOP_FALLBACK"])
def test_a_setting_that_the_library_would_refuse_is_refused(probe, variable):
    report = probe(**{variable: "/nonexistent"})
    assert (report.status, report.output) == (64, "")
    assert "/nonexistent" in report.errors


def test_an_engines_user_gets_tokens_and_a_command(simulated, tmp_path):
    (tmp_path / "tuning").write_text(TUNING)
    tuned = {"ONEHOP_TUNING": tmp_path / "tuning", "ONEHOP_NCCL_LIBRARY": "/nonexistent"}
    engines = simulated("--gpus", "1,4,5", "--hidden-size", " 4096", **tuned)["engines"]
    assert engines["most_tokens"] == 383  # 384 rows of 8 KiB are the 3 MiB that go to the engine.
    assert engines["vllm"] == (
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,4,5 "
        "VLLM_PLUGINS=onehop vllm serve MODEL -tp 3"
    )
    assert simulated("--gpus", "0")["engines"]["vllm"] is None
    assert simulated("--gpus", "0,1", ONEHOP_FALLBACK="never")["engines"]["most_tokens"] is None


def test_an_engines_user_is_told_when_no_step_is_small_enough(probe, simulator, tmp_path):
    (tmp_path / "tuning").write_text(TUNING.replace("3 MiB", "4 KiB"))
    report = probe("--gpus", "1,4,5", **simulator, ONEHOP_TUNING=tmp_path / "tuning")
    assert "onehop takes none of an engine's steps" in report.words
    assert "vllm" not in report.words


@pytest.mark.parametrize(
    ("cpus", "halves", "ranks"),
    [
        ("core:1 pu:1", "0|0", 2),
        ("core:5 pu:1", "0-1|2-3", 2),
        ("core:4 pu:2", "0,2|4,6", 2),
        ("core:300 pu:1", "0-63|64-127", 2),
        ("pack:4 [numa] core:4 pu:1", None, 4),
    ],
)
def test_the_command_for_cpus_has_a_numa_node_or_a_binding_for_each_rank(
    probe, cpus, halves, ranks
):
    machine = {"HWLOC_COMPONENTS": "synthetic,stop", "HWLOC_SYNTHETIC": cpus}
    engines = probe("--json", CUDA_VISIBLE_DEVICES="", **machine)["engines"]
    vllm, sglang = (
        f"{name}_CPU_OMP_THREADS_BIND='{halves}' " if halves else "" for name in ("VLLM", "SGLANG")
    )
    assert engines["vllm"] == f"{vllm}VLLM_PLUGINS=onehop vllm serve MODEL -tp {ranks}"
    assert engines["sglang"].startswith(f"{sglang}SGLANG_PLUGINS=onehop ")
    assert engines["sglang"].endswith(f"--tp-size {ranks} --device cpu")
