"""The torch.distributed back end."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ProcessGroup, ReduceOp

from . import _native, steps
from .communicator import (
    ALL_GATHER,
    BYTES,
    DTYPES,
    SUM,
    Communicator,
    OnehopError,
    connect,
    poll,
)
from .steps import OPS, Step
from .work import Queue, StreamWork

_CPU = torch.device("cpu")
_Result: TypeAlias = dist.Work | None  # None for a synchronous call that onehop ran


class OnehopGroup(ProcessGroup):
    """Runs the barrier and the three collectives. What it does not override reaches the Gloo and
    NCCL back ends that it holds, and what onehop declines goes to them through `_others`."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        name: str,
        global_ranks: list[int],
        nccl_options: Any = None,
    ) -> None:
        super().__init__(rank, size)
        self._store, self._size, self._timeout = store, size, timeout
        self._global_ranks = global_ranks or list(range(size))
        self._names = [name] if global_ranks else [name, ""]
        self._label = "onehop"
        if global_ranks:
            self._label += f", in the group whose ranks 0, 1, ... are {global_ranks}"
        self._others = ProcessGroup(store, rank, size)
        self._add_other_backends(name, global_ranks, nccl_options)

        # A GPU's communicator waits for the first tensor, which tells the device.
        self._communicators: dict[torch.device, Communicator | None] = {}
        self._ready: dict[int, _native.Handle] = {}  # by the GPU's ordinal, or -1
        cpu = self.communicator(_CPU)
        self._queue = Queue(cpu) if cpu else None

    def _add_other_backends(self, name: str, global_ranks: list[int], options: Any) -> None:
        place = self.rank(), self._size
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo/", self._store), *place, self._timeout)
        gloo.options.global_ranks_in_group = global_ranks
        gloo.options.group_name = name
        backends = {"cpu": (ProcessGroup.BackendType.GLOO, gloo)}
        if dist.is_nccl_available() and torch.cuda.is_available():
            options = options or dist.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            options.global_ranks_in_group = global_ranks
            options.group_name = name
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl/", self._store), *place, options)
            backends["cuda"] = ProcessGroup.BackendType.NCCL, nccl
        elif torch.cuda.is_available():
            backends["cuda"] = backends["cpu"]
        for group in (self, self._others):
            for device, (kind, backend) in backends.items():
                group._register_backend(torch.device(device), kind, backend)
                group._set_default_backend(kind)

    def communicator(self, device: torch.device) -> Communicator | None:
        """Collective the first time. None where Gloo or NCCL gets every call."""
        if device not in self._communicators:
            if device.type not in ("cpu", "cuda") or device.type == "cpu" and device != _CPU:
                return None
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise OnehopError(
                    f"{self._label}: a group's first call on {device} sets it up, so it cannot be "
                    "captured; make one call before the capture"
                )
            self._connect(device)
        return self._communicators[device]

    def _connect(self, device: torch.device) -> None:
        key = f"onehop/address/{len(self._communicators)}"

        def share(address: str) -> str:
            if address:
                self._store.set(key, address)
            elif not poll(lambda: self._store.check([key]), self._timeout.total_seconds()):
                raise OnehopError(
                    f"{self._label}: rank 0 made no call on {device.type} in {self._timeout}"
                )
            address = address or self._store.get(key).decode()
            # The store may outlive the group, and see its name again.
            if self._store.add(f"{key}/readers", 1) == self._size:
                self._store.delete_key(key)
                self._store.delete_key(f"{key}/readers")
            return address

        made = connect(self.rank(), self._size, device, share, self._timeout, self._label)
        self._communicators[device] = made
        if made:
            self._ready[-1 if device == _CPU else device.index] = made.handle
            for name in self._names:
                _native.publish(made.handle, name)

    def _run(self, planned: Sequence[Step | None], asynchronous: bool) -> _Result | bool:
        """Runs all the steps or, giving False, none of them."""
        todo, outputs = [], []
        for step in planned:
            if not step:
                return False
            todo.append(step)
            outputs += step.outputs
        on = self.communicator(outputs[0].device) if outputs else None
        if not on:
            return False
        for step in todo:
            if step.outputs[0].device != on.device or not on.takes(step.call):
                return False

        def job() -> None:
            for step in todo:
                step.run(on)

        if self._queue and on is self._queue.communicator:
            if asynchronous:
                return self._queue.add(job, outputs)
            self._queue.finish()
        job()
        return StreamWork(on, outputs, todo) if asynchronous else None

    def _serve(self, planned: Sequence[Step | None], method: str, *arguments: Any) -> _Result:
        work = self._run(planned, arguments[-1].asyncOp)
        return steps.hand_over(getattr(self._others, method), *arguments) if work is False else work

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> _Result:
        if _native.shortcut(self._ready, tensors, opts):
            return None
        tensors = _listed(tensors)
        tensor, opts = tensors[0], _options(c10d.AllreduceOptions, opts if op is None else op)
        step = steps.all_reduce(tensor, tensor, opts.reduceOp) if len(tensors) == 1 else None
        return self._serve([step], "allreduce", tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> _Result:
        opts = _options(c10d.AllreduceCoalescedOptions, opts)
        planned = [steps.all_reduce(tensor, tensor, opts.reduceOp) for tensor in tensors]
        return self._serve(planned, "allreduce_coalesced", tensors, opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> _Result:
        outputs, inputs = output_tensors, _listed(input_tensors)
        if inputs is not input_tensors:
            outputs = [outputs]
        single = len(outputs) == len(inputs) == 1
        step = steps.all_gather_list(outputs[0], inputs[0], self._size) if single else None
        opts = _options(c10d.AllgatherOptions, opts)
        return self._serve([step], "allgather", outputs, inputs, opts)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> _Result:
        pairs = zip(zip(*output_lists, strict=True), input_list, strict=True)
        planned = [steps.all_gather_list(list(parts), input, self._size) for parts, input in pairs]
        opts = _options(c10d.AllgatherOptions, opts)
        return self._serve(planned, "allgather_coalesced", output_lists, input_list, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Result:
        step = steps.all_gather(output, input, self._size)
        opts = _options(c10d.AllgatherOptions, opts)
        return self._serve([step], _GATHER, output, input, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Result:
        pairs = zip(outputs, inputs, strict=True)
        planned = [steps.all_gather(*pair, self._size) for pair in pairs]
        opts = _options(c10d.AllgatherOptions, opts)
        return self._serve(planned, _GATHER_COALESCED, outputs, inputs, opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> _Result:
        outputs, inputs = _listed(output_tensors), input_tensors
        if outputs is not output_tensors:
            inputs = [inputs]
        opts = _options(c10d.ReduceScatterOptions, opts)
        step = None
        if len(outputs) == len(inputs) == 1:
            step = steps.reduce_scatter_list(outputs[0], inputs[0], opts.reduceOp, self._size)
        return self._serve([step], "reduce_scatter", outputs, inputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> _Result:
        opts = _options(c10d.ReduceScatterOptions, opts)
        step = steps.reduce_scatter(output, input, opts.reduceOp, self._size)
        return self._serve([step], _SCATTER, output, input, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> _Result:
        opts = _options(c10d.ReduceScatterOptions, opts)
        pairs = zip(outputs, inputs, strict=True)
        planned = [steps.reduce_scatter(*pair, opts.reduceOp, self._size) for pair in pairs]
        return self._serve(planned, _SCATTER_COALESCED, outputs, inputs, opts)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> _Result:
        """As with NCCL, a rank arrives once its current stream has finished."""
        opts = _options(c10d.BarrierOptions, opts)
        gpus = [on for on in self._communicators.values() if on and on.device != _CPU]
        marks = [torch.cuda.current_stream(on.device).record_event() for on in gpus]
        if not marks and torch.cuda.is_initialized():
            named = opts.device_ids[0] if opts.device_ids else None
            marks = [torch.cuda.current_stream(named).record_event()]

        def finish_streams() -> None:
            for mark in marks:
                poll(mark.query)
            for on in gpus:
                on.check()

        if not self._queue:
            finish_streams()
            opts.device = _CPU
            return self._others.barrier(opts)
        handle = self._queue.communicator.handle

        def meet() -> None:
            finish_streams()
            _native.run(handle, ALL_GATHER, 0, BYTES, SUM, 0, 0)

        work = self._queue.add(meet, [])
        if opts.asyncOp:
            return work
        work.wait(max(timeout or opts.timeout, timedelta(0)))
        return None

    def finish_queued(self) -> None:
        if self._queue:
            self._queue.finish()

    def check(self) -> None:
        """Raises the group's first failure. A graph's replay has no other way to tell of one."""
        for on in filter(None, self._communicators.values()):
            on.check()

    def onehop_calls(self) -> int:
        """How many collectives onehop has run for this group, rather than Gloo or NCCL."""
        return sum(map(_native.calls, self._ready.values()))

    def getBackendName(self) -> str:
        return "onehop"

    def get_group_store(self) -> dist.Store:
        return self._store

    def split_group(
        self, ranks: list[int], timeout: timedelta, opts: Any, group_name: str, **keywords: Any
    ) -> "OnehopGroup | None":
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"{group_name}/", self._store)
        members = [self._global_ranks[rank] for rank in ranks]
        place = ranks.index(self.rank()), len(ranks)
        group = OnehopGroup(store, *place, timeout, group_name, members, opts)
        group._set_group_name(group_name)
        group._set_group_desc(keywords.get("group_desc") or "undefined")
        return group

    def abort(self) -> None:
        for on in filter(None, self._communicators.values()):
            on.abort()
        self._close()
        self._others.abort()

    def shutdown(self) -> None:
        self._close()
        self._others.shutdown()

    def _close(self) -> None:
        if self._queue:
            self._queue.close()
        for on in filter(None, self._communicators.values()):
            on.close()


def _name(new: str, old: str) -> str:
    return new if hasattr(ProcessGroup, new) else old


_GATHER = _name("all_gather_single", "_allgather_base")
_GATHER_COALESCED = _name("all_gather_single_coalesced", "allgather_into_tensor_coalesced")
_SCATTER = _name("reduce_scatter_single", "_reduce_scatter_base")
_SCATTER_COALESCED = _name("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced")


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _options(kind: type, given: Any) -> Any:
    """A group's methods also take no options, or just an operation."""
    if isinstance(given, kind):
        return given
    options = kind()
    if isinstance(given, ReduceOp):
        options.reduceOp = given
    return options


def _create(common: Any, nccl_options: Any) -> OnehopGroup:
    return OnehopGroup(
        common.store,
        common.group_rank,
        common.group_size,
        common.timeout,
        common.group_id,
        common.global_ranks_in_group,
        nccl_options,
    )


_native.set_up_shortcut(Tensor, c10d.AllreduceOptions, DTYPES, OPS)
dist.Backend.register_backend("onehop", _create, extended_api=True, devices=["cpu", "cuda"])
