"""What the checks share. A check is a function of a Rank, which every rank runs."""

import contextlib
import os
import re
import tempfile
import time
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist

FOLDS = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


class Skipped(Exception):
    pass


@dataclass
class Rank:
    rank: int
    size: int
    device: torch.device
    draws: int = 0

    def draw(self, shape, dtype=torch.float32):
        """Every rank's input, on the CPU. They differ by rank and by call."""
        self.draws += 1
        generator = torch.Generator().manual_seed(self.draws)
        if dtype == torch.bool:
            return list(torch.rand((self.size, *shape), generator=generator) < 0.5)
        if dtype.is_floating_point or dtype.is_complex:
            wide = torch.complex64 if dtype.is_complex else torch.float32
            return list(torch.randn((self.size, *shape), generator=generator, dtype=wide).to(dtype))
        return list(torch.randint(0, 100, (self.size, *shape), generator=generator).to(dtype))

    def mine(self, inputs):
        return inputs[self.rank].to(self.device, copy=True)

    def share(self, whole):
        return whole.tensor_split(self.size)[self.rank]

    def empty(self, shape, dtype=torch.float32):
        return torch.full(shape, 77, device=self.device).to(dtype)

    def takes(self, op, dtype=torch.float32):
        """On GPUs, NCCL has a floating-point minimum or maximum, unless it refuses these ranks."""
        is_nccls = op in ("min", "max") and dtype.is_floating_point and self.device.type == "cuda"
        return not is_nccls or torch.cuda.device_count() < self.size or self.size == 1

    def need_gpu(self):
        if self.device.type != "cuda":
            raise Skipped("it needs a GPU")


def fold(inputs, op="sum"):
    """The result by onehop's definition: widened, combined pairwise, and rounded once."""

    def combine(parts):
        if len(parts) == 1:
            return parts[0]
        left = max(k for k in (1, 2, 4, 8, 16, 32, 64) if k < len(parts))
        return FOLDS[op](combine(parts[:left]), combine(parts[left:]))

    dtype = inputs[0].dtype
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    total = combine([part.float() if narrow else part for part in inputs])
    if op == "avg":
        total = total.div(len(inputs), rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)


def same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual, expected)
    wide = torch.float32 if actual.dtype.itemsize == 1 else actual.dtype
    torch.testing.assert_close(actual.cpu().to(wide), expected.cpu().to(wide), rtol=0, atol=0)


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def raises(kind, pattern=""):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} lacks {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def on_onehop(calls=None, group=None):
    """Asserts that onehop itself ran that many calls: some by default, and any with `...`."""

    def count():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (group or dist.group.WORLD).onehop_calls()

    before = count()
    yield
    made = count() - before
    assert calls is ... or (made > 0 if calls is None else made == calls), (
        f"onehop ran {made} calls, not {calls}"
    )


def new_group(timeout=None, **variables):
    """A group of all ranks that was made under these environment variables, and set up."""
    with mock.patch.dict(os.environ, variables):
        group = dist.new_group(timeout=timeout)
        if torch.cuda.is_initialized():
            dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
            torch.cuda.synchronize()
    return group


def across_hosts(me):
    return {"ONEHOP_HOST_ID": f"host {me.rank}", "NCCL_SOCKET_IFNAME": "lo"}


def wait_until(holds):
    while not holds():
        time.sleep(0.01)


@contextlib.contextmanager
def logged():
    """Gives a function that gives what has gone to this process's stderr."""
    with tempfile.TemporaryFile("a+") as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 1 << 20, 0).decode()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def delay_stream():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)
