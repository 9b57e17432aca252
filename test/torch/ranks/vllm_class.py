"""The class for vLLM, called as vLLM 0.35 calls its own. vLLM itself is not here."""

import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from harness import fold, raises, same
from onehop.vllm import CustomAllreduce, install


def make(me, **options):
    group = dist.new_group(backend="gloo")
    return CustomAllreduce(
        group=group,
        device=me.device,
        symm_mem_enabled=False,
        register_graph_buffers=True,
        **options,
    )


def check_the_three_collectives(me):
    custom = make(me)
    assert (custom.disabled, custom.world_size) == (False, me.size)
    inputs = me.draw([2 * me.size, 7], torch.bfloat16)
    tensor = me.mine(inputs)
    assert custom.should_custom_ar(tensor)
    same(custom.custom_all_reduce(tensor), fold(inputs))
    same(custom.custom_all_reduce(tensor.t()), fold(inputs).t())
    same(custom.custom_all_gather(tensor), torch.cat(inputs))
    same(custom.custom_reduce_scatter(tensor), me.share(fold(inputs)))
    same(tensor, inputs[me.rank])
    custom.close()
    custom.close()
    assert custom.disabled and custom.custom_all_reduce(tensor) is None


def check_none_means_use_nccl(me):
    custom = make(me, max_size=64)
    assert custom.should_custom_ar(me.empty([16])) and not custom.should_custom_ar(me.empty([17]))
    assert custom.custom_all_reduce(me.empty([17])) is None
    assert custom.custom_all_reduce(me.empty([4], torch.int16)) is None
    assert custom.custom_reduce_scatter(me.empty([me.size + 1, me.size])) is None
    with raises(ValueError, "should_custom_ar"):
        custom.all_reduce(me.empty([17]))
    custom.close()
    alone, _ = dist.new_subgroups(1, backend="gloo")
    assert CustomAllreduce(group=alone, device=me.device).disabled


def check_capture(me):
    me.need_gpu()
    custom, static = make(me), me.empty([4, 64], torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with custom.capture(), torch.cuda.graph(graph):
        output = custom.custom_all_gather(custom.custom_all_reduce(static))
    for _ in range(3):
        inputs = me.draw([4, 64], torch.bfloat16)
        static.copy_(me.mine(inputs))
        graph.replay()
        same(output, fold(inputs).repeat(me.size, 1))
    custom.close()


def check_the_plugin_acts_only_when_it_is_named(me):
    name = "vllm.distributed.device_communicators.custom_all_reduce"
    for plugins, expected in [
        ("", "vLLM's"),
        ("onehopper", "vLLM's"),
        ("a,onehop", CustomAllreduce),
    ]:
        module = types.SimpleNamespace(CustomAllreduce="vLLM's")
        with (
            mock.patch.dict(sys.modules, {name: module}),
            mock.patch.dict(os.environ, VLLM_PLUGINS=plugins),
        ):
            install()
        assert module.CustomAllreduce == expected
