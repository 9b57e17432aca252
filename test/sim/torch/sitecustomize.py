"""Loads the stand-in runtime and NCCL when Python starts.

PyTorch's libraries find the real ones by their RPATH, which comes before LD_LIBRARY_PATH. But the
loader prefers a library of that name that is loaded already.
"""

import ctypes
import os
from pathlib import Path

for name in ("libcudart.so.13", "libnccl.so.2"):
    ctypes.CDLL(str(Path(__file__).parent.parent / name))

# PyTorch would replace some operators with machine code from other compilers.
os.environ.update(TORCH_DISABLE_NATIVE_JIT="1", TORCH_DISABLE_NATIVE_AOT="1")
