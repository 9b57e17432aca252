"""Times an all-reduce on 2, 4, 8 and 16 pinned CPU ranks that share out all the cores.

python bench/peers/cores.py

It shows onehop with each rank's threads and with one, and DeepSpeed's kernel with the same threads.
The type is bf16, or fp32 on an x86 without AVX-512, where DeepSpeed has no kernel for bf16.
"""

import argparse
import importlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from onehop.entry import register

ROUND_US = 4000
DEEPSPEED_MIB = 67


def lacks(flag: str) -> bool:
    return platform.machine() == "x86_64" and flag not in Path("/proc/cpuinfo").read_text()


DTYPE = torch.float32 if lacks("avx512bw") else torch.bfloat16


class Way:
    def __init__(self, name: str, threads: int, add: Callable[[torch.Tensor], object]) -> None:
        self.name, self.threads, self.add = name, threads, add

    def check(self, count: int) -> None:
        pattern = torch.arange(count) % 5
        total = sum(pattern + rank % 3 for rank in range(dist.get_world_size()))
        tensor = (pattern + dist.get_rank() % 3).to(DTYPE)
        self.add(tensor)
        if not bool((tensor == total).all()):
            raise RuntimeError(f"{self.name} gave a wrong result")

    def time(self, tensor: torch.Tensor, calls: int) -> torch.Tensor:
        """Microseconds for each call, on the slowest rank. Its threads write each input, as a
        model's would."""
        torch.set_num_threads(self.threads)
        times = []
        for _ in range(calls + 1):
            tensor.fill_(1)
            start = time.perf_counter_ns()
            self.add(tensor)
            times.append((time.perf_counter_ns() - start) / 1e3)
        slowest = torch.tensor(times[1:])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest


def find_cores() -> list[int]:
    """One CPU of each core that this process may use, socket by socket."""
    cores: dict[tuple[int, int], int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        socket, core = (int((topology / f).read_text()) for f in ("physical_package_id", "core_id"))
        cores.setdefault((socket, core), cpu)
    return [cores[place] for place in sorted(cores)]


def load_deepspeed(builder: str = "ShareMemCommBuilder") -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    return getattr(importlib.import_module("deepspeed.ops.op_builder.cpu.comm"), builder)().load()


def why_not_deepspeed(ranks: int, dtype: torch.dtype) -> str | None:
    """Also builds its extension, which takes a minute the first time."""
    if not importlib.util.find_spec("deepspeed"):
        return "it is not installed"
    if lacks(flag := "avx2" if dtype is torch.float32 else "avx512bw"):
        return f"its kernel for {dtype} needs {flag}"
    if shutil.disk_usage("/dev/shm").free < ranks * DEEPSPEED_MIB << 20:
        return f"it needs {DEEPSPEED_MIB} MiB a rank in /dev/shm"
    try:
        load_deepspeed()
    except (ImportError, RuntimeError) as error:
        return f"its extension did not build: {error}"
    return None


def start_deepspeed() -> None:
    """Its kernel is then torch.ops.deepspeed.inference_all_reduce_."""
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    load_deepspeed().initialize(dist.get_world_size(), dist.get_rank())
    # It may map a peer's file before the peer has filled it, and it never removes one.
    dist.barrier()
    job = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{job}_{dist.get_rank()}").unlink(missing_ok=True)


def measure(ways: list[Way], kib: int, rounds: int) -> None:
    """The ways take turns, and a ratio is the median of the rounds' own."""
    tensor = torch.empty(kib * 1024 // DTYPE.itemsize, dtype=DTYPE)
    for way in ways:
        torch.set_num_threads(way.threads)
        way.check(len(tensor))
    calls = max(5, int(ROUND_US / ways[0].time(tensor, 3).median()))
    times = torch.stack(
        [torch.stack([way.time(tensor, calls) for way in ways]) for _ in range(rounds)], 1
    )
    medians = times.median(2).values
    for way, taken, ratios in zip(ways, times, medians / medians[0], strict=True):
        if dist.get_rank() == 0:
            print(
                f"{way.name:10} {dist.get_world_size():5} {way.threads:7} {kib:9}",
                f"{taken.median():9.1f} {taken.quantile(0.99):9.1f} {ratios.median():11.2f}",
                flush=True,
            )


def run_rank(options: argparse.Namespace) -> None:
    register()
    threads = torch.get_num_threads()
    dist.init_process_group(
        "onehop", options.store, world_size=options.ranks[0], rank=int(os.environ["RANK"])
    )
    ours = torch.ops.onehop.all_reduce_.default
    ways = [Way("onehop", threads, ours)]
    if threads > 1:
        ways.append(Way("onehop", 1, ours))
    if options.deepspeed:
        start_deepspeed()
        ways.append(Way("DeepSpeed", threads, torch.ops.deepspeed.inference_all_reduce_.default))
    with torch.inference_mode():
        for kib in options.kib:
            measure(ways, kib, options.rounds)
    dist.destroy_process_group()


def run_job(cores: list[int], ranks: int, options: argparse.Namespace) -> bool:
    """Each rank's threads are bound to its share of the cores, one to a core."""
    each = len(cores) // ranks
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--store", f"file://{folder}/store"]
        command += map(str, ["--ranks", ranks, "--rounds", options.rounds, "--kib", *options.kib])
        if reason := why_not_deepspeed(ranks, DTYPE):
            print(f"Left out: DeepSpeed, since {reason}.", flush=True)
        else:
            command.append("--deepspeed")
        started = []
        for rank in range(ranks):
            places = ",".join(f"{{{cpu}}}" for cpu in cores[rank * each :][:each])
            binding = {"OMP_NUM_THREADS": str(each), "OMP_PLACES": places, "OMP_PROC_BIND": "true"}
            # DeepSpeed names its shared memory after the master's address.
            place = {"RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(os.getpid())}
            started.append(subprocess.Popen(command, env=os.environ | binding | place))
        # DeepSpeed's ranks would wait for ever for one that has failed.
        while None in (codes := [process.poll() for process in started]) and not any(codes):
            time.sleep(0.5)
        for process in started:
            process.kill()
        return not any([process.wait() for process in started])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--kib", type=int, nargs="+", default=[14, 1024, 32768])
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    parser.add_argument("--deepspeed", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(*options.ranks, *options.kib, options.rounds) < 1:
        parser.error("--ranks, --kib and --rounds take positive numbers")
    if options.store:
        run_rank(options)
        return

    cores = find_cores()
    name = str(DTYPE).removeprefix("torch.")
    print(f"{name:10} ranks threads       KiB        µs       p99 over onehop", flush=True)
    for ranks in options.ranks:
        if ranks > len(cores):
            print(f"Left out: {ranks} pinned ranks, on {len(cores)} cores.", flush=True)
        elif not run_job(cores, ranks, options):
            sys.exit(f"the job of {ranks} ranks failed")


if __name__ == "__main__":
    main()
