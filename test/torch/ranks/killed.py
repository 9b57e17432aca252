"""A script as a user would write it, for mp.spawn, in which rank 1 is killed.

killed.py FILE DEVICE
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def work(rank, meeting, kind):
    assert "RANK" not in os.environ
    dist.init_process_group("onehop", init_method=f"file://{meeting}", rank=rank, world_size=2)
    tensor = torch.tensor([rank + 1], dtype=torch.int32, device=f"{kind}:{rank}")
    dist.all_reduce(tensor)
    print(f"rank {rank} has {tensor.item()}", flush=True)
    if rank == 1:
        time.sleep(0.5)  # Rank 0 is usually in its next call by then.
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(tensor, async_op=True).wait()
        print(f"used: {tensor.item()}", flush=True)
    except dist.DistBackendError as error:
        print(f"caught: {error}", flush=True)


if __name__ == "__main__":
    ranks = torch.multiprocessing.spawn(work, tuple(sys.argv[1:]), nprocs=2, join=False).processes
    for process in ranks:
        process.join()
    print("exit codes:", [process.exitcode for process in ranks])
