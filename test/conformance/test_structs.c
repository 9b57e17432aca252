/* Structs from programs that were built on an earlier header, or on a later one. */
#include <string.h>

#include "test/conformance/suite.h"

#define GARBAGE 0xdb /* as a pointer, a count or a time, it does harm */
#define LATER_BYTES 24
#define END_OF(type, field) (offsetof(type, field) + sizeof((type){0}.field))

typedef union {
    onehop_config config;
    onehop_info info;
    onehop_plan plan;
    onehop_rmsnorm norm;
    size_t size;
    unsigned char bytes[256];
} any_struct;

/* The first `size` bytes of a struct, then zeros if it has fewer, then garbage. */
static any_struct resized(const void *whole, size_t size)
{
    const size_t known = *(const size_t *)whole;
    any_struct made;

    memset(&made, GARBAGE, sizeof made);
    memset(&made, 0, size);
    memcpy(&made, whole, size < known ? size : known);
    made.size = size;
    return made;
}

static void check_garbage_from(const rank *self, const any_struct *given, size_t from)
{
    for (size_t at = from; at < sizeof *given; at++)
        CHECK(self, given->bytes[at] == GARBAGE);
}

/* The ranks' structs differ in size. */
static void a_config_of_any_size_serves(rank *self)
{
    const size_t least = END_OF(onehop_config, max_buffer_bytes);
    const size_t sizes = (sizeof(onehop_config) + LATER_BYTES - least) / 8 + 1;

    for (size_t turn = 0; turn < sizes; turn += self->world_size) {
        const onehop_config whole = rank_config(self);
        const any_struct given = resized(&whole, least + (turn + self->number) % sizes * 8);
        CHECK_OK(self, rank_try_connect(self, &given.config));
        calls_run(self, &(call){ALL_REDUCE, 8, ONEHOP_F32, .delay_ms = self->number ? 0 : 20}, 1);
    }
}

static void an_rmsnorm_of_any_size_serves(rank *self)
{
    call one = {RMSNORM, 2, ONEHOP_BF16, .norm = {64, .fp8_dtype = ONEHOP_F8E5M2, .fp8_scale = 2}};

    calls_place(self, &one, 1);
    for (size_t size = END_OF(onehop_rmsnorm, fp8_scale);
         size <= sizeof(onehop_rmsnorm) + LATER_BYTES; size += 8) {
        const onehop_rmsnorm whole = call_rmsnorm(&one);
        const any_struct given = resized(&whole, size);
        calls_fill(self, &one, 1);
        CHECK_OK(self, onehop_all_reduce_rmsnorm(&given.norm, self->comm, self->stream));
        calls_check(self, &one, 1);
    }
}

static onehop_status explain(const rank *self, onehop_plan *plan)
{
    return onehop_explain(self->comm, ONEHOP_ALL_GATHER, 8, ONEHOP_F32, ONEHOP_SUM, plan);
}

/* A later header's fields keep the defaults that its _INIT gave them. */
static void a_larger_answer_is_filled_as_far_as_it_is_known(rank *self)
{
    const onehop_info info = rank_info(self);
    onehop_plan plan = ONEHOP_PLAN_INIT;
    any_struct given;

    memset(&given, GARBAGE, sizeof given);
    given.size = sizeof info + LATER_BYTES;
    CHECK_OK(self, onehop_comm_info(self->comm, &given.info));
    CHECK(self, given.size == sizeof info + LATER_BYTES && given.info.rank == self->number);
    CHECK(self, !memcmp(given.info.path_calls, info.path_calls, sizeof info.path_calls));
    check_garbage_from(self, &given, sizeof info);

    memset(&given, GARBAGE, sizeof given);
    given.size = sizeof plan + LATER_BYTES;
    CHECK_OK(self, explain(self, &plan));
    CHECK_OK(self, explain(self, &given.plan));
    CHECK(self, given.size == sizeof plan + LATER_BYTES && given.plan.reason == plan.reason);
    check_garbage_from(self, &given, sizeof plan);
}

/* To ignore it would be to do something else than the program asked for. */
static void a_field_that_the_library_lacks_is_refused_if_it_is_set(rank *self)
{
    const onehop_config config = rank_config(self);
    const onehop_rmsnorm norm = ONEHOP_RMSNORM_INIT;
    onehop_comm *comm;

    any_struct given = resized(&config, sizeof config + LATER_BYTES);
    given.bytes[given.size - 1] = 1;
    CHECK_STATUS(self, onehop_comm_create(&given.config, &comm), ONEHOP_ERR_UNSUPPORTED,
                 "onehop_config", "version");
    CHECK_STATUS(self, onehop_comm_create_all(&given.config, 1, NULL, &comm),
                 ONEHOP_ERR_UNSUPPORTED, "onehop_config", "version");
    given = resized(&norm, sizeof norm + LATER_BYTES);
    given.bytes[sizeof norm] = 1;
    CHECK_STATUS(self, onehop_all_reduce_rmsnorm(&given.norm, self->comm, self->stream),
                 ONEHOP_ERR_UNSUPPORTED, "onehop_rmsnorm", "version");
    device_wait(self);
}

static void a_size_that_no_header_gave_is_refused(rank *self)
{
    static const size_t sizes[] = {0, 8, 24, 137, 1 << 20, SIZE_MAX - 7};
    onehop_comm *comm;
    any_struct given;

    memset(&given, GARBAGE, sizeof given);
    for (int i = 0; i < LENGTH(sizes); i++) {
        given.size = sizes[i];
        CHECK_STATUS(self, onehop_comm_create(&given.config, &comm), ONEHOP_ERR_ARGUMENT,
                     "ONEHOP_CONFIG_INIT");
        CHECK_STATUS(self, onehop_comm_info(self->comm, &given.info), ONEHOP_ERR_ARGUMENT,
                     "ONEHOP_INFO_INIT");
        CHECK_STATUS(self, explain(self, &given.plan), ONEHOP_ERR_ARGUMENT, "ONEHOP_PLAN_INIT");
        CHECK_STATUS(self, onehop_all_reduce_rmsnorm(&given.norm, self->comm, self->stream),
                     ONEHOP_ERR_ARGUMENT, "ONEHOP_RMSNORM_INIT");
        check_garbage_from(self, &given, sizeof given.size);
    }
    device_wait(self);
}

const suite_test structs_tests[] = {
    TEST(an_rmsnorm_of_any_size_serves, 0),
    TEST(a_larger_answer_is_filled_as_far_as_it_is_known, 0),
    TEST(a_field_that_the_library_lacks_is_refused_if_it_is_set, 0),
    TEST(a_size_that_no_header_gave_is_refused, 0),
    TEST(a_config_of_any_size_serves, OWN_COMMUNICATOR),
    {0},
};
