"""Every way in which a program comes by its NCCL, and `onehop-run --nccl`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dropin_jobs import Process

BY_PATH = Path(__file__).parent / "by_path.py"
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
    assert [(one.ours, one.by_nccl) for one in done] == [(7, 6)] * 2


def test_a_program_that_opens_nccl_by_path_needs_only_that_path(jobs, build):
    env = jobs.env | {"VLLM_NCCL_SO_PATH": str(build / "lib/libonehop-nccl-path.so")}
    done = run(env, sys.executable, BY_PATH)
    assert (done.out, done.ours, done.by_nccl) == ("2 42.0\n" * 2, 2, 0)


def test_one_command_serves_both_doors_with_the_nccl_loaded_first(jobs, build, launcher, tmp_path):
    shipped = shutil.copy(build / "sim/libnccl.so.2", tmp_path)
    done = run(
        jobs.env | {"LD_DEBUG": "libs"}, launcher, "--nccl", sys.executable, BY_PATH, shipped
    )
    assert (done.out, done.ours, done.by_nccl) == ("2 42.0\n" * 2, 2, 0)
    assert re.findall(r"calling init: (\S*libnccl\S*)", done.log) == [shipped]


@pytest.mark.parametrize("name", ["libonehop-nccl.so", "libonehop-nccl-path.so"])
def test_it_never_takes_itself_for_nccl(build, clean_env, tmp_path, name):
    (tmp_path / "libnccl.so.2").symlink_to(build / "lib" / name)
    env = clean_env | {"LD_LIBRARY_PATH": f"{tmp_path}:{build}/lib"}
    done = run(env, sys.executable, "-c", FIRST_CALL, "libnccl.so.2", "nccl.ncclGroupStart()")
    assert re.match("2 onehop: ncclGroupStart needs .* no libnccl.so.2 was found", done.out)


def test_a_function_that_the_applications_nccl_lacks_is_an_error(jobs, launcher):
    call = "nccl.ncclSignal(0, 0, 0, 0, None, None)"
    done = run(jobs.env, launcher, "--nccl", sys.executable, "-c", FIRST_CALL, "", call)
    assert re.match(r"5 onehop: .* has no ncclSignal", done.out)


def test_the_preload_needs_only_the_c_library_and_exports_only_nccls_names(build, clean_env):
    library = build / "lib/libonehop-nccl.so"
    needed = re.findall(r"NEEDED\s+(\S+)", run(clean_env, "objdump", "-p", library).out)
    assert [name for name in needed if not name.startswith("ld-")] == ["libc.so.6"]
    names = run(clean_env, "nm", "-D", "--defined-only", "-j", library).out.split()
    assert "ncclGetVersion" not in names and all(name.startswith("nccl") for name in names)


def test_without_n_the_program_replaces_the_launcher_and_has_no_rank(launcher, clean_env):
    script = 'echo "$$ [$ONEHOP_RANK$ONEHOP_WORLD_SIZE$ONEHOP_JOB] $0"; exit 9'
    process = subprocess.Popen(
        [launcher, "--nccl", "sh", "-c", script, "-n"], env=clean_env, stdout=subprocess.PIPE
    )
    assert process.communicate()[0].decode() == f"{process.pid} [] -n\n"
    assert process.returncode == 9
    missing = run(clean_env, launcher, "--nccl", "no-such-program")
    assert missing.status == 127 and "cannot run no-such-program" in missing.log


def test_with_n_every_rank_gets_all_three_variables(build, launcher, clean_env):
    names = ["LD_PRELOAD", "VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH"]
    done = run(clean_env, launcher, "-n", "2", "--nccl", "printenv", *names)
    lib = (build / "lib").resolve()
    expected = [f"{lib}/libonehop-nccl.so"] * 2 + [f"{lib}/libonehop-nccl-path.so"] * 4
    assert sorted(done.out.split()) == sorted(expected)


@pytest.mark.parametrize(
    ("before", "after"),
    [("libm.so.6", "libm.so.6:@"), ("libm.so.6 libnccl.so.2", "libm.so.6 @:libnccl.so.2")],
)
def test_other_preloads_are_kept_and_an_nccl_comes_after_ours(jobs, build, launcher, before, after):
    done = run(jobs.env | {"LD_PRELOAD": before}, launcher, "--nccl", "printenv", "LD_PRELOAD")
    assert done.out.strip() == after.replace("@", str(build.resolve() / "lib/libonehop-nccl.so"))


def test_an_nccl_that_the_user_chose_for_an_engine_is_kept_with_a_warning(launcher, clean_env):
    env = clean_env | {"VLLM_NCCL_SO_PATH": "/my/libnccl.so.2"}
    done = run(env, launcher, "--nccl", "printenv", "VLLM_NCCL_SO_PATH")
    assert done.out == "/my/libnccl.so.2\n" and "VLLM_NCCL_SO_PATH is set" in done.log


@pytest.mark.parametrize(("folder", "cause"), [("bare", "needs .*/bare/lib/"), ("a:b", "a colon")])
def test_a_drop_in_that_cannot_be_preloaded_is_refused(build, clean_env, tmp_path, folder, cause):
    (tmp_path / folder / "bin").mkdir(parents=True)
    launcher = shutil.copy(build / "bin/onehop-run", tmp_path / folder / "bin")
    if folder != "bare":
        (tmp_path / folder / "lib").symlink_to(build / "lib")
    done = run(clean_env, launcher, "--nccl", "true")
    assert done.status == 125 and re.search(cause, done.log)
