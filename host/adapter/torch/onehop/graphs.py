"""Runs a module from CUDA graphs, one for each bucket of batch sizes."""

import bisect
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from .group import find_backend

_Inputs = dict[str, Tensor]
_Form = dict[str, tuple[tuple[int, ...], torch.dtype, torch.device]]


def bucket_sizes(max_batch_size: int) -> list[int]:
    """1, 2, 4, 8, then multiples of 16. The last is `max_batch_size`."""
    sizes = (1, 2, 4, 8, *range(16, max_batch_size, 16))
    return [size for size in sizes if size < max_batch_size] + [max_batch_size]


@dataclass
class _Bucket:
    size: int
    inputs: _Inputs  # views of the shared buffers
    runs: int = 0
    graph: "torch.cuda.CUDAGraph | None" = None
    output: Any = None  # where the graph writes


class BucketedGraphs(torch.nn.Module):
    """Wraps a module for inference. Ranks that it joins must pass the same batch size, and each
    call checks that they do.

    Args:
        module: Takes tensors by keyword, and returns a tensor, or tuples, lists and dicts of them.
        batch_input: The input that gives the batch size.
        batch_dims: The batch dimension of each input for which it is not 0, or None for no batch.
        output_batch_dim: That of every output.
        max_batch_size: A larger batch runs eagerly.
        warmup_runs: How often a bucket runs eagerly before it is captured.
        enabled: If false, every call goes straight to the module. Also an attribute.
        group: A group whose batch sizes to compare, besides those that the module is seen to call.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        batch_input: str,
        *,
        batch_dims: Mapping[str, int | None] | None = None,
        output_batch_dim: int = 0,
        max_batch_size: int = 128,
        warmup_runs: int = 2,
        enabled: bool = True,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if max_batch_size < 1 or warmup_runs < 0:
            raise ValueError("max_batch_size must be at least 1, and warmup_runs at least 0")
        self._batch_dims = dict(batch_dims or {})
        if self._batch_dims.get(batch_input, 0) is None:
            raise ValueError(f'"{batch_input}" gives the batch size, so it needs a batch dimension')
        self.module = module
        self.enabled = enabled
        self.bucket_sizes = bucket_sizes(max_batch_size)
        self._batch_input = batch_input
        self._output_batch_dim = output_batch_dim
        self._warmup_runs = warmup_runs
        self._groups = [group] if group else []
        self._first: tuple[_Form, Any] | None = None  # of the first call that fitted a bucket
        self._buffers_by_name: _Inputs = {}
        self._buckets: dict[int, _Bucket] = {}
        self._pool_and_stream: tuple[Any, torch.cuda.Stream] | None = None

    @property
    def captured(self) -> list[int]:
        """The buckets that have a graph."""
        return sorted(size for size, bucket in self._buckets.items() if bucket.graph)

    def forward(self, **inputs: Tensor) -> Any:
        if not self.enabled:
            return self.module(**inputs)
        batch = self._batch_size(inputs)
        device = inputs[self._batch_input].device
        for group in self._groups:
            _agree(group, batch, device)
        with torch.no_grad():
            bucket = self._find_bucket(inputs, batch)
            if not bucket:
                with self._finding_groups(batch, device):
                    return self.module(**inputs)
            self._fill(bucket, inputs, batch)
            with contextlib.nullcontext() if bucket.graph else self._finding_groups(batch, device):
                outputs = self._run(bucket)
            # A copy, since the graphs share memory, and the next replay of any may overwrite it.
            return pytree.tree_map_only(
                Tensor,
                lambda output: output.narrow(self._output_batch_dim, 0, batch).clone(),
                outputs,
            )

    @contextlib.contextmanager
    def _finding_groups(self, batch: int, device: torch.device) -> Iterator[None]:
        """Padding hides a difference in batch size from the module's own collectives. So the groups
        that it calls are checked: afterwards the first time, and from then on before it runs."""
        before = _activity(device)
        yield
        for group, count in _activity(device).items():
            if count != before.get(group) and group not in self._groups:
                self._groups.append(group)
                _agree(group, batch, device)

    def _batch_size(self, inputs: _Inputs) -> int:
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                raise TypeError(f'the input "{name}" is a {type(value).__name__}, not a tensor')
            dim = self._batch_dims.get(name, 0)
            if dim is not None and not -value.dim() <= dim < value.dim():
                raise ValueError(
                    f'the input "{name}", of shape {list(value.shape)}, has no dimension {dim}: '
                    "give its batch dimension, or None, in batch_dims"
                )
        if self._batch_input not in inputs:
            raise TypeError(f'the input "{self._batch_input}", which gives the batch, is missing')
        return int(inputs[self._batch_input].shape[self._batch_dims.get(self._batch_input, 0)])

    def _resized(self, name: str, shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
        sizes = list(shape)
        if (dim := self._batch_dims.get(name, 0)) is not None:
            sizes[dim] = batch
        return tuple(sizes)

    def _find_bucket(self, inputs: _Inputs, batch: int) -> _Bucket | None:
        largest = self.bucket_sizes[-1]
        device = inputs[self._batch_input].device
        if not 0 < batch <= largest or any(
            value.device != device or value.shape != self._resized(name, value.shape, batch)
            for name, value in inputs.items()
        ):
            return None
        form = {
            name: (self._resized(name, value.shape, largest), value.dtype, device)
            for name, value in inputs.items()
        }
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        self._first = self._first or (form, autocast)
        if (form, autocast) != self._first:
            return None
        size = self.bucket_sizes[bisect.bisect_left(self.bucket_sizes, batch)]
        if size not in self._buckets:
            self._buckets[size] = _Bucket(size, self._views(form, size))
        return self._buckets[size]

    def _views(self, form: _Form, size: int) -> _Inputs:
        """Buffers are flat, so that each bucket's view is contiguous, whichever its batch dim."""
        views = {}
        with torch.inference_mode(False):
            for name, (largest, dtype, device) in form.items():
                if name not in self._buffers_by_name:
                    count = math.prod(largest)
                    self._buffers_by_name[name] = torch.empty(count, dtype=dtype, device=device)
                shape = self._resized(name, largest, size)
                views[name] = self._buffers_by_name[name][: math.prod(shape)].view(shape)
        return views

    def _fill(self, bucket: _Bucket, inputs: _Inputs, batch: int) -> None:
        for name, view in bucket.inputs.items():
            dim = self._batch_dims.get(name, 0)
            if dim is None or batch == bucket.size:
                view.copy_(inputs[name])
            else:
                view.narrow(dim, 0, batch).copy_(inputs[name])
                view.narrow(dim, batch, bucket.size - batch).zero_()

    def _run(self, bucket: _Bucket) -> Any:
        if not bucket.graph:
            device = bucket.inputs[self._batch_input].device
            if bucket.runs < self._warmup_runs or not _has_graphs(device):
                bucket.runs += 1
                return self._checked(self.module(**bucket.inputs), bucket.size)
            bucket.graph = self._capture(bucket, device)
        bucket.graph.replay()
        return bucket.output

    def _capture(self, bucket: _Bucket, device: torch.device) -> "torch.cuda.CUDAGraph":
        with torch.cuda.device(device), _no_cached_casts():
            # A pool ends with its last graph, so that of a refused capture is of no use.
            if not self._pool_and_stream or not self.captured:
                self._pool_and_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            pool, stream = self._pool_and_stream
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, go on calling CUDA.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = self.module(**bucket.inputs)
        bucket.output = self._checked(output, bucket.size)
        return graph

    def _checked(self, outputs: Any, size: int) -> Any:
        dim = self._output_batch_dim
        for output in pytree.tree_leaves(outputs):
            if not isinstance(output, Tensor | None):
                raise TypeError(f"an output is a {type(output).__name__}, not a tensor")
            if output is not None and (
                not -output.dim() <= dim < output.dim() or output.shape[dim] != size
            ):
                raise ValueError(
                    f"an output has shape {list(output.shape)}, but its dimension {dim} must be "
                    f"the bucket's batch, {size}: padding cannot be cut from a gather or a "
                    "scatter along the batch"
                )
        return outputs


@contextlib.contextmanager
def _no_cached_casts() -> Iterator[None]:
    """Autocast frees its copies of the weights when it ends, so a graph must make its own."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _has_graphs(device: torch.device) -> bool:
    return bool(device.type == "cuda")


def _activity(device: torch.device) -> dict[dist.ProcessGroup, int]:
    """For each group that may carry this device's tensors, a number that grows with its calls."""
    found = {}
    for group, (name, _) in dist.distributed_c10d._world.pg_map.items():
        if backend := find_backend(group):
            found[group] = backend.activity()
        elif dist.get_default_backend_for_device(device) in name:
            found[group] = group._get_backend(device)._get_sequence_number_for_group()
    return found


def _agree(group: dist.ProcessGroup, batch: int, device: torch.device) -> None:
    if backend := find_backend(group):
        backend.check()
    if torch.device("cpu") in group._device_types:
        device = torch.device("cpu")
    sizes = torch.zeros(group.size(), dtype=torch.int64, device=device)
    sizes[group.rank()] = batch
    dist.all_reduce(sizes, group=group)
    first, *others = sizes.tolist()
    for rank, size in enumerate(others, 1):
        if size != first:
            raise ValueError(f"rank 0 has a batch of {first}, but rank {rank} has one of {size}")
