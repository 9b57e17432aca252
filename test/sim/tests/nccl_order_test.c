/* When the stand-in NCCL blocks, launches and runs. */
#include "nccl_support.h"

static ncclResult_t sum_on_first(void)
{
    return sum_one(&ranks[0]);
}

static ncclResult_t abort_first(void)
{
    return ncclCommAbort(ranks[0].comm);
}

static ncclResult_t destroy_second(void)
{
    return ncclCommDestroy(ranks[1].comm);
}

static ncclResult_t pass_on(const struct rank *rank, bool sending)
{
    int peer = rank == ranks;
    return sending ? ncclSend(rank->in, 1, ncclInt32, peer, rank->comm, rank->stream)
                   : ncclRecv(rank->out, 1, ncclInt32, peer, rank->comm, rank->stream);
}

TEST(nccl_s_first_collective_blocks_the_host_and_later_ones_only_the_stream)
{
    open_ranks(2, 4);
    struct errand first;
    start_blocked(&first, sum_on_first);
    WORKS(sum_one(&ranks[1]));
    WORKS(result_of(&first));
    OK(cuStreamSynchronize(ranks[0].stream));
    WORKS(sum_one(&ranks[0]));
    assert_true(stays_busy(ranks[0].stream));
    WORKS(sum_one(&ranks[1]));
    OK(cuStreamSynchronize(ranks[0].stream));
}

TEST(nccl_launches_at_the_end_of_the_outermost_group)
{
    open_connected_ranks(2);
    WORKS(ncclGroupStart());
    IN_GROUP(sum_one(r));
    assert_int_equal(first_word(ranks), 0);
    put(ranks, &(int32_t){40}, 4);
    WORKS(ncclGroupEnd());
    assert_int_equal(first_word(ranks), 42);
    GIVES(InvalidUsage, ncclGroupEnd());
}

TEST(one_bad_call_fails_its_whole_nccl_group)
{
    open_connected_ranks(2);
    WORKS(ncclGroupStart());
    WORKS(sum_one(&ranks[0]));
    GIVES(InvalidArgument, ncclSend(NULL, 1, ncclInt32, 2, ranks[1].comm, NULL));
    GIVES(InvalidArgument, ncclGroupEnd());
    OK(cuStreamQuery(ranks[0].stream));
    IN_GROUP(sum_one(r));
    assert_int_equal(first_word(ranks), 3);
}

TEST(nccl_sends_progress_together_only_in_a_group)
{
    open_connected_ranks(2);
    WORKS(ncclGroupStart());
    IN_GROUP(pass_on(r, true));
    IN_GROUP(pass_on(r, false));
    WORKS(ncclGroupEnd());
    assert_int_equal(first_word(&ranks[0]), 2);
    assert_int_equal(first_word(&ranks[1]), 1);
    IN_GROUP(pass_on(r, true));
    IN_GROUP(pass_on(r, false));
    assert_true(stays_busy(ranks[0].stream));
}

TEST(an_nccl_group_joins_all_the_streams_of_a_communicator)
{
    open_connected_ranks(2);
    CUstream side = new_stream();
    volatile uint32_t *gate = block_stream(side);
    WORKS(ncclGroupStart());
    IN_GROUP(sum_one(r));
    IN_GROUP(ncclAllReduce(r->out, r->out, 1, ncclInt32, ncclSum, r->comm,
                           r == ranks ? r->stream : side));
    WORKS(ncclGroupEnd());
    assert_true(stays_busy(ranks[1].stream));
    *gate = 1;
    assert_int_equal(first_word(&ranks[1]), 6);
}

static CUgraphExec capture_sum(const struct rank *rank)
{
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamBeginCapture(rank->stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    WORKS(sum_one(rank));
    OK(cuStreamEndCapture(rank->stream, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    return executable;
}

TEST(nccl_orders_a_communicator_s_calls_across_streams_and_graphs)
{
    open_connected_ranks(2);
    struct rank *second = &ranks[1];
    CUgraphExec graph = capture_sum(second);
    for (int graph_first = 0; graph_first < 2; graph_first++) {
        CUstream held = new_stream();
        volatile uint32_t *gate = block_stream(held);
        WORKS(sum_one(&ranks[0]));
        WORKS(sum_one(&ranks[0]));
        if (graph_first)
            OK(cuGraphLaunch(graph, held));
        WORKS(ncclAllReduce(second->in, second->out, 1, ncclInt32, ncclSum, second->comm,
                            graph_first ? second->stream : held));
        if (!graph_first)
            OK(cuGraphLaunch(graph, second->stream));
        assert_true(stays_busy(second->stream));
        *gate = 1;
        assert_int_equal(first_word(second), 3);
    }
}

TEST(nccl_replays_in_graphs_and_cannot_end_before_they_do)
{
    open_connected_ranks(2);
    CUgraphExec graphs[] = {capture_sum(&ranks[0]), capture_sum(&ranks[1])};
    for (int32_t round = 0; round < 3; round++) {
        put(ranks, &round, sizeof round);
        for (int i = 0; i < 2; i++)
            OK(cuGraphLaunch(graphs[i], ranks[i].stream));
        assert_int_equal(first_word(&ranks[1]), round + 2);
    }
    WORKS(ncclCommDestroy(ranks[0].comm)); /* not the process's last rank */
    struct errand destroy;
    start_blocked(&destroy, destroy_second);
    OK(cuGraphExecDestroy(graphs[0]));
    OK(cuGraphExecDestroy(graphs[1]));
    WORKS(result_of(&destroy));
}

TEST(nccl_refuses_a_group_that_is_only_partly_captured)
{
    open_connected_ranks(2);
    OK(cuStreamBeginCapture(ranks[1].stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    WORKS(ncclGroupStart());
    IN_GROUP(sum_one(r));
    GIVES(InvalidUsage, ncclGroupEnd());
}

TEST(an_absent_nccl_peer_hangs_the_stream_until_an_abort)
{
    open_connected_ranks(2);
    WORKS(sum_one(ranks));
    assert_true(stays_busy(ranks->stream));
    WORKS(settled(ranks->comm));
    WORKS(abort_first());
    assert_int_not_equal(first_word(ranks), 1 + 2);
    GIVES(InvalidArgument, sum_one(ranks));
}

static ncclResult_t scatter_one(const struct rank *rank)
{
    return ncclReduceScatter(rank->in, rank->out, 1, ncclInt32, ncclSum, rank->comm, rank->stream);
}

TEST(an_aborted_nccl_kernel_lets_a_peer_finish_with_a_wrong_sum)
{
    open_ranks(3, 12);
    IN_GROUP(scatter_one(r));
    for (int rank = 0; rank < 3; rank++) {
        assert_int_equal(first_word(&ranks[rank]), 0);
        put(&ranks[rank], (int32_t[]){1, 1, 1}, 12);
    }
    WORKS(scatter_one(&ranks[0]));
    WORKS(scatter_one(&ranks[1]));
    assert_true(stays_busy(ranks[1].stream));
    WORKS(abort_first());
    assert_int_equal(first_word(&ranks[1]), 2);
    WORKS(settled(ranks[1].comm));
}

TEST(an_nccl_abort_releases_a_call_that_blocks_in_another_thread)
{
    open_ranks(2, 4);
    struct errand first;
    start_blocked(&first, sum_on_first);
    WORKS(abort_first());
    GIVES(InternalError, result_of(&first));
}

TEST(mismatched_nccl_calls_hang_and_are_named)
{
    keep_stderr();
    open_connected_ranks(2);
    IN_GROUP(ncclAllReduce(r->in, r->out, 1 + (r - ranks), ncclInt32, ncclSum, r->comm, r->stream));
    assert_true(stays_busy(ranks->stream));
    assert_true(printed("rank 0 hangs, because rank 1 made a different call"));
}

TEST(tests_can_fail_and_count_nccl_calls)
{
    set("CUDASIM_FAIL", "cuMemAllocAsync, ncclcommcount:ncclInternalError@2,ncclResult@3");
    set("CUDASIM_NCCL_VERSION", "21805");
    open_connected_ranks(2);
    int number;
    WORKS(ncclGetVersion(&number));
    assert_int_equal(number, 21805);
    WORKS(ncclCommCount(ranks->comm, &number));
    GIVES(InternalError, ncclCommCount(ranks->comm, &number));
    WORKS(pncclCommCount(ranks->comm, &number));
    assert_int_equal(cudasim_nccl_calls("ncclCommCount"), 3);
    assert_int_equal(cudasim_nccl_calls("ncclGetVersion"), 1); /* not its own, at creation */
    assert_int_equal(cudasim_nccl_calls(NULL), 9);
    assert_int_equal(cudasim_nccl_calls("ncclNothing"), -1);
    IN_GROUP(sum_one(r));
    assert_int_equal(first_word(&ranks[0]) + first_word(&ranks[1]), 0x40000006);
}

TEST(an_unknown_nccl_call_to_fail_is_named)
{
    keep_stderr();
    set("CUDASIM_FAIL", "ncclAllReduse");
    GIVES(InvalidArgument, ncclGroupStart());
    assert_true(printed("\"ncclAllReduse\" is not an NCCL call"));
}

TEST(an_asynchronous_nccl_error_hangs_kernels_and_fails_calls)
{
    set("CUDASIM_FAIL", "ncclKernel:ncclRemoteError@3");
    open_connected_ranks(2);
    WORKS(sum_one(ranks));
    assert_true(stays_busy(ranks->stream));
    GIVES(RemoteError, settled(ranks->comm));
    GIVES(RemoteError, sum_one(ranks));
    GIVES(RemoteError, ncclCommDestroy(ranks->comm));
    WORKS(settled(ranks[1].comm));
    cudasim_nccl_raise(ncclSystemError);
    GIVES(SystemError, settled(ranks[1].comm));
    IN_GROUP(ncclCommAbort(r->comm));
    OK(cuStreamQuery(ranks->stream));
}
