"""What a user gets from `make install`, and from a build with no nvcc."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def staged(build, tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    # Spelled as the build spelled it, so that nothing is built again.
    folder = build.relative_to(ROOT) if build.is_relative_to(ROOT) else build
    output("make", "install", f"BUILD={folder}", f"DESTDIR={stage}", "PREFIX=/opt/x", cwd=ROOT)
    return stage


@pytest.mark.parametrize("compiler", [["cc", "-std=c11"], ["c++", "-x", "c++"]])
def test_an_example_builds_by_pkg_config_and_runs(staged, clean_env, tmp_path, compiler):
    prefix = staged / "opt/x"
    env = clean_env | {
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "PKG_CONFIG_SYSROOT_DIR": str(staged),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    flags = output("pkg-config", "--cflags", "--libs", "onehop", env=env).split()
    source = ROOT / "examples/launcher.c"
    output(*compiler, "-Wall", "-Werror", source, "-o", tmp_path / "example", *flags)
    printed = output(prefix / "bin/onehop-run", "-n", "3", tmp_path / "example", env=env)
    assert len(printed.splitlines()) == 3


def test_the_library_exports_the_header_and_needs_libc_alone(staged):
    library = staged / "opt/x/lib/libonehop.so"
    header = (ROOT / "include/onehop.h").read_text()
    declared = set(re.findall(r"^\w[\w ]*[ *](onehop_\w+)\(", header, re.MULTILINE))
    exported = set(re.findall(r" T (\w+)", output("nm", "-D", "--defined-only", library)))
    assert exported == declared
    needed = re.findall(r"NEEDED\s+(\S+)", output("objdump", "-p", library))
    assert [name for name in needed if not name.startswith("ld-")] == ["libc.so.6"]


def test_a_build_without_nvcc_says_so_and_serves_the_cpu(clean_env, tmp_path):
    jobs = f"-j{os.cpu_count()}"
    printed = output("make", "-s", jobs, "NVCC=", "CFLAGS=-O0", f"BUILD={tmp_path}", cwd=ROOT)
    assert "CPU back end only" in printed
    bench = [tmp_path / "bin/onehop-bench", "-n", "2", "--elements", "64"]
    assert "is right" in output(*bench, env=clean_env)
    refused = subprocess.run(
        [*bench, "--device", "cuda"], capture_output=True, text=True, env=clean_env
    )
    assert refused.returncode != 0
    assert "nvcc" in refused.stderr
