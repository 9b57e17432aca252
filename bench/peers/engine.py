"""Times a vLLM server's decode step with and without the plugin, taking turns in one run.

python bench/peers/engine.py [--model MODEL] [--ranks N] [-- more options for vllm serve]

Run it with a Python that has vLLM and onehop. All the servers stay up for the whole run.
"""

import argparse
import contextlib
import http.client
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

PROMPT = "The shortest way between two points is"
REST_SECONDS = 1.5  # An idle vLLM process polls for a second before it sleeps.

# Nothing that these servers do leaves the host.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class OnGloo:
    """A worker extension that has vLLM take its CPU ranks for those of different hosts.

    It then uses Gloo, as it always does on processors for which it has no shared-memory all-reduce.
    """

    def __new__(cls, *arguments: Any, **keywords: Any) -> "OnGloo":
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
        return super().__new__(cls)


ON_GLOO = "--worker-extension-cls", "engine.OnGloo"


class Server(contextlib.AbstractContextManager["Server"]):
    """`vllm serve` on a Unix socket."""

    def __init__(self, python: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self.socket, self.log = Path(self.folder.name, "http"), Path(self.folder.name, "log")
        path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(Path(__file__).parent)]))
        command = [python, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--uds", str(self.socket), "--shutdown-timeout", "30"],
                env={**env, **PRIVATE, "PYTHONPATH": path},
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def request(self, path: str, body: object = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.socket))
            if body is None:
                connection.request("GET", path)
            else:
                headers = {"Content-Type": "application/json"}
                connection.request("POST", path, json.dumps(body), headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"vLLM answered {response.status}: {answer.decode()}")
        return answer

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                self.request("/health")
                return
            time.sleep(0.5)
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()}")

    def generate(self, tokens: int, batch: int = 1) -> list[int]:
        """The likeliest tokens after PROMPT, of the first of `batch` requests."""
        body = {"prompt": [PROMPT] * batch, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return list(json.loads(self.request("/v1/completions", body))["choices"][0]["token_ids"])

    def stop(self) -> str:
        """Gives all that the server printed."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        return self.log.read_text()

    def __exit__(self, *error: object) -> None:
        self.stop()
        self.folder.cleanup()


def bind_threads(ranks: int) -> dict[str, str]:
    """Shares the cores among CPU ranks. By itself, vLLM wants a NUMA node for each."""
    cores = sorted(os.sched_getaffinity(0))
    each = max(1, len(cores) // ranks)
    shares = [(cores * ranks)[rank * each : (rank + 1) * each] for rank in range(ranks)]
    return {"VLLM_CPU_OMP_THREADS_BIND": "|".join(",".join(map(str, part)) for part in shares)}


def time_per_token(server: Server, tokens: int, batch: int) -> float:
    """In ms. The time of a request for one token, which is the prompt's, is taken off."""
    server.generate(1, batch)
    start = time.perf_counter()
    server.generate(1, batch)
    middle = time.perf_counter()
    server.generate(1 + tokens, batch)
    return 1e3 * (time.perf_counter() - middle - (middle - start)) / tokens


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--tokens", type=positive, default=128, help="decode steps in each round")
    parser.add_argument("--batch", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("serve", nargs="*", help="after --, more options for vllm serve")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers stop too.

    import torch
    from vllm.platforms import current_platform

    env = bind_threads(options.ranks) | dict(os.environ) | {"VLLM_PLUGINS": ""}
    common = [options.model, "-tp", str(options.ranks), "--kv-cache-memory-bytes", "1G"]
    rows: dict[str, tuple[list[str], dict[str, str]]]  # each server's own options and variables
    rows = {"onehop": ([], {"VLLM_PLUGINS": "onehop"}), "vLLM's defaults": ([], {})}
    if current_platform.is_cpu():
        current_platform.import_kernels()
        defaults = rows.pop("vLLM's defaults")
        if hasattr(torch.ops._C, "init_shm_manager"):
            rows["vLLM's shared memory"] = defaults
        rows["Gloo"] = list(ON_GLOO), {}
    else:
        common += ["--gpu-memory-utilization", "0.45"]

    with contextlib.ExitStack() as stack:
        servers = {}
        for name, (arguments, variables) in rows.items():
            print(f"starting vLLM with {name}", file=sys.stderr)
            server = Server(sys.executable, [*common, *arguments, *options.serve], env | variables)
            servers[name] = stack.enter_context(server)
            if not current_platform.is_cpu():  # On a GPU each measures the free memory first.
                server.wait_until_ready()
        for server in servers.values():
            server.wait_until_ready()
        for server in servers.values():
            server.generate(options.tokens, options.batch)
        if "onehop runs" not in servers["onehop"].log.read_text():
            sys.exit("the plugin did not take over: is onehop installed in this Python?")

        times: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(options.rounds):
            for name in list(servers)[:: -1 if turn % 2 else 1]:
                time.sleep(REST_SECONDS)
                times[name].append(time_per_token(servers[name], options.tokens, options.batch))

    cores = len(os.sched_getaffinity(0))
    print(
        f"{options.model}, {options.ranks} {current_platform.device_type} ranks on {cores} cores,"
    )
    print(f"batch {options.batch}: ms per token, from {options.rounds} rounds of {options.tokens}")
    print(f"{'':22}{'median':>8}{'least':>8}{'most':>8}{'/ onehop':>10}")
    for name, values in times.items():
        median = statistics.median(values)
        ratio = median / statistics.median(times["onehop"])
        print(f"{name:22}{median:8.2f}{min(values):8.2f}{max(values):8.2f}{ratio:10.2f}")
    if "Gloo" in times and cores <= options.ranks:
        print("Gloo is short of cores here: its threads share the ranks' own.")


if __name__ == "__main__":
    main()
