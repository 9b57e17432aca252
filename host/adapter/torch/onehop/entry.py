"""PyTorch's entry point. It runs in every `import torch`, so it does little."""

import functools
import warnings

import torch
import torch.distributed as dist


def has_backend() -> bool:
    """Before 2.16, the works of a Backend that is written in Python never complete."""
    return bool(torch.__version__ >= "2.16.0a0")


def _refuse(*arguments: object) -> None:
    raise RuntimeError(
        f'the back end "onehop" needs PyTorch 2.16 or later, and this is {torch.__version__}. '
        'Upgrade PyTorch, or use the back end "nccl" under `onehop-run --nccl`.'
    )


@functools.cache
def register() -> bool:
    """Adds the back end "onehop" and torch.ops.onehop, if this PyTorch can have them."""
    if torch.__version__ < "2.11.0a0" or not dist.is_available():
        warnings.warn("onehop needs PyTorch 2.11 or later, with torch.distributed", stacklevel=2)
        return False
    from . import group, operators  # noqa: F401

    create = group.create if has_backend() else _refuse
    dist.Backend.register_backend("onehop", create, extended_api=True, devices=["cpu", "cuda"])
    return True
