"""Builds vLLM for the CPU from its makers' source package, into this Python's environment.

    python build_vllm_cpu.py vllm-VERSION.tar.gz

vLLM's own build needs the network and a CPU build of Triton. This one compiles only the kernels
that a dense model calls, and turns on the model runner that vLLM has for CPUs without Triton.
"""

import os
import runpy
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

HEAD_SIZE = 64  # distilgpt2's. Each further size is another copy of the attention kernel.
# The slowest to compile come first.
KERNELS = "cpu_attn torch_bindings activation sampling_kernels layernorm pos_encoding input_batch"
KERNELS += " block_table utils cpu_isa"


def replace(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path} does not hold {old!r} once"
    path.write_text(text.replace(old, new))


def unpack(archive, folder):
    def is_wanted(member):
        return Path(member.name).parts[1:2] in [("vllm",), ("vllm.egg-info",), ("csrc",)]

    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter(is_wanted, tar), filter="data")
    return next(Path(folder).iterdir())


def build_extension(source):
    # As in vLLM's own build, only AVX-512 has its shared-memory all-reduce.
    flags, kernels, name = ["-mavx2", "-mf16c"], KERNELS.split(), "_C_AVX2"
    if torch.cpu._is_avx512_supported():
        flags += ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
        kernels.insert(2, "shm")
        name = "_C" if torch.cpu._is_avx512_bf16_supported() else "_C_AVX512"

    generator = runpy.run_path(source / "csrc/cpu/generate_cpu_attn_dispatch.py")
    generator["HEAD_DIMS_32"][:] = [HEAD_SIZE]
    generator["HEAD_DIMS_16"].clear()
    generator["ISA_FOR_FP8"].clear()
    header = generator["generate_header_file"]()
    (source / "csrc/cpu/cpu_attn_dispatch_generated.h").write_text(header)

    root = Path(torch.__file__).parent
    includes = ["csrc", root / "include", root / "include/torch/csrc/api/include"]
    includes.append(sysconfig.get_path("include"))
    flags += ["-std=c++20", "-fPIC", "-fopenmp", "-w", "-O2", *(f"-I{path}" for path in includes)]
    flags += ["-DVLLM_CPU_EXTENSION", "-DVLLM_STANDALONE_CPU_MRV2", "-DTORCH_EXTENSION_NAME=_C"]

    def run(*command):
        return subprocess.run(
            command, cwd=source, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def compile_kernel(kernel):
        quick = ["-Og"] if kernel == "torch_bindings" else []
        run("g++", *flags, *quick, "-include", "common.h", "-c", f"csrc/cpu/{kernel}.cpp")
        return f"{kernel}.o"

    (source / "common.h").write_text("#include <torch/all.h>\n#include <immintrin.h>\n")
    run("g++", *flags, "-x", "c++-header", "common.h")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_kernel, kernels))

    # The bindings name every kernel. A call to one that was left out ends the process.
    (source / "left_out.c").write_text("void left_out(void) { __builtin_trap(); }\n")
    run("gcc", "-fPIC", "-c", "left_out.c")
    libraries = [f"-L{root}/lib", "-ltorch_cpu", "-lc10", "-lnuma", f"-Wl,-rpath,{root}/lib"]
    output = f"vllm/{name}.abi3.so"
    link = ["g++", "-shared", "-fopenmp", "-o", output, *objects, "left_out.o", *libraries]
    run(*link)
    lines = run("ldd", "-r", output).splitlines()
    missing = [line.split()[2] for line in lines if line.startswith("undefined symbol: _Z")]
    run(*link, *(f"-Wl,--defsym={symbol}=left_out" for symbol in missing))


def configure(source):
    platform = source / "vllm/platforms/cpu.py"
    replace(platform, "cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON", "False")
    replace(platform, "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86", "True")
    # Without oneDNN, vLLM uses PyTorch's matrix product.
    replace(source / "vllm/_cpu_ops.py", 'hasattr(torch.ops._C, "create_onednn_mm_handler")', "0")
    # This warm-up would call the kernels for top-k and top-p sampling, which are left out.
    warms_up = "if self.vllm_config.kernel_config.enable_jit_warmup:"
    replace(source / "vllm/v1/worker/cpu_worker.py", warms_up, "if False:")
    # A version that ends in +cpu selects the CPU platform.
    version = "\nVersion: " + source.name.removeprefix("vllm-")
    replace(source / "vllm.egg-info/PKG-INFO", version, version + "+cpu")


if __name__ == "__main__":
    site = Path(sysconfig.get_path("purelib"))
    with tempfile.TemporaryDirectory(dir=site) as folder:
        source = unpack(sys.argv[1], folder)
        configure(source)
        build_extension(source)
        for name in "vllm", "vllm.egg-info":
            (source / name).rename(site / name)
