import os
import subprocess
from pathlib import Path

import pytest

OUR_PREFIXES = ("ONEHOP_", "CUDASIM_", "CUDA_VISIBLE", "NCCL_")
LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "MPI_", "SLURM_", "TORCHELASTIC_", "MASTER_")
LAUNCHER_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE", "LOCAL_WORLD_SIZE")


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("ONEHOP_BUILD", Path(__file__).parent.parent / "build"))


@pytest.fixture
def clean_env():
    """The environment, less every setting and every launcher's variables."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(OUR_PREFIXES + LAUNCHER_PREFIXES) and name not in LAUNCHER_NAMES
    }


@pytest.fixture
def run_command(tmp_path):
    """Runs a command in the test's folder, for `seconds` at most, and gives what it printed.
    A `status` of None stands for any failure."""

    def run(command, env, seconds, status=0):
        done = subprocess.run(
            ["timeout", "-k", "5", str(seconds), *command],
            env=env,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        assert done.returncode if status is None else done.returncode == status
        return done.stdout

    return run


@pytest.fixture
def simulator(build):
    """The variables that put a program on the simulated driver."""
    if not (build / "sim/libcuda.so.1").exists():
        pytest.skip("this build has no simulated driver")
    return {"LD_LIBRARY_PATH": str(build / "sim")}


@pytest.fixture(scope="session")
def simulated_gpus(build):
    """Gives the variables that put PyTorch on the simulator, with these folders on its path."""

    def variables(*folders):
        if not (build / "sim/python").exists():
            pytest.skip("this build has no simulated driver")
        return {
            "LD_LIBRARY_PATH": str(build / "sim"),
            "PYTHONPATH": os.pathsep.join(map(str, [build / "sim/python", *folders])),
            "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        }

    return variables
