"""What must be settled before PyTorch is imported. Python runs this file when it starts."""

import ctypes
import os
from pathlib import Path

SIMULATOR = Path(__file__).resolve().parent.parent

# PyTorch's libraries find the real ones by their RPATH, which comes before LD_LIBRARY_PATH. But the
# loader prefers a library of that name that is loaded already.
for name in ("libcudart.so.13", "libnccl.so.2"):
    ctypes.CDLL(str(SIMULATOR / name))

# Some packages open the real runtime by its path, and others then take the first that they find.
open_library = ctypes.CDLL.__init__


def open_stand_in(self, name, *arguments, **keywords):
    if name and Path(os.fsdecode(name)).name.startswith("libcudart."):
        name = str(SIMULATOR / "libcudart.so.13")
    open_library(self, name, *arguments, **keywords)


ctypes.CDLL.__init__ = open_stand_in

os.environ.update(
    # PyTorch would replace some operators with machine code from other compilers.
    TORCH_DISABLE_NATIVE_JIT="1",
    TORCH_DISABLE_NATIVE_AOT="1",
    TRITON_LIBCUDA_PATH=str(SIMULATOR),
    TRITON_PTXAS_PATH=str(SIMULATOR / "ptxas"),
    TRITON_PTXAS_BLACKWELL_PATH=str(SIMULATOR / "ptxas"),
    TRITON_DISABLE_LINE_INFO="1",
)
# What is compiled here must not be found by a run on a real GPU.
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(SIMULATOR / "cache/inductor"))
os.environ.setdefault("TRITON_CACHE_DIR", str(SIMULATOR / "cache/triton"))
