"""torch.distributed's calls that onehop runs."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import FOLDS, fold, on_onehop, raises, same
from onehop import _native
from onehop.group import backend_of
from torch.distributed import ReduceOp

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]


def check_the_group_is_onehops(me):
    assert dist.get_backend() == dist.group.WORLD.name() == "onehop"
    assert (dist.get_rank(), dist.get_world_size()) == (me.rank, me.size)


def check_every_type_and_operation(me):
    for dtype in FLOATS + INTEGERS:
        for op in FOLDS:
            inputs = me.draw([me.size, 37], dtype)
            reduced, part = me.mine(inputs), me.empty([1, 37], dtype)
            with on_onehop(2 * me.takes(op, dtype)):
                dist.reduce_scatter_tensor(part, reduced, getattr(ReduceOp, op.upper()))
                dist.all_reduce(reduced, getattr(ReduceOp, op.upper()))
            same(reduced, fold(inputs, op))
            same(part, me.share(fold(inputs, op)))


def check_booleans_complex_numbers_and_fp8(me):
    for dtype in (torch.bool, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2):
        inputs = me.draw([50], dtype)
        tensor = me.mine(inputs)
        with on_onehop(1):
            dist.all_reduce(tensor)
        same(tensor, fold(inputs))


def check_any_type_is_gathered(me):
    for dtype in (torch.bfloat16, torch.int16, torch.bool, torch.complex64):
        inputs = me.draw([3, 5], dtype)
        whole = me.empty([3 * me.size, 5], dtype)
        parts = [me.empty([3, 5], dtype) for _ in inputs]
        with on_onehop(2):
            dist.all_gather_into_tensor(whole, me.mine(inputs))
            dist.all_gather(parts, me.mine(inputs))
        same(whole, torch.cat(inputs))
        same(torch.cat(parts), torch.cat(inputs))


def check_premultiplied_sums(me):
    for factor in (0.25, torch.tensor([0.25], device=me.device)):
        inputs = me.draw([me.size, 9])
        op = dist._make_nccl_premul_sum(factor)
        tensor, part = me.mine(inputs), me.empty([1, 9])
        with on_onehop(2):
            dist.reduce_scatter_tensor(part, tensor, op)
            same(tensor, inputs[me.rank])
            dist.all_reduce(tensor, op)
        same(tensor, fold(inputs) / 4)
        same(part, me.share(fold(inputs) / 4))


def run_every_form(me, shape, arrange, asynchronous):
    """`arrange` gives each tensor its strides."""

    def blank(shape):
        return arrange(me.empty(shape))

    rows, whole_shape = shape[0], [shape[0] * me.size, *shape[1:]]
    small, large = me.draw(shape), me.draw(whole_shape)
    reduced, part, whole = arrange(me.mine(small)), blank(shape), blank(whole_shape)
    listed_part, parts = blank(shape), [blank(shape) for _ in small]
    chunks = [arrange(me.mine(large)[r * rows :][:rows]) for r in range(me.size)]
    with on_onehop(6):
        works = [
            dist.all_reduce(reduced, async_op=asynchronous),
            dist.all_gather_into_tensor(whole, arrange(me.mine(small)), async_op=asynchronous),
            dist.all_gather(parts, arrange(me.mine(small)), async_op=asynchronous),
            dist.reduce_scatter_tensor(part, arrange(me.mine(large)), async_op=asynchronous),
            dist.reduce_scatter(listed_part, chunks, async_op=asynchronous),
            dist.barrier(async_op=asynchronous),
        ]
        for work in reversed(works):
            assert work.wait() if asynchronous else work is None
    same(reduced, fold(small))
    same(whole, torch.cat(small))
    same(torch.cat(parts), torch.cat(small))
    same(part, me.share(fold(large)))
    same(listed_part, me.share(fold(large)))


def check_list_tensor_and_async_forms(me):
    for asynchronous in (False, True):
        run_every_form(me, [3, 70], lambda tensor: tensor, asynchronous)


def check_strides_may_differ_by_rank(me):
    def transposed(tensor):
        return tensor.t().contiguous().t()

    def spaced(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2]

    for turn in range(3):
        arrange = [transposed, spaced, torch.clone][(me.rank + turn) % 3]
        run_every_form(me, [3, 70], arrange, turn == 1)


def check_empty_tensors_and_scalars(me):
    run_every_form(me, [0, 4], torch.clone, False)
    run_every_form(me, [2, 0], torch.clone, True)
    inputs = me.draw([])
    scalar, whole = me.mine(inputs), me.empty([me.size])
    dist.all_gather_into_tensor(whole, scalar)
    dist.all_reduce(scalar)
    same(whole, torch.stack(inputs))
    same(scalar, fold(inputs))


def check_overlapping_inputs_and_outputs(me):
    for place in (me.rank, 0):
        inputs = me.draw([me.size, 40])
        whole = me.mine(inputs)
        dist.reduce_scatter_tensor(whole[place], whole)
        same(whole[place], fold(inputs)[me.rank])
        dist.all_gather_into_tensor(whole, whole[place])
        same(whole, fold(inputs))


def check_coalesced_forms(me):
    inputs = [me.draw([me.size * rows, 3]) for rows in (1, 4)]
    tensors, again = ([me.mine(each) for each in inputs] for _ in range(2))
    wholes = [me.empty([me.size * len(tensor), 3]) for tensor in tensors]
    parts = [me.empty([len(tensor) // me.size, 3]) for tensor in tensors]
    lists = [[torch.zeros_like(tensor) for tensor in tensors] for _ in range(me.size)]
    with on_onehop(6 + 2 * me.takes("max")):
        dist.all_gather_coalesced(lists, tensors)
        with dist._coalescing_manager():
            for whole, tensor in zip(wholes, tensors, strict=True):
                dist.all_gather_into_tensor(whole, tensor)
        with dist._coalescing_manager(async_ops=True) as manager:
            for part, tensor in zip(parts, tensors, strict=True):
                dist.reduce_scatter_tensor(part, tensor, ReduceOp.AVG)
        manager.wait()
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        dist.all_reduce_coalesced(again, ReduceOp.MAX, async_op=True).wait()
    for i, each in enumerate(inputs):
        same(wholes[i], torch.cat(each))
        same(torch.cat([of_rank[i] for of_rank in lists]), torch.cat(each))
        same(parts[i], me.share(fold(each, "avg")))
        same(tensors[i], fold(each))
        same(again[i], fold(each, "max"))


def check_functional_collectives(me):
    inputs, world = me.draw([me.size * 2, 6]), dist.group.WORLD
    with on_onehop(2 + me.takes("max")):
        same(functional.all_reduce(me.mine(inputs), "sum", world).wait(), fold(inputs))
        same(functional.all_gather_tensor(me.mine(inputs), 0, world).wait(), torch.cat(inputs))
        part = functional.reduce_scatter_tensor(me.mine(inputs), "max", 0, world).wait()
    same(part, me.share(fold(inputs, "max")))


def check_a_groups_own_methods(me):
    inputs, world = me.draw([5]), dist.group.WORLD
    first, second, parts = me.mine(inputs), me.mine(inputs), [me.empty([5]) for _ in inputs]
    with on_onehop(3 + me.takes("min")):
        world.allgather(parts, first).wait()
        work = world.allreduce([first])
        same(work.get_future().wait()[0], fold(inputs))
        world.allreduce(second, op=ReduceOp.MIN).wait()
        world.barrier().wait()
    same(torch.stack(parts), torch.stack(inputs))
    same(second, fold(inputs, "min"))
    assert work.is_completed() and work.is_success() and work.result()[0] is first


def check_plain_calls_are_the_common_case(me):
    """That rests on finding the fields of PyTorch's options. The results are checked elsewhere."""
    log, last = backend_of(None).log.native, me.size - 1
    part, whole = torch.ones(2), torch.ones(2 * me.size)
    parts = [part.clone() for _ in range(me.size)]
    for call, *arguments in [
        (dist.all_reduce, part, ReduceOp.MAX),
        (dist.broadcast, part, last),
        (dist.all_gather_single, whole, part),
        (dist.reduce_scatter_single, part, whole, ReduceOp.MIN),
        (dist.all_to_all_single, whole, whole.clone()),
        (dist.all_gather, parts, part),
        (dist.gather, part, parts if me.rank == last else None, last),
    ]:
        before = _native.common_calls(log)
        assert call(*arguments) is None and call(*arguments, async_op=True).wait()
        assert _native.common_calls(log) == before + 2 * (torch.__version__ >= "2.16"), call


def check_parameters_and_inference_tensors(me):
    inputs = me.draw([4, 6])
    parameter = torch.nn.Parameter(me.mine(inputs).t())
    square = parameter * parameter
    dist.all_reduce(parameter)
    square.sum().backward()
    same(parameter.detach(), fold(inputs).t())
    with torch.inference_mode():
        tensor = me.mine(inputs).t()
        work = dist.all_reduce(tensor, async_op=True)
    work.get_future().wait()
    same(tensor, fold(inputs).t())


def check_sub_groups(me):
    for members in ([0, me.size - 1], [me.size - 1], list(range(me.size))):
        members = sorted(set(members))
        group, inputs = dist.new_group(members), me.draw([11])
        if me.rank in members:
            tensor = me.mine(inputs)
            with on_onehop(1, group):
                dist.all_reduce(tensor, group=group)
            same(tensor, fold([inputs[rank] for rank in members]))
            dist.destroy_process_group(group)
            with raises(RuntimeError, "destroyed"):
                group.allreduce([tensor]).wait()


def check_a_group_splits(me):
    members, inputs = list(range(me.rank % 2, me.size, 2)), me.draw([6])
    part = dist.group.WORLD.split_group(members, timedelta(seconds=60), None, f"part {me.rank % 2}")
    tensor = me.mine(inputs)
    part.allreduce([tensor]).wait()
    same(tensor, fold(inputs[me.rank % 2 :: 2]))
    part.shutdown()


def check_wrong_sizes_are_refused_and_do_no_harm(me):
    inputs = me.draw([4])
    tensor = me.mine(inputs)
    with raises(ValueError, f"{4 * me.size} elements .* but has 3"):
        dist.all_gather_into_tensor(me.empty([3]), tensor)
    with raises(ValueError, "float64"):
        dist.reduce_scatter_tensor(tensor, me.empty([4 * me.size], torch.float64))
    with raises(ValueError, "one per rank"):
        dist.all_gather([me.empty([4]) for _ in range(me.size + 1)], tensor)
    dist.all_reduce(tensor)
    same(tensor, fold(inputs))
