"""The folder of `make gpu-check`, copied elsewhere and run on the simulator's one-GPU machine."""

import re
import shutil
import subprocess

import pytest

FOLDER_LIMIT = 48 << 20


@pytest.fixture(scope="module")
def folder(build, tmp_path_factory):
    return shutil.copytree(build / "gpu-check", tmp_path_factory.mktemp("a folder") / "gpu-check")


@pytest.fixture
def one_gpu(simulator, clean_env):
    clean_env.pop("TORCH_PYTHON", None)
    return clean_env | simulator | {"CUDASIM_MACHINE": "h100x1"}


def run(folder, env, *arguments):
    done = subprocess.run([folder / "run", *arguments], env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    verdicts = re.findall(r"^(PASS|FAIL|SKIP) +(\S+)", done.stdout, re.MULTILINE)
    return done, {name: verdict for verdict, name in verdicts}


def test_the_folder_is_small_and_needs_only_the_c_library(folder):
    assert sum(path.stat().st_size for path in folder.rglob("*")) < FOLDER_LIMIT
    for program in ("conformance", "onehop-bench", "onehop-probe", "test_cpu_kernels"):
        dynamic = subprocess.check_output(["readelf", "-d", folder / program], text=True)
        needed = set(re.findall(r"NEEDED.*\[(.*)\]", dynamic))
        missing = {name for name in needed if not (folder / "lib" / name).exists()}
        assert all(re.match(r"lib(c|m|dl|rt|pthread)\.so|ld-linux", name) for name in missing)


@pytest.mark.timeout(600)
def test_every_step_passes_or_says_why_it_is_skipped(folder, one_gpu, tmp_path):
    report = tmp_path / "report.txt"
    done, verdicts = run(folder, one_gpu, "--scaled-down", "--report", report)
    assert done.returncode == 0

    skipped = {name for name, verdict in verdicts.items() if verdict == "SKIP"}
    expected = {"probe/nvidia-smi", "one-process/multicast", "sanitizer", "huge", "drop-in/torch"}
    expected |= {"pytorch", "example", "beside-peers", "cpu-cores"}  # Other suites run these.
    assert {name for name in skipped if "/fabric/" not in name} == expected
    assert verdicts["processes/fabric/one-shot"] == "SKIP"
    assert verdicts["processes/ipc/two-shot"] == verdicts["benchmark/2-ranks"] == "PASS"
    assert verdicts["one-grid"] == verdicts["sweep/2-ranks"] == "PASS"
    assert verdicts["device/tests"] == verdicts["device/matvec/2-ranks"] == "PASS"
    assert "NOT_PERMITTED" in report.read_text()
    assert "two-shot host" in report.read_text()


def test_a_mode_that_the_machine_should_have_and_lacks_is_a_failure(folder, one_gpu):
    broken = one_gpu | {"CUDASIM_FAIL": "cuIpcOpenMemHandle"}
    done, verdicts = run(folder, broken, "--scaled-down", "Processes")
    assert done.returncode == 1
    assert {name for name, verdict in verdicts.items() if verdict == "FAIL"} == {
        "processes/ipc/one-shot",
        "processes/ipc/two-shot",
    }
    assert "cuIpcOpenMemHandle" in done.stdout


def test_with_no_gpu_the_steps_are_skipped_and_the_run_is_no_pass(folder, clean_env):
    done, verdicts = run(folder, clean_env | {"CUDA_VISIBLE_DEVICES": ""}, "processes", "huge")
    assert (done.returncode, verdicts) == (77, {"processes": "SKIP", "huge": "SKIP"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["benchmarks"], '"benchmarks"'),
        (["--budget", "8m"], '"8m"'),
        (["--fast"], "--fast"),
        (["--report", "/nonexistent/report"], "report"),
    ],
)
def test_bad_usage_is_refused_by_name(folder, clean_env, arguments, cause):
    done, _ = run(folder, clean_env, *arguments)
    assert done.returncode == 2
    assert cause in done.stderr
