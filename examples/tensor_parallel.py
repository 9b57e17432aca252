"""Generates text with GPT-2 split over ranks, and compares the tokens with one process's.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onehop
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor

Step = Callable[[Tensor], Tensor]


class Split:
    """Cuts each layer into parts, of which this rank computes some neighbouring ones.

    A part is always computed alone. A matrix product's bits depend on its shape, so two parts in
    one product would not have the bits that they have on two ranks.
    """

    def __init__(self, parts: int, invariant: bool) -> None:
        self.parts, self.invariant = parts, invariant
        self.seconds, self.calls = 0.0, 0

    def ours(self, whole: Tensor, dim: int) -> list[Tensor]:
        count, parts = self.parts // dist.get_world_size(), whole.chunk(self.parts, dim)
        start = dist.get_rank() * count
        return [part.clone(memory_format=torch.contiguous_format) for part in parts[start:][:count]]

    def columns(self, layer: Any, matrices: int = 1) -> list[tuple[Tensor, Tensor]]:
        """Our parts' weights and biases, of a layer whose matrices stand side by side."""
        weights, biases = (
            [part.flatten(-2) for part in self.ours(whole.unflatten(-1, (matrices, -1)), -1)]
            for whole in (layer.weight, layer.bias)
        )
        return list(zip(weights, biases, strict=True))

    def rows(self, layer: Any) -> Step:
        """Takes our parts' inputs side by side, and gives the whole layer's output."""
        if self.invariant:
            return onehop.RowParallelLinear.from_weight(layer.weight.T, layer.bias, self.parts)
        (weight,), bias = self.ours(layer.weight, 0), layer.bias

        def product(x: Tensor) -> Tensor:
            partial = x @ weight
            with self.timed():
                dist.all_reduce(partial)
            return partial + bias

        return product

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """A collective's time includes the wait for the slowest rank to reach it."""
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start
        self.calls += 1


class Block:
    def __init__(self, block: Any, split: Split) -> None:
        self.norms, self.activation = (block.ln_1, block.ln_2), block.mlp.act
        self.head_size, self.scale = block.attn.head_dim, block.attn.scaling
        self.attention_in = split.columns(block.attn.c_attn, matrices=3)
        self.attention_out = split.rows(block.attn.c_proj)
        self.mlp_in, self.mlp_out = split.columns(block.mlp.c_fc), split.rows(block.mlp.c_proj)
        self.cache: dict[int, Tensor] = {}  # each part's keys and values

    def attend(self, part: int, x: Tensor, first: bool) -> Tensor:
        weight, bias = self.attention_in[part]
        heads = (x @ weight + bias).unflatten(1, (3, -1, self.head_size)).movedim(0, 2)
        self.cache[part] = heads[1:] if first else torch.cat([self.cache[part], heads[1:]], 2)
        mixed = F.scaled_dot_product_attention(
            heads[0], *self.cache[part], is_causal=first, scale=self.scale
        )
        return mixed.movedim(0, 1).flatten(1)

    def __call__(self, hidden: Tensor, first: bool) -> Tensor:
        x = self.norms[0](hidden)
        parts = [self.attend(part, x, first) for part in range(len(self.attention_in))]
        hidden = hidden + self.attention_out(torch.cat(parts, 1))
        x = self.norms[1](hidden)
        parts = [self.activation(x @ weight + bias) for weight, bias in self.mlp_in]
        return hidden + self.mlp_out(torch.cat(parts, 1))


def split_model(model: Any, split: Split) -> Callable[[Tensor, int], Tensor]:
    """Gives a function from new tokens, and the first one's position, to the next one's logits."""
    body, size = model.transformer, model.config.vocab_size
    blocks = [Block(block, split) for block in body.h]
    vocabulary = split.ours(F.pad(model.lm_head.weight, (0, 0, 0, -size % split.parts)), 0)

    def forward(tokens: Tensor, position: int) -> Tensor:
        hidden = body.wte(tokens) + body.wpe.weight[position:][: len(tokens)]
        for block in blocks:
            hidden = block(hidden, first=position == 0)
        last = body.ln_f(hidden[-1])
        ours = torch.cat([part @ last for part in vocabulary])
        logits = ours.new_empty(len(ours) * dist.get_world_size())
        with split.timed():
            dist.all_gather_into_tensor(logits, ours)
        return logits[:size]

    return forward


def generate(
    forward: Callable[[Tensor, int], Tensor], prompt: Tensor, count: int
) -> tuple[Tensor, float]:
    """Takes the likeliest token at each step. Gives the steps' logits, and the seconds spent."""
    start = time.perf_counter()
    steps = [forward(prompt, 0)]
    for position in range(len(prompt), len(prompt) + count - 1):
        steps.append(forward(steps[-1].argmax()[None], position))
    return torch.stack(steps).cpu(), time.perf_counter() - start


def generate_alone(model: Any, prompt: Tensor, count: int) -> tuple[Tensor, float]:
    """The same, by transformers' own code."""
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    start = time.perf_counter()
    return torch.cat(model.generate(prompt[None]).logits).cpu(), time.perf_counter() - start


def load(options: argparse.Namespace) -> tuple[Any, Any]:
    if options.random_weights:
        torch.manual_seed(0)
        small = {"n_layer": 2, "n_embd": 96, "n_head": 12, "vocab_size": 257}
        config = transformers.GPT2Config(
            initializer_range=0.5, bos_token_id=0, eos_token_id=0, **small
        )
        return transformers.GPT2LMHeadModel(config).eval(), None
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        if config.model_type != "gpt2":
            sys.exit(f"{options.model} is a {config.model_type} model; this example splits GPT-2")
        model = transformers.GPT2LMHeadModel.from_pretrained(options.model, dtype=torch.float32)
        return model.eval(), transformers.AutoTokenizer.from_pretrained(options.model)
    except OSError as error:
        sys.exit(f"{options.model} cannot be loaded; --random-weights needs no network.\n{error}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--backend", type=str.lower, choices=["onehop", "gloo", "nccl"], default="onehop")
    add("--device", type=str.lower, choices=["cpu", "cuda"], default="cpu")
    add("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    add("--random-weights", action="store_true", help="a tiny model, which needs no network")
    add("--prompt", default="The shortest path between two computers is")
    add("--tokens", type=int, default=64, help="how many to generate")
    add("--invariant", action="store_true", help="the same logits on any allowed number of ranks")
    add("--parts", type=int, default=4, help="of each layer, with --invariant (default: 4)")
    add("--save-logits", type=Path, metavar="FILE", help="one row for each generated token")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if options.invariant and options.backend != "onehop":
        parser.error("--invariant needs --backend onehop")
    if options.backend == "nccl" and options.device != "cuda":
        parser.error("--backend nccl needs --device cuda")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if (file := options.save_logits) and (file.is_dir() or not os.access(file.parent, os.W_OK)):
        parser.error(f"{file} cannot be written")
    ranks, parts = int(os.environ["WORLD_SIZE"]), options.parts
    if not options.invariant:
        options.parts = ranks
    elif parts < 1 or parts & (parts - 1) or parts % ranks:
        sys.exit(
            f"--invariant cannot give the same bits with {parts} parts on {ranks} ranks: "
            "--parts must be a power of two, and a multiple of the number of ranks"
        )
    return options


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    options = parse_options()
    model, tokenizer = load(options)
    text = tokenizer.encode(options.prompt) if tokenizer else list(options.prompt.encode())
    if not text or not 0 < options.tokens <= model.config.n_positions - len(text):
        sys.exit(
            f"the prompt and --tokens need 1 token each, and {model.config.n_positions} at most"
        )
    if model.config.n_head % options.parts:
        sys.exit(f"{model.config.n_head} attention heads cannot be cut into {options.parts} parts")
    if options.invariant:
        torch.set_num_threads(1)  # How a sum is shared among threads decides its bits.
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    model, prompt = model.to(options.device), torch.tensor(text, device=options.device)

    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    split = Split(options.parts, options.invariant)
    forward = split_model(model, split)
    generate(forward, prompt, 1)
    split.seconds, split.calls = 0.0, 0
    logits, seconds = generate(forward, prompt, options.tokens)
    counts = onehop.counts() if options.backend == "onehop" else None
    dist.destroy_process_group()
    if rank != 0:
        return

    if options.save_logits:
        torch.save(logits, options.save_logits)
    logits_alone, seconds_alone = generate_alone(model, prompt, options.tokens)
    tokens, alone = logits.argmax(1).tolist(), logits_alone.argmax(1).tolist()
    print(tokenizer.decode(text + tokens) if tokenizer else tokens)
    print(f"{size} ranks on {options.backend}: {len(tokens) / seconds:.1f} tokens/s")
    if counts:
        print(f"calls: {counts.onehop} on onehop, {counts.others} left to others")
    # A GPU's call returns before it has run, and an invariant layer's includes its products.
    if options.device == "cpu" and not options.invariant:
        print(
            f"in collectives: {1e3 * split.seconds:.1f} ms of {1e3 * seconds:.1f} ms, "
            f"{1e6 * split.seconds / split.calls:.1f} us for each of {split.calls} calls"
        )
    print(f"one process: {len(alone) / seconds_alone:.1f} tokens/s")
    if tokens != alone:
        sys.exit(f"one process generated other tokens: {alone}")
    if not torch.allclose(logits, logits_alone, rtol=0, atol=0.01):
        sys.exit(f"one process's logits differ, by {(logits - logits_alone).abs().max():g}")
    print("the tokens are the same")


if __name__ == "__main__":
    main()
