"""bench/peers/gpu.py on simulated GPUs. test/engines runs its fusions, and vLLM and FlashInfer."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.timeout(600)

BENCHMARK = Path(__file__).resolve().parents[2] / "bench/peers/gpu.py"


@pytest.fixture
def benchmark(torchrun, tmp_path):
    def run(*options, **keywords):
        small = "--tokens 2 --hidden-size 64 --calls 2 --samples 2 --flush-bytes 4096"
        plain = "--operations all-reduce --json run.json"
        command = BENCHMARK, *small.split(), *plain.split(), *options
        output = torchrun(2, *command, simulated=True, **keywords)
        return output, json.loads((tmp_path / "run.json").read_text())

    return run


def test_every_row_is_checked_beside_nccl_and_has_no_simulated_time(benchmark):
    output, run = benchmark()
    assert "summary: 2 rows beside nccl" in output
    assert "left out: vllm: vllm is not installed" in output
    assert run["correct"] and not run["wrong"]
    for row, cache in zip(run["rows"], ("warm", "flushed"), strict=True):
        assert (row["collective"], row["time_us"]) == (f"all-reduce, {cache} cache", None)
        assert list(row["baselines"]["nccl"]["settings"].values()) == [None] * 3


def test_a_wrong_result_fails_the_run(benchmark):
    _, run = benchmark("--caches", "warm", "--peers", status=1, CUDASIM_FAIL="kernelResult")
    assert (run["correct"], run["wrong"]) == (False, ["onehop, plain: all-reduce of 2 tokens"])


def test_a_file_that_cannot_be_written_is_refused_before_the_run(torch_python):
    output = torch_python(BENCHMARK, "--json", "absent/run.json", status=2)
    assert "cannot write absent/run.json" in output
