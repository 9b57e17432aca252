import contextlib
import os
import shutil
import signal
import subprocess

import pytest
from bootstrap_jobs import ip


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

    def start_command(command, variables=None, stdin=subprocess.PIPE, **options):
        env = {**clean_env, "ONEHOP_TIMEOUT": "30", **(variables or {})}
        process = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in env.items()},
            stdin=stdin,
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
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()
        process.wait()


@pytest.fixture
def make_host(start):
    """Gives the words that run a command on a new host, and the process that keeps it."""

    def make():
        if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
            pytest.skip("needs unshare, nsenter and ip")
        holder = start(["unshare", "--net", "sh", "-c", "echo ready; read line"])
        if not holder.stdout.readline():
            pytest.skip(f"no network namespace can be made: {holder.stderr.read().strip()}")
        return ["nsenter", "--net", "--target", str(holder.pid)]

    return make


@pytest.fixture
def hosts(make_host):
    pair = [make_host(), make_host()]
    try:
        ip(pair[0], f"link add name eth0 type veth peer name eth0 netns {pair[1][-1]}")
    except subprocess.CalledProcessError:
        pytest.skip("this kernel makes no veth devices")
    for number, host in enumerate(pair, 1):
        ip(host, f"address add 10.0.0.{number}/24 dev eth0")
        ip(host, "link set lo up")
        ip(host, "link set eth0 up")
    return pair
