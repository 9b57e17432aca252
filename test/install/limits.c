/* On three GPUs, prints the most bytes that take one shot and then, for each collective, the least
 * that are declined. The buffers are null, so a call that is not declined is refused. */
#include <stdbool.h>
#include <stdio.h>

#include <onehop.h>

#define RANKS 3
#define GATHER_MANY (ONEHOP_REDUCE_SCATTER_V + 1)

static onehop_status call(onehop_comm *comm, int collective, size_t count)
{
    const size_t counts[RANKS] = {1, count, 0};
    const onehop_dtype f32 = ONEHOP_F32;

    switch (collective) {
    case ONEHOP_ALL_REDUCE:
        return onehop_all_reduce(NULL, NULL, count, f32, ONEHOP_SUM, comm, NULL);
    case ONEHOP_ALL_GATHER:
        return onehop_all_gather(NULL, NULL, count, f32, comm, NULL);
    case ONEHOP_REDUCE_SCATTER:
        return onehop_reduce_scatter(NULL, NULL, count, f32, ONEHOP_SUM, comm, NULL);
    case ONEHOP_BROADCAST:
        return onehop_broadcast(NULL, NULL, count, f32, 1, comm, NULL);
    case ONEHOP_ALL_TO_ALL:
        return onehop_all_to_all(NULL, NULL, count, f32, comm, NULL);
    case ONEHOP_ALL_GATHER_V:
        return onehop_all_gather_v(NULL, NULL, counts, f32, comm, NULL);
    case ONEHOP_REDUCE_SCATTER_V:
        return onehop_reduce_scatter_v(NULL, NULL, counts, f32, ONEHOP_SUM, comm, NULL);
    default:
        return onehop_all_gather_many((const void *[2]){0}, (void *[2]){0}, (size_t[]){1, 3}, 2,
                                      counts, comm, NULL);
    }
}

static bool is_declined(onehop_comm *comm, int collective, size_t count)
{
    onehop_group_start();
    const onehop_status status = call(comm, collective, count);
    onehop_group_cancel();
    return status == ONEHOP_ERR_UNSUPPORTED;
}

int main(void)
{
    onehop_config config = ONEHOP_CONFIG_INIT;
    onehop_plan plan = ONEHOP_PLAN_INIT;
    onehop_comm *comms[RANKS];
    size_t count = 1;

    config.fallback = ONEHOP_FALLBACK_DECLINE;
    if (onehop_comm_create_all(&config, RANKS, NULL, comms)) {
        fprintf(stderr, "%s\n", onehop_last_error());
        return 1;
    }
    while (!onehop_explain(comms[0], ONEHOP_ALL_REDUCE, count + 1, ONEHOP_F32, ONEHOP_SUM, &plan) &&
           plan.path == ONEHOP_PATH_ONE_SHOT)
        count++;
    printf("%zu\n", count * sizeof(float));
    for (int collective = 0; collective <= GATHER_MANY; collective++) {
        for (count = 1; count < 1 << 16 && !is_declined(comms[0], collective, count);)
            count++;
        printf("%zu\n", count * sizeof(float));
    }
    for (int rank = 0; rank < RANKS; rank++)
        onehop_comm_destroy(comms[rank]);
    return 0;
}
