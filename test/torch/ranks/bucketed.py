"""BucketedGraphs. On the CPU it does all but the capture."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from harness import fold, raises, same
from onehop import BucketedGraphs
from torch.utils._python_dispatch import TorchDispatchMode


class Layer(torch.nn.Module):
    """Its second output shows what the padding held."""

    def __init__(self):
        super().__init__()
        self.batches = []
        self.addresses = set()

    def forward(self, x, positions, scale):
        self.batches.append(len(x))
        self.addresses.add((x.data_ptr(), positions.data_ptr(), scale.data_ptr()))
        assert x.is_contiguous() and positions.is_contiguous()
        y = x * scale + positions[2]
        # The stand-in for a graph sees only operators.
        (dist.all_reduce if y.is_cuda else torch.ops.onehop.all_reduce_)(y)
        used = x.count_nonzero() + positions.count_nonzero()
        return {"y": torch.ops.onehop.all_reduce(y, "max"), "used": used.expand(len(x))}


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: it runs the same operators again, on the same memory."""

    def __init__(self):
        super().__init__()
        self.steps = []
        self.pool = None

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        result = operator(*arguments, **keywords or {})
        if not operator.is_view:
            self.steps.append((operator, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operator, arguments, keywords, result in self.steps:
            again = operator(*arguments, **keywords)
            if result is not None:
                result.copy_(again)


@contextlib.contextmanager
def graphs_on(device):
    def record(graph, pool, stream, capture_error_mode):
        graph.pool = lambda: pool
        return graph

    stand_ins = {"CUDAGraph": Recording, "graph": record, "graph_pool_handle": object}
    stand_ins |= {"Stream": object, "device": contextlib.nullcontext}
    with contextlib.ExitStack() as patches:
        if device.type == "cpu":
            patches.enter_context(mock.patch.multiple(torch.cuda, **stand_ins))
            patches.enter_context(mock.patch("onehop.graphs._has_graphs", return_value=True))
        yield


def wrap(**options):
    dims = {"positions": 1, "scale": None}
    return BucketedGraphs(Layer(), "x", batch_dims=dims, **options)


def call(me, graphs, batch, width=8, dtype=torch.float32):
    """Returns a function that checks the outputs, which later calls must leave alone."""
    x, positions = me.draw([batch, width], dtype), me.draw([3, batch, width], dtype)
    scale = me.draw([width], dtype)
    outputs = graphs(x=me.mine(x), positions=me.mine(positions), scale=me.mine(scale))

    def verify():
        same(outputs["y"], fold([x[r] * scale[r] + positions[r][2] for r in range(me.size)]))
        same(outputs["used"], torch.full([batch], 4 * batch * width))

    verify()
    return verify


def check_the_sizes_of_buckets(me):
    assert wrap().bucket_sizes == [1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128]
    assert wrap(max_batch_size=40).bucket_sizes == [1, 2, 4, 8, 16, 32, 40]
    assert wrap(max_batch_size=3).bucket_sizes == [1, 2, 3]
    assert wrap(max_batch_size=1).bucket_sizes == [1]


def check_batches_are_padded_in_shared_buffers(me):
    graphs = wrap()
    for batch in (128, 1, 3, 8, 9, 17, 113, 5):
        call(me, graphs, batch)
    assert graphs.module.batches == [128, 1, 4, 8, 16, 32, 128, 8]
    assert len(graphs.module.addresses) == 1


def check_oversize_and_reshaped_inputs_run_eagerly(me):
    graphs = wrap(warmup_runs=1, max_batch_size=16)
    for _ in range(3):
        call(me, graphs, 3)
    graphs.module.batches.clear()
    call(me, graphs, 17)
    call(me, graphs, 3, width=9)
    call(me, graphs, 3, dtype=torch.float64)
    call(me, graphs, 0)
    graphs(x=me.empty([3, 8]), positions=me.empty([3, 1, 8]), scale=me.empty([8]))
    graphs(x=me.empty([3, 8]), positions=me.empty([3, 3, 8]), scale=me.empty([1]))
    assert graphs.module.batches == [17, 3, 3, 0, 3, 3]
    call(me, graphs, 3)


def check_the_off_switch(me):
    graphs = wrap(enabled=False, warmup_runs=0)
    call(me, graphs, 3)
    assert graphs.captured == []
    graphs.enabled = True
    call(me, graphs, 3)
    graphs.enabled = False
    call(me, graphs, 3)
    assert graphs.module.batches == [3, 4, 3]


def check_a_gather_or_scatter_along_the_batch_is_refused(me):
    for operator in (torch.ops.onehop.all_gather, torch.ops.onehop.reduce_scatter):
        for runs in (0, 1):
            graphs = BucketedGraphs(
                lambda x, operator=operator: operator(x, me.size),
                "x",
                warmup_runs=runs,
                max_batch_size=48,
            )
            for _ in range(2):
                with raises(ValueError, "bucket's batch, 48"):
                    graphs(x=me.empty([33, 4]))


def check_a_gather_along_another_dimension_is_not(me):
    def gather(x):
        return torch.ops.onehop.all_gather(x, me.size)

    graphs = BucketedGraphs(gather, "x", batch_dims={"x": -1}, output_batch_dim=1, warmup_runs=1)
    for batch, mode in [(5, True), (7, False), (6, True)]:
        inputs = me.draw([2, batch])
        with torch.inference_mode(mode):
            same(graphs(x=me.mine(inputs)), torch.cat(inputs))


def check_ranks_with_different_batches_are_named(me):
    graphs = wrap(group=dist.group.WORLD)
    with raises(ValueError, "rank 0 has a batch of 5, but rank 1 has one of 6"):
        graphs(x=me.empty([5 + me.rank, 8]))
    call(me, graphs, 5)


def check_batches_are_compared_with_no_group_given(me):
    for graphs_were_used in False, True:
        graphs = wrap(warmup_runs=1)
        for _ in range(3 * graphs_were_used):
            call(me, graphs, 4)
        batch = 3 + (me.rank == 1)
        with raises(ValueError, "rank 0 has a batch of 3, but rank 1 has one of 4"):
            graphs(x=me.empty([batch, 8]), positions=me.empty([3, batch, 8]), scale=me.empty([8]))
        call(me, graphs, 4)


def check_a_graph_under_autocast_holds_no_cached_weight(me):
    linear, x = torch.nn.Linear(4, 4).to(me.device), me.mine(me.draw([2, 4]))
    graphs = BucketedGraphs(lambda x: linear(x), "x", warmup_runs=1)
    with graphs_on(me.device), torch.no_grad():
        for _ in range(2):
            linear.weight.mul_(2)
            with torch.autocast(me.device.type, torch.bfloat16):
                for _ in range(2):
                    same(graphs(x=x), linear(x))
        assert graphs.captured == [2]
        same(graphs(x=x), linear(x))


def check_bad_inputs_are_named(me):
    with raises(TypeError, '"x", which gives the batch'):
        wrap()(scale=me.empty([8]))
    with raises(TypeError, '"scale" is a float'):
        wrap()(x=me.empty([1, 8]), scale=2.0)
    with raises(ValueError, '"positions".* no dimension 1'):
        wrap()(x=me.empty([1, 8]), positions=me.empty([3]))


def check_capture_is_lazy_and_graphs_share_a_pool(me):
    graphs = wrap(warmup_runs=2)
    with graphs_on(me.device):
        verifiers = [call(me, graphs, batch) for batch in (3, 4, 20, 20)]
        assert graphs.captured == []
        verifiers += [call(me, graphs, batch) for batch in (32, 4, 17, 3, 31, 4, 1)]
    assert graphs.captured == [4, 32]
    assert graphs.module.batches == [4, 4, 32, 32, 32, 4, 1]
    assert graphs._buckets[4].graph.pool() == graphs._buckets[32].graph.pool()
    for verify in verifiers:
        verify()
