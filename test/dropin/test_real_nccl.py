"""The drop-in over NVIDIA's own libnccl.so.2, as far as that goes with no GPU.
ONEHOP_TEST_NCCL may name the folder of one more."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def packaged():
    found = importlib.util.find_spec("nvidia.nccl")
    return Path(next(iter(found.submodule_search_locations))) if found else Path("/nonexistent")


FOLDERS = {
    "system": [*Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")).glob("lib*")]
    + [*Path("/usr/lib").glob("*-linux-gnu")],
    "packaged": [packaged() / "lib"],
}
if "ONEHOP_TEST_NCCL" in os.environ:
    FOLDERS["named"] = [Path(os.environ["ONEHOP_TEST_NCCL"])]


def exported(library):
    listed = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" [TW] (\w+)", listed))


@pytest.mark.parametrize("which", FOLDERS)
def test_every_symbol_resolves_and_the_answers_are_nccls(which, build, clean_env):
    files = (folder / "libnccl.so.2" for folder in FOLDERS[which])
    real = next((file for file in files if file.exists()), None)
    if not real:
        pytest.skip(f"there is no {which} NCCL")
    symbols = exported(real)
    drop_in = build / "lib/libonehop-nccl.so"
    env = clean_env | {
        "LD_LIBRARY_PATH": str(real.parent),
        "CUDA_VISIBLE_DEVICES": "",
        "NCCL_SOCKET_IFNAME": "lo",
    }

    def ask(library, **more):
        command = [sys.executable, HERE / "ask_nccl.py", library, *symbols]
        return json.loads(subprocess.check_output(command, env=env | more))

    plain = ask(real)
    assert len(symbols) > 50 and plain["answers"]["has_id"]
    assert plain["answers"]["version"] >= 21800
    by_path = build / "lib/libonehop-nccl-path.so"
    wrapped = exported(drop_in)
    for through in (
        ask(by_path),
        ask(by_path, LD_PRELOAD=str(drop_in)),
        ask("-", LD_PRELOAD=str(drop_in)),
        ask("libnccl.so.2", LD_PRELOAD=str(drop_in)),
    ):
        assert through["answers"] == plain["answers"]
        for name in symbols:
            assert Path(through["files"][name]).samefile(drop_in if name in wrapped else real)


def shape(parameter):
    """How an argument is passed."""
    if "*" in parameter or re.search(r"Comm_t|_comm\b|Stream_t|Window_t", parameter):
        return "pointer"
    if re.search("UniqueId|nccl_id", parameter):
        return "id"
    return "size" if "size_t" in parameter else "int"


def shapes(parameters):
    return [shape(one) for one in parameters.split(",") if one.strip() not in ("", "void")]


def test_the_wrappers_fit_the_newest_header_and_cover_what_enqueues_or_creates(build):
    header = packaged() / "include/nccl.h"
    if not header.exists():
        pytest.skip("there is no packaged NCCL")
    text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
    declared = dict(
        re.findall(r"^(?:ncclResult_t|const char\*) +nccl(\w+)\((.*?)\);", text, re.M | re.S)
    )
    ours = (HERE.parents[1] / "host/adapter/nccl/wrapped.h").read_text()
    listed = dict(re.findall(r"X\([\w *]+, (\w+), (.*?)\)", ours, re.DOTALL))

    # That one is declared with the device API.
    assert set(listed) - set(declared) == {"DevCommCreate"}
    for name in set(listed) & set(declared):
        assert shapes(listed[name]) == shapes(declared[name]), name
    needed = {
        f"nccl{name}"
        for name, given in declared.items()
        if re.search(r"cudaStream_t|ncclComm_t ?\*", given)
    }
    assert len(needed) > 25 and needed <= exported(build / "lib/libonehop-nccl.so")
    version = int(re.search(r"NCCL_VERSION_CODE (\d+)", text)[1])
    assert version < int(re.search(r"FIRST_UNKNOWN (\d+)", ours)[1]) <= version + 100
