"""What onehop looks up at run time, or declares by hand, against NVIDIA's headers and libraries."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TOOLKIT = Path(os.environ.get("CUDA_HOME") or "/nonexistent")
PACKAGED_NCCL = Path(sysconfig.get_path("purelib")) / "nvidia/nccl"
SYSTEM = [Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu")]
LIBRARIES = {
    "cu": ["stubs/libcuda.so", "libcuda.so.1"],
    "nvml": ["stubs/libnvidia-ml.so", "libnvidia-ml.so.1"],
    "nccl": ["libnccl.so.2"],
}
NCCL_TYPES = {
    "I8": "Int8", "U8": "Uint8", "I32": "Int32", "U32": "Uint32", "I64": "Int64", "U64": "Uint64",
    "F16": "Float16", "F32": "Float32", "F64": "Float64", "BF16": "Bfloat16",
    "F8E4M3": "Float8e4m3", "F8E5M2": "Float8e5m2",
    "SUM": "Sum", "PROD": "Prod", "MAX": "Max", "MIN": "Min", "AVG": "Avg",
}  # fmt: skip


def product_text():
    """The drop-in wraps functions of NCCLs newer than any here, and has its own test. So has
    the lookup of NCCL's environment plug-in, whose symbols are not NCCL's."""
    files = [path for top in ("host", "bench", "tools") for path in (ROOT / top).rglob("*.[ch]")]
    others = {"adapter", "nccl_settings.c"}
    return "\n".join(path.read_text() for path in files if others.isdisjoint(path.parts))


def in_table(prefix):
    header = (ROOT / f"host/driver/{'cuda' if prefix == 'cu' else prefix}.h").read_text()
    pattern = r"^ +X\((\w+), \d+\)" if prefix == "cu" else r"^ +X\([\w *]+, (\w+),"
    names = re.findall(pattern, header, re.MULTILINE)
    assert len(names) == len(re.findall(r"^ +X\(", header, re.MULTILINE)) > 10
    return names


def looked_up(prefix):
    by_hand = re.findall(rf'dlsym\([^,]+,\s*"({prefix}[A-Z]\w+)"', product_text())
    return {prefix + name for name in in_table(prefix)} | set(by_hand)


def hold(claims, headers, folders):
    """Compiles each claim as a static_assert, so a failure lists those that are false."""
    source = "".join(f"#include <{name}>\n" for name in ["alike.hpp", *headers])
    source += "".join(f'static_assert({claim}, "");\n' for claim in claims)
    includes = [f"-I{folder}" for folder in [HERE, ROOT / "include", ROOT / "host", *folders]]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-", *includes]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    lines = source.splitlines()
    false = [lines[int(n) - 1] for n in re.findall(r"<stdin>:(\d+):\d+: error", done.stderr)]
    assert done.returncode == 0, "\n".join(false) or done.stderr


def signatures(prefix):
    return [
        f"alike<decltype(oh_{prefix}_table::{name}), decltype(&{prefix}{name})>()"
        for name in in_table(prefix)
    ]


@pytest.mark.parametrize("prefix", LIBRARIES)
def test_the_real_library_exports_every_symbol(prefix):
    folders = [Path(p) for p in os.environ.get("ONEHOP_TEST_LIBRARIES", "").split(":") if p]
    folders += [TOOLKIT / "lib64", PACKAGED_NCCL / "lib", *SYSTEM]
    found = [f / name for f in folders for name in LIBRARIES[prefix] if (f / name).exists()]
    if not found:
        pytest.skip(f"no {LIBRARIES[prefix][-1]} or stub here, or in ONEHOP_TEST_LIBRARIES")
    for library in found:
        listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
        assert looked_up(prefix) - set(re.findall(r" [TW] (\w+)", listing)) == set(), library


def test_nvml_is_declared_as_in_its_header(build):
    ours = (ROOT / "host/driver/nvml.h").read_text()
    constants = re.findall(r"^ +OH_(NVML_\w+) =", ours, re.MULTILINE)
    structs = re.findall(r"/\* (nvml\w+_t)[^*]*\*/\ntypedef struct \{(.*?)\n\} (\w+);", ours, re.S)
    assert len(constants) == len(re.findall(r" = \w+,", ours))
    assert len(structs) == 3

    # nvml.h names only the newest version of this struct in the function that takes them all.
    claims = [claim for claim in signatures("nvml") if "FabricInfoV" not in claim]
    claims += [
        "alike<int (*)(oh_nvml_device, void *), decltype(&nvmlDeviceGetGpuFabricInfoV)>()",
        "OH_NVML_FABRIC_VERSION == nvmlGpuFabricInfo_v2",
    ]
    claims += [f"(long)OH_{name} == (long){name}" for name in constants]
    for theirs, body, name in structs:
        body = re.sub(r"\{.*?\}", "", body, flags=re.S)
        claims.append(f"sizeof({name}) == sizeof({theirs})")
        members = re.findall(r"(\w+)(?:\[\d+\])?[,;]", body)
        claims += [f"SAME_MEMBER({name}, {theirs}, {member})" for member in members]
    hold(claims, ["nvml.h", "driver/nvml.h"], [build / "include"])


@pytest.mark.parametrize("home", [TOOLKIT, PACKAGED_NCCL], ids=["toolkit", "package"])
def test_nccl_is_declared_as_in_its_header(home):
    if not (home / "include/nccl.h").exists() or not TOOLKIT.exists():
        pytest.skip(f"it needs {home}/include/nccl.h, and the toolkit's headers")
    text = product_text()
    claims = signatures("nccl") + [
        "OH_NCCL_SUCCESS == (int)ncclSuccess && OH_NCCL_IN_PROGRESS == (int)ncclInProgress",
        "alignof(oh_nccl_id) == alignof(ncclUniqueId)",
        "OH_NCCL_OLDEST == NCCL_VERSION(2, 18, 0)",
        "OH_NCCL_FIRST_WITH_FP8 == NCCL_VERSION(2, 24, 0)",
    ]
    claims += [f"(int)ONEHOP_{ours} == (int)nccl{theirs}" for ours, theirs in NCCL_TYPES.items()]
    for member, symbol in re.findall(r'(\w+) = dlsym\([^,]+,\s*"(nccl\w+)"', text):
        [(result, arguments)] = re.findall(rf"(int) \(\*{member}\)\((.*?)\);", text)
        claims.append(f"alike<{result} (*)({arguments}), decltype(&{symbol})>()")
    for value, name in re.findall(r"#define \w+ (\d+) /\* (NCCL_\w+) \*/", text):
        claims.append(f"{value} == {name}")
    hold(claims, ["nccl.h", "driver/nccl.h"], [home / "include", TOOLKIT / "include"])


def test_the_drop_in_reads_a_config_as_the_newest_header_lays_it_out():
    if not (PACKAGED_NCCL / "include/nccl.h").exists() or not TOOLKIT.exists():
        pytest.skip("it needs the packaged NCCL, and the toolkit's headers")
    ours = (ROOT / "host/adapter/nccl/rules.h").read_text()
    [body] = re.findall(r"typedef struct \{(.*?)\} oh_nccl_config;", ours, re.S)
    members = re.findall(r"(\w+)[,;]", body)
    claims = [f"SAME_MEMBER(oh_nccl_config, ncclConfig_t, {member})" for member in members]
    claims.append("sizeof(oh_nccl_config) == sizeof(ncclConfig_t)")
    hold(
        claims, ["nccl.h", "adapter/nccl/rules.h"], [PACKAGED_NCCL / "include", TOOLKIT / "include"]
    )


@pytest.mark.parametrize(
    "other",
    ["int (*)(long *, int)", "int (*)(int *)", "int (*)(int, int)", "int (*)(int *, float)"],
)
def test_a_signature_that_differs_is_noticed(other):
    with pytest.raises(AssertionError, match="alike"):
        hold([f"alike<int (*)(int *, int), {other}>()"], [], [])
