"""Broadcasts, all-to-alls, calls with a root, uneven lists and objects."""

import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import Skipped, fold, new_group, on_onehop, raises, same
from onehop import counts


def arrangements(me):
    """Gives ways to lay out a tensor, which differ by rank, and whether to call asynchronously."""

    def spaced(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2]

    yield torch.clone, False
    for turn in range(3):
        yield [spaced, torch.clone][(turn + me.rank) % 2], turn == 2


def finish(work):
    assert work is None or work.wait()


def check_broadcast(me):
    for turn, dtype in enumerate([torch.bfloat16, torch.bool, torch.complex64, torch.int16]):
        for shape in [5, 7], [], [0]:
            inputs, root = me.draw(shape, dtype), turn % me.size
            tensor = me.mine(inputs)
            with on_onehop(1 if tensor.numel() else ...):
                finish(dist.broadcast(tensor, root, async_op=turn % 2 == 1))
            same(tensor, inputs[root])


def check_large_calls_use_pytorchs_threads(me):
    """OpenMP starts a pool for each thread that first asks for one, so a new thread shows it."""
    cpus = sorted(os.sched_getaffinity(0))
    if me.device.type != "cpu" or len(cpus) < me.size:
        raise Skipped("it needs a CPU for each rank")
    inputs = me.draw([300_001])
    small, large, later = me.mine(inputs)[:1000].clone(), me.mine(inputs), me.mine(inputs)

    def threads_started_by(tensor, on_our_thread=False):
        before = set(os.listdir("/proc/self/task"))
        if work := dist.all_reduce(tensor, group=group, async_op=on_our_thread):
            work.get_future().wait()
        return len(set(os.listdir("/proc/self/task")) - before)

    def run():
        torch.set_num_threads(3)
        dist.all_reduce(small.clone(), group=group)
        unused = threads_started_by(small), threads_started_by(later, on_our_thread=True)
        return *unused, threads_started_by(large)

    usual = torch.get_num_threads()
    os.sched_setaffinity(0, [cpus[me.rank]])
    try:
        group = new_group()
        with ThreadPoolExecutor() as executor:
            assert executor.submit(run).result() == (0, 0, 2)
    finally:
        os.sched_setaffinity(0, cpus)
        torch.set_num_threads(usual)
    same(large, fold(inputs))
    same(later, large)


def check_a_column_leaves_its_neighbours_alone(me):
    """With the larger size, some of the calls are made of sends."""
    for rows in 4, 300_000 if me.device.type == "cpu" else 4:
        inputs, last = me.draw([rows, 6], torch.int32), me.size - 1
        table, expected = me.mine(inputs), inputs[me.rank].clone()
        columns = [me.mine(inputs)[:, 0] for _ in inputs]
        dist.broadcast(table[:, 1], last)
        dist.scatter(table[:, 2], columns if me.rank == 0 else None, 0)
        dist.reduce(table[:, 3], last)
        dist.gather(table[:, 4], columns if me.rank == 0 else None, 0)
        expected[:, 1], expected[:, 2] = inputs[last][:, 1], inputs[0][:, 0]
        expected[:, 3] = fold(inputs)[:, 3] if me.rank == last else table[:, 3].cpu()
        same(table, expected)
        if me.rank == 0:
            same(torch.stack(columns), torch.stack(inputs)[:, :, 4])


def check_calls_with_a_root(me):
    for turn, (arrange, later) in enumerate(arrangements(me)):
        root = turn % me.size
        small, large = me.draw([3, 5]), me.draw([me.size, 3, 5])
        reduced, part = arrange(me.mine(small)), arrange(me.empty([3, 5]))
        gathered = [arrange(me.empty([3, 5])) for _ in small] if me.rank == root else None
        scattered = list(arrange(me.mine(large))) if me.rank == root else None
        with on_onehop(3):
            finish(dist.gather(reduced, gathered, root, async_op=later))
            finish(dist.scatter(part, scattered, root, async_op=later))
            finish(dist.reduce(reduced, root, dist.ReduceOp.AVG, async_op=later))
        same(part, large[root][me.rank])
        same(reduced, fold(small, "avg") if me.rank == root else small[me.rank])
        if me.rank == root:
            same(torch.stack(gathered), torch.stack(small))


def check_a_gathers_input_may_be_any_of_its_outputs(me):
    for root, place in itertools.product(range(me.size), repeat=2):
        inputs = me.draw([5])
        parts = [me.mine(inputs) for _ in inputs]
        finish(
            dist.gather(parts[place], parts if me.rank == root else None, root, async_op=place > 0)
        )
        same(
            torch.stack(parts),
            torch.stack(inputs if me.rank == root else [inputs[me.rank]] * me.size),
        )


def takes_all_to_all(me):
    """On GPUs it is NCCL's, unless that refuses these ranks, as a minimum is."""
    return me.takes("min")


def check_all_to_all(me):
    for arrange, later in arrangements(me):
        inputs = me.draw([me.size, 2, 5], torch.bfloat16)
        output, tensor = arrange(me.empty([me.size, 2, 5], torch.bfloat16)), me.mine(inputs)
        with on_onehop(2 * takes_all_to_all(me)):
            finish(dist.all_to_all_single(output, arrange(me.mine(inputs)), async_op=later))
            dist.all_to_all_single(tensor, tensor)
        same(output, torch.stack(inputs)[:, me.rank])
        same(tensor, output)


def check_all_to_all_with_splits_and_lists(me):
    def rows(source, target):
        return (source + 2 * target) % 3

    sent = [rows(me.rank, target) for target in range(me.size)]
    received = [rows(source, me.rank) for source in range(me.size)]
    for width in 4, 400_000 if me.device.type == "cpu" else 4:  # The wide one takes rounds.
        inputs = me.draw([me.size, 2, width], torch.int32)
        parts = [me.mine(inputs)[target, :count] for target, count in enumerate(sent)]
        expected = torch.cat([inputs[r][me.rank, :count] for r, count in enumerate(received)])
        whole = me.empty([sum(received), width], torch.int32)
        with on_onehop(int(takes_all_to_all(me)) if me.size > 1 else ...):
            dist.all_to_all_single(whole, torch.cat(parts), received, sent)
        same(whole, expected)
        if width == 4:
            outputs = [me.empty([count, width], torch.int32) for count in received]
            dist.all_to_all(outputs, parts)
            same(torch.cat(outputs), expected)


def check_an_all_to_all_may_have_splits_on_only_some_ranks(me):
    """Rank 0's parts are even, so it need not say so. The others' may be even too, or not."""
    for group in dist.group.WORLD, new_group(ONEHOP_FALLBACK="never"):
        for extra, as_list in (0, False), (1, False), (1, True):
            rows = [2 + extra * (me.rank > 0 and peer > 0) for peer in range(me.size)]
            inputs, output = me.draw([me.size, 3, 4]), me.empty([sum(rows), 4])
            parts = [me.mine(inputs)[peer, :count] for peer, count in enumerate(rows)]
            if me.rank and as_list:
                dist.all_to_all(list(output.split(rows)), parts, group)
            else:
                splits = rows if me.rank else None
                dist.all_to_all_single(output, torch.cat(parts), splits, splits, group)
            same(output, torch.cat([inputs[peer][me.rank, :n] for peer, n in enumerate(rows)]))
    dist.destroy_process_group(group)


def check_the_all_to_all_operator_is_onehops_and_has_a_gradient(me):
    inputs, weights = me.draw([me.size, 5]), me.draw([me.size, 5])
    leaf, expected = me.mine(inputs).requires_grad_(), torch.stack(inputs)[:, me.rank]
    with on_onehop(3):
        same(torch.ops.onehop.all_to_all(me.mine(inputs).t().contiguous().t(), me.size), expected)
        output = torch.ops.onehop.all_to_all(leaf, me.size)
        (output * me.mine(weights)).sum().backward()
    same(output.detach(), expected)
    same(leaf.grad, torch.stack(weights)[:, me.rank])


def check_uneven_lists(me):
    for turn, (arrange, later) in enumerate(arrangements(me)):
        rows = [(turn + 2 * rank) % 5 + (me.size == 1) for rank in range(me.size)]
        inputs = me.draw([sum(rows), 6])
        parts = [arrange(me.empty([count, 6])) for count in rows]
        ours, output = arrange(me.mine(inputs)).split(rows), arrange(me.empty([rows[me.rank], 6]))
        with on_onehop(2):
            finish(dist.all_gather(parts, ours[me.rank], async_op=later))
            finish(dist.reduce_scatter(output, list(ours), async_op=later))
        same(torch.cat(parts), torch.cat([x.split(rows)[r] for r, x in enumerate(inputs)]))
        same(output, fold(inputs).split(rows)[me.rank])


def check_objects_need_no_other_library(me):
    def made_by(rank):
        return {"rank": rank, "text": "x" * 100 * rank}

    everyone, last = [made_by(rank) for rank in range(me.size)], me.size - 1
    gathered, at_root, part, ours = [None] * me.size, [None] * me.size, [None], [made_by(me.rank)]
    before = counts().others
    dist.all_gather_object(gathered, made_by(me.rank))
    dist.gather_object(made_by(me.rank), at_root if me.rank == last else None, last)
    dist.scatter_object_list(part, everyone if me.rank == 0 else None, 0)
    dist.broadcast_object_list(ours, last)
    assert counts().others == before
    assert (gathered, part, ours) == (everyone, [everyone[me.rank]], [everyone[last]])
    assert me.rank != last or at_root == everyone


def check_one_ranks_tensor_may_be_a_subclass(me):
    def tensor_of(inputs):
        if me.rank == 0:
            return functional.AsyncCollectiveTensor(me.mine(inputs))
        return torch.nn.Parameter(me.mine(inputs), False) if me.rank == 2 else me.mine(inputs)

    inputs = me.draw([me.size, 4])
    tensor, sent, whole = tensor_of(inputs), tensor_of(inputs), me.empty([me.size**2, 4])
    with on_onehop(4):
        dist.all_gather_into_tensor(whole, tensor)
        total = torch.ops.onehop.all_reduce(tensor)
        dist.all_reduce(tensor)
        dist.broadcast(sent, me.size - 1)
    same(whole, torch.cat(inputs))
    same(total + 0, fold(inputs))
    same(tensor + 0, fold(inputs))
    same(sent + 0, inputs[-1])


def check_a_nan_in_a_maximum_acts_alike_at_every_size(me):
    firsts = []
    for count in 256, 1 << 21:
        tensor = me.empty([count])
        tensor[0] = float("nan") if me.rank == 0 else 1
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        firsts.append(tensor[0].isnan().item())
    assert firsts == [me.takes("max")] * 2


def check_a_program_that_pins_nccl_gets_one_path_for_every_size(me):
    me.need_gpu()
    with tempfile.NamedTemporaryFile("w", buffering=1) as file:
        file.write("NCCL_PROTO=LL\n")
        pins = {"VLLM_BATCH_INVARIANT": "1", "NCCL_ALGO": "Ring", "NCCL_CONF_FILE": file.name}
        for name, value in pins.items():
            group = new_group(**{name: value})
            communicator = group._get_backend(me.device).communicator(me.device)
            assert communicator.takes(0, 1 << 34, torch.bfloat16)
            dist.destroy_process_group(group)
    group, inputs = new_group(VLLM_BATCH_INVARIANT="1"), me.draw([512, 4096], torch.bfloat16)
    batch, row = me.mine(inputs), me.mine(inputs)[:1].clone()
    with on_onehop(2, group):
        dist.all_reduce(batch, group=group)
        dist.all_reduce(row, group=group)
    same(batch[:1], row)
    dist.destroy_process_group(group)


def check_bad_roots_and_splits_are_named(me):
    tensor = me.empty([me.size])
    with raises(RuntimeError, "root rank 99"):
        dist.group.WORLD.broadcast(tensor, 99)
    with raises(RuntimeError, "cannot share"):
        dist.all_to_all_single(tensor, tensor, [2] * me.size, [2] * me.size)
    dist.all_reduce(tensor)
    same(tensor, torch.full([me.size], 77.0 * me.size))
