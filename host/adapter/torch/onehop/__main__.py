"""Prints the paths of the NCCL drop-in: the library to preload, and the one to open by path."""

import argparse

from .paths import drop_in_paths

parser = argparse.ArgumentParser(prog="python -m onehop", description=__doc__)
only = parser.add_mutually_exclusive_group()
only.add_argument("--preload", action="store_true", help="only the one for LD_PRELOAD")
only.add_argument("--by-path", action="store_true", help="only the one for VLLM_NCCL_SO_PATH")
options = parser.parse_args()
try:
    paths = drop_in_paths()
except FileNotFoundError as error:
    parser.exit(1, f"onehop: {error}\n")
if not options.by_path:
    print(paths.preload)
if not options.preload:
    print(paths.by_path)
