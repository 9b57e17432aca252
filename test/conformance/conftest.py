import pytest
from matrix import Conformance


@pytest.fixture
def suite(build, clean_env):
    return Conformance(build, clean_env)
