import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
# For a library that is built only to be run once. Without optimisation, forced inlining makes the
# CPU's loops megabytes long.
QUICK_BUILD = ("NVCC=", "BUILD=build", "CFLAGS=-O0 -Dalways_inline=unused")


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def shell_blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
