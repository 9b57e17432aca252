"""From the forms that a collective has in torch.distributed to calls of onehop's.

Each function gives None for a call that onehop does not have. That may depend only on what all
ranks share, and so not on strides.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils import _pytree as pytree

from .communicator import (
    ALL_GATHER,
    ALL_REDUCE,
    AVG,
    MAX,
    MIN,
    PRODUCT,
    REDUCE_SCATTER,
    SUM,
    Call,
    Communicator,
    describe,
    is_plain,
    unrecorded,
)


def _key(name: str) -> int:
    """A ReduceOp's hash is the number of its kind, and far quicker to look up than its `op`."""
    return int(getattr(ReduceOp, name))


OPS = {
    _key("SUM"): SUM,
    _key("PRODUCT"): PRODUCT,
    _key("MAX"): MAX,
    _key("MIN"): MIN,
    _key("AVG"): AVG,
}
_PREMUL_SUM = _key("PREMUL_SUM")


class Step(NamedTuple):
    call: Call
    outputs: list[Tensor]
    run: Callable[[Communicator], None]


def _expect(what: str, tensor: Tensor, like: Tensor, count: int) -> None:
    if (tensor.dtype, tensor.device, tensor.numel()) != (like.dtype, like.device, count):
        raise ValueError(
            f"onehop: {what} must have {count} elements of {like.dtype} on {like.device}, "
            f"but has {tensor.numel()} of {tensor.dtype} on {tensor.device}"
        )


def _reduction(
    collective: int, output: Tensor, input: Callable[[], Tensor], op: ReduceOp
) -> Step | None:
    kind = hash(op)
    premultiplied = kind == _PREMUL_SUM and output.is_floating_point()
    code = SUM if premultiplied else OPS.get(kind)
    call = None if code is None else describe(collective, output.numel(), output.dtype, code)
    if call is None:
        return None
    if not premultiplied:
        return Step(call, [output], lambda on: on.run(call, output, input()))
    factor = op.__getstate__()[1]

    def run(on: Communicator) -> None:
        with unrecorded():
            scaled = input() * (factor.reshape(()) if isinstance(factor, Tensor) else factor)
            on.run(call, output, scaled)

    return Step(call, [output], run)


def all_reduce(output: Tensor, input: Tensor, op: ReduceOp) -> Step | None:
    return _reduction(ALL_REDUCE, output, lambda: input, op) if is_plain(input) else None


def reduce_scatter(output: Tensor, input: Tensor, op: ReduceOp, size: int) -> Step | None:
    if not (is_plain(output) and is_plain(input)):
        return None
    _expect("a reduce-scatter's input", input, output, size * output.numel())
    return _reduction(REDUCE_SCATTER, output, lambda: input, op)


def all_gather(output: Tensor, input: Tensor, size: int) -> Step | None:
    call = describe(ALL_GATHER, input.numel(), input.dtype)
    if call is None or not (is_plain(output) and is_plain(input)):
        return None
    _expect("an all-gather's output", output, input, size * input.numel())
    return Step(call, [output], lambda on: on.run(call, output, input))


def _are_even(what: str, parts: list[Tensor], ours: Tensor, size: int) -> bool:
    if len(parts) != size:
        raise ValueError(f"onehop: {what} must be {size} tensors, one per rank, not {len(parts)}")
    if not all(map(is_plain, [ours, *parts])) or len({part.numel() for part in parts}) > 1:
        return False
    for part in parts:
        _expect(f"each of {what}", part, ours, ours.numel())
    return True


def reduce_scatter_list(
    output: Tensor, inputs: list[Tensor], op: ReduceOp, size: int
) -> Step | None:
    def joined() -> Tensor:
        with unrecorded():
            return torch.cat([part.reshape(-1) for part in inputs])

    if not _are_even("a reduce-scatter's inputs", inputs, output, size):
        return None
    return _reduction(REDUCE_SCATTER, output, joined, op)


def all_gather_list(outputs: list[Tensor], input: Tensor, size: int) -> Step | None:
    call = describe(ALL_GATHER, input.numel(), input.dtype)
    if call is None or not _are_even("an all-gather's outputs", outputs, input, size):
        return None

    def run(on: Communicator) -> None:
        with unrecorded():
            whole = input.new_empty((size, input.numel()))
            on.run(call, whole, input)
            for output, part in zip(outputs, whole.unbind(), strict=True):
                output.data.copy_(part.view(output.shape))

    return Step(call, outputs, run)


def hand_over(method: Callable[..., Any], *arguments: Any) -> Any:
    """Calls Gloo or NCCL, which misread or refuse strides. The first argument holds the outputs."""

    def densify(tensor: Tensor) -> Tensor:
        strided = is_plain(tensor) and not tensor.is_contiguous()
        return tensor.detach().contiguous() if strided else tensor

    dense = pytree.tree_map_only(Tensor, densify, arguments)
    work = method(*dense)
    pairs = zip(pytree.tree_leaves(arguments[0]), pytree.tree_leaves(dense[0]), strict=True)
    if copies := [(output, copy) for output, copy in pairs if output is not copy]:
        if work:
            work.wait()
        with unrecorded():
            for output, copy in copies:
                output.data.copy_(copy)
    return work
