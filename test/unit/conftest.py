import contextlib
import os
import signal
import subprocess

import pytest


@pytest.fixture
def rank_program(build):
    """See programs/rank.c. It prints launcher|rank|size|local rank|local size|tags|descriptors."""
    return str(build / "test/unit/programs/rank")


@pytest.fixture
def onehop_run(build):
    return str(build / "bin/onehop-run")


@pytest.fixture
def start(clean_env):
    """Starts a command with extra variables. What is left of its session ends with the test."""
    started = []

    def start_command(command, variables=None, **options):
        env = {**clean_env, "ONEHOP_TIMEOUT": "30", **(variables or {})}
        process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in env.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        started.append(process)
        return process

    yield start_command
    for process in started:
        if process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for pipe in (process.stdin, process.stdout, process.stderr):
            pipe.close()
        process.wait()
