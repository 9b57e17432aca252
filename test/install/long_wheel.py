"""The wheel of `make wheel`, and a git URL, each installed in a new environment."""

import os
import re
import sys
import zipfile

import pytest
from commands import ROOT, output

pytestmark = pytest.mark.timeout(1800)

TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
    "--nproc-per-node",
    "2",
]


@pytest.fixture(scope="module")
def wheel(build):
    [found] = (build / "wheel").glob("*.whl")
    return found


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, build, wheel, tmp_path_factory):
    """Its folder of programs. It sees the packages of TORCH_PYTHON."""
    python = os.environ.get("TORCH_PYTHON", build / "torch-env/bin/python")
    folder = tmp_path_factory.mktemp("environment")
    output(python, "-m", "venv", "--without-pip", folder)
    packages = output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    [site] = folder.glob("lib/*/site-packages")
    (site / "pytorch.pth").write_text(packages)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps"
    if request.param == "wheel":
        output(*pip, "--no-index", wheel, env={"PATH": "/nonexistent"})
    else:
        env = os.environ | {"GPU_ARCHITECTURES": "90", "ONEHOP_BUILD": "build", "MAKEFLAGS": ""}
        output(*pip, f"git+file://{ROOT}", env=env)
    return folder / "bin"


def test_the_wheel_needs_only_the_c_library_of_2018(wheel, tmp_path):
    assert wheel.name.endswith("-cp310-abi3-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 100 << 20
    zipfile.ZipFile(wheel).extractall(tmp_path)
    binaries = [*tmp_path.glob("onehop/bin/*"), *tmp_path.rglob("*.so*")]
    symbols = output("objdump", "-T", *binaries)
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", symbols)) <= 28
    for program in tmp_path.glob("onehop/bin/*"):
        program.chmod(0o755)
        for name, path in re.findall(r"(\S+) => (\S+)", output("ldd", program)):
            assert re.match(r"lib(c|m|z|dl|pthread|rt)\.so", name) or str(tmp_path) in path


def test_each_bundled_library_has_its_licence_and_none_is_copyleft(wheel):
    archive = zipfile.ZipFile(wheel)
    names = "\n".join(archive.namelist())
    libraries = re.findall(r"^onehop\.libs/(\w+)-", names, re.MULTILINE)
    assert libraries
    for library in libraries:
        files = re.findall(rf".*\.dist-info/licenses/{library}/.+", names)
        text = b"".join(map(archive.read, files)).lower()
        assert b"copyright" in text and b"general public license" not in text, library


def test_the_programs_run_on_cpus(installed, clean_env, run_command):
    assert "onehop serves CPU ranks" in run_command([installed / "onehop-probe"], clean_env, 60)
    bench = [installed / "onehop-run", "-n", "2", installed / "onehop-bench", "--tokens", "1"]
    assert "is right" in run_command(bench, clean_env, 60)


def test_a_model_generates_its_tokens_on_cpus(installed, clean_env, run_command):
    example = [ROOT / "examples/tensor_parallel.py", "--random-weights", "--tokens", "4"]
    printed = run_command([installed / "python", *TORCHRUN, *example], clean_env, 600)
    assert "the tokens are the same" in printed and "on onehop, 0 left" in printed


def test_and_on_simulated_gpus(installed, clean_env, simulated_gpus, run_command):
    example = [ROOT / "examples/tensor_parallel.py", "--random-weights", "--tokens", "2"]
    command = [installed / "python", *TORCHRUN, *example, "--device", "cuda"]
    printed = run_command(command, clean_env | simulated_gpus(), 900)
    assert "the tokens are the same" in printed and "on onehop, 0 left" in printed


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
@pytest.mark.parametrize("driver", ["12040", "13000"])
def test_the_wheel_serves_both_drivers(installed, build, clean_env, run_command, driver):
    env = clean_env | {"LD_LIBRARY_PATH": str(build / "sim"), "CUDASIM_CUDA_VERSION": driver}
    small = [
        "--device",
        "cuda",
        "-n",
        "2",
        "--tokens",
        "1",
        "--hidden-size",
        "64",
        "--samples",
        "1",
        "--graph-repeats",
        "2",
    ]
    assert "is right" in run_command([installed / "onehop-bench", *small], env, 300)
    job = [installed / "onehop-run", "--nccl", "cat", "/proc/self/maps"]
    assert "onehop/lib/libonehop-nccl.so" in run_command(job, env, 60)


def test_the_engines_find_the_plugins(installed):
    script = "from importlib.metadata import *; print(*distribution('onehop').entry_points.groups)"
    groups = output(installed / "python", "-c", script).split()
    assert {"vllm.general_plugins", "sglang.srt.plugins"} <= set(groups)
