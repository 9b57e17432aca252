"""Partial sums: the operators, and the layer whose bits do not depend on the number of ranks."""

import torch
import torch.distributed as dist
from harness import Skipped, close, fold, on_onehop, raises, same
from onehop import RowParallelLinear

ops = torch.ops.onehop
TYPES = [torch.bfloat16, torch.float16, torch.float32]


def summed(inputs, dtype):
    """All ranks' parts in one tree, in fp32."""
    return fold([part.float() for of_rank in inputs for part in of_rank]).to(dtype)


def check_parts_are_added_in_one_tree_and_rounded_once(me, group_name=""):
    for turn, (given, dtype) in enumerate((a, b) for a in TYPES for b in TYPES):
        inputs = me.draw([1 << turn % 4, 3, 37], given)
        parts = me.mine(inputs)
        if (turn + me.rank) % 3 == 0:
            parts = parts.repeat_interleave(2, -1)[..., ::2]
        with on_onehop(0 if group_name else 1):
            same(ops.all_reduce_partials(parts, dtype, group_name), summed(inputs, dtype))
    assert ops.all_reduce_partials(me.empty([2, 0, 3]), torch.half, group_name).shape == (0, 3)


def check_parts_before_the_norm(me, group_name=""):
    for given, dtype in zip([torch.float32, *TYPES[1:]], TYPES, strict=True):
        inputs = me.draw([4, 3, 264], given)
        residual, weight = me.draw([3, 264], dtype)[0], me.draw([264], dtype)[0]
        tensors = me.mine(inputs), residual.to(me.device), weight.to(me.device)
        output, residual_out = ops.all_reduce_partials_rmsnorm(*tensors, 0.5, 1, group_name)
        expected = summed(inputs, dtype) + residual
        same(residual_out, expected)
        wide = expected.double()
        exact = wide * (wide.square().mean(-1, True) + 0.5).rsqrt() * (weight.double() + 1)
        torch.testing.assert_close(output.cpu(), exact.to(dtype))


def check_bad_parts_are_named(me):
    for cause, parts, dtype in [
        ("power of two", me.empty([3, 8]), torch.float32),
        ("power of two", me.empty([128, 8]), torch.float32),
        ("power of two", me.empty([]), torch.float32),
        ("float64", me.empty([2, 8], torch.float64), torch.float32),
        ("int32", me.empty([2, 8]), torch.int32),
    ]:
        with raises(RuntimeError, cause):
            ops.all_reduce_partials(parts, dtype)
    same(ops.all_reduce_partials(me.empty([2, 1]), torch.float32), torch.tensor([154.0 * me.size]))


def check_the_layer_gives_the_same_bits_on_any_number_of_ranks(me):
    sizes = [size for size in (1, 2, 4, 8) if size <= me.size]
    groups = [dist.new_group(list(range(size))) for size in sizes]
    for dtype in torch.bfloat16, torch.float32:
        x, weight, bias = (me.draw(shape, dtype)[0] for shape in ([5, 96], [40, 96], [40]))
        x, weight, bias = (each.to(me.device) for each in (x, weight, bias))
        products = [
            (a.contiguous() @ b.contiguous().t()).cpu()
            for a, b in zip(x.chunk(8, 1), weight.chunk(8, 1), strict=True)
        ]
        expected = summed([products], dtype) + bias.cpu()
        assert not torch.equal(expected, (x @ weight.t() + bias).cpu())
        for size, group in zip(sizes, groups, strict=True):
            if me.rank < size:
                layer = RowParallelLinear.from_weight(weight, bias, 8, group)
                with torch.no_grad(), on_onehop(1, group):
                    same(layer(x.chunk(size, 1)[me.rank]), expected)
    for size, group in zip(sizes, groups, strict=True):
        if me.rank < size:
            dist.destroy_process_group(group)


def check_the_layer_trains_as_one_linear_layer_does(me):
    torch.manual_seed(0)
    whole = torch.nn.Linear(6 * me.size, 5).to(me.device)
    layer = RowParallelLinear.from_linear(whole, 2 * me.size)
    x = me.draw([4, 6 * me.size])[0].to(me.device).requires_grad_()
    ours = x.detach().chunk(me.size, 1)[me.rank].requires_grad_()
    layer(ours).square().sum().backward()
    whole(x).square().sum().backward()
    weight_grad = torch.cat([part.grad for part in layer.weights], 1)
    close(weight_grad, whole.weight.grad.chunk(me.size, 1)[me.rank])
    close(layer.bias.grad, whole.bias.grad)
    close(ours.grad, x.grad.chunk(me.size, 1)[me.rank])


def check_ranks_that_cannot_give_the_bits_are_refused(me):
    if me.size == 1:
        raise Skipped("it needs 2 ranks")
    for parts in (0, 1, 3 * me.size, 2 * me.size + 1, 128 * me.size):
        with raises(ValueError, f"{me.size} ranks cannot give the bits of {parts} parts"):
            RowParallelLinear(768, 8, parts)
    with raises(ValueError, "7 input features cannot be cut"):
        RowParallelLinear(7, 8, me.size)
    with raises(ValueError, "this rank's share"):
        RowParallelLinear(4 * me.size, 8, me.size)(torch.ones(4 * me.size))
