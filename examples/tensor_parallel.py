"""Generates text with GPT-2 split over CPU ranks, and compares the tokens with one process's.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py --backend onehop
"""

import argparse
import copy
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn


class Stopwatch:
    """A collective's time includes the wait for the slowest rank to reach it."""

    def __init__(self) -> None:
        self.seconds, self.calls = 0.0, 0

    def all_reduce(self, tensor: Tensor) -> None:
        start = time.perf_counter()
        dist.all_reduce(tensor)
        self.seconds += time.perf_counter() - start
        self.calls += 1


def our_share(tensor: Tensor, dim: int) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


class Columns(nn.Module):
    """This rank's columns of each of `parts` matrices that stand side by side."""

    def __init__(self, layer: Any, parts: int = 1) -> None:
        super().__init__()
        self.weight, self.bias = (
            our_share(whole.unflatten(-1, (parts, -1)), -1).flatten(-2)
            for whole in (layer.weight, layer.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


class Rows(nn.Module):
    """This rank's rows. The ranks' products add up to the whole layer's."""

    def __init__(self, layer: Any, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.weight, self.bias = our_share(layer.weight, 0), layer.bias
        self.stopwatch = stopwatch

    def forward(self, x: Tensor) -> Tensor:
        partial = x @ self.weight
        self.stopwatch.all_reduce(partial)
        return partial + self.bias


class Vocabulary(nn.Module):
    """Scores this rank's tokens. Every rank then learns each rank's best, and takes the best."""

    def __init__(self, layer: Any, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.weight = our_share(layer.weight, 0)
        self.tokens = our_share(torch.arange(len(layer.weight)), 0)
        self.stopwatch = stopwatch

    def forward(self, hidden: Tensor) -> Tensor:
        score, place = (self.weight @ hidden).max(0)
        best = torch.zeros(dist.get_world_size(), 2, dtype=torch.float64)
        best[dist.get_rank()] = torch.stack([score.double(), self.tokens[place].double()])
        self.stopwatch.all_reduce(best)
        return best[best[:, 0].argmax(), 1].long()


def split(model: Any, stopwatch: Stopwatch) -> tuple[Any, Vocabulary]:
    body = copy.deepcopy(model.transformer)
    for block in body.h:
        block.attn.c_attn = Columns(block.attn.c_attn, parts=3)
        block.attn.c_proj = Rows(block.attn.c_proj, stopwatch)
        block.attn.split_size //= dist.get_world_size()
        block.attn.num_heads //= dist.get_world_size()
        block.mlp.c_fc = Columns(block.mlp.c_fc)
        block.mlp.c_proj = Rows(block.mlp.c_proj, stopwatch)
    return body, Vocabulary(model.lm_head, stopwatch)


def generate(body: Any, choose: Any, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The likeliest tokens, and the seconds that they took."""
    tokens: list[int] = []
    cache, start = None, time.perf_counter()
    for _ in range(count):
        state = body(torch.tensor([tokens[-1:] or prompt]), past_key_values=cache, use_cache=True)
        cache = state.past_key_values
        tokens.append(int(choose(state.last_hidden_state[0, -1])))
    return tokens, time.perf_counter() - start


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    if options.random_weights:
        torch.manual_seed(0)
        small = {"n_layer": 2, "n_embd": 96, "n_head": 12, "vocab_size": 257}
        config = transformers.GPT2Config(
            initializer_range=0.5, bos_token_id=0, eos_token_id=0, **small
        )
        return transformers.GPT2LMHeadModel(config).eval(), None
    config = transformers.AutoConfig.from_pretrained(options.model)
    if config.model_type != "gpt2":
        sys.exit(f"{options.model} is a {config.model_type} model; this example splits GPT-2")
    model = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(options.model)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", type=str.lower, choices=["onehop", "gloo"], default="onehop")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--random-weights", action="store_true", help="tiny, and needs no network")
    parser.add_argument("--prompt", default="The shortest path between two computers is")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    return parser.parse_args()


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    options, stopwatch = parse_options(), Stopwatch()
    model, tokenizer = load(options)
    prompt = tokenizer.encode(options.prompt) if tokenizer else list(options.prompt.encode())
    if not prompt or not 0 < options.tokens <= model.config.n_positions - len(prompt):
        sys.exit(
            f"the prompt and --tokens need 1 token each, and {model.config.n_positions} at most"
        )
    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    if model.config.n_head % size:
        sys.exit(f"{size} ranks cannot share {model.config.n_head} attention heads")

    body, vocabulary = split(model, stopwatch)
    generate(body, vocabulary, prompt, 2)
    stopwatch.seconds, stopwatch.calls = 0.0, 0
    tokens, seconds = generate(body, vocabulary, prompt, options.tokens)
    dist.destroy_process_group()
    if rank != 0:
        return

    alone, seconds_alone = generate(
        model.transformer, lambda hidden: model.lm_head(hidden).argmax(), prompt, options.tokens
    )
    print(tokenizer.decode(prompt + tokens) if tokenizer else tokens)
    print(f"{size} ranks on {options.backend}: {len(tokens) / seconds:.1f} tokens/s")
    print(
        f"in collectives: {1e3 * stopwatch.seconds:.1f} ms of {1e3 * seconds:.1f} ms, "
        f"{1e6 * stopwatch.seconds / stopwatch.calls:.1f} us for each of {stopwatch.calls} calls"
    )
    print(f"one process: {len(alone) / seconds_alone:.1f} tokens/s")
    if tokens != alone:
        sys.exit(f"one process generated other tokens: {alone}")
    print("the tokens are the same")


if __name__ == "__main__":
    main()
