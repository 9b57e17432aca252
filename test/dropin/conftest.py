import pytest
from dropin_jobs import Jobs


@pytest.fixture
def jobs(build, clean_env, tmp_path):
    return Jobs(build, clean_env, tmp_path)
