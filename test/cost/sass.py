"""What only the machine code shows: registers, spills, and how polls are issued."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

MISSING_TOOLS = (
    "cuobjdump and nvdisasm were not found (pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm)"
)


@dataclass(frozen=True)
class Resources:
    kernel: str
    architecture: str
    registers: int
    local_bytes: int  # the stack, which holds any spills


def tool_path():
    """The folders of NVIDIA's Python packages, and then PATH."""
    packaged = [str(found) for root in sys.path for found in Path(root).glob("nvidia/*/bin")]
    return os.pathsep.join([*packaged, os.environ.get("PATH", "")])


def have_tools():
    return all(shutil.which(tool, path=tool_path()) for tool in ("cuobjdump", "nvdisasm"))


def dump(fatbin, *options):
    """Yields (architecture, text) for each architecture that has machine code."""
    command = ["cuobjdump", *options, str(fatbin)]
    environment = {**os.environ, "PATH": tool_path()}
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    for section in re.split(r"^Fatbin ", text.stdout, flags=re.MULTILINE):
        if section.startswith("elf code"):
            yield re.search(r"arch = (\w+)", section)[1], section


def resources(fatbin):
    pattern = r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    return [
        Resources(kernel, architecture, int(registers), int(stack) + int(local))
        for architecture, text in dump(fatbin, "--dump-resource-usage")
        for kernel, registers, stack, local in re.findall(pattern, text)
    ]


def longest_poll_run(listing):
    """The most 128-bit polls that are issued before any instruction touches one's registers."""
    longest = polls = 0
    pending = set()
    for address, opcode, operands in re.findall(
        r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)([^;]*);", listing
    ):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode.startswith("BRA") else None
        if pending.intersection(registers) or (target and int(target[1], 16) <= int(address, 16)):
            polls, pending = 0, set()
        if re.fullmatch(r"LDG?\.E\.128\.STRONG\.SYS", opcode):
            pending.update(range(registers[0], registers[0] + 4))
            polls += 1
            longest = max(longest, polls)
    return longest


def poll_runs(fatbin, kernels):
    """{kernel: {architecture: its longest run of polls}}"""
    runs = {kernel: {} for kernel in kernels}
    for architecture, text in dump(fatbin, "--dump-sass", "--function", ",".join(kernels)):
        for function in text.split("Function : ")[1:]:
            runs[function.split()[0]][architecture] = longest_poll_run(function)
    return runs
