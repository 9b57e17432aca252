"""A group whose ranks seem to be on different hosts, and meet on the loopback interface."""

import os
from unittest import mock

import operators
import torch
import torch.distributed as dist
from harness import fold, on_onehop, same


def check_a_group_across_hosts_goes_to_gloo(me):
    with mock.patch.dict(os.environ, ONEHOP_HOST_ID=f"host {me.rank}", NCCL_SOCKET_IFNAME="lo"):
        group = dist.new_group()
    name, inputs = group.group_name, me.draw([me.size, 6], torch.int64)
    tensor, part = me.mine(inputs), me.empty([1, 6], torch.int64)
    whole, parts = tensor.repeat(me.size, 1), [tensor.clone() for _ in inputs]
    with on_onehop(0, group), on_onehop(0):
        same(torch.ops.onehop.all_reduce(tensor.t(), "max", name), fold(inputs, "max").t())
        same(torch.ops.onehop.all_gather(tensor, me.size, name), torch.cat(inputs))
        same(torch.ops.onehop.reduce_scatter(tensor, me.size, "sum", name), me.share(fold(inputs)))
        dist.all_gather(parts, tensor, group)
        dist.all_gather_into_tensor(whole, tensor, group)
        with dist._coalescing_manager(group):
            dist.reduce_scatter_tensor(part, tensor, group=group)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        dist.barrier(group)
        if me.size == 2:  # With more, Gloo rounds more than once.
            operators.check_rmsnorm(me, name)
    same(torch.cat(parts), torch.cat(inputs))
    same(whole, torch.cat(inputs))
    same(part, me.share(fold(inputs)))
    same(tensor, fold(inputs))
    dist.destroy_process_group(group)
