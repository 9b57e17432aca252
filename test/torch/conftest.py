"""The tests run the wheel, installed outside the checkout, in a Python that has PyTorch."""

import os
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
def torch_python(build, site, clean_env, tmp_path):
    """Runs that Python, and gives what it printed."""
    python = os.environ.get("TORCH_PYTHON")
    if not python:
        pytest.skip("no PyTorch 2.11 or later: set TORCH_PYTHON, or put micromamba on PATH")
    env = clean_env | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if Path(python).is_relative_to(build):  # Our own installation comes without bytecode.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        env["PYTHONPYCACHEPREFIX"] = str(build / "torch-env/bytecode")

    def run(*arguments, path=site, **variables):
        command = ["timeout", "-k", "5", "570", python, *arguments]
        done = subprocess.run(
            command,
            env=env | {"PYTHONPATH": str(path)} | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        assert done.returncode == 0
        return done.stdout

    return run


@pytest.fixture
def run_checks(torch_python):
    """Runs modules of ranks/, all in one launch, since importing PyTorch is slow."""

    def run(ranks, *arguments, **variables):
        torch_python(HERE / "ranks/run.py", "-n", str(ranks), *arguments, **variables)

    return run


@pytest.fixture
def run_example(torch_python):
    def run(*arguments):
        if "None" in torch_python(
            "-c", "import importlib.util as u; print(u.find_spec('transformers'))"
        ):
            pytest.skip("this Python has no transformers")
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        example = ROOT / "examples/tensor_parallel.py"
        output = torch_python(*torchrun, "--nproc-per-node", "2", example, *arguments)
        assert "the tokens are the same" in output
        assert "tokens/s" in output and "in collectives" in output
        return output

    return run
