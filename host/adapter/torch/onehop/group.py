"""The process group that init_process_group("onehop") and new_group make."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from . import _native
from .backend import OnehopBackend
from .communicator import ALL_GATHER, ALL_REDUCE, BROADCAST, REDUCE_SCATTER, TOOLS, Counts, setting

_RECORDER_VARIABLES = (
    "TORCH_FR_",
    "TORCH_NCCL_TRACE_",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_DEBUG_INFO_",
    "TORCH_NCCL_DESYNC_DEBUG",
)


class OnehopGroup(ProcessGroup):
    """PyTorch's own group, with a onehop back end for every device. It adds two methods, and lets a
    plain call skip the dispatcher while no tool is watching."""

    def __init__(self, keys: dist.Store, backend: Any, device: torch.device | None) -> None:
        super().__init__(keys, backend.rank(), backend.size())
        self.bound_device_id = device
        for kind in "cpu", "cuda":
            self._register_backend(torch.device(kind), ProcessGroup.BackendType.CUSTOM, backend)
        self._set_default_backend(ProcessGroup.BackendType.CUSTOM)
        self._backend = backend
        self._ready = {} if _hooks_are_attached(backend) else backend.ready

    # PyTorch tells a call to its own method from one to ours by the caller's name, so each of these
    # must make that call itself.

    def allreduce(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, ALL_REDUCE, given, self._backend.allreduce)
        return ProcessGroup.allreduce(self, *given, **named) if work is False else work

    def all_gather_single(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, ALL_GATHER, given, self._backend.all_gather_single)
        return ProcessGroup.all_gather_single(self, *given, **named) if work is False else work

    def reduce_scatter_single(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(
            self._ready, REDUCE_SCATTER, given, self._backend.reduce_scatter_single
        )
        return ProcessGroup.reduce_scatter_single(self, *given, **named) if work is False else work

    def broadcast(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, BROADCAST, given, self._backend.broadcast)
        return ProcessGroup.broadcast(self, *given, **named) if work is False else work

    def allgather(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, None, given, self._backend.allgather)
        return ProcessGroup.allgather(self, *given, **named) if work is False else work

    def reduce_scatter(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, None, given, self._backend.reduce_scatter)
        return ProcessGroup.reduce_scatter(self, *given, **named) if work is False else work

    def all_gather_single_coalesced(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, None, given, self._backend.all_gather_single_coalesced)
        return (
            ProcessGroup.all_gather_single_coalesced(self, *given, **named)
            if work is False
            else work
        )

    def reduce_scatter_single_coalesced(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(
            self._ready, None, given, self._backend.reduce_scatter_single_coalesced
        )
        return (
            ProcessGroup.reduce_scatter_single_coalesced(self, *given, **named)
            if work is False
            else work
        )

    def all_to_all_single(self, *given: Any, **named: Any) -> Any:
        work = _native.shortcut(self._ready, None, given, self._backend.all_to_all_single)
        return ProcessGroup.all_to_all_single(self, *given, **named) if work is False else work

    def barrier(self, *given: Any, **named: Any) -> Any:
        if self._ready and not given and "opts" in named and not any(tool() for tool in TOOLS):
            return self._backend.barrier(named["opts"])
        return ProcessGroup.barrier(self, *given, **named)

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._ready = {}
        super().register_pre_hook(*arguments, **keywords)

    def register_post_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._ready = {}
        super().register_post_hook(*arguments, **keywords)

    def split_group(self, *arguments: Any, **keywords: Any) -> ProcessGroup | None:
        part = super().split_group(*arguments, **keywords)
        if part is None:
            return None
        backend = part._get_backend(part._device_types[0])
        group = OnehopGroup(part.get_group_store(), backend, part.bound_device_id)
        group._set_group_name(part.group_name)
        group._set_group_desc(part.group_desc)
        return group

    def getBackendName(self) -> str:
        return "onehop"

    def onehop_calls(self) -> int:
        """How many collectives onehop has run for this group, rather than Gloo or NCCL."""
        return counts(self).onehop

    def check(self) -> None:
        """Raises the group's first failure."""
        backend_of(self).check()


def _hooks_are_attached(backend: Any) -> bool:
    """PyTorch attaches these to a group after it has been made, and they cannot be seen on it. Its
    flight recorder is always attached, but counts only if the user has set one of its variables."""
    size = setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    records = any(name.startswith(_RECORDER_VARIABLES) and os.environ[name] for name in os.environ)
    return (
        not isinstance(backend, OnehopBackend)
        or (records and int(size or 1) > 0)
        or setting("TORCH_DIST_NAN_CHECK") == "1"
    )


def find_backend(group: ProcessGroup) -> OnehopBackend | None:
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, OnehopBackend):
            return backend
    return None


def backend_of(group: ProcessGroup | None) -> OnehopBackend:
    if group is None and not dist.is_initialized():
        raise ValueError('there is no process group: call init_process_group("onehop") first')
    backend = find_backend(group or dist.group.WORLD)
    if not backend:
        raise ValueError(
            f"the group's back end is {dist.get_backend(group)}: "
            'use one from new_group(backend="onehop")'
        )
    return backend


def counts(group: ProcessGroup | None = None) -> Counts:
    """The calls that onehop has run for a group, and those that it left to Gloo or NCCL."""
    return backend_of(group).counts()


def create(common: Any, options: Any) -> Any:
    place = common.store, common.group_rank, common.group_size
    backend = OnehopBackend(
        *place, common.timeout, common.group_id, common.global_ranks_in_group, options
    )
    theirs = common.process_group
    # As in "cpu:gloo,cuda:onehop", where the group must hold another back end too.
    if theirs._device_types or theirs.name() != "custom":
        return backend
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        backend = distributed_c10d._create_process_group_wrapper(
            backend, common.group_id, backend.keys, *place[1:], common.timeout
        )
    return OnehopGroup(theirs.get_group_store(), backend, theirs.bound_device_id)
