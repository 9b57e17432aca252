"""What the engines' plugins share: finding an engine's hooks, and a group that comes first."""

import contextlib
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from types import ModuleType
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import _native
from .communicator import ALL_GATHER, ALL_REDUCE, DTYPES, REDUCE_SCATTER, SUM, connect

_NORM_DTYPES = torch.bfloat16, torch.float16, torch.float32
_MAX_HIDDEN_SIZE = 16384


class Engine:
    """`package` is the engine's name for import and for pip, `variable` its list of plugins."""

    def __init__(self, name: str, package: str, variable: str) -> None:
        self.name, self.package, self.variable = name, package, variable

    def __str__(self) -> str:
        return f"{self.name} {version(self.package)}"

    def asks_for_onehop(self) -> bool:
        """An engine loads every installed plugin unless its variable is set."""
        return "onehop" in (name.strip() for name in os.environ.get(self.variable, "").split(","))

    def refusal(self, reason: object) -> RuntimeError:
        return RuntimeError(
            f"onehop cannot take over {self}: {reason}. "
            f"To start without it, take onehop out of {self.variable}."
        )

    @contextlib.contextmanager
    def hooking(self) -> Iterator[None]:
        """Turns a hook that this version of the engine lacks into a refusal."""
        try:
            yield
        except (ImportError, AttributeError, LookupError, TypeError) as error:
            raise self.refusal(f"a hook is gone or has changed ({error!r})") from error

    def replace(self, module: ModuleType, name: str, new: object) -> None:
        """Replaces module.name, also in the engine's modules that have imported it already."""
        old = getattr(module, name)
        for path, other in list(sys.modules.items()):
            if path.partition(".")[0] == self.package and vars(other).get(name, self) is old:
                setattr(other, name, new)


def check_parameters(theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """Raises TypeError unless our function takes the place of theirs for every caller."""
    expected, found = (list(inspect.signature(each).parameters) for each in (ours, theirs))
    if found != expected:
        raise TypeError(f"{theirs.__qualname__} takes {found}, not {expected}")


class Group:
    """One of an engine's groups of ranks, on one device.

    A collective gives None if onehop declines it, as it then does on every rank. The caller makes
    the engine's own call instead, inside `leave()`.
    """

    open: ClassVar[list["Group"]] = []  # in this process

    def __init__(
        self, cpu_group: dist.ProcessGroup, device: torch.device, name: str, every_size: bool
    ) -> None:
        """Collective. Raises Unavailable if onehop cannot serve these ranks."""
        self.rank, self.size, self.device = cpu_group.rank(), cpu_group.size(), device
        self.name = name
        self.left = 0

        def share(address: str) -> str:
            message = torch.tensor(list(address.encode().ljust(256)), dtype=torch.uint8, device="cpu")
            cpu_group.broadcast(message, 0).wait()
            return bytes(message.tolist()).decode().rstrip()

        self.communicator = connect(self.rank, self.size, device, share, None, name, every_size)
        _native.publish(self.communicator.handle, name)
        self.open.append(self)
        self.largest_all_reduce = functools.cache(self._largest_all_reduce)

    def _takes(self, collective, count, input):
        return input.device == self.device and input.dtype in DTYPES and self.communicator.takes((collective, count, DTYPES[input.dtype], SUM))

    def _run(self, collective, count, output, input):
        self.communicator.run((collective, count, DTYPES[input.dtype], SUM), output, input)
        return output

    def all_reduce(self, input: Tensor) -> Tensor | None:
        if not self._takes(ALL_REDUCE, input.numel(), input):
            return None
        return self._run(ALL_REDUCE, input.numel(), input.new_empty(input.shape), input)

    def all_gather(self, input: Tensor, dim: int = 0) -> Tensor | None:
        if not self._takes(ALL_GATHER, input.numel(), input):
            return None
        output = self._run(ALL_GATHER, input.numel(), input.new_empty((self.size, *input.shape)), input)
        dim %= input.dim()
        return output.movedim(0, dim).flatten(dim, dim + 1)

    def _largest_all_reduce(self, dtype):
        import bisect
        return bisect.bisect(range(1, 1 << 30), False, key=lambda n: not self.communicator.takes((ALL_REDUCE, n, DTYPES[dtype], SUM)))

    def most_fused_rows(self, hidden_size: int, dtype: torch.dtype) -> int:
        if dtype not in _NORM_DTYPES or not 0 < hidden_size <= _MAX_HIDDEN_SIZE:
            return 0
        return self.largest_all_reduce(dtype) // hidden_size

    def all_reduce_rmsnorm(self, input, residual, weight, eps, weight_bias, *, residual_out, output, scale=None):
        if scale is None:
            a, b = torch.ops.onehop.all_reduce_rmsnorm(input, residual, weight, eps, weight_bias, self.name)
        else:
            a, b = torch.ops.onehop.all_reduce_rmsnorm_fp8(input, residual, weight, scale, eps, weight_bias, self.name)
        output.copy_(a)
        residual_out.copy_(b)

    @contextlib.contextmanager
    def leave(self) -> Iterator[None]:
        self.left += 1
        yield

    def counts(self):
        return {"onehop": _native.calls(self.communicator.handle), "others": self.left}

    def close(self) -> None:
        self.open.remove(self)
        self.communicator.close()


class Unavailable(Exception):
    pass
