"""Times collectives of bf16 from Python on CPU ranks, beside its floors and its peers.

torchrun --standalone --nproc-per-node 2 bench/peers/pytorch.py [--deepspeed] [--oneccl]
torchrun --standalone --nproc-per-node 2 bench/peers/pytorch.py --fusions [--compile]
"""

import argparse
import ctypes
import importlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from cores import ROUND_US, load_deepspeed, start_deepspeed, why_not_deepspeed
from cpu_fusions import fusions_and_peers, is_alike
from onehop import _native
from onehop.communicator import ALL_REDUCE, DTYPES, SUM
from onehop.entry import register
from onehop.group import backend_of
from torch._C import _distributed_c10d as c10d

BF16 = DTYPES[torch.bfloat16]
TIMED_LOOP = """
def loop(calls):
    times = [now()]
    for _ in range(calls):
        {}
        times.append(now())
    return times
"""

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
    statement: str  # on the tensor x, and the group g
    is_right: str = "equal(x, total)"  # afterwards
    group: str = "world"
    has_floor: bool = False  # It is also timed on a back end that does nothing.


def with_floor(name: str, statement: str, is_right: str = "equal(x, total)") -> Row:
    return Row(name, statement, is_right, has_floor=True)


NEW_SUM, GATHERED = "equal(y, total)", "equal(whole, inputs)"
FUNCTIONAL = "y = functional.all_reduce(x, 'sum', name).wait()"
ROWS = [
    with_floor("dist.all_reduce", "all_reduce(x, group=g)"),
    with_floor("async and wait", "all_reduce(x, group=g, async_op=True).wait()"),
    with_floor("as in compiled graphs", "wait_tensor(c10d_all_reduce_(x, 'sum', name))"),
    with_floor("as DTensor calls it", FUNCTIONAL, NEW_SUM),
    Row("the same, on a bare back end", FUNCTIONAL, NEW_SUM, "bare", has_floor=True),
    with_floor("dist.all_gather_single", "dist.all_gather_single(whole, x, g)", GATHERED),
    with_floor("dist.broadcast", "dist.broadcast(x, group=g, group_src=0)", "equal(x, inputs[0])"),
    with_floor(
        "dist.gather",
        "dist.gather(x, parts, group=g, group_dst=0)",
        "rank or all(map(equal, parts, inputs))",
    ),
    with_floor(
        "dist.all_to_all_single", "dist.all_to_all_single(whole, copies, group=g)", GATHERED
    ),
    Row("dist.all_reduce, recorded whole", "all_reduce(x, group=g)", group="recorded"),
    Row("dist.all_reduce, Gloo", "all_reduce(x, group=g)", group="gloo"),
    Row("send and receive", "pass_on(x, g)", "equal(x, inputs[0])"),
    Row("send and receive, Gloo", "pass_on(x, g)", "equal(x, inputs[0])", "gloo"),
    Row("onehop.all_reduce_", "ours_(x)"),
    Row("onehop.all_reduce", "y = ours(x)", NEW_SUM),
    # One element and one rank leave the binding, and the library's least call.
    Row("empty operator", "empty(one, 'sum', alone)", "True"),
    Row("onehop.all_reduce_, alone", "ours_(one, 'sum', alone)", "True"),
]
DEEPSPEED_ROWS = [
    Row("deepspeed.inference_all_reduce_", "deepspeed_(x)"),
    Row("deepspeed.inference_all_reduce", "y = deepspeed(x)", NEW_SUM),
]
ONECCL_ROWS = [Row("oneCCL", "oneccl(x, SUM, [], False)")]


class IdleWork(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class Idle(dist.ProcessGroup):
    """The least that a back end in Python can do."""

    group_name = "idle"

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        return IdleWork() if opts.asyncOp else None

    def broadcast(self, *arguments: Any) -> None:
        return None

    all_gather_single = gather = all_to_all_single = broadcast


class BareWork(dist.Work):
    x: torch.Tensor
    handle: Any

    def wait(self, timeout: Any = None) -> bool:
        at = self.x.data_ptr()
        return _native.run(self.handle, ALL_REDUCE, self.x.numel(), BF16, SUM, at, at)


class Bare(Idle):
    """The least that gives the sum: it checks nothing, and keeps no order and no record."""

    group_name = "bare"

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        work = BareWork()
        work.x = tensors[0]
        return work


def pass_on(x: torch.Tensor, group: Any) -> None:
    """From rank 0 to the last, by way of the others."""
    if rank := group.rank():
        dist.recv(x, rank - 1, group)
    if rank + 1 < group.size():
        dist.send(x, rank + 1, group)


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


def prepare(row: Row, names: dict[str, Any], count: int) -> Callable[[int], list[int]]:
    """Checks the row's result. Gives a function that times each of so many calls."""
    rank, size, group = dist.get_rank(), dist.get_world_size(), names[row.group]
    inputs = torch.stack([(torch.arange(count) * (r + 1) % 7).bfloat16() for r in range(size)])
    x, whole = inputs[rank].clone(), torch.zeros_like(inputs)
    scope = names | {"g": group, "name": group.group_name, "rank": rank, "x": x, "whole": whole}
    scope |= {
        "parts": None if rank else [x.new_zeros(count) for _ in range(size)],
        "copies": x.repeat(size, 1),
    }
    exec(row.statement, scope)
    expected = {"inputs": inputs, "total": inputs.sum(0), "equal": torch.equal}
    if row.group != "idle" and not eval(row.is_right, scope | expected):
        raise RuntimeError(f"{row.name} gave a wrong result")
    x.zero_()
    return timed(row.statement, scope)


def timed(statement: str, scope: dict[str, Any]) -> Callable[[int], list[int]]:
    scope["now"] = time.perf_counter_ns
    exec(TIMED_LOOP.format(statement), scope)
    loop: Callable[[int], list[int]] = scope["loop"]
    return loop


def take(loop: Callable[[int], list[int]], calls: int) -> torch.Tensor:
    """Microseconds for each call."""
    dist.barrier()
    return torch.tensor(loop(calls)).diff() / 1e3


def slowest(times: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return times


def measure(loops: list[Callable[[int], list[int]]], rounds: int) -> list[list[float]]:
    """Each row's median, its 99th percentile, and its excess over the next row within a round, on
    the slowest rank. The rows take turns, so that all meet the same noise. Cores change speed
    apart, and a collective keeps the slowest's pace, so each round has its own slowest rank."""
    calls = [max(10, int(ROUND_US / slowest(take(loop, 20).median()))) for loop in loops]
    samples: list[list[torch.Tensor]] = [[] for _ in loops]
    for _ in range(rounds):
        for loop, number, taken in zip(loops, calls, samples, strict=True):
            time.sleep(0.002)  # for the last row's threads to fall asleep
            taken.append(take(loop, number + number // 4)[-number:])
    medians = slowest(torch.tensor([[each.median() for each in taken] for taken in samples]))
    over_next = (medians - medians.roll(-1, 0)).median(1).values
    tails = slowest(torch.stack([torch.cat(taken).quantile(0.99) for taken in samples]))
    columns = medians.median(1).values, tails, over_next
    figures: list[list[float]] = torch.column_stack(columns).tolist()
    return figures


def print_table(rows: list[Row], columns: list[list[list[float]]], sizes: list[int]) -> None:
    """Rows that have a floor are followed by it."""
    print(" " * 32, *(f"{kib:4} KiB     99% nothing    over" for kib in sizes))
    for at, row in enumerate(rows):
        cells = []
        for column in columns if row.group != "idle" else []:
            median, tail, excess = column[at]
            floor = column[at + 1][0] if row.has_floor else None
            over = f"{floor:7.1f} {excess:+7.1f}" if floor else " " * 15
            cells.append(f"{median:8.1f} {tail:7.1f} {over}")
        if cells:
            print(f"{row.name:32}", *cells)


def compare_fusions(options: argparse.Namespace) -> None:
    table: dict[str, list[str]] = {}
    for tokens in options.tokens:
        for name, calls in fusions_and_peers(tokens, options.hidden_size, options.compile).items():
            if not all(is_alike(calls[0](), peer()) for peer in calls[1:]):
                raise RuntimeError(f"{name} gave a wrong result for {tokens} tokens")
            figures = measure([timed("call()", {"call": call}) for call in calls], options.rounds)
            ours, *theirs = (median for median, *_ in figures)
            cell = f"{ours:9.1f} {min(theirs):8.1f} {min(theirs) / ours:5.1f}x"
            table.setdefault(name, []).append(cell)
    if dist.get_rank() == 0:
        ranks = dist.get_world_size()
        print(
            f"PyTorch {torch.__version__}, {ranks} ranks, microseconds a call: fused, apart, ratio"
        )
        print(" " * 24, *(f"{tokens:18} tokens" for tokens in options.tokens))
        for name, cells in table.items():
            print(f"{name:24}", *cells)


def bind_to_a_core() -> None:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[dist.get_rank() % len(cpus)]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kib", type=int, nargs="+", default=[14, 32], help="message sizes")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--deepspeed", action="store_true", help="also DeepSpeed's shared memory")
    parser.add_argument("--oneccl", action="store_true", help="also oneCCL, found by CCL_ROOT")
    parser.add_argument("--no-grad", action="store_true", help="in place of inference_mode")
    parser.add_argument("--fusions", action="store_true", help="time the fused operators instead")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 32], help="for the fusions")
    parser.add_argument("--hidden-size", type=int, default=4096, help="a multiple of 128")
    parser.add_argument("--compile", action="store_true", help="the better of eager and Inductor")
    options = parser.parse_args()

    register()
    torch.set_num_threads(1)
    dist.init_process_group("onehop")
    mode = torch.no_grad if options.no_grad else torch.inference_mode
    if options.fusions:
        bind_to_a_core()
        with mode():
            compare_fusions(options)
        dist.destroy_process_group()
        return
    rank, size = dist.get_rank(), dist.get_world_size()
    names = {
        "dist": dist,
        "functional": functional,
        "pass_on": pass_on,
        "c10d_all_reduce_": torch.ops._c10d_functional.all_reduce_.default,
        "wait_tensor": torch.ops._c10d_functional.wait_tensor.default,
        "one": torch.zeros(1, dtype=torch.bfloat16),
        "all_reduce": dist.all_reduce,
        "recorded": new_recorded_group(),
        "world": dist.group.WORLD,
        "idle": Idle(rank, size),
        "bare": Bare(rank, size),
        "gloo": dist.new_group(backend="gloo"),
        "alone": dist.new_subgroups(1)[0].group_name,
        "ours": torch.ops.onehop.all_reduce.default,
        "ours_": torch.ops.onehop.all_reduce_.default,
        "empty": define_empty_operator(),
    }
    if options.deepspeed:
        if reason := why_not_deepspeed(size, torch.bfloat16):
            parser.error(f"DeepSpeed cannot run, since {reason}")
        start_deepspeed()
        names["deepspeed"] = torch.ops.deepspeed.inference_all_reduce.default
        names["deepspeed_"] = torch.ops.deepspeed.inference_all_reduce_.default
    names |= start_oneccl() if options.oneccl else {}
    BareWork.handle = backend_of(None).ready[-1]
    for name in "idle", "bare":
        c10d._register_process_group(name, names[name])
    rows = []
    for row in ROWS + DEEPSPEED_ROWS * options.deepspeed + ONECCL_ROWS * options.oneccl:
        rows += [row, row._replace(group="idle")] if row.has_floor else [row]
    bind_to_a_core()

    with mode():
        columns = [
            measure([prepare(row, names, kib * 512) for row in rows], options.rounds)
            for kib in options.kib
        ]
    if rank == 0:
        print(f"PyTorch {torch.__version__}, {size} ranks, microseconds a call")
        print_table(rows, columns, options.kib)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
