"""torch.ops.onehop: schemas, fake implementations, and the general forms behind operators.c.

A group is given by name and its size as a number, so a compiled graph holds no handle, and one that
was cached for another size is not reused.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.fx.node import has_side_effect

from . import _native
from .backend import OnehopGroup

_REDUCE_OPS = {
    name: getattr(dist.ReduceOp, name.upper()) for name in ("sum", "product", "max", "min", "avg")
}
_MAX_DIMENSIONS = 16
_Pair = tuple[Tensor, Tensor]


def _options(kind: type, reduce_op: str | None = None) -> Any:
    options = kind()
    options.asyncOp = False
    if reduce_op is not None:
        if reduce_op not in _REDUCE_OPS:
            raise ValueError(f'reduce_op is "{reduce_op}", not one of {", ".join(_REDUCE_OPS)}')
        options.reduceOp = _REDUCE_OPS[reduce_op]
    return options


def _group(name: str, size: int | None = None) -> OnehopGroup:
    if not dist.is_initialized():
        raise ValueError('there is no process group: call init_process_group("onehop") first')
    group = c10d._resolve_process_group(name) if name else dist.group.WORLD
    if not isinstance(group, OnehopGroup):
        raise ValueError(
            f"the group's back end is {dist.get_backend(group)}: "
            'give the group_name of one from new_group(backend="onehop")'
        )
    if size not in (None, group.size()):
        raise ValueError(f"group_size is {size}, but the group has {group.size()} ranks")
    return group


def _wait(work: dist.Work | None) -> None:
    if work:
        work.wait()


# Each of these makes an operator's results, unfilled. They are the fake implementations.


def _same(input: Tensor, *rest: Any, **keywords: Any) -> Tensor:
    return input.new_empty(input.shape)


def _nothing(*arguments: Any, **keywords: Any) -> None:
    return None


def _gathered(input: Tensor, group_size: int, *rest: Any, **keywords: Any) -> Tensor:
    rows = input.shape[0] if input.dim() else 1
    return input.new_empty((rows * group_size, *input.shape[1:]))


def _scattered(input: Tensor, group_size: int, *rest: Any, **keywords: Any) -> Tensor:
    if not input.dim() or input.shape[0] % group_size:
        raise ValueError(f"{group_size} ranks cannot share the rows of shape {list(input.shape)}")
    return input.new_empty((input.shape[0] // group_size, *input.shape[1:]))


def _normalised(input: Tensor, residual: Tensor, weight: Tensor, *rest: Any, **keys: Any) -> _Pair:
    if input.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise ValueError(f"RMSNorm takes bfloat16, float16 or float32, not {input.dtype}")
    if not 0 < input.dim() <= _MAX_DIMENSIONS or input.shape[-1] == 0:
        raise ValueError(f"RMSNorm cannot take an input of shape {list(input.shape)}")
    _expect("residual", residual, input.shape, input.dtype, input.device)
    _expect("weight", weight.flatten(), input.shape[-1:], input.dtype, input.device)
    return _same(input), _same(input)


def _quantised(
    input: Tensor, residual: Tensor, weight: Tensor, scale: Tensor, *rest: Any, **keywords: Any
) -> _Pair:
    _expect("scale", scale.flatten(), (1,), torch.float32, input.device)
    residual_out = _normalised(input, residual, weight)[1]
    return input.new_empty(input.shape, dtype=torch.float8_e4m3fn), residual_out


def _expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} must be {list(shape)} of {dtype} on {device}, "
            f"not {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )


# The general forms: any strides and type, a first call on a GPU, and calls for Gloo or NCCL.


def _all_reduce_(input: Tensor, reduce_op: str, group_name: str) -> None:
    dense = input.contiguous()
    _wait(_group(group_name).allreduce([dense], _options(c10d.AllreduceOptions, reduce_op)))
    if dense is not input:
        input.copy_(dense)


def _all_reduce(input: Tensor, reduce_op: str, group_name: str) -> Tensor:
    output = _same(input).copy_(input)
    _all_reduce_(output, reduce_op, group_name)
    return output


def _all_gather(input: Tensor, group_size: int, group_name: str) -> Tensor:
    group, options = _group(group_name, group_size), _options(c10d.AllgatherOptions)
    output = _gathered(input, group_size)
    _wait(group.all_gather_single(output.view(-1), input.contiguous().view(-1), options))
    return output


def _reduce_scatter(input: Tensor, group_size: int, reduce_op: str, group_name: str) -> Tensor:
    group, options = _group(group_name, group_size), _options(c10d.ReduceScatterOptions, reduce_op)
    output = _scattered(input, group_size)
    _wait(group.reduce_scatter_single(output, input.contiguous(), options))
    return output


def _rmsnorm(*arguments: Any) -> _Pair:
    *tensors, eps, weight_bias, group_name = arguments
    input, residual, weight, *scale = tensors = [tensor.contiguous() for tensor in tensors]
    output, summed = (_quantised if scale else _normalised)(*tensors)
    group = _group(group_name)
    if communicator := group.communicator(input.device):
        if communicator.closed:
            raise ValueError("the group has been destroyed")
        group.finish_queued()
        fused = (
            torch.ops.onehop.all_reduce_rmsnorm_fp8
            if scale
            else torch.ops.onehop.all_reduce_rmsnorm
        )
        output, summed = fused(*tensors, eps, weight_bias, group_name)
        return output, summed

    summed = _all_reduce(input, "sum", group_name).add_(residual)
    wide = summed.float()
    wide = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    result = (wide * (weight.flatten().float() + weight_bias)).to(input.dtype)
    if scale:
        largest = torch.finfo(output.dtype).max
        result = (result.float() / scale[0].reshape(())).clamp(-largest, largest)
    return output.copy_(result), summed


_operators = torch.library.Library("onehop", "DEF")
_general = torch.library.Library("_onehop_general", "DEF")


def _define(
    name: str, parameters: str, results: int, fake: Callable[..., Any], general: Callable[..., Any]
) -> None:
    def report_to_kernel(*arguments: Any) -> Any:
        try:
            return general(*arguments)
        except BaseException as error:
            message = str(error) if str(error).startswith("onehop") else f"onehop::{name}: {error}"
            _native.fail_operator(error, message, not isinstance(error, Exception))
            return (None, arguments[0], (arguments[0],) * 2)[results]

    returns = ("()", "Tensor", "(Tensor, Tensor)")[results]
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_contiguous_strides
    _operators.define(f'{name}({parameters}, str group_name="") -> {returns}', tags=tags)
    torch.library.register_fake(f"onehop::{name}", fake, lib=_operators)
    # Or a rank that does not use the result would drop the call, and strand its peers.
    has_side_effect(getattr(torch.ops.onehop, name).default)
    # Without defaults, since the dispatcher drops arguments that equal theirs.
    bare = ", ".join(parameter.partition("=")[0] for parameter in parameters.split(", "))
    _general.define(f"{name}({bare}, str group_name) -> {returns}")
    _general.impl(name, report_to_kernel, "CompositeExplicitAutograd")


_OP = 'str reduce_op="sum"'
_ROWS = "Tensor input, Tensor residual, Tensor weight"
_NUMBERS = "float eps=1e-06, float weight_bias=0."
_define("all_reduce", f"Tensor input, {_OP}", 1, _same, _all_reduce)
_define("all_reduce_", f"Tensor(a!) input, {_OP}", 0, _nothing, _all_reduce_)
_define("all_gather", "Tensor input, int group_size", 1, _gathered, _all_gather)
_define("reduce_scatter", f"Tensor input, int group_size, {_OP}", 1, _scattered, _reduce_scatter)
_define("all_reduce_rmsnorm", f"{_ROWS}, {_NUMBERS}", 2, _normalised, _rmsnorm)
_define("all_reduce_rmsnorm_fp8", f"{_ROWS}, Tensor scale, {_NUMBERS}", 2, _quantised, _rmsnorm)
_native.register_kernels()
