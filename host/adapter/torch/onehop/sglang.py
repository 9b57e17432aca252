"""The SGLang plugin's entry point."""

import importlib

from .plugin import Engine

SGLANG = Engine("SGLang", "sglang", "SGLANG_PLUGINS")


def install() -> None:
    """SGLang calls this once in each of its processes."""
    if not SGLANG.asks_for_onehop():
        return
    try:
        with SGLANG.hooking():
            platform = importlib.import_module("sglang.srt.platforms").current_platform
            if not (platform.is_cuda() or platform.is_cpu()):
                raise SGLANG.refusal("its platform is neither NVIDIA's GPUs nor the CPU")
            from . import sglang_coordinator

            sglang_coordinator.install()
    except Exception as error:
        # SGLang logs a plugin's Exception, and starts without the plugin.
        raise SystemExit(str(error)) from error
