"""The vLLM plugin's entry point.

vLLM logs a plugin that fails to import and starts without it. So vLLM's own modules are imported
only in install(), whose errors stop the start.
"""

import importlib

from .plugin import Engine

VLLM = Engine("vLLM", "vllm", "VLLM_PLUGINS")


def install() -> None:
    """vLLM calls this once in each of its processes."""
    if not VLLM.asks_for_onehop():
        return
    with VLLM.hooking():
        platform = importlib.import_module("vllm.platforms").current_platform
        if not (platform.is_cuda() or platform.is_cpu()):
            raise VLLM.refusal("its platform is neither NVIDIA's GPUs nor the CPU")
        from . import vllm_communicator, vllm_fusion

        vllm_communicator.install()
        if platform.is_cuda():
            vllm_fusion.turn_on_by_default()
