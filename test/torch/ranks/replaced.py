"""A script as a user would write it, whose group sleeps, and then has its rank 0 replaced.

replaced.py FILE DEVICE [hosts]
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import onehop
import torch
import torch.distributed as dist

SIZE = 2


def read_each(folder, read):
    """A descriptor may close, or a thread end, between the listing and the reading."""
    for path in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            yield read(path)


def held():
    """This process's sockets, and onehop's threads."""
    links = list(read_each("/proc/self/fd", os.readlink))
    names = list(read_each("/proc/self/task", lambda path: (path / "comm").read_text()))
    names += [thread.name for thread in threading.enumerate()]
    return sum("socket:" in link for link in links), [x for x in names if x.startswith("onehop")]


def raises(call, words):
    try:
        call()
    except dist.DistBackendError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing said {words}")


class Model:
    def __init__(self, rank, device):
        self.rank, self.graph = rank, None
        self.tensor = torch.zeros(64, device=device)
        if self.tensor.is_cuda:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                dist.all_reduce(self.tensor)
            print(f"rank {rank} captured", flush=True)

    def step(self, salt):
        self.tensor.copy_(torch.arange(64) * (self.rank + 1) + salt)
        self.graph.replay() if self.graph else dist.all_reduce(self.tensor)
        result = self.tensor.cpu()
        dist.group.WORLD.check()
        assert torch.equal(result, torch.arange(64.0) * 3 + SIZE * salt)

    def check_every_way(self, salt):
        self.step(salt)
        mine = torch.tensor([float(self.rank + salt)])
        dist.all_reduce(mine, async_op=True).wait()
        assert mine.item() == 1 + SIZE * salt
        for tensor in mine, mine.to(self.tensor.device):
            tensor += self.rank
            dist.recv(tensor, 1) if self.rank == 0 else dist.send(tensor, 0)
        large = torch.full((1 << 22,), float(self.rank + 1), device=self.tensor.device)
        dist.all_reduce(large)
        assert large[-1].item() == 3


def work(rank, is_new, meeting, kind, *options):
    if options:
        os.environ["ONEHOP_HOST_ID"] = str(rank)
    device = torch.device(kind, rank)
    if kind == "cuda":
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    sockets, _ = held()
    place = {"rank": rank, "world_size": SIZE, "timeout": timedelta(seconds=120)}
    dist.init_process_group("onehop", store=dist.FileStore(meeting, -1), **place)
    if is_new:
        onehop.resume()
        model = Model(rank, device)
    else:
        dist.all_reduce(torch.zeros(1, device=device))
        model = Model(rank, device)
        model.check_every_way(1)
        onehop.suspend()
        onehop.suspend()
        raises(lambda: dist.all_reduce(model.tensor), "suspended")
        raises(dist.barrier, "suspended")
        assert onehop.rendezvous.poll(lambda: held() == (sockets, []), timedelta(seconds=30)), (
            held()
        )
        onehop.resume()
        model.check_every_way(2)
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            model.step(3)
        except RuntimeError as error:
            print(f"caught: {error}", flush=True)
            onehop.suspend()
            onehop.resume()
    dist.barrier()
    model.check_every_way(4)
    print(f"rank {rank} is right", flush=True)
    dist.barrier()
    onehop.suspend()
    dist.destroy_process_group()


def start(rank, is_new):
    process = multiprocessing.get_context("fork").Process(
        target=work, args=(rank, is_new, *sys.argv[1:])
    )
    process.start()
    return process


if __name__ == "__main__":
    ranks = [start(rank, False) for rank in range(SIZE)]
    ranks[0].join()
    if ranks[0].exitcode == -signal.SIGKILL:
        ranks.append(start(0, True))
    for each in ranks:
        each.join()
    print("exit codes:", [each.exitcode for each in ranks])
