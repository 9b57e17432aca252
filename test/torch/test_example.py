"""examples/tensor_parallel.py on CPU ranks. test/engines runs it on simulated GPUs."""

import ast
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/tensor_parallel.py"
COMPARE = """
import sys, torch, transformers
one, two, four, plain_one, plain_two = (torch.load(file) for file in sys.argv[1:])
assert one.shape == (12, 50257) and one.dtype == torch.float32
assert one.view(torch.int32).equal(two.view(torch.int32)), "1 and 2 ranks differ"
assert one.view(torch.int32).equal(four.view(torch.int32)), "1 and 4 ranks differ"
assert not plain_one.equal(plain_two), "the control does not differ"

name, text = "distilbert/distilgpt2", "The shortest path between two computers is"
tokens = transformers.AutoTokenizer.from_pretrained(name).encode(text) + one.argmax(1).tolist()
model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32)
for logits in (one, plain_two):
    torch.testing.assert_close(
        logits, model(torch.tensor([tokens[:-1]])).logits[0, -12:], rtol=0, atol=1e-3
    )
"""


def test_a_random_model_generates_one_processs_tokens(run_example):
    output = run_example(3, "--random-weights", "--tokens", "24")
    tokens = ast.literal_eval(re.search(r"^\[\d+, .*\]$", output, re.M)[0])
    assert len(tokens) == 24 and len(set(tokens)) > 8
    assert "the tokens are the same" in output and "in collectives" in output


def test_distilgpt2_has_the_same_bits_on_1_2_and_4_ranks_only_if_invariant(
    run_example, torch_python
):
    runs = [(1, "--invariant"), (2, "--invariant"), (4, "--invariant"), (1,), (2,)]
    files = [f"logits {number}.pt" for number in range(len(runs))]
    for (ranks, *options), file in zip(runs, files, strict=True):
        # torchrun leaves a single rank all the cores.
        threads = {"OMP_NUM_THREADS": "2"} if ranks == 1 and options else {}
        run_example(ranks, *options, "--tokens", "12", "--save-logits", file, **threads)
    torch_python("-c", COMPARE, *files)


@pytest.mark.parametrize(
    ("ranks", "options", "cause"),
    [
        (3, [], "cannot give the same bits with 4 parts on 3 ranks"),
        (3, ["--parts", "6"], "must be a power of two"),
        (8, ["--parts", "8", "--random-weights"], "12 attention heads cannot be cut into 8 parts"),
    ],
)
def test_what_cannot_give_the_bits_is_refused(torch_python, ranks, options, cause):
    rank = {"RANK": "0", "WORLD_SIZE": str(ranks)}
    assert cause in torch_python(EXAMPLE, "--invariant", *options, status=1, **rank)
