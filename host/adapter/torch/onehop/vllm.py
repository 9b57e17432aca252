"""onehop in the place of vLLM's custom all-reduce."""

import contextlib
import importlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from .communicator import ALL_GATHER, ALL_REDUCE, DTYPES, REDUCE_SCATTER, SUM, Call, connect

_ADDRESS_BYTES = 256


class CustomAllreduce:
    """Has the constructor and methods of vLLM's class of this name. None means "use NCCL".

    onehop's planner decides which calls it takes. The three plain size limits, if given, lower its
    own. The other options are about vLLM's buffers, and mean nothing here.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: int | str | torch.device,
        max_size: int | None = None,
        max_all_gather_size: int | None = None,
        max_mnnvl_all_gather_size: int | None = None,
        max_reduce_scatter_size: int | None = None,
        max_mnnvl_reduce_scatter_size: int | None = None,
        max_mnnvl_multimem_reduce_scatter_size: int | None = None,
        symm_mem_enabled: bool = False,
        *,
        register_graph_buffers: bool = True,
    ) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.world_size: int = group.size()
        self.device = torch.empty(0, device=device).device
        self.batch_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "").strip() not in ("", "0")
        self._limits = max_size, max_all_gather_size, max_reduce_scatter_size
        self._communicator = None
        if self.world_size > 1:
            place = self.rank, self.world_size, self.device
            self._communicator = connect(*place, self._share, None, "onehop", self.batch_invariant)
        self.disabled = self._communicator is None

    def _share(self, address: str) -> str:
        padded = address.encode().ljust(_ADDRESS_BYTES)
        message = torch.tensor(list(padded), dtype=torch.uint8, device="cpu")
        self.group.broadcast(message, 0).wait()
        return bytes(message.tolist()).decode().rstrip()

    def _accept(self, collective: int, inp: Tensor) -> Call | None:
        limit = self._limits[collective]
        if self.disabled or not self._communicator or inp.dtype not in DTYPES:
            return None
        if inp.device != self.device or limit is not None and inp.nbytes > limit:
            return None
        parts = self.world_size if collective == REDUCE_SCATTER else 1
        if collective != ALL_REDUCE and (not inp.dim() or inp.shape[0] % parts):
            return None
        call = collective, inp.numel() // parts, DTYPES[inp.dtype], SUM
        return call if self._communicator.takes(call) else None

    def _run(self, collective: int, inp: Tensor, out: Tensor | None = None) -> Tensor | None:
        call = self._accept(collective, inp)
        if not call or not self._communicator:
            return None
        shape = list(inp.shape)
        if collective == ALL_GATHER:
            shape[0] *= self.world_size
        elif collective == REDUCE_SCATTER:
            shape[0] //= self.world_size
        if out is None:
            out = inp.new_empty(shape)
        elif (list(out.shape), out.dtype, out.device) != (shape, inp.dtype, inp.device):
            raise ValueError("onehop: out must have the shape, type and device of the input")
        self._communicator.run(call, out, inp)
        return out

    def should_custom_ar(self, inp: Tensor) -> bool:
        return self._accept(ALL_REDUCE, inp) is not None

    def should_custom_all_gather(self, inp: Tensor) -> bool:
        return self._accept(ALL_GATHER, inp) is not None

    def should_custom_reduce_scatter(self, inp: Tensor) -> bool:
        return self._accept(REDUCE_SCATTER, inp) is not None

    def should_mnnvl_multimem_reduce_scatter(self, inp: Tensor) -> bool:
        return False

    def custom_all_reduce(self, input: Tensor) -> Tensor | None:
        return self._run(ALL_REDUCE, input)

    def custom_all_gather(self, inp: Tensor) -> Tensor | None:
        return self._run(ALL_GATHER, inp)

    def custom_reduce_scatter(self, inp: Tensor) -> Tensor | None:
        return self._run(REDUCE_SCATTER, inp)

    def all_reduce(
        self, inp: Tensor, *, out: Tensor | None = None, registered: bool = False
    ) -> Tensor:
        result = self._run(ALL_REDUCE, inp, out)
        if result is None:
            raise ValueError("onehop does not take this all-reduce: ask should_custom_ar first")
        return result

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Any buffer may be captured, so there is nothing to prepare."""
        yield

    def register_graph_buffers(self) -> None:
        """Nor anything to register."""

    def close(self) -> None:
        self.disabled = True
        if self._communicator:
            self._communicator.close()


def install() -> None:
    """The plugin. vLLM loads every plugin unless VLLM_PLUGINS is set, so this looks for itself."""
    if "onehop" in os.environ.get("VLLM_PLUGINS", "").split(","):
        module = importlib.import_module("vllm.distributed.device_communicators.custom_all_reduce")
        vars(module)["CustomAllreduce"] = CustomAllreduce
