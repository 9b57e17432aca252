"""The tests run the wheel, installed outside the checkout, in a Python that has PyTorch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent


@pytest.fixture(scope="session")
def pip():
    def run(*arguments, **keywords):
        command = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check", *arguments]
        subprocess.run([*command, "--no-deps"], check=True, **keywords)

    return run


@pytest.fixture(scope="session")
def wheel(build, pip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "-w", folder, env=os.environ | {"ONEHOP_BUILD": str(build)})
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def site(wheel, pip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a site")
    pip("install", wheel, "--target", folder)
    return folder


@pytest.fixture
def torch_python(build, site, clean_env, simulated_gpus, run_command):
    """Runs that Python, and gives what it printed. It sees no GPU, unless `simulated`."""
    python = os.environ.get("TORCH_PYTHON", build / "torch-env/bin/python")
    if not shutil.which(python):
        pytest.skip(f"there is no {python}: run `make torch-env`, or set TORCH_PYTHON")
    env = clean_env | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    env.pop("CC", None)  # Triton takes it for one word.
    if Path(python).is_relative_to(build):  # Our own installation comes without bytecode.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env["PYTHONPYCACHEPREFIX"] = str(build / "torch-env/bytecode")

    def run(*arguments, path=site, simulated=False, status=0, before=(), **variables):
        machine = simulated_gpus(path) if simulated else {"PYTHONPATH": str(path)}
        return run_command([*before, python, *arguments], env | machine | variables, 570, status)

    return run


@pytest.fixture
def run_checks(torch_python):
    """Runs modules of ranks/, all in one launch, since importing PyTorch is slow."""

    def run(ranks, *arguments, **keywords):
        device = "cuda" if keywords.get("simulated") else "cpu"
        options = "-n", str(ranks), "--device", device
        return torch_python(HERE / "ranks/run.py", *options, *arguments, **keywords)

    return run


@pytest.fixture
def torchrun(torch_python):
    def run(ranks, *arguments, **keywords):
        command = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        return torch_python(*command, "--nproc-per-node", str(ranks), *arguments, **keywords)

    return run


@pytest.fixture
def run_example(torchrun):
    def run(ranks, *arguments, **keywords):
        return torchrun(ranks, ROOT / "examples/tensor_parallel.py", *arguments, **keywords)

    return run
