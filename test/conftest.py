import os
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
