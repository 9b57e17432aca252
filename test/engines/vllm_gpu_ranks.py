"""Starts GPU ranks as vLLM starts its workers, and runs checks on vLLM's own layers and groups.

python vllm_gpu_ranks.py RANKS CHECK... [-- options of vllm serve]
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import vllm.ir
from vllm import distributed
from vllm.compilation.decorators import support_torch_compile
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import WorkerBase

HIDDEN, EPSILON, SCALE = 8192, 1e-5, 0.05
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
MODEL |= {"hidden_size": HIDDEN, "num_attention_heads": 64, "num_hidden_layers": 2}
# The norm after each all-reduce of two layers. The embedding's comes first, with no residual.
NORMS = "plain", "plain", "fp8", "gemma", "plain"


class Rank:
    def __init__(self, rank, config):
        self.rank, self.size = rank, config.parallel_config.world_size
        self.config, self.group = config, distributed.get_tp_group()
        self.generator = torch.Generator().manual_seed(1)

    def draw(self, *shape, dtype=torch.bfloat16):
        """Every rank's input, on the CPU: multiples of 1/16, whose sums are exact in any order."""
        whole = torch.randint(-30, 31, (self.size, *shape), generator=self.generator, device="cpu")
        return (whole / 16 if dtype.is_floating_point else whole).to(dtype)

    def mine(self, inputs):
        return inputs[self.rank].cuda()

    def counts(self):
        torch.cuda.synchronize()
        counts = WorkerBase.onehop_counts(None)[self.group.unique_name]
        return counts["onehop"], counts["others"]

    def expect(self, call, *arguments, onehop=0, others=0, fused=0):
        """Makes the call, and asserts who ran how many collectives."""
        ours, before = self.group.device_communicator.onehop, self.counts()
        with mock.patch.object(ours, "all_reduce_rmsnorm", wraps=ours.all_reduce_rmsnorm) as spy:
            result = call(*arguments)
        found = *(now - then for now, then in zip(self.counts(), before, strict=True)), spy.call_count
        assert found == (onehop, others, fused), f"(onehop, others, fused) is {found}"
        return result


def same(actual, expected, tolerance=0.0):
    assert actual.shape == expected.shape
    actual, expected = actual.cpu().double(), expected.double()
    close = (actual - expected).abs() <= tolerance * (expected.abs() + 0.02)
    assert close.all(), f"wrong result: {actual[~close][:4]} for {expected[~close][:4]}"


def make_norm(me, kind):
    norm = (GemmaRMSNorm if kind == "gemma" else RMSNorm)(HIDDEN, EPSILON)
    norm.weight.data = me.draw(HIDDEN)[0].cuda()
    return norm


def check_norm(norm, kind, total, output, residual):
    """`total` is the exact sum of all the ranks' inputs so far, which bf16 may round."""
    same(residual, total, 2**-6)
    total, weight = residual.cpu().double(), norm.weight.cpu().double() + (kind == "gemma")
    expected = total / (total.square().mean(-1, keepdim=True) + EPSILON).sqrt() * weight
    if kind == "fp8":
        assert output.dtype == torch.float8_e4m3fn
        same(output, (expected / SCALE).clamp(-448, 448), 2**-4 + 2**-6)
    else:
        same(output, expected, 2**-6)


@support_torch_compile(dynamic_arg_dims={"partials": 0})
class Step(torch.nn.Module):
    """A dense decode step, in which a doubling stands for each row-parallel matrix product."""

    def __init__(self, *, vllm_config, me, prefix=""):
        super().__init__()
        self.norms = torch.nn.ModuleList(make_norm(me, kind) for kind in NORMS)
        self.quantise = QuantFP8(static=True, group_shape=GroupShape.PER_TENSOR)
        self.scale = torch.tensor([[SCALE]], device="cuda")

    def forward(self, partials: torch.Tensor):
        outputs, residual = [], None
        for index, (kind, norm) in enumerate(zip(NORMS, self.norms, strict=True)):
            summed = distributed.tensor_model_parallel_all_reduce(2 * partials[:, index])
            output, residual = (norm(summed), summed) if index == 0 else norm(summed, residual)
            if kind == "fp8":
                output, _ = self.quantise(output, self.scale)
            outputs += [output, 2 * residual]
        return outputs

    def check(self, inputs, outputs):
        total = 0
        for index, (kind, norm) in enumerate(zip(NORMS, self.norms, strict=True)):
            total = (total + 2 * inputs[:, :, index].double().sum(0).bfloat16()).bfloat16()
            output, residual = outputs[2 * index].cpu(), outputs[2 * index + 1].cpu() / 2
            check_norm(norm, kind, total, output, residual)
            total = residual


def make_step(me):
    step = Step(vllm_config=me.config, me=me)

    def run(partials):
        with set_forward_context(None, me.config):
            return step(partials)

    run(me.mine(me.draw(2, len(NORMS), HIDDEN)))  # It compiles.
    return step, run


def check_decode_step(me):
    step, run = make_step(me)
    calls, compiled = len(NORMS), not me.config.model_config.enforce_eager
    for tokens in 1, 32:
        inputs = me.draw(tokens, calls, HIDDEN)
        step.check(inputs, me.expect(run, me.mine(inputs), onehop=calls, fused=calls * compiled))

    graph, static = torch.cuda.CUDAGraph(), me.mine(me.draw(1, calls, HIDDEN))
    with me.group.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
        outputs = run(static)
    for _ in range(2):
        inputs = me.draw(1, calls, HIDDEN)
        static.copy_(me.mine(inputs))
        me.expect(graph.replay, onehop=calls)
        step.check(inputs, outputs)


def run_rank(rank, config, checks, folder):
    torch.cuda.set_device(rank)
    config.parallel_config.rank = rank
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    with set_current_vllm_config(config), torch.inference_mode():
        init_worker_distributed_environment(config, rank, f"file://{folder}/store", rank)
        me = Rank(rank, config)
        for name in checks:
            globals()[f"check_{name}"](me)
            me.group.barrier()
            if rank == 0:
                print(f"PASS {name}", flush=True)
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def main():
    ours, _, theirs = " ".join(sys.argv[1:]).partition(" -- ")
    ranks, *checks = ours.split()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
        options = ["--model", folder, "-tp", ranks, "--skip-tokenizer-init", *theirs.split()]
        config = EngineArgs.from_cli_args(parser.parse_args(options)).create_engine_config()
        assert not torch.cuda.is_initialized()
        torch.multiprocessing.start_processes(
            run_rank, (config, checks, folder), int(ranks), start_method="fork"
        )


if __name__ == "__main__":
    main()
