/* What the stand-in NCCL computes and moves. */
#include "nccl_support.h"

#include <string.h>

/* More than two rounds of slices, and a tail that three ranks cannot share evenly. */
enum { RANKS = 3, COUNT = 200003, TOTAL = RANKS * COUNT };

static int32_t words[TOTAL];

static int32_t input(ptrdiff_t rank, int index)
{
    return (int32_t)((rank + 1) * 1000003 + index * (rank + 7));
}

static int32_t total(int index)
{
    return input(0, index) + input(1, index) + input(2, index);
}

static void fill(const struct rank *rank, int number)
{
    for (int i = 0; i < TOTAL; i++)
        words[i] = input(number, i);
    put(rank, words, sizeof words);
}

static void open_filled(void)
{
    open_ranks(RANKS, sizeof words);
    for (int i = 0; i < RANKS; i++)
        fill(&ranks[i], i);
}

#define EXPECT(rank, count, value)                                                                 \
    do {                                                                                           \
        get(rank, words, sizeof words);                                                            \
        for (int i = 0; i < (count); i++)                                                          \
            if (words[i] != (value))                                                               \
                fail_msg("element %d is %d, not %d", i, words[i], value);                          \
    } while (0)

TEST(nccl_collectives_follow_their_definitions)
{
    open_filled();
    IN_GROUP(ncclAllReduce(r->in, r->out, COUNT, ncclInt32, ncclSum, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], COUNT + 1, i < COUNT ? total(i) : 0);
    IN_GROUP(ncclReduceScatter(r->in, r->out, COUNT, ncclInt32, ncclSum, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], COUNT + 1, i < COUNT ? total(n * COUNT + i) : 0);
    IN_GROUP(ncclAllGather(r->in, r->out, COUNT, ncclInt32, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], TOTAL, input(i / COUNT, i % COUNT));
    IN_GROUP(ncclBroadcast(r->in, r->out, TOTAL, ncclInt32, 1, r->comm, r->stream));
    IN_GROUP(ncclReduce(r->in, r->out, TOTAL, ncclInt32, ncclSum, 2, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], TOTAL, n == 2 ? total(i) : input(1, i));
}

TEST(nccl_collectives_made_of_sends_follow_their_definitions)
{
    open_filled();
    IN_GROUP(ncclGather(r->in, r->out, COUNT, ncclInt32, 1, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], TOTAL, n == 1 ? input(i / COUNT, i % COUNT) : 0);
    IN_GROUP(ncclScatter(r->in, r->out, COUNT, ncclInt32, 2, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], COUNT, input(2, n * COUNT + i));
    IN_GROUP(ncclAlltoAll(r->in, r->out, COUNT, ncclInt32, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], TOTAL, input(i / COUNT, n * COUNT + i % COUNT));
}

TEST(nccl_works_in_place)
{
    open_filled();
    for (int n = 0; n < RANKS; n++)
        ranks[n].out = ranks[n].in;
    IN_GROUP(ncclReduceScatter(r->in, (int32_t *)r->in + (r - ranks) * COUNT, COUNT, ncclInt32,
                               ncclSum, r->comm, r->stream));
    IN_GROUP(ncclAllGather((int32_t *)r->in + (r - ranks) * COUNT, r->in, COUNT, ncclInt32, r->comm,
                           r->stream));
    IN_GROUP(ncclAllReduce(r->in, r->in, TOTAL, ncclInt32, ncclSum, r->comm, r->stream));
    for (int n = 0; n < RANKS; n++)
        EXPECT(&ranks[n], TOTAL, RANKS * total(i));
}

TEST(nccl_refuses_any_other_overlap)
{
    open_connected_ranks(2);
    int32_t *data = ranks[1].in;
    ncclComm_t comm = ranks[1].comm;
    GIVES(InvalidArgument, ncclAllReduce(data, data + 1, 2, ncclInt32, ncclSum, comm, NULL));
    GIVES(InvalidArgument, ncclReduceScatter(data, data, 2, ncclInt32, ncclSum, comm, NULL));
    GIVES(InvalidArgument, ncclAllGather(data + 3, data, 2, ncclInt32, comm, NULL));
    WORKS(ncclAllGather(data + 4, data, 2, ncclInt32, comm, NULL));
}

static ncclUniqueId shared_id;
static int next_rank;

static void run_rank_on_own_host(int socket)
{
    (void)socket;
    set("CUDASIM_HOST", (char[]){(char)('0' + next_rank), 0});
    equip(ranks, 0, sizeof words);
    fill(ranks, next_rank);
    WORKS(ncclCommInitRank(&ranks->comm, RANKS, shared_id, next_rank));
    WORKS(ncclAllReduce(ranks->in, ranks->out, TOTAL, ncclInt32, ncclSum, ranks->comm,
                        ranks->stream));
    EXPECT(ranks, TOTAL, total(i));
    WORKS(ncclCommDestroy(ranks->comm));
}

TEST(nccl_crosses_processes_hosts_and_broken_links)
{
    set("CUDASIM_MACHINE", "nvl16");
    set("CUDASIM_BROKEN_LINK", "0-4");
    WORKS(ncclGetUniqueId(&shared_id));
    struct child children[RANKS];
    for (next_rank = 0; next_rank < RANKS; next_rank++)
        children[next_rank] = spawn(run_rank_on_own_host);
    for (int i = 0; i < RANKS; i++)
        assert_int_equal(end_of(children[i]), 0);
}

static uint64_t reduce_pair(ncclDataType_t type, ncclRedOp_t op, uint64_t a, uint64_t b)
{
    uint64_t result;
    put(&ranks[0], &a, sizeof a);
    put(&ranks[1], &b, sizeof b);
    OK(cuMemsetD8Async((CUdeviceptr)ranks->out, 0, sizeof result, ranks->stream));
    IN_GROUP(ncclAllReduce(r->in, r->out, 1, type, op, r->comm, r->stream));
    get(ranks, &result, sizeof result);
    OK(cuStreamSynchronize(ranks[1].stream));
    return result;
}

TEST(nccl_reduces_every_type_with_every_operation)
{
    /* Bit patterns, worked out by hand: two inputs, then their sum, product, maximum, minimum and
     * average. The first row of each float is 3 and -0.5. */
    static const struct {
        ncclDataType_t type;
        uint64_t a, b, results[ncclNumOps];
    } cases[] = {
        {ncclInt8, 0xf9, 2, {0xfb, 0xf2, 2, 0xf9, 0xfe}},
        {ncclUint8, 0xf9, 9, {2, 0xc1, 0xf9, 9, 1}},
        {ncclInt32, 0xfffffff9, 2, {0xfffffffb, 0xfffffff2, 2, 0xfffffff9, 0xfffffffe}},
        {ncclUint32, 0xfffffff9, 2, {0xfffffffb, 0xfffffff2, 0xfffffff9, 2, 0x7ffffffd}},
        {ncclInt64, -7, 2, {-5, -14, 2, -7, -2}},
        {ncclUint64, -7, 2, {-5, -14, -7, 2, INT64_MAX - 2}},
        {ncclFloat16, 0x4200, 0xb800, {0x4100, 0xbe00, 0x4200, 0xb800, 0x3d00}},
        {ncclFloat16, 0x7bff, 0x7bff, {0x7c00, 0x7c00, 0x7bff, 0x7bff, 0x7bff}},
        {ncclFloat16, 0x0003, 0x0001, {0x0004, 0, 0x0003, 0x0001, 0x0002}},
        {ncclFloat16, 0x7e00, 0x3c00, {0x7fff, 0x7fff, 0x3c00, 0x3c00, 0x7fff}},
        {ncclBfloat16, 0x4040, 0xbf00, {0x4020, 0xbfc0, 0x4040, 0xbf00, 0x3fa0}},
        {ncclBfloat16, 0x4381, 0x3f80, {0x4382, 0x4381, 0x4381, 0x3f80, 0x4302}},
        {ncclFloat32,
         0x40400000,
         0xbf000000,
         {0x40200000, 0xbfc00000, 0x40400000, 0xbf000000, 0x3fa00000}},
        {ncclFloat64,
         0x4008UL << 48,
         0xbfe0UL << 48,
         {0x4004UL << 48, 0xbff8UL << 48, 0x4008UL << 48, 0xbfe0UL << 48, 0x3ff4UL << 48}},
        {ncclFloat8e4m3, 0x44, 0xb0, {0x42, 0xbc, 0x44, 0xb0, 0x3a}},
        {ncclFloat8e4m3, 0x7e, 0x7e, {0x7e, 0x7e, 0x7e, 0x7e, 0x7e}},
        {ncclFloat8e5m2, 0x42, 0xb8, {0x41, 0xbe, 0x42, 0xb8, 0x3d}},
        {ncclFloat8e5m2, 0x7b, 0x7b, {0x7b, 0x7b, 0x7b, 0x7b, 0x7b}},
    };
    open_ranks(2, 8);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        for (ncclRedOp_t op = 0; op < ncclNumOps; op++)
            assert_int_equal(reduce_pair(cases[i].type, op, cases[i].a, cases[i].b),
                             cases[i].results[op]);
}

TEST(nccl_does_not_sum_in_rank_order)
{
    open_ranks(3, 12);
    const float values[] = {1, 1e9F, -1e9F}; /* only rank 1 + rank 2 + rank 0 keeps the 1 */
    for (int i = 0; i < 3; i++)
        put(&ranks[i], (float[]){values[i], values[i], values[i]}, 12);
    IN_GROUP(ncclAllReduce(r->in, r->out, 3, ncclFloat, ncclSum, r->comm, r->stream));
    float sums[3];
    get(ranks, sums, sizeof sums);
    assert_memory_equal(sums, ((float[]){1, 0, 0}), sizeof sums);
}

TEST(nccl_premultiplies_by_each_rank_s_own_scalar)
{
    open_connected_ranks(2);
    ncclRedOp_t ops[2];
    int32_t *on_device = (int32_t *)new_host_word();
    WORKS(ncclRedOpCreatePreMulSum(&ops[0], &(int32_t){10}, ncclInt32, ncclScalarHostImmediate,
                                   ranks[0].comm));
    WORKS(ncclRedOpCreatePreMulSum(&ops[1], on_device, ncclInt32, ncclScalarDevice, ranks[1].comm));
    *on_device = 100;
    IN_GROUP(ncclAllReduce(r->in, r->out, 1, ncclInt32, ops[r - ranks], r->comm, r->stream));
    assert_int_equal(first_word(ranks), 210);
    GIVES(InvalidArgument, ncclAllReduce(NULL, NULL, 1, ncclFloat, ops[0], ranks->comm, NULL));
    GIVES(InvalidArgument, ncclAllReduce(NULL, NULL, 1, ncclInt32, ops[1], ranks->comm, NULL));
    WORKS(ncclRedOpDestroy(ops[0], ranks->comm));
    GIVES(InvalidArgument, ncclRedOpDestroy(ops[0], ranks->comm));
    assert_int_equal(cudasim_nccl_live("operators"), 1);
}

TEST(nccl_refuses_fp8_reductions_before_sm_90)
{
    set("CUDASIM_MACHINE", "pcie-nop2p");
    open_connected_ranks(2);
    GIVES(InvalidArgument,
          ncclAllReduce(ranks->in, ranks->out, 1, ncclFloat8e4m3, ncclSum, ranks->comm, NULL));
    assert_non_null(strstr(ncclGetLastError(NULL), "sm_90"));
    IN_GROUP(ncclAllGather(r->in, r->out, 1, ncclFloat8e4m3, r->comm, r->stream));
    assert_int_equal(first_word(ranks), 0x0201);
}

TEST(nccl_faults_on_a_buffer_that_is_too_short)
{
    keep_stderr();
    open_connected_ranks(2);
    IN_GROUP(ncclAllReduce(r->in, r->out, 17, ncclInt32, ncclSum, r->comm, r->stream));
    FAILS(ILLEGAL_ADDRESS, cuStreamSynchronize(ranks[0].stream));
    assert_true(printed("a stand-in kernel"));
}
