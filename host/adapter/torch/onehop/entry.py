"""PyTorch's entry point. It runs in every `import torch`, so it does little."""

import warnings

import torch
import torch.distributed as dist


def register() -> None:
    """Adds the back end "onehop" and torch.ops.onehop, once."""
    if torch.__version__ < "2.11.0a0" or not dist.is_available():
        warnings.warn("onehop needs PyTorch 2.11 or later, with torch.distributed", stacklevel=2)
    else:
        from . import backend, operators  # noqa: F401
