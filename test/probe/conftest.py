import json
import socket
import subprocess

import pytest


class Report:
    """A run of onehop-probe. With --json, it is indexed as the document is."""

    def __init__(self, status, output, errors):
        self.status, self.output, self.errors = status, output, errors
        self.words = " ".join(output.split())
        print(output, errors)

    def __getitem__(self, key):
        return json.loads(self.output)[key]

    @property
    def obstacles(self):
        return {each["id"]: f"{each['text']} {each['cure']}" for each in self["obstacles"]}

    @property
    def matrix(self):
        return [" ".join(row) for row in self["matrix"]]

    @property
    def works(self):
        return {name for name, trial in self["sharing"].items() if trial["works"]}

    @property
    def met(self):
        return {name: need["met"] for name, need in self["required"].items()}


@pytest.fixture
def start(build, clean_env):
    def start(arguments, variables):
        env = clean_env | {name: str(value) for name, value in variables.items()}
        command = [build / "bin/onehop-probe", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, env=env, encoding="utf-8", errors="replace", **pipes)

    return start


def finish(process):
    output, errors = process.communicate(timeout=300)
    return Report(process.returncode, output, errors)


@pytest.fixture
def probe(start):
    return lambda *arguments, **variables: finish(start(arguments, variables))


@pytest.fixture
def simulator(simulator, tmp_path):
    """The variables for the simulated driver, on a Linux that shows nothing of the real host."""
    return simulator | {
        "HWLOC_COMPONENTS": "synthetic,stop",
        "HWLOC_SYNTHETIC": "core:1 pu:1",
        "HWLOC_FSROOT": str(tmp_path / "root"),
        "KUBERNETES_SERVICE_HOST": "",
    }


@pytest.fixture
def simulated(probe, simulator):
    return lambda *arguments, **variables: probe("--json", *arguments, **simulator | variables)


@pytest.fixture
def launch(start):
    """Starts a rank for each (host, its own variables), and gives rank 0's report."""

    def launch(ranks, *arguments, **variables):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        common = {"ONEHOP_ADDRESS": address, "ONEHOP_TOKEN": "a test", "NCCL_SOCKET_IFNAME": "lo"}
        processes = []
        for rank, (host, own) in enumerate(ranks):
            place = {"RANK": rank, "WORLD_SIZE": len(ranks), "CUDASIM_HOST": host}
            place["ONEHOP_HOST_ID"] = f"node{host}"
            processes.append(start(("--json", *arguments), common | place | variables | own))
        first, *others = [finish(process) for process in processes]
        assert all(not other.output for other in others)
        return first

    return launch


@pytest.fixture
def machine(build, tmp_path):
    """A simulated machine's file, with some keys changed."""

    def machine(name, **changes):
        keys = json.loads((build / f"sim/machines/{name}.json").read_text())
        (tmp_path / "machine.json").write_text(json.dumps(keys | changes))
        return tmp_path / "machine.json"

    return machine
