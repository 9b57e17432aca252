/* How the stand-in NCCL makes and ends communicators. */
#include "nccl_support.h"

static ncclUniqueId id;
static ncclComm_t children[MOST_RANKS];

static ncclResult_t init(struct rank *rank, int blocking)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    OK(cuCtxSetCurrent(rank->context));
    return ncclCommInitRankConfig(&rank->comm, rank_count, id, (int)(rank - ranks), &config);
}

static ncclResult_t init_first(void)
{
    return init(ranks, 1);
}

static void prepare(int count)
{
    WORKS(ncclGetUniqueId(&id));
    for (rank_count = 0; rank_count < count; rank_count++) {
        equip(&ranks[rank_count], rank_count, 4);
        put(&ranks[rank_count], &(int32_t){1 + rank_count}, 4);
    }
}

static void assert_place(ncclComm_t comm, int rank, int size, int device)
{
    int place[3];
    WORKS(ncclCommUserRank(comm, &place[0]));
    WORKS(ncclCommCount(comm, &place[1]));
    WORKS(ncclCommCuDevice(comm, &place[2]));
    assert_memory_equal(place, ((int[]){rank, size, device}), sizeof place);
}

TEST(nccl_s_init_blocks_until_every_rank_has_come_and_an_id_works_once)
{
    prepare(2);
    struct errand first;
    start_blocked(&first, init_first);
    WORKS(ncclCommInitRankScalable(&ranks[1].comm, 2, 1, 1, &id, NULL));
    WORKS(result_of(&first));
    assert_place(ranks[1].comm, 1, 2, 1);
    assert_int_not_equal(ncclCommInitRank(children, 2, id, 0), ncclSuccess);
    assert_null(children[0]);
}

TEST(an_abort_releases_nccl_s_init)
{
    prepare(2);
    struct errand first;
    start_blocked(&first, init_first);
    while (!__atomic_load_n(&ranks->comm, __ATOMIC_ACQUIRE))
        usleep(1000);
    WORKS(ncclCommAbort(ranks->comm));
    GIVES(InternalError, result_of(&first));
    assert_int_equal(cudasim_nccl_live(NULL), 0);
}

TEST(nccl_leaves_nothing_behind)
{
    prepare(3);
    long before = cudasim_live(NULL);
    int descriptor = dup(0);
    close(descriptor);
    IN_GROUP(init(r, 1));
    IN_GROUP(sum_one(r));
    assert_int_equal(cudasim_nccl_live("communicators"), 3);
    IN_GROUP(ncclCommFinalize(r->comm));
    OK(cuStreamQuery(ranks->stream));
    GIVES(InvalidArgument, ncclCommFinalize(ranks->comm));
    IN_GROUP(ncclCommDestroy(r->comm));
    assert_int_equal(cudasim_nccl_live("communicators"), 0);
    assert_int_equal(cudasim_live(NULL), before);
    assert_true(dup(0) < descriptor); /* even the id's is closed */
    GIVES(InvalidArgument, ncclCommDestroy(ranks->comm));
}

TEST(a_non_blocking_nccl_communicator_refuses_calls_until_it_is_ready)
{
    prepare(2);
    int size;
    GIVES(InProgress, init(&ranks[0], 0));
    GIVES(InvalidArgument, ncclCommCount(ranks->comm, &size));
    GIVES(InvalidArgument, ncclCommDestroy(ranks->comm));
    WORKS(init(&ranks[1], 1));
    WORKS(settled(ranks->comm));

    GIVES(InProgress, sum_one(&ranks[0]));
    OK(cuStreamQuery(ranks->stream)); /* nothing is launched yet */
    WORKS(sum_one(&ranks[1]));
    WORKS(settled(ranks->comm));
    assert_int_equal(first_word(ranks), 3);

    WORKS(ncclCommSplit(ranks[0].comm, 0, 0, &children[0], NULL));
    assert_null(children[0]);
    WORKS(ncclCommSplit(ranks[1].comm, 0, 0, &children[1], NULL));
    WORKS(settled(ranks->comm));
    assert_place(children[0], 0, 2, 0);
}

TEST(an_nccl_group_cannot_mix_blocking_and_non_blocking_inits)
{
    prepare(2);
    WORKS(ncclGroupStart());
    WORKS(init(&ranks[0], 1));
    GIVES(InvalidArgument, init(&ranks[1], 0));
    GIVES(InvalidArgument, ncclGroupEnd());
    GIVES(InvalidArgument, ncclCommInitRankConfig(children, 1, id, 0, &(ncclConfig_t){0}));
}

TEST(nccl_splits_by_colour_and_orders_by_key_then_rank)
{
    const int colors[] = {7, NCCL_SPLIT_NOCOLOR, 7, 3, 7};
    const int keys[] = {5, 0, -1, 0, 5};
    open_connected_ranks(5);
    IN_GROUP(
        ncclCommSplit(r->comm, colors[r - ranks], keys[r - ranks], &children[r - ranks], NULL));
    IN_GROUP(ncclCommDestroy(r->comm));
    assert_null(children[1]);
    assert_place(children[2], 0, 3, 2);
    assert_place(children[0], 1, 3, 0);
    assert_place(children[4], 2, 3, 4);
    assert_place(children[3], 0, 1, 3);
    IN_GROUP((r->comm = children[r - ranks]) ? sum_one(r) : ncclSuccess);
    assert_int_equal(first_word(&ranks[0]), 1 + 3 + 5);
    assert_int_equal(first_word(&ranks[3]), 4);
}

static void go_on_without_rank_0(int flags)
{
    IN_GROUP(r == ranks
                 ? ncclSuccess
                 : ncclCommShrink(r->comm, (int[]){0}, 1, &children[r - ranks], NULL, flags));
    assert_place(children[2], 1, 2, 2);
    IN_GROUP((r->comm = children[r - ranks]) ? sum_one(r) : ncclSuccess);
    assert_int_equal(first_word(&ranks[1]), 2 + 3);
}

TEST(nccl_shrinks_away_from_a_hung_call)
{
    open_connected_ranks(3);
    GIVES(InvalidArgument, ncclCommShrink(ranks->comm, (int[]){0}, 1, children, NULL, 0));
    WORKS(sum_one(&ranks[1]));
    go_on_without_rank_0(NCCL_SHRINK_ABORT);
}

TEST(a_revoked_nccl_communicator_lets_go_and_can_still_shrink)
{
    open_connected_ranks(3);
    WORKS(sum_one(&ranks[1]));
    WORKS(ncclCommRevoke(ranks[1].comm, NCCL_REVOKE_DEFAULT));
    OK(cuStreamQuery(ranks[1].stream));
    GIVES(InvalidUsage, sum_one(&ranks[1]));
    GIVES(InvalidArgument, ncclCommFinalize(ranks[1].comm));
    go_on_without_rank_0(NCCL_SHRINK_DEFAULT);
}

static const char *host_names[2];

static ncclResult_t join_on_gpu_0(int rank)
{
    set("NCCL_HOSTID", host_names[rank]);
    return ncclCommInitRank(&ranks->comm, 2, id, rank);
}

static void exit_as_rank_0(int socket)
{
    (void)socket;
    exit(join_on_gpu_0(0));
}

static void exit_as_rank_1(int socket)
{
    (void)socket;
    exit(join_on_gpu_0(1));
}

TEST(nccl_refuses_two_ranks_on_one_gpu_unless_their_hosts_differ)
{
    for (int differ = 0; differ < 2; differ++) {
        host_names[0] = "one";
        host_names[1] = differ ? "other" : "one";
        WORKS(ncclGetUniqueId(&id));
        struct child pair[] = {spawn(exit_as_rank_0), spawn(exit_as_rank_1)};
        for (int i = 0; i < 2; i++)
            assert_int_equal(end_of(pair[i]), differ ? ncclSuccess : ncclInvalidUsage);
    }
    GIVES(InvalidUsage, ncclCommInitAll(children, 2, (int[]){1, 1}));
}

TEST(an_nccl_window_needs_its_own_kind_of_memory)
{
    open_connected_ranks(2);
    void *buffers[MOST_RANKS] = {0};
    void *handle;
    ncclWindow_t windows[MOST_RANKS] = {0};
    GIVES(UnhandledCudaError, ncclCommWindowRegister(ranks->comm, ranks->in, 64, windows, 0));
    WORKS(ncclCommRegister(ranks->comm, ranks->in, 64, &handle));
    GIVES(InvalidUsage, ncclCommDeregister(ranks[1].comm, handle));
    WORKS(ncclCommDeregister(ranks->comm, handle));
    IN_GROUP((cuCtxSetCurrent(r->context), ncclMemAlloc(&buffers[r - ranks], 100)));
    IN_GROUP(ncclCommWindowRegister(r->comm, buffers[r - ranks], 100, &windows[r - ranks],
                                    NCCL_WIN_COLL_SYMMETRIC));
    IN_GROUP(ncclAllReduce(r->in, buffers[r - ranks], 1, ncclInt32, ncclSum, r->comm, NULL));
    assert_int_equal(word_at((CUdeviceptr)buffers[1]), 3);
    assert_int_equal(cudasim_nccl_live("registrations"), 2);
    IN_GROUP(ncclCommWindowDeregister(r->comm, windows[r - ranks]));
    IN_GROUP(ncclMemFree(buffers[r - ranks]));
    assert_int_equal(cudasim_nccl_live(NULL), 2);
    assert_int_equal(cudasim_live("mappings") + cudasim_live("handles"), 0);
}

static int broadcasts_seen;

/* Stands where a preloaded wrapper would. */
ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream)
{
    broadcasts_seen++;
    return pncclBroadcast(sendbuff, recvbuff, count, datatype, root, comm, stream);
}

TEST(nccl_calls_itself_through_its_public_names)
{
    open_connected_ranks(2);
    IN_GROUP(ncclBcast(r->in, 1, ncclInt32, 0, r->comm, NULL));
    assert_int_equal(broadcasts_seen, 2);
    assert_int_equal(word_at((CUdeviceptr)ranks[1].in), 1);
}
