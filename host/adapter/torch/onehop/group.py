"""The process group that init_process_group("onehop") and new_group make."""

import atexit
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from . import _native
from .backend import OnehopBackend
from .communicator import TOOLS, Counts, setting
from .devices import tensors_in
from .recorder import METHODS
from .work import Done

_RECORDER_VARIABLES = (
    "TORCH_FR_",
    "TORCH_NCCL_TRACE_",
    "TORCH_NCCL_DUMP_ON_TIMEOUT",
    "TORCH_NCCL_DEBUG_INFO_",
    "TORCH_NCCL_DESYNC_DEBUG",
)


_NAMES = list(METHODS)
# PyTorch's C++ cannot take None from these in place of a work.
_NEED_WORK = "all_gather_single_coalesced", "reduce_scatter_single_coalesced", "all_to_all_single"
_UNSET_TIMEOUT = dist.AllreduceOptions().timeout
_HOOK_ID = int.from_bytes(b"onehop", "big")

_groups: weakref.WeakSet["OnehopGroup"] = weakref.WeakSet()
_is_served = False  # by PyTorch's debug server


def _method(name: str) -> Callable[..., Any]:
    number, inherited = _NAMES.index(name), getattr(ProcessGroup, name, None)
    ended = Done([]) if name in _NEED_WORK else None

    def method(self: "OnehopGroup", *given: Any, **named: Any) -> Any:
        work = self._shortcut(number, given)
        if work is False and inherited:
            return inherited(self, *given, **named)
        return ended if work is None else work

    # PyTorch tells a call to its own method from one to ours by the caller's name.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _never(method: int, arguments: tuple[Any, ...]) -> Any:
    return False


def _call_directly(backend: OnehopBackend, method: int, arguments: tuple[Any, ...]) -> dist.Work:
    """A call that can skip the dispatcher, but is not the common case."""
    name, outputs = _NAMES[method], tensors_in(arguments[0])
    inputs = tensors_in(arguments[1]) if len(arguments) > 2 else outputs
    call = backend.log.add(METHODS[name], inputs, outputs)
    work = getattr(backend, name)(*arguments)
    call.result = work.get_future_result()
    return work


def _call_generally(backend: OnehopBackend, method: int, arguments: tuple[Any, ...]) -> Any:
    """Leaves to PyTorch a call that has a timeout of its own, or does not end in its options."""
    has_plain_options = getattr(arguments[-1], "timeout", None) == _UNSET_TIMEOUT
    return has_plain_options and _call_directly(backend, method, arguments)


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
        self._shortcut: Callable[[int, tuple[Any, ...]], Any] = _never
        if _hooks_are_attached(backend):
            return
        general = functools.partial(_call_generally, backend)
        self._shortcut = functools.partial(
            _native.shortcut, backend.log.native, backend.ready, backend.queue, general
        )
        _groups.add(self)
        if not _recorder_size():  # It can only be 0, which turns the recorder off.
            super().register_pre_hook(_HOOK_ID, backend.log.mark)
            backend.log.publish(self)

    allreduce = _method("allreduce")
    broadcast = _method("broadcast")
    all_gather_single = _method("all_gather_single")
    all_gather_single_coalesced = _method("all_gather_single_coalesced")
    reduce_scatter_single = _method("reduce_scatter_single")
    reduce_scatter_single_coalesced = _method("reduce_scatter_single_coalesced")
    all_to_all_single = _method("all_to_all_single")
    allgather = _method("allgather")
    gather = _method("gather")
    reduce_scatter = _method("reduce_scatter")

    def _is_unwatched(self) -> bool:
        return self._shortcut is not _never and not any(tool() for tool in TOOLS)

    def barrier(self, *given: Any, **named: Any) -> Any:
        if not given and "opts" in named and self._is_unwatched():
            return _call_directly(self._backend, _NAMES.index("barrier"), (named["opts"],))
        return ProcessGroup.barrier(self, *given, **named)

    def _transfer(self, method: str, arrow: str, given: tuple[Any, ...]) -> dist.Work | None:
        """Makes a plain CPU send or receive without the dispatcher."""
        match given:
            case [[torch.Tensor(is_cpu=True, requires_grad=False) as tensor], int(peer), int()]:
                if type(tensor) is torch.Tensor and self._is_unwatched():
                    name = f"{method} {self._backend.rank()}{arrow}{peer}"
                    sides = ([tensor], []) if method == "send" else ([], [tensor])
                    call = self._backend.log.add(name, *sides, is_transfer=True)
                    work = getattr(self._backend, method)(*given)
                    call.result = work.get_future_result()
                    return work
        return None

    def send(self, *given: Any, **named: Any) -> Any:
        return self._transfer("send", "->", given) or ProcessGroup.send(self, *given, **named)

    def recv(self, *given: Any, **named: Any) -> Any:
        return self._transfer("recv", "<-", given) or ProcessGroup.recv(self, *given, **named)

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._shortcut = _never
        super().register_pre_hook(*arguments, **keywords)

    def register_post_hook(self, *arguments: Any, **keywords: Any) -> None:
        self._shortcut = _never
        super().register_post_hook(*arguments, **keywords)

    def _set_group_name(self, name: str) -> None:
        super()._set_group_name(name)
        backend_of(self).log.name = name

    def _set_group_desc(self, description: str) -> None:
        super()._set_group_desc(description)
        backend_of(self).log.description = description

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


def _end_shortcuts() -> None:
    for group in _groups:
        group._shortcut = _never


# A child's calls must reach the back end, which refuses them.
os.register_at_fork(after_in_child=_end_shortcuts)


@atexit.register
def _remove_hooks() -> None:
    """PyTorch would free those of a group that was never destroyed after Python has ended."""
    for group in _groups:
        group.unregister_pre_hook(_HOOK_ID)


def note_debug_server() -> None:
    global _is_served
    _is_served = True
    _end_shortcuts()


def _recorder_size() -> str:
    return setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def _hooks_are_attached(backend: Any) -> bool:
    """PyTorch attaches these to a group after it has been made, and they cannot be seen on it. Its
    flight recorder is always attached, but one who sets its variables gets its entries whole."""
    records = any(name.startswith(_RECORDER_VARIABLES) and os.environ[name] for name in os.environ)
    return (
        not isinstance(backend, OnehopBackend)
        or _is_served
        or (records and int(_recorder_size() or 1) > 0)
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
