"""Runs the checks in modules of this folder, on ranks that it starts.

It needs only PyTorch and onehop. After a failure it makes a new process group and goes on.
"""

import argparse
import ctypes
import faulthandler
import fnmatch
import importlib
import importlib.util
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta

SKIPPED = 77
if not importlib.util.find_spec("torch"):
    print(f"rank 0: skipped: {sys.executable} has no PyTorch")
    sys.exit(SKIPPED)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from harness import Rank, Skipped  # noqa: E402


def find_checks(patterns):
    for pattern in patterns:
        module, _, names = pattern.partition("/")
        for name, check in vars(importlib.import_module(module)).copy().items():
            if fnmatch.fnmatch(name, f"check_{names or '*'}"):
                yield f"{module}/{name.removeprefix('check_')}", check


def attempt(name, check, me):
    try:
        check(me)
        if me.device.type == "cuda":
            torch.cuda.synchronize()
        dist.group.WORLD.check()
    except Skipped as reason:
        return f"SKIP {name}: {reason}"
    except Exception:
        print(f"rank {me.rank}, in {name}: {traceback.format_exc()}", flush=True)
        dist.group.WORLD.abort()
        return f"FAIL {name}"
    return f"PASS {name}"


def choose_device(rank, options):
    if options.device == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() < options.ranks:
        # NCCL lets ranks share a GPU only if they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def run_rank(rank, options, folder):
    import onehop  # noqa: F401 (Here it may be on the path without its entry points.)

    faulthandler.enable()
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    device = choose_device(rank, options)
    store = dist.FileStore(f"{folder}/store", -1)
    store.set_timeout(timedelta(seconds=4 * options.timeout))
    verdicts = []
    for number, (name, check) in enumerate(find_checks(options.checks)):
        if not dist.is_initialized():
            place = {"rank": rank, "world_size": options.ranks}
            limit = timedelta(seconds=options.timeout)
            fresh = dist.PrefixStore(f"world {number}", store)
            dist.init_process_group("onehop", store=fresh, timeout=limit, **place)
        start = time.monotonic()
        faulthandler.dump_traceback_later(options.timeout + 5, exit=True)
        verdict = attempt(name, check, Rank(rank, options.ranks, device, 1000 * number))
        faulthandler.cancel_dump_traceback_later()
        store.set(f"{number} {rank}", verdict)
        verdicts.append(min(store.get(f"{number} {r}").decode() for r in range(options.ranks)))
        if rank == 0:
            print(f"{verdicts[-1]} ({time.monotonic() - start:.1f} s)", flush=True)
        if verdicts[-1].startswith("FAIL"):
            dist.destroy_process_group()
    if dist.is_initialized():
        dist.destroy_process_group()
    failed = [verdict for verdict in verdicts if verdict.startswith("FAIL")]
    if rank == 0:
        passed = sum(verdict.startswith("PASS") for verdict in verdicts)
        print(f"[  PASSED  ] {passed} checks", *failed, sep="\n", flush=True)
        sys.exit(bool(failed or not passed))


def cuda_has_started():
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", help="MODULE, or MODULE/GLOB")
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--timeout", type=float, default=120, help="of each wait, in seconds")
    parser.add_argument("--cache", help="a folder for torch.compile; by default, a new one")
    options = parser.parse_args()
    if torch.__version__ < "2.11.0a0" or options.device == "cuda" and not torch.version.cuda:
        print(f"rank 0: skipped: PyTorch {torch.__version__} is too old, or has no CUDA")
        sys.exit(SKIPPED)
    # Imports are slow, and forked ranks share them. But CUDA must not have started by then.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    list(find_checks(options.checks))
    start = "spawn" if options.device == "cuda" and cuda_has_started() else "fork"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = options.cache or f"{folder}/cache"
        os.environ["XDG_CACHE_HOME"] = folder  # The flight recorder writes there after a failure.
        try:
            torch.multiprocessing.start_processes(
                run_rank, (options, folder), options.ranks, start_method=start
            )
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
