"""torch.ops.onehop."""

import gc

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import FOLDS, close, fold, on_onehop, raises, same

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
        with on_onehop(1 + 3 * me.takes(op, dtype)):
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


def in_place(x):
    x = x.clone()
    ops.all_reduce_(x)
    return x


def normalise(summed, residual, weight):
    summed = summed + residual
    return summed * (summed.square().mean(-1, True) + 0.5).rsqrt() * (weight + 1) + 2 * summed


def check_gradients_are_those_of_all_ranks_losses(me):
    """Each reference gives one rank's result from all ranks' inputs, with no collective."""
    residual, weight = me.draw([2 * me.size, 8])[0], me.draw([8])[0]
    rest = residual.to(me.device), weight.to(me.device), 0.5, 1

    def fused(operator, x):
        output, summed = operator(x, *rest)
        return output + 2 * summed

    for ours, reference in [
        (ops.all_reduce, lambda xs, _: xs.sum(0)),
        (in_place, lambda xs, _: xs.sum(0)),
        (lambda x: ops.all_reduce(x, "avg"), lambda xs, _: xs.mean(0)),
        (lambda x: ops.all_gather(x, me.size), lambda xs, _: xs.flatten(0, 1)),
        (lambda x: ops.reduce_scatter(x, me.size), lambda xs, r: xs.sum(0).split(2)[r]),
        (lambda x: ops.reduce_scatter(x, me.size, "avg"), lambda xs, r: xs.mean(0).split(2)[r]),
        (
            lambda x: ops.all_reduce_partials(torch.stack([x, x * x]), x.dtype),
            lambda xs, _: (xs + xs * xs).sum(0),
        ),
        (
            lambda x: fused(ops.all_reduce_rmsnorm, x),
            lambda xs, _: normalise(xs.sum(0), residual, weight),
        ),
        (
            lambda x: fused(ops.all_reduce_partials_rmsnorm, torch.stack([x, x * x])),
            lambda xs, _: normalise((xs + xs * xs).sum(0), residual, weight),
        ),
    ]:
        xs = torch.stack(me.draw([2 * me.size, 8])).requires_grad_()
        x = me.mine(xs.detach()).requires_grad_()
        (ours(3 * x) * (me.rank + 1)).asinh().sum().backward()
        sum((reference(3 * xs, r) * (r + 1)).asinh().sum() for r in range(me.size)).backward()
        close(x.grad, xs.grad[me.rank])


def check_the_norms_residual_and_weight_have_gradients(me):
    inputs = me.draw([3, 8])
    theirs = [me.draw(shape)[0].requires_grad_() for shape in ([3, 8], [8])]
    ours = [each.detach().to(me.device).requires_grad_() for each in theirs]
    output, summed = ops.all_reduce_rmsnorm(me.mine(inputs), *ours, 0.5, 1)
    (output + 2 * summed).sin().sum().backward()
    normalise(fold(inputs), *theirs).sin().sum().backward()
    for actual, expected in zip(ours, theirs, strict=True):
        close(actual.grad, expected.grad)


def check_a_gradient_that_onehop_lacks_is_an_error(me):
    x, plain = me.empty([2, 8]).requires_grad_(), me.empty([2, 8])
    with raises(RuntimeError, 'no gradient .*"max"'):
        ops.all_reduce(x, "max").sum().backward()
    with raises(RuntimeError, "no gradient .*FP8"):
        ops.all_reduce_rmsnorm_fp8(x, plain, plain[0], plain[0, :1])[1].sum().backward()
    with raises(RuntimeError, "forward-mode"):
        torch.func.jvp(ops.all_reduce, (plain,), (plain,))
    square = x * plain
    ops.all_reduce_(plain)
    with raises(RuntimeError, "modified by an inplace"):
        square.sum().backward()


def check_function_transforms(me):
    x = me.mine(me.draw([3, 4]))
    for reduce in ops.all_reduce, in_place:
        gradient = torch.func.grad(lambda x, reduce=reduce: reduce(3 * x).sum())(x)
        same(gradient, torch.full([3, 4], 3.0 * me.size))
    slope = torch.func.grad(lambda x: ops.all_reduce(x).square().sum())
    close(torch.func.grad(lambda x: slope(x).sum())(x), torch.full([3, 4], 2.0 * me.size**2))


def check_opcheck(me):
    tensor = me.mine(me.draw([2 * me.size, 16], torch.bfloat16))
    rows = tensor, tensor + 1, tensor[0] + 2
    cases = [
        (ops.all_reduce, tensor),
        (ops.all_reduce, tensor.t(), "max"),
        (ops.all_reduce_, tensor.clone()),
        (ops.all_gather, tensor, me.size),
        (ops.all_to_all, tensor, me.size),
        (ops.reduce_scatter, tensor, me.size),
        (ops.all_reduce, tensor.clone().requires_grad_()),
        (ops.all_reduce_partials, tensor[:2], torch.float32),
        (ops.all_reduce_partials_rmsnorm, torch.stack(rows[:2]).float(), *rows[1:]),
        (ops.all_reduce_rmsnorm, *rows),
        (ops.all_reduce_rmsnorm_fp8, *rows, torch.ones(1, device=me.device)),
    ]
    for operator, *arguments in cases:
        results = torch.library.opcheck(operator.default, tuple(arguments))
        assert set(results.values()) == {"SUCCESS"} and len(results) == 4, results
