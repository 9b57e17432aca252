"""torch.ops.onehop."""

import gc

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import FOLDS, fold, on_onehop, raises, same

ops = torch.ops.onehop


def check_the_collectives(me):
    cases = [([2 * me.size, 33], torch.bfloat16, op) for op in FOLDS]
    cases += [([me.size, 2, 3], torch.int64, "sum"), ([0, 3], torch.float16, "sum")]
    cases += [([me.size, 9], torch.bool, "max"), ([me.size] + [1] * 20, torch.float32, "sum")]
    for turn, (shape, dtype, op) in enumerate(cases):
        inputs = me.draw(shape, dtype)
        tensor = me.mine(inputs)
        if (turn + me.rank) % 3 == 0:
            tensor = tensor.repeat_interleave(2, -1)[..., ::2]
        with on_onehop(4):
            same(ops.all_reduce(tensor, op), fold(inputs, op))
            same(ops.all_gather(tensor, me.size), torch.cat(inputs))
            same(ops.reduce_scatter(tensor, me.size, op), me.share(fold(inputs, op)))
            same(tensor, inputs[me.rank])
            ops.all_reduce_(tensor, op)
        same(tensor, fold(inputs, op))
    scalars = me.draw([])
    same(ops.all_reduce(me.mine(scalars)), fold(scalars))
    same(ops.all_gather(me.mine(scalars), me.size), torch.stack(scalars))


def check_rmsnorm(me, group_name=""):
    for turn, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32]):
        inputs = me.draw([2, 3, 264], dtype)
        residual, weight = me.draw([2, 3, 264], dtype)[0], me.draw([264], dtype)[0]
        summed = fold(inputs) + residual
        wide = summed.double()
        exact = wide * (wide.square().mean(-1, True) + 0.5).rsqrt() * (weight.double() + turn)
        given = [me.mine(inputs), residual.to(me.device), weight.to(me.device)]
        if turn == me.rank:
            given[1] = given[1].transpose(0, 2).contiguous().transpose(0, 2)
        scale = torch.tensor([0.01], device=me.device)

        output, residual_out = ops.all_reduce_rmsnorm(*given, 0.5, turn, group_name)
        same(residual_out, summed)
        torch.testing.assert_close(output.cpu(), exact.to(dtype))
        small, residual_out = ops.all_reduce_rmsnorm_fp8(*given, scale, 0.5, turn, group_name)
        same(residual_out, summed)
        assert small.dtype == torch.float8_e4m3fn
        wanted = (exact / 0.01).clamp(-448, 448)
        torch.testing.assert_close(small.cpu().double(), wanted, rtol=0.07, atol=0.002)


def check_a_sub_group_is_found_by_name_until_it_is_destroyed(me):
    members = [0, me.size - 1] if me.size > 2 else [0]
    group, inputs = dist.new_group(members), me.draw([7])
    if me.rank in members:
        name = group.group_name
        for _ in range(2):
            reduced = ops.all_reduce(me.mine(inputs), group_name=name)
            same(reduced, fold([inputs[rank] for rank in members]))
        dist.destroy_process_group(group)
        with raises(RuntimeError, f"resolve.* {name}"):
            ops.all_reduce(me.mine(inputs), group_name=name)


def check_bad_arguments_are_named(me):
    tensor, gloo = me.empty([me.size + 1, 8]), dist.new_group(backend="gloo")
    wide = me.empty([1, 20000])
    cases = [
        ('"mean"', ops.all_reduce, tensor, "mean"),
        ("group_size is 99", ops.all_gather, tensor, 99),
        ("back end is gloo", ops.all_reduce_, tensor, "sum", gloo.group_name),
        (r"weight must be \[8\]", ops.all_reduce_rmsnorm, tensor, tensor, tensor),
        ("residual must be", ops.all_reduce_rmsnorm, tensor, tensor.view(8, -1), tensor[0]),
        ("float64", ops.all_reduce_rmsnorm, tensor.double(), tensor.double(), tensor[0].double()),
        ("epsilon is -1", ops.all_reduce_rmsnorm, tensor, tensor, tensor[0], -1),
        ("hidden size is 20000", ops.all_reduce_rmsnorm, wide, wide, wide[0]),
        ("scale must be", ops.all_reduce_rmsnorm_fp8, tensor, tensor, tensor[0], tensor),
    ]
    if me.size > 1:
        cases.append(("cannot share the rows", ops.reduce_scatter, tensor, me.size))
    for cause, operator, *arguments in cases:
        with raises(RuntimeError, cause):
            operator(*arguments)
    same(ops.all_reduce(tensor), tensor * me.size)


def check_no_path_keeps_a_tensor(me):
    tensor = me.empty([4, 4])
    before = tensor._use_count()
    results = [ops.all_reduce(tensor), *ops.all_reduce_rmsnorm(tensor, tensor, tensor[0])]
    results.append(ops.all_reduce(tensor.t()))
    for eps, weight in [(-1, tensor[0]), (1, tensor)]:
        with raises(RuntimeError):
            ops.all_reduce_rmsnorm(tensor, tensor, weight, eps)
    gc.collect()  # The exceptions' frames hold arguments.
    # CUDA graphs in compiled code refuse a tensor that outlives its last use.
    results.append(functional.all_reduce(tensor, "sum", dist.group.WORLD).wait())
    assert tensor._use_count() == before
    assert [result._use_count() for result in results] == [before] * 5


def check_opcheck(me):
    tensor = me.mine(me.draw([2 * me.size, 16], torch.bfloat16))
    rows = tensor, tensor + 1, tensor[0] + 2
    cases = [
        (ops.all_reduce, tensor),
        (ops.all_reduce, tensor.t(), "max"),
        (ops.all_reduce_, tensor.clone()),
        (ops.all_gather, tensor, me.size),
        (ops.reduce_scatter, tensor, me.size),
        (ops.all_reduce_rmsnorm, *rows),
        (ops.all_reduce_rmsnorm_fp8, *rows, torch.ones(1, device=me.device)),
    ]
    for operator, *arguments in cases:
        results = torch.library.opcheck(operator.default, tuple(arguments))
        assert set(results.values()) == {"SUCCESS"} and len(results) == 4, results
