"""Times an all-reduce of bf16 from Python on CPU ranks, beside its floors and its peers.

torchrun --standalone --nproc-per-node 2 bench/peers/pytorch.py [--deepspeed] [--oneccl]
"""

import argparse
import ctypes
import importlib
import os
import statistics
import subprocess
import tempfile
import time
import timeit
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from onehop.entry import register

ROUND_SECONDS = 0.004

# The least that a kernel with all_reduce_'s schema can do: release its arguments.
EMPTY_KERNEL = """
typedef void kernel(void **, unsigned long, unsigned long);
int aoti_torch_delete_tensor_object(void *), torch_delete_string(void *);
int aoti_torch_library_init_impl(const char *, const char *, const char *, unsigned, void **);
int torch_library_impl(void *, const char *, kernel *, unsigned long);

static void empty(void **stack, unsigned long arguments, unsigned long results)
{
    aoti_torch_delete_tensor_object(stack[0]);
    torch_delete_string(stack[1]);
    torch_delete_string(stack[2]);
}

int register_empty(void)
{
    void *library;
    return aoti_torch_library_init_impl("bench", "CPU", "", 0, &library) ||
           torch_library_impl(library, "empty", empty, 2ul << 56 | 11ul << 48);
}
"""


class Row(NamedTuple):
    name: str
    statement: str  # on the tensor x
    result: str | None = None  # an expression for the sum afterwards, if it makes one


ROWS = [
    Row("dist.all_reduce, doing nothing", "all_reduce(x, group=idle)"),
    Row("dist.all_reduce, onehop", "all_reduce(x, group=world)", "x"),
    Row("the same, recorded", "all_reduce(x, group=recorded)", "x"),
    Row("dist.all_reduce, Gloo", "all_reduce(x, group=gloo)", "x"),
    Row("async and wait, onehop", "all_reduce(x, group=world, async_op=True).wait()", "x"),
    Row("all_gather_single, onehop", "all_gather(whole, x, world)", "whole.sum(0)"),
    Row("all_gather_single, Gloo", "all_gather(whole.view(-1), x, gloo)", "whole.sum(0)"),
    Row("onehop.all_reduce_", "ours_(x)", "x"),
    Row("onehop.all_reduce", "y = ours(x)", "y"),
    # One element and one rank leave the binding, and the library's least call.
    Row("empty operator", "empty(one, 'sum', alone)"),
    Row("onehop.all_reduce_, alone", "ours_(one, 'sum', alone)"),
]
DEEPSPEED_ROWS = [
    Row("deepspeed.inference_all_reduce_", "deepspeed_(x)", "x"),
    Row("deepspeed.inference_all_reduce", "y = deepspeed(x)", "y"),
]
ONECCL_ROWS = [Row("oneCCL", "oneccl(x, SUM, [], False)", "x")]


class Idle(dist.ProcessGroup):
    def allreduce(self, tensors: Any, opts: Any) -> None:
        return None


def new_recorded_group() -> Any:
    """Its calls pass through PyTorch's dispatcher and flight recorder."""
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="2000"):
        return dist.new_group()


def define_empty_operator() -> Any:
    schema = str(torch.ops.onehop.all_reduce_.default._schema).partition("(")[2]
    torch.library.define("bench::empty", f"({schema}")
    ctypes.CDLL(torch._C.__file__, ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/empty.so"]
        subprocess.run(command, input=EMPTY_KERNEL, text=True, check=True)
        if ctypes.CDLL(f"{folder}/empty.so").register_empty():
            raise RuntimeError("PyTorch refused the empty operator")
    return torch.ops.bench.empty.default


def load_deepspeed(builder: str) -> Any:
    return getattr(importlib.import_module("deepspeed.ops.op_builder.cpu.comm"), builder)().load()


def start_deepspeed() -> dict[str, Any]:
    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())
    load_deepspeed("ShareMemCommBuilder").initialize(dist.get_world_size(), dist.get_rank())
    return {
        "deepspeed": torch.ops.deepspeed.inference_all_reduce.default,
        "deepspeed_": torch.ops.deepspeed.inference_all_reduce_.default,
    }


def start_oneccl() -> dict[str, Any]:
    """Through DeepSpeed's binding. Without LOCAL_SIZE, that leaves its own shared memory alone."""
    os.environ.pop("LOCAL_SIZE", None)
    binding = load_deepspeed("CCLCommBuilder")
    address = torch.tensor(binding.get_kvs_addr(dist.get_rank()), dtype=torch.uint8)
    dist.broadcast(address, 0)
    binding.initialize(dist.get_world_size(), dist.get_rank(), address)
    return {
        "oneccl": binding.all_reduce,
        "SUM": importlib.import_module("deepspeed.comm").ReduceOp.SUM,
    }


def verify(row: Row, names: dict[str, Any], count: int) -> None:
    inputs = [(torch.arange(count) * (rank + 1) % 7).bfloat16() for rank in range(names["size"])]
    scope = names | {"x": inputs[dist.get_rank()].clone()}
    exec(row.statement, scope)
    if row.result and not torch.equal(eval(row.result, scope), torch.stack(inputs).sum(0)):
        raise RuntimeError(f"{row.name} gave a wrong sum")


def slowest(timer: timeit.Timer, calls: int) -> float:
    dist.barrier()
    seconds = torch.tensor(timer.timeit(calls) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def measure(rows: list[Row], names: dict[str, Any], count: int, rounds: int) -> list[float]:
    """Microseconds a call. The rows take turns, so that all meet the same noise."""
    names = names | {"whole": torch.zeros(names["size"], count, dtype=torch.bfloat16)}
    for row in rows:
        verify(row, names, count)
    scope = names | {"x": torch.zeros(count, dtype=torch.bfloat16)}
    timers = [timeit.Timer(row.statement, globals=scope) for row in rows]
    calls = [
        max(10, int(ROUND_SECONDS / min(slowest(timer, 20) for _ in range(3)))) for timer in timers
    ]
    samples: list[list[float]] = [[] for _ in rows]
    for _ in range(rounds):
        for timer, number, taken in zip(timers, calls, samples, strict=True):
            time.sleep(0.002)  # for the last row's threads to fall asleep
            slowest(timer, number // 4)
            taken.append(1e6 * slowest(timer, number))
    return [statistics.median(taken) for taken in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kib", type=int, nargs="+", default=[14, 32], help="message sizes")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--deepspeed", action="store_true", help="also DeepSpeed's shared memory")
    parser.add_argument("--oneccl", action="store_true", help="also oneCCL, found by CCL_ROOT")
    parser.add_argument("--no-grad", action="store_true", help="in place of inference_mode")
    options = parser.parse_args()

    register()
    torch.set_num_threads(1)
    dist.init_process_group("onehop")
    rank, size = dist.get_rank(), dist.get_world_size()
    names = {
        "size": size,
        "one": torch.zeros(1, dtype=torch.bfloat16),
        "all_reduce": dist.all_reduce,
        "all_gather": dist.all_gather_single,
        "recorded": new_recorded_group(),
        "world": dist.group.WORLD,
        "idle": Idle(rank, size),
        "gloo": dist.new_group(backend="gloo"),
        "alone": dist.new_subgroups(1)[0].group_name,
        "ours": torch.ops.onehop.all_reduce.default,
        "ours_": torch.ops.onehop.all_reduce_.default,
        "empty": define_empty_operator(),
    }
    names |= start_deepspeed() if options.deepspeed else {}
    names |= start_oneccl() if options.oneccl else {}
    rows = ROWS + DEEPSPEED_ROWS * options.deepspeed + ONECCL_ROWS * options.oneccl
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[rank % len(cpus)]])

    with torch.no_grad() if options.no_grad else torch.inference_mode():
        columns = [measure(rows, names, kib * 512, options.rounds) for kib in options.kib]
    if rank == 0:
        print(f"PyTorch {torch.__version__}, {size} ranks, microseconds a call")
        print(" " * 32, *(f"{kib:6} KiB" for kib in options.kib))
        for row, *times in zip(rows, *columns, strict=True):
            print(f"{row.name:32}", *(f"{each:10.2f}" for each in times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
