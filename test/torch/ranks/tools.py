"""PyTorch's tools must see on onehop what they see on Gloo, or on a GPU on NCCL."""

import json
import os
import secrets
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from harness import fold, new_group, raises, same
from torch._C import _distributed_c10d as c10d
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx


def every_call(me, group, x):
    x, whole = x.clone(), x.repeat(me.size)
    dist.all_reduce(x, group=group)
    dist.all_gather_into_tensor(whole, x, group)
    dist.reduce_scatter_tensor(x, whole, group=group)
    dist.broadcast(x, 0, group)
    dist.all_to_all_single(whole, x.repeat(me.size), group=group)
    dist.all_reduce(whole, group=group, async_op=True).wait()
    return whole


def compare(me, observe, **variables):
    """Gives what `observe` finds on onehop, which must be what it finds on PyTorch's back end."""
    found = []
    for name in "onehop", "gloo" if me.device.type == "cpu" else "nccl":
        with mock.patch.dict(os.environ, variables):
            group = dist.new_group(backend=name, group_desc=secrets.token_hex())
        x = torch.arange(4.0, device=me.device) + me.rank
        every_call(me, group, x)  # So the plain call is ready to skip the dispatcher.
        found.append(observe(group, x, name))
        dist.barrier()
        dist.destroy_process_group(group)
    assert found[0] == found[1], found
    return found[0]


def check_make_fx_on_real_tensors(me):
    for pre_dispatch in False, True:

        def observe(group, x, name, pre_dispatch=pre_dispatch):
            graph = make_fx(lambda x: every_call(me, group, x), pre_dispatch=pre_dispatch)(x)
            if name == "onehop":  # A graph holds no waits, and Gloo needs one after every call.
                result = graph(x + 1)
                dist.barrier(group)
                same(result, every_call(me, group, x + 1))
            return [str(node.target) for node in graph.graph.nodes if "c10d" in str(node.target)]

        assert len(compare(me, observe)) >= 6


def check_the_profiler(me):
    def observe(group, x, name):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            every_call(me, group, x)
            dist.all_reduce(x, group=group)
        events = profile.function_events
        if name == "onehop":
            ours = [(each.name, each.input_shapes) for each in events if "onehop:" in each.name]
            assert ours[-1] == ("onehop:all_reduce", [[4]]) and len(ours) == 7, ours
        return Counter(each.name for each in events if each.name.startswith("c10d::"))

    assert compare(me, observe)["c10d::allreduce_"] == 3


def check_comm_debug_mode(me):
    def observe(group, x, name):
        with CommDebugMode() as mode:
            every_call(me, group, x)
        return dict(mode.get_comm_counts())

    assert sum(compare(me, observe).values()) == 6


def check_the_flight_recorder(me):
    def observe(group, x, name):
        name = group._get_backend(me.device).name()
        entries = json.loads(c10d._dump_fr_trace_json(backend=name))["entries"]
        return [
            (entry["profiling_name"].removeprefix(name), entry["input_sizes"])
            for entry in entries
            if entry["process_group"][1] == group.group_desc
        ]

    for variable in "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE":
        assert len(compare(me, observe, **{variable: "2000"})) == 6


def check_sequence_numbers(me):
    def observe(group, x, name):
        before = group._get_sequence_number_for_group()
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).wait()
        return group._get_sequence_number_for_group() - before

    assert compare(me, observe) == 2


def check_the_nan_check(me):
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"):
        group = dist.new_group()
    dist.all_reduce(torch.ones(3), group=group)
    with raises(RuntimeError, "NaN"):
        dist.all_reduce(torch.full([3], float("nan")), group=group)
    dist.destroy_process_group(group)


def check_hooks(me):
    def observe(group, x, name):
        seen = []
        group.register_pre_hook(1, lambda call: seen.append(str(call.name)))
        every_call(me, group, x)
        group.unregister_pre_hook(1)
        return seen

    assert len(compare(me, observe)) == 6


def check_function_transforms_and_autograd(me):
    def observe(group, x, name):
        def loss(x):
            y = 3 * x
            dist.all_reduce(y, group=group)
            return (y * y).sum()

        def outcome(function):
            try:
                return function().tolist()
            except RuntimeError as error:
                return str(error)

        leaf = x.clone().requires_grad_()
        return [
            outcome(lambda: torch.func.grad(loss)(x)),
            outcome(lambda: torch.func.vmap(loss)(x.view(2, 2))),
            outcome(lambda: torch.autograd.grad(loss(leaf), leaf)[0]),
        ]

    compare(me, observe)


def check_the_debug_wrapper(me):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    inputs = me.draw([4])
    tensor = me.mine(inputs)
    dist.all_reduce(tensor, group=group)
    same(tensor, fold(inputs))
    if me.size > 1:
        with raises(RuntimeError, "Detected mismatch between collectives"):
            dist.all_reduce(me.empty([2 + me.rank]), group=group)
    dist.barrier()
    dist.destroy_process_group(group)
