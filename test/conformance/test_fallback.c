/* Calls that go to NCCL, for real GPUs. test/faults has the simulator's many more. */
#include <string.h>

#include "base/settings.h"
#include "driver/nccl.h"
#include "test/conformance/suite.h"

static void connect_with_nccl(rank *self, onehop_config config)
{
    const char *library = oh_environment("ONEHOP_NCCL_LIBRARY");
    oh_nccl_table nccl;

    if (oh_nccl_open(library ?: "", &nccl))
        rank_skip(self, onehop_last_error());
    config.fallback = ONEHOP_FALLBACK_NCCL;
    CHECK_OK(self, rank_try_connect(self, &config));
}

/* Each rank passes for a host of its own, to NCCL too, which then lets them share a GPU. */
static void connect_across_hosts(rank *self)
{
    onehop_config config = rank_config(self);
    uint64_t address[ONEHOP_ADDRESS_BYTES / 8] = {0};
    const char *const changes[][2] = {{"ONEHOP_HOST_ID", rank_name(self->number)},
                                      {"NCCL_SOCKET_IFNAME", "lo"},
                                      {"ONEHOP_SHARING", "vmm"}};
    char *before[LENGTH(changes)];

    rank_setenv(self, "NCCL_HOSTID", rank_name(self->number));
    for (int i = 0; i < LENGTH(changes); i++)
        before[i] = swap_setting(self, changes[i][0], changes[i][1]);
    if (self->number == 0)
        CHECK_OK(self, onehop_make_address((char *)address));
    for (int i = 0; i < LENGTH(address); i++)
        address[i] = rank_share(self, 0, address[i]);
    config.address = (char *)address;
    connect_with_nccl(self, config);
    for (int i = 0; i < LENGTH(changes); i++)
        restore_setting(self, changes[i][0], before[i]);
    CHECK(self, rank_info(self).sharing == ONEHOP_SHARING_NONE);
}

static void run_and_replay(rank *self, call *calls, int count, uint64_t through_nccl)
{
    calls_run(self, calls, count);
    graph replayed = calls_capture(self, calls, count);
    for (int replay = 0; replay < 2; replay++) {
        calls_fill(self, calls, count);
        graph_launch(self, &replayed);
        calls_check(self, calls, count);
    }
    graph_destroy(self, &replayed);
    CHECK(self, rank_info(self).path_calls[ONEHOP_PATH_NCCL] == 3 * through_nccl);
}

static void large_calls_go_to_nccl_between_small_ones(rank *self)
{
    call calls[] = {{ALL_REDUCE, 7168, ONEHOP_BF16},
                    {ALL_REDUCE, 4 * MIB, ONEHOP_F32, .values = VALUES_SMALL},
                    {ALL_GATHER, 100, ONEHOP_U8},
                    {ALL_TO_ALL, 100, ONEHOP_U8}};
    onehop_plan plan = ONEHOP_PLAN_INIT;

    connect_with_nccl(self, rank_config(self));
    CHECK_OK(self,
             onehop_explain(self->comm, ONEHOP_ALL_REDUCE, 4 * MIB, ONEHOP_F32, ONEHOP_SUM, &plan));
    if (plan.path != ONEHOP_PATH_NCCL) {
        CHECK(self, strstr(plan.reason, "ranks share a GPU"));
        rank_skip(self, "ranks that share a GPU never fall back");
    }
    run_and_replay(self, calls, LENGTH(calls), 1);
}

static void hosts_with_no_link_go_through_nccl(rank *self)
{
    call calls[] = {{ALL_REDUCE, 7168, ONEHOP_BF16, .values = VALUES_SMALL},
                    {ALL_GATHER, 1001, ONEHOP_F64, .values = VALUES_ANY_BITS, .misalign = 1},
                    {REDUCE_SCATTER, 300, ONEHOP_I32, ONEHOP_MAX, .in_place = true}};
    call misaligned = {REDUCE_SCATTER, 33, ONEHOP_F32, .values = VALUES_SMALL, .misalign = 1};

    connect_across_hosts(self);
    run_and_replay(self, calls, LENGTH(calls), LENGTH(calls));
    calls_run(self, &misaligned, 1);
}

static void every_collective_goes_through_nccl(rank *self)
{
    static const onehop_dtype types[] = {ONEHOP_BF16, ONEHOP_I32};
    call calls[2 * UNFUSED_KINDS];

    for (int turn = 0; turn < LENGTH(calls); turn++) {
        const int form = turn / UNFUSED_KINDS;
        const call one = {turn % UNFUSED_KINDS, 512 + form, types[form], .in_place = form,
                          .misalign = form * turn};
        calls[turn] = call_exact_in_any_order(call_varied(one, turn + options.world.seed));
    }
    connect_across_hosts(self);
    run_and_replay(self, calls, LENGTH(calls), LENGTH(calls));
}

/* NCCL would give other bits. */
static void no_fusion_goes_to_nccl(rank *self)
{
    call calls[] = {call_of_turn(PARTIALS, 64, ONEHOP_F32), call_of_turn(RMSNORM, 64, ONEHOP_F32)};

    connect_across_hosts(self);
    calls_place(self, calls, LENGTH(calls));
    calls_fill(self, calls, LENGTH(calls));
    for (int i = 0; i < LENGTH(calls); i++) {
        CHECK_STATUS(self, call_start(self, &calls[i]), ONEHOP_ERR_UNSUPPORTED);
        call_check_untouched(self, &calls[i]);
    }
    calls_run(self, &(call){ALL_GATHER, 8, ONEHOP_U8}, 1);
}

static void an_abort_ends_a_call_of_nccl(rank *self)
{
    call one = {ALL_REDUCE, 7168, ONEHOP_BF16, .values = VALUES_SMALL};

    connect_across_hosts(self);
    calls_run(self, &one, 1);
    calls_fill(self, &one, 1);
    if (self->number == 0)
        CHECK_OK(self, call_start(self, &one));
    rank_meet(self);
    if (self->number == 1) {
        sleep_ms(100);
        CHECK_OK(self, onehop_comm_abort(self->comm));
    } else if (self->number == 0) {
        device_wait(self);
        CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_ABORTED, "rank 1");
        call_check_failed(self, &one);
    }
}

#define ON_GPUS (NEEDS_GPU | NEEDS_PEER | NEEDS_PROCESSES | NEEDS_ONE_HOST | OWN_COMMUNICATOR)

/* NCCL reads NCCL_HOSTID once in a process, so the first test needs a run of its own. */
const suite_test fallback_tests[] = {
    TEST(large_calls_go_to_nccl_between_small_ones, ON_GPUS),
    TEST(hosts_with_no_link_go_through_nccl, ON_GPUS),
    TEST(every_collective_goes_through_nccl, ON_GPUS),
    TEST(no_fusion_goes_to_nccl, ON_GPUS),
    TEST(an_abort_ends_a_call_of_nccl, ON_GPUS),
    {0},
};
