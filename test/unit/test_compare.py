"""The parts of `make compare` that are not times."""

import json
import os
import subprocess
from pathlib import Path

import pytest

RUN = Path(__file__).resolve().parents[2] / "bench/compare/run.sh"


def test_each_peer_is_shown_at_the_setting_where_our_lead_is_least(build, tmp_path, clean_env):
    work = {"table": "rows", "collective": "all-reduce", "ranks": 2, "cores": 2, "bytes": 8}
    runs = [
        ("rewritten", "openmpi", "default", 1.0, 5.0),
        ("rewritten", "openmpi", "eager", 2.0, 6.0),  # slower, in a job where everything was
        ("rewritten", "mpich", "default", 1.0, 4.0),
        ("untouched", "mpich", "default", 1.0, 9.0),  # of repeats, the median counts
        ("untouched", "mpich", "default", 1.0, 2.0),
        ("untouched", "mpich", "default", 1.0, 1.0),
    ]
    keys = ("input", "peer", "setting", "onehop_us", "us")
    lines = [
        json.dumps(work | dict(zip(keys, run, strict=True)) | {"ratio": run[4] / run[3]})
        for run in runs
    ]
    results = tmp_path / "results.json"
    command = [build / "compare/report", results, 'a "machine"', "2"]
    subprocess.run(command, input="\n".join(lines), text=True, env=clean_env, check=True)
    rewritten, untouched = json.loads(results.read_text())["rows"]
    assert (rewritten["setting"], rewritten["onehop_us"], rewritten["ratio"]) == ("eager", 2, 3)
    assert {name: peer["ratio"] for name, peer in rewritten["peers"].items()} == {
        "openmpi": 3,
        "mpich": 4,
    }
    assert (untouched["peer"], untouched["ratio"]) == ("mpich", 2)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_a_short_run_checks_its_results_and_fills_every_column(build, tmp_path, clean_env):
    if not (build / "compare/mpich").exists():
        pytest.skip("MPICH is not installed")
    for program in ("mpich", "report"):
        (tmp_path / program).symlink_to(build.resolve() / "compare" / program)
    collectives = ["Reduce-Scatter", "broadcast", "all_to_all"]
    narrow = {"SIZES": "1KiB", "PARTS": "pairs,types,profile", "COLLECTIVES": ",".join(collectives)}
    narrow["SETTINGS"] = "default"
    subprocess.run([RUN, tmp_path, "intelmpi", "mpich"], env=clean_env | narrow, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    rows, profiled = results["rows"][:6], results["rows"][6:]
    assert [{"cross_us", "copy_us"} <= row.keys() for row in profiled] == [True] * 3
    assert [(row["collective"], row["input"], row["bytes"]) for row in rows] == [
        (collective, kind, 1024)
        for collective in ("reduce-scatter", "broadcast", "all-to-all")
        for kind in ("rewritten", "untouched")
    ]
    assert all({"ratio", "onehop_p99_us", "p99_us"} <= row.keys() for row in rows)
    assert results["left_out"] == ["intelmpi, which is not installed"]
    assert [{"bf16", "fp16"} <= row.keys() for row in results["types"]] == [True]
