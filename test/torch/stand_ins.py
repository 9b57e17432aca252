"""PyTorch on the simulator must be as unforgiving as on a GPU, or a passed check shows little."""

import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent / "ranks"))
from harness import raises, same  # noqa: E402

A_SECOND = 2_000_000_000  # cycles


def operators_give_what_they_give_on_the_cpu():
    def compute(x):
        x = x.clone()
        x[1:, ::2].mul_(3)
        torch.add(x, 1, out=(out := x.new_empty(0)))
        return [x.t() @ out, x[x > 0], x[[0, 2]], *x.half().sort(0), x.int() // (x.int() * 0 + 2)]

    x = torch.randn(3, 4) * 9
    for result, expected in zip(compute(x.cuda()), compute(x), strict=True):
        assert result.is_cuda
        same(result, expected)
    assert not torch.equal(*(torch.rand(8, device="cuda") for _ in range(2)))


def a_stream_that_does_not_wait_reads_old_data():
    x, first, second = torch.zeros(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    second.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(second):
        (x + 0).cpu()  # Allocating waits for kernels, so this stream must have its memory already.
    with torch.cuda.stream(first):
        torch.cuda._sleep(4 * A_SECOND)
        x.add_(1)
    with torch.cuda.stream(second):
        same(x + 0, torch.zeros(4))
        second.wait_stream(first)
        same(x + 0, torch.ones(4))


def a_captured_operator_runs_only_in_replays_and_cannot_reach_the_host():
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    for replays in range(3):
        same(x, torch.full([4], float(replays)))
        graph.replay()
    with raises(RuntimeError, "captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.nonzero()


def bad_arguments_are_refused():
    x = torch.zeros(4, device="cuda")
    with raises(RuntimeError, "same device"):
        x + torch.zeros(4)
    with raises(RuntimeError, "size"):
        x + x[:3]
    with raises(RuntimeError, "assert"):  # This spoils the context, so it comes last.
        x[torch.full([1], 4, device="cuda")].cpu()


operators_give_what_they_give_on_the_cpu()
a_stream_that_does_not_wait_reads_old_data()
a_captured_operator_runs_only_in_replays_and_cannot_reach_the_host()
bad_arguments_are_refused()
print("all hold")
