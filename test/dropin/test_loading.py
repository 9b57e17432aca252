"""Every way in which a program comes by its NCCL, and `onehop-run --nccl`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dropin_jobs import Process, compile_library

BY_PATH = Path(__file__).parent / "by_path.py"
UNUSED = "the drop-in met no NCCL"
EXTENSION = """import ctypes, sys
words = [word.encode() for word in sys.argv[1:]]
sys.exit(ctypes.CDLL(sys.argv[1]).main(len(words), (ctypes.c_char_p * len(words))(*words)))"""
FIRST_CALL = """import ctypes, sys
nccl = ctypes.CDLL(sys.argv[1] or None)
nccl.ncclGetLastError.restype = ctypes.c_char_p
print(eval(sys.argv[2]), nccl.ncclGetLastError(None).decode())"""


def run(env, *command):
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return Process(done.returncode, done.stdout, done.stderr)


def renamed(source, target):
    """A copy that has or needs another name for NCCL, as a repaired wheel does."""
    target.write_bytes(source.read_bytes().replace(b"libnccl.so.2\0", b"libn-0f.so.2\0"))
    return target


@pytest.fixture
def launcher(build):
    return build / "bin/onehop-run"


@pytest.mark.parametrize("is_renamed", [False, True])
def test_an_extension_keeps_the_nccl_that_it_loaded_privately(jobs, build, tmp_path, is_renamed):
    extension = build / "test/dropin/app.so"
    if is_renamed:
        extension = renamed(extension, tmp_path / "app.so")
        renamed(build / "sim/libnccl.so.2", tmp_path / "libn-0f.so.2")
    env = {"LD_LIBRARY_PATH": f"{build}/sim:{tmp_path}"}
    done = jobs.run("answers", program=[sys.executable, "-c", EXTENSION, extension], env=env)
    assert [(one.ours, one.by_nccl) for one in done] == [(8, 8)] * 2


def test_with_no_preload_a_program_may_open_the_library_for_paths(jobs, build):
    done = run(jobs.env, sys.executable, BY_PATH, build / "lib/libonehop-nccl-path.so")
    assert (done.out, done.ours, done.by_nccl) == ("2 42.0\n" * 2, 2, 0)


@pytest.mark.parametrize("opened", ["libnccl.so.2", "{shipped}", "{lib}/libonehop-nccl-path.so"])
def test_a_program_that_opens_nccl_itself_is_reached(jobs, build, launcher, tmp_path, opened):
    shipped = shutil.copy(build / "sim/libnccl.so.2", tmp_path)
    opened = opened.format(shipped=shipped, lib=build / "lib")
    env = jobs.env | {"LD_DEBUG": "libs"}
    done = run(env, launcher, "--nccl", sys.executable, BY_PATH, opened, shipped)
    assert (done.out, done.ours, done.by_nccl) == ("2 42.0\n" * 2, 2, 0)
    assert re.findall(r"calling init: (\S*libnccl\S*)", done.log) == [shipped]
    assert UNUSED not in done.log


def test_a_second_nccl_is_left_alone_with_a_warning(jobs, build, launcher, tmp_path):
    second = shutil.copy(build / "sim/libnccl.so.2", tmp_path)
    done = run(
        jobs.env, launcher, "--nccl", sys.executable, BY_PATH, second, "libnccl.so.2", "alone"
    )
    assert (done.out, done.ours, done.by_nccl) == ("2 42.0\n" * 2, 0, 2)
    assert "NCCL count: ncclBcast 2" in done.log
    assert done.log.count("a second NCCL") == 1


def test_an_extension_that_is_linked_to_a_second_nccl_is_refused(jobs, build, tmp_path):
    extension = renamed(build / "test/dropin/app.so", tmp_path / "app.so")
    renamed(build / "sim/libnccl.so.2", tmp_path / "libn-0f.so.2")
    program = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libnccl.so.2'); " + EXTENSION]
    env = {"LD_LIBRARY_PATH": f"{build}/sim:{tmp_path}"}
    [one] = jobs.run("nothing", 1, program=[*program, extension], env=env, statuses={0: 1})
    assert re.search("last error: onehop: .*app.so is linked to a second NCCL", one.log)


def test_other_lookups_answer_as_if_from_their_caller(launcher, clean_env, tmp_path):
    source = """#include <dlfcn.h>
        #include <stdio.h>
        int getppid(void) { return 0; }
        __attribute__((constructor)) static void show(void)
        { printf("%d\\n", dlsym((void *)-1 /* RTLD_NEXT */, "getppid") == (void *)getppid); }"""
    library = compile_library(source, tmp_path / "next.so")
    done = run(
        clean_env, launcher, "--nccl", "sh", "-c", f'LD_PRELOAD="$LD_PRELOAD:{library}" env true'
    )
    assert set(done.out.split()) == {"0"}


@pytest.mark.parametrize(
    "command",
    [
        ["true"],
        ["sh", "-c", "env true; env true"],
        ["-n", "2", "true"],
        [sys.executable, "-c", "0"],
    ],
)
def test_a_job_that_met_no_nccl_says_so_once(launcher, clean_env, command):
    done = run(clean_env, launcher, "--nccl", *command)
    assert done.status == 0 and done.log.count(UNUSED) == 1


@pytest.mark.parametrize("starter", [["sh", "-c", '"$@"; env true', "sh"], ["-n", "1"]])
def test_it_is_silent_if_any_process_of_the_job_has(jobs, launcher, starter):
    done = run(jobs.env, launcher, "--nccl", *starter, sys.executable, BY_PATH, "libnccl.so.2")
    assert done.ours == 2 and UNUSED not in done.log


@pytest.mark.parametrize(("library", "lines"), [("libcuda.so.1", 1), ("libm.so.6", 0)])
def test_with_no_launcher_each_process_that_uses_cuda_says_so(jobs, build, library, lines):
    env = jobs.env | {"LD_PRELOAD": str(build / "lib/libonehop-nccl.so")}
    done = run(env, sys.executable, "-c", f"import ctypes; ctypes.CDLL('{library}')")
    assert done.log.count(UNUSED) == lines


@pytest.mark.parametrize("name", ["libonehop-nccl.so", "libonehop-nccl-path.so"])
def test_it_never_takes_itself_for_nccl(build, clean_env, tmp_path, name):
    (tmp_path / "libnccl.so.2").symlink_to(build / "lib" / name)
    env = clean_env | {"LD_LIBRARY_PATH": f"{tmp_path}:{build}/lib"}
    done = run(env, sys.executable, "-c", FIRST_CALL, "libnccl.so.2", "nccl.ncclGroupStart()")
    assert re.match("2 onehop: ncclGroupStart needs .* no libnccl.so.2 was found", done.out)


def test_a_function_that_the_applications_nccl_lacks_is_an_error(clean_env, launcher, tmp_path):
    compile_library(
        "int ncclGetVersion(int *it) { *it = 22304; return 0; }", tmp_path / "libnccl.so.2"
    )
    env = clean_env | {"LD_LIBRARY_PATH": str(tmp_path)}
    call = "nccl.ncclSignal(0, 0, 0, 0, None, None)"
    done = run(env, launcher, "--nccl", sys.executable, "-c", FIRST_CALL, "", call)
    assert re.match(r"5 onehop: .* has no ncclSignal", done.out)


def test_the_preload_needs_only_the_c_library_and_exports_little(build, clean_env):
    library = build / "lib/libonehop-nccl.so"
    needed = re.findall(r"NEEDED\s+(\S+)", run(clean_env, "objdump", "-p", library).out)
    assert [name for name in needed if not name.startswith("ld-")] == ["libc.so.6"]
    names = run(clean_env, "nm", "-D", "--defined-only", "-j", library).out.split()
    assert "ncclGetVersion" not in names
    assert {name for name in names if not name.startswith("nccl")} == {"dlsym", "_exit"}


def test_without_n_the_program_replaces_the_launcher_and_has_no_rank(launcher, clean_env):
    script = 'echo "$$ [$ONEHOP_RANK$ONEHOP_WORLD_SIZE$ONEHOP_JOB] $0"; exit 9'
    process = subprocess.Popen(
        [launcher, "--nccl", "sh", "-c", script, "-n"], env=clean_env, stdout=subprocess.PIPE
    )
    assert process.communicate()[0].decode() == f"{process.pid} [] -n\n"
    assert process.returncode == 9
    missing = run(clean_env, launcher, "--nccl", "no-such-program")
    assert missing.status == 127 and "cannot run no-such-program" in missing.log


def test_with_n_every_rank_gets_it(build, launcher, clean_env):
    done = run(clean_env, launcher, "-n", "2", "--nccl", "printenv", "LD_PRELOAD")
    assert done.out.split() == [str(build.resolve() / "lib/libonehop-nccl.so")] * 2


@pytest.mark.parametrize(
    ("before", "after"),
    [("libm.so.6", "libm.so.6:@"), ("libm.so.6 libnccl.so.2", "libm.so.6 @:libnccl.so.2")],
)
def test_other_preloads_are_kept_and_an_nccl_comes_after_ours(jobs, build, launcher, before, after):
    done = run(jobs.env | {"LD_PRELOAD": before}, launcher, "--nccl", "printenv", "LD_PRELOAD")
    assert done.out.strip() == after.replace("@", str(build.resolve() / "lib/libonehop-nccl.so"))


@pytest.mark.parametrize(("folder", "cause"), [("bare", "needs .*/bare/lib/"), ("a:b", "a colon")])
def test_a_drop_in_that_cannot_be_preloaded_is_refused(build, clean_env, tmp_path, folder, cause):
    (tmp_path / folder / "bin").mkdir(parents=True)
    launcher = shutil.copy(build / "bin/onehop-run", tmp_path / folder / "bin")
    if folder != "bare":
        (tmp_path / folder / "lib").symlink_to(build / "lib")
    done = run(clean_env, launcher, "--nccl", "true")
    assert done.status == 125 and re.search(cause, done.log)
