import shlex
import subprocess

import pytest


@pytest.fixture
def run(build, clean_env):
    """Runs a command line in which paths that start with @ are under the build folder."""

    def run(command, **variables):
        words = [str(build / w[1:]) if w.startswith("@") else w for w in shlex.split(command)]
        return subprocess.run(
            words, env=clean_env | variables, capture_output=True, text=True, timeout=100
        )

    return run
