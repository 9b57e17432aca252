"""What the checks share. A check is a function of a Rank, which every rank runs."""

import contextlib
import re
from dataclasses import dataclass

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
    """Asserts that onehop, and not Gloo or NCCL, ran that many calls; by default, any."""

    def count():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (group or dist.group.WORLD).onehop_calls()

    before = count()
    yield
    made = count() - before
    assert made > 0 if calls is None else made == calls, f"onehop ran {made} calls, not {calls}"


def delay_stream():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)
