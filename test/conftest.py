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
