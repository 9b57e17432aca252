#include "nccl_support.h"

enum { BLOCKED_US = 40000 };

struct rank ranks[MOST_RANKS];
int rank_count;

void equip(struct rank *rank, int device, size_t bytes)
{
    rank->context = use_device(device);
    rank->stream = new_stream();
    rank->in = (void *)new_zeros(bytes);
    rank->out = (void *)new_zeros(bytes);
}

void open_ranks(int count, size_t bytes)
{
    ncclComm_t comms[MOST_RANKS];
    WORKS(ncclCommInitAll(comms, count, NULL));
    rank_count = count;
    for (int i = 0; i < count; i++) {
        ranks[i].comm = comms[i];
        equip(&ranks[i], i, bytes);
    }
}

void open_connected_ranks(int count)
{
    open_ranks(count, 64);
    IN_GROUP(sum_one(r));
    for (int32_t i = 0; i < count; i++)
        assert_int_equal(first_word(&ranks[i]), 0);
    for (int32_t i = 0; i < count; i++)
        put(&ranks[i], &(int32_t){1 + i}, sizeof i);
}

void put(const struct rank *rank, const void *data, size_t bytes)
{
    OK(cuMemcpyHtoDAsync((CUdeviceptr)rank->in, data, bytes, rank->stream));
    OK(cuStreamSynchronize(rank->stream));
}

void get(const struct rank *rank, void *data, size_t bytes)
{
    OK(cuMemcpyDtoHAsync(data, (CUdeviceptr)rank->out, bytes, rank->stream));
}

int32_t first_word(const struct rank *rank)
{
    int32_t word;
    get(rank, &word, sizeof word);
    return word;
}

ncclResult_t sum_one(const struct rank *rank)
{
    return ncclAllReduce(rank->in, rank->out, 1, ncclInt32, ncclSum, rank->comm, rank->stream);
}

ncclResult_t settled(ncclComm_t comm)
{
    ncclResult_t state = ncclInProgress;
    for (; state == ncclInProgress; usleep(200))
        WORKS(ncclCommGetAsyncError(comm, &state));
    return state;
}

static void *run_errand(void *pointer)
{
    struct errand *errand = pointer;
    errand->result = errand->call();
    errand->returned = true;
    return NULL;
}

void start_blocked(struct errand *errand, ncclResult_t (*call)(void))
{
    *errand = (struct errand){.call = call};
    assert_int_equal(pthread_create(&errand->thread, NULL, run_errand, errand), 0);
    usleep(BLOCKED_US);
    assert_false(errand->returned);
}

ncclResult_t result_of(struct errand *errand)
{
    assert_int_equal(pthread_join(errand->thread, NULL), 0);
    return errand->result;
}
