"""What a user gets from `make install` and `make dist`, and from a build with no nvcc."""

import re
import shlex
import shutil
import subprocess

import pytest
from commands import QUICK_BUILD, ROOT, output

NVCC = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


@pytest.mark.parametrize("compiler", [["cc", "-std=c11"], ["c++", "-x", "c++"]])
def test_an_example_builds_by_pkg_config_and_runs(staged, clean_env, tmp_path, compiler):
    prefix = staged / "opt/x"
    env = clean_env | {
        "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig"),
        "PKG_CONFIG_SYSROOT_DIR": str(staged),
        "LD_LIBRARY_PATH": str(prefix / "lib"),
    }
    flags = shlex.split(output("pkg-config", "--cflags", "--libs", "onehop", env=env))
    source = ROOT / "examples/launcher.c"
    output(*compiler, "-Wall", "-Werror", source, "-o", tmp_path / "example", *flags)
    printed = output(prefix / "bin/onehop-run", "-n", "3", tmp_path / "example", env=env)
    assert len(printed.splitlines()) == 3


def test_a_cmake_project_finds_the_package(staged, clean_env, tmp_path):
    prefix = staged / "opt/x"
    shutil.copy(ROOT / "examples/launcher.c", tmp_path)
    shutil.copy(ROOT / "examples/CMakeLists.txt", tmp_path)
    output("cmake", "-S", tmp_path, "-B", tmp_path / "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path / "out")
    printed = output(prefix / "bin/onehop-run", "-n", "2", tmp_path / "out/launcher", env=clean_env)
    assert printed.count("the sums are 2 and 1") == 2


def test_a_program_on_the_cuda_runtime_builds_and_runs(staged, build, clean_env, tmp_path):
    if not (build / "sim/libcudart.so.13").exists():
        pytest.skip("this build has no simulated runtime")
    prefix = staged / "opt/x"
    program = tmp_path / "runtime"
    paths = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lonehop"]
    nvcc = [NVCC, "-Werror", "all-warnings"]
    output(*nvcc, "-cudart", "shared", ROOT / "examples/runtime.cu", "-o", program, *paths)
    env = clean_env | {"LD_LIBRARY_PATH": f"{build}/sim:{prefix}/lib"}
    printed = output(prefix / "bin/onehop-run", "-n", "3", program, env=env)
    assert printed.count("the last sum is 21504") == 3


@pytest.fixture
def run_matvec(staged, build, clean_env, tmp_path):
    """Builds the example outside the checkout, and runs it on four simulated GPUs."""
    if not (build / "sim/libcudart.so.13").exists():
        pytest.skip("this build has no simulated runtime")
    source = shutil.copy(ROOT / "examples/matvec.cu", tmp_path)

    def run(*flags):
        output(NVCC, "-Werror", "all-warnings", "-cudart", "shared", source, *flags, cwd=tmp_path)
        return subprocess.run(
            [tmp_path / "a.out", "4", "333", "72", "2"],
            env=clean_env | {"LD_LIBRARY_PATH": f"{build}/sim:{staged}/opt/x/lib"},
            capture_output=True,
            text=True,
        )

    return run


def test_a_kernel_that_ends_in_an_all_reduce_builds_and_runs(staged, clean_env, run_matvec):
    env = clean_env | {
        "PKG_CONFIG_PATH": str(staged / "opt/x/lib/pkgconfig"),
        "PKG_CONFIG_SYSROOT_DIR": str(staged),
    }
    done = run_matvec(*shlex.split(output("pkg-config", "--cflags", "--libs", "onehop", env=env)))
    assert "333 x 72 on each of 4 ranks is right" in done.stdout, done.stderr


def test_a_library_refuses_a_kernel_of_another_header(staged, run_matvec, tmp_path):
    """The other header is what a build of a changed protocol would install."""
    other = tmp_path / "other"
    for folder in ("include", "kernels"):
        shutil.copytree(ROOT / folder, other / folder)
    shutil.copy(ROOT / "Makefile", other)
    layout = other / "include/onehop/detail/arguments.h"
    layout.write_text(layout.read_text().replace("OH_LINE_VECTORS 8", "OH_LINE_VECTORS 16"))
    output("make", "BUILD=build", "build/include/onehop/detail/digest.h", cwd=other)
    headers = [f"-I{other}/include", f"-I{other}/build/include"]
    done = run_matvec(*headers, f"-L{staged}/opt/x/lib", "-lonehop")
    assert done.returncode == 1
    assert "built with another onehop/device.cuh" in done.stderr


def test_the_interface_is_the_recorded_one(staged):
    prefix = staged / "opt/x"
    if ".debug_info" not in output("readelf", "-S", prefix / "lib/libonehop.so"):
        pytest.skip("abidiff needs a build with -g")
    options = ["--harmless", "--no-architecture", "--exported-interfaces-only"]
    private = ["--headers-dir2", prefix / "include", "--drop-private-types"]
    output(
        "abidiff", *options, *private, ROOT / "test/install/onehop.abi", prefix / "lib/libonehop.so"
    )


def test_the_installed_launcher_finds_the_installed_drop_in(build, staged, clean_env):
    if not (build / "lib/libonehop-nccl.so").exists():
        pytest.skip("this build has no NCCL drop-in")
    prefix = (staged / "opt/x").resolve()
    maps = output(prefix / "bin/onehop-run", "--nccl", "cat", "/proc/self/maps", env=clean_env)
    assert f"{prefix}/lib/libonehop-nccl.so" in maps


def test_the_library_exports_the_header_and_needs_libc_alone(staged):
    library = staged / "opt/x/lib/libonehop.so"
    header = (ROOT / "include/onehop.h").read_text()
    declared = set(re.findall(r"^\w[\w ]*[ *](onehop_\w+)\(", header, re.MULTILINE))
    exported = set(re.findall(r" T (\w+)", output("nm", "-D", "--defined-only", library)))
    assert exported == declared
    needed = re.findall(r"NEEDED\s+(\S+)", output("objdump", "-p", library))
    assert [name for name in needed if not name.startswith("ld-")] == ["libc.so.6"]


@pytest.mark.timeout(600)
def test_the_archive_installs_without_nvcc_says_so_and_serves_the_cpu(clean_env, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("make dist needs a git checkout")
    archive = output("make", "-s", "dist", f"BUILD={tmp_path}", cwd=ROOT).split()[-1]
    output("tar", "-xf", archive, cwd=tmp_path)
    source = archive.removesuffix(".tar.gz")
    settings = [*QUICK_BUILD, f"DESTDIR={tmp_path}", "PREFIX="]
    printed = output("make", "install", *settings, cwd=source)
    assert "CPU back end only" in printed
    bench = [tmp_path / "bin/onehop-bench", "-n", "2", "--elements", "64"]
    assert "is right" in output(*bench, env=clean_env)
    refused = subprocess.run(
        [*bench, "--device", "cuda"], capture_output=True, text=True, env=clean_env
    )
    assert refused.returncode != 0
    assert "nvcc" in refused.stderr


@pytest.mark.parametrize("program", ["onehop-bench", "onehop-probe", "onehop-run"])
def test_a_manual_page_has_every_option_of_the_help(staged, program):
    page = (staged / f"opt/x/share/man/man1/{program}.1").read_text().replace("\\-", "-")
    options = re.findall(r"--[a-z-]+", output(staged / "opt/x/bin" / program, "--help"))
    assert len(options) > 4 and [option for option in options if option not in page] == []


def test_without_help2man_all_but_the_manual_pages_is_installed(tmp_path):
    plan = output("make", "-n", "install", "HELP2MAN=", f"BUILD={tmp_path}", cwd=ROOT)
    assert (
        "the manual pages are left out" in plan and "pkgconfig" in plan and "share/man" not in plan
    )


def plan_with_nvcc(release, folder, *arguments):
    nvcc = folder / "nvcc"
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return output("make", "-n", f"NVCC={nvcc}", f"BUILD={folder}", *arguments, cwd=ROOT)


@pytest.mark.parametrize("goal", ["gpu-check-folder", "examples"])
def test_with_cuda_12_programs_for_real_gpus_need_no_simulator(tmp_path, goal):
    plan = plan_with_nvcc("12.8", tmp_path, goal)
    assert "fatbin" in plan and "libcuda.so.1" not in plan


def test_with_cuda_12_make_test_is_for_the_cpu_and_says_why(tmp_path):
    plan = plan_with_nvcc("12.8", tmp_path, "MAKE=true", "test")
    assert "is release 12.8. This tests the CPU back end" in plan
    assert plan.count(f"NVCC= BUILD={tmp_path}/cpu") == 2


def test_the_tests_compile_without_cuda(tmp_path):
    settings = ["NVCC=", "MAKE=true", "CC=cc", "WERROR=1", "CFLAGS=-fsyntax-only"]
    plan = output("make", "-n", *settings, f"BUILD={tmp_path}", "test-builds", cwd=ROOT)
    commands = re.findall(r"^(cc .*) -MMD -MP -c (test/\S+)", plan, re.MULTILINE)
    assert len(commands) > 40
    for compiler, source in commands:
        output(*shlex.split(compiler), source, cwd=ROOT)


def test_an_nvcc_that_is_too_old_gives_a_cpu_build_and_says_why(tmp_path):
    plan = plan_with_nvcc("12.2", tmp_path)
    assert "is release 12.2, and the kernels need 12.4 or later, so this build has the CPU" in plan
    assert "OH_WITH_CUDA" not in plan and "fatbin" not in plan
