import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

EAGER = ["backend", "collectives", "ordering", "tools", "failures", "joining", "hosts"]
EAGER += ["others", "bucketed", "partials", "sends", "recorder"]


def test_the_wheel_serves_every_python_and_links_no_pytorch(wheel, site):
    assert "-cp310-abi3-" in wheel.name
    assert (site / "onehop/py.typed").exists() and (site / "onehop/lib/libonehop.so.0").exists()
    dynamic = subprocess.check_output(["readelf", "-d", site / "onehop/_native.abi3.so"], text=True)
    for needed in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
        assert re.match(r"lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux", needed)


def test_the_drop_ins_paths_are_printed_without_pytorch(build, site):
    def print_paths(*options):
        command = [sys.executable, "-S", "-m", "onehop", *options]
        return subprocess.run(command, cwd=site, capture_output=True, text=True)

    done = print_paths()
    if not (build / "lib/libonehop-nccl.so").exists():
        assert done.returncode == 1 and "without nvcc" in done.stderr
        return
    paths = [site / "onehop/lib" / f"libonehop-{name}.so" for name in ("nccl", "nccl-path")]
    assert done.stdout.splitlines() == [str(path) for path in paths]
    assert print_paths("--preload").stdout == f"{paths[0]}\n"
    assert print_paths("--by-path").stdout == f"{paths[1]}\n"
    assert "ncclAllReduce" in subprocess.check_output(["nm", "-D", paths[0]], text=True)
    assert paths[1].exists()


def test_an_extension_builds_against_the_wheel(build, site, tmp_path):
    if not (build / "lib/libonehop-nccl.so").exists():
        pytest.skip("this build has no GPU kernels")
    ask = [sys.executable, "-S", "-c", "import onehop; print(*onehop.build_paths(), sep='\\n')"]
    include, library = subprocess.check_output(ask, cwd=site, text=True).splitlines()
    source = tmp_path / "extension.cu"
    source.write_text("""#include <onehop/device.cuh>
        __global__ void kernel(onehop::Handle) {}
        int call(onehop_comm *comm) { return onehop::launch(kernel, 1, 32, 0, comm, 0); }""")
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    options = ["-shared", "-Xcompiler", "-fPIC", "-Xlinker", "-zdefs", f"-I{include}"]
    linking = [f"-L{Path(library).parent}", f"-l:{Path(library).name}"]
    subprocess.run([nvcc, *options, source, *linking], cwd=tmp_path, check=True)


def test_two_ranks(run_checks):
    run_checks(2, *EAGER, "operators", "fusions")


def test_three_ranks(run_checks):
    run_checks(3, *EAGER, "operators/*[!k]", "fusions/*[!k]")  # All but opcheck, which is slow.


@pytest.mark.parametrize("ranks", ["2", "3"])
def test_pytorchs_own_suite(torch_python, ranks):
    output = torch_python(Path(__file__).parent / "pytorchs_suite.py", "onehop", ranks)
    found = int(re.search(r"^Ran (\d+) tests", output, re.M)[1])
    assert found - int(re.search(r"^OK \(skipped=(\d+)\)", output, re.M)[1]) >= 90


def test_a_spawned_script_needs_only_the_name_and_hears_of_a_killed_rank(torch_python, tmp_path):
    output = torch_python(Path(__file__).parent / "ranks/killed.py", tmp_path / "meeting", "cpu")
    assert "rank 0 has 3" in output and "rank 1 has 3" in output
    assert re.search("caught: onehop: .*rank 1", output)
    assert "exit codes: [0, -9]" in output


def test_a_program_may_end_with_its_group_and_its_calls_open(torch_python):
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("onehop", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(3), async_op=True)
        dist.group.WORLD.recv([torch.ones(3)], 0, 0)
    """
    assert torch_python("-c", program) == ""


def test_a_job_that_torchrun_restarts_and_that_starts_anew_by_itself(torchrun):
    script = Path(__file__).parent / "ranks/restarted.py"
    output = torchrun(2, "--max-restarts", "1", script, "cpu")
    assert "rank 1 fails" in output and output.count("attempt 1: right, with 2 calls") == 4


def test_compiled_code_is_reused_by_a_second_launch_and_right_at_other_sizes(run_checks, tmp_path):
    compiled = "--cache", tmp_path / "cache", "compiled"
    run_checks(2, *compiled, CACHE_MUST="miss")
    run_checks(2, *compiled, CACHE_MUST="hit")
    run_checks(1, *compiled)
    run_checks(3, *compiled)
