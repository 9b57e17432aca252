"""For torchrun: makes the world group twice. Where torchrun may restart it, it first fails once.

restarted.py DEVICE
"""

import os
import sys

import onehop
import torch
import torch.distributed as dist

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
device = torch.device(sys.argv[1], rank)
for turn in range(2):
    dist.init_process_group("onehop")
    total, bits = torch.tensor([rank + turn + 1.0], device=device), torch.tensor([1 << rank])
    dist.all_reduce(total)
    dist.all_reduce(bits, dist.ReduceOp.BOR)
    assert (total.item(), bits.item()) == (3 + 2 * turn, 3)
    if rank == 1 and attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
        print("rank 1 fails", flush=True)
        os._exit(1)
    print(f"attempt {attempt}: right, with {onehop.counts().onehop} calls on onehop", flush=True)
    dist.destroy_process_group()
