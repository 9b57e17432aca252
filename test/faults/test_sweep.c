/* Fails each call to the driver or to NCCL on one rank, one at a time. In creation, all ranks must
 * get a working communicator in one mode, or one error that names the rank and the call. In
 * teardown, all must come through, and be able to create another. */
#include <stdio.h>
#include <string.h>

#include "driver/nccl.h"
#include "test/faults/scenario.h"

#define INJECTED "CUDASIM_FAIL asks for it"
#define REACHED "the failing call was reached"

static void check_same_on_all(const rank *self, const char *text)
{
    uint64_t digest = 0;

    for (const char *letter = text; *letter; letter++)
        digest = scramble(digest + *letter);
    if (rank_share(self, 0, digest) != digest)
        rank_fail(self, "rank 0 did not get \"%s\"", text);
}

static onehop_status connect_alike(rank *self, const scenario *given)
{
    onehop_config config = bare_config(self, self->number % (given->ranks / (given->hosts ?: 1)));
    onehop_plan plan = ONEHOP_PLAN_INIT;

    config.fallback = ONEHOP_FALLBACK_DEFAULT;
    onehop_status status = rank_try_connect(self, &config);
    char text[600];
    if (status) {
        snprintf(text, sizeof text, "%d %s", status, onehop_last_error());
        fprintf(stderr, "%s\n", text);
    } else {
        onehop_explain(self->comm, ONEHOP_ALL_REDUCE, 4096, ONEHOP_F32, ONEHOP_SUM, &plan);
        snprintf(text, sizeof text, "%s", plan.reason);
    }
    check_same_on_all(self, text);
    return status;
}

static void use(rank *self, const scenario *given)
{
    call large = {ALL_REDUCE, 2048, ONEHOP_BF16, .values = VALUES_SMALL};
    onehop_info info = rank_info(self);
    char text[64];

    snprintf(text, sizeof text, "sharing %d, multicast %d", info.sharing, info.multicast);
    check_same_on_all(self, text);
    device_open(self, self->number % (given->ranks / (given->hosts ?: 1)));
    check_calls(self);
    calls_run(self, &large, 1);
}

/* Collective. */
static bool is_reached(const rank *self)
{
    rank_meet(self);
    bool reached = rank_share(self, 0, log_says(INJECTED));
    if (reached)
        fprintf(stderr, "%s\n", REACHED);
    return reached;
}

/* Such a call cannot be made up for, so what it would have freed stays. */
static bool undoes_another(const char *name)
{
    static const char *const words[] = {"Free",   "Release",    "Destroy", "Unload", "Unmap",
                                        "Unbind", "Unregister", "Close",   "CtxPop", "Exchange"};

    for (int i = 0; i < LENGTH(words); i++)
        if (strstr(name, words[i]))
            return true;
    return false;
}

/* A rank that kills itself is spared the check for leaks. */
static void live_or_fail_alike(rank *self, const scenario *given)
{
    onehop_status status = connect_alike(self, given);
    bool in_creation = is_reached(self);

    if (status && !in_creation)
        CHECK_OK(self, status);
    if (status)
        CHECK_STATUS(self, status, status, given->own[0] ? "rank 0" : "rank 1", given->call);
    if (!in_creation) {
        rank_disconnect(self);
        /* Whatever came next would meet the failure. */
        if (!is_reached(self))
            rank_kill(self, self->number);
        CHECK_OK(self, connect_alike(self, given));
    }
    if (self->comm)
        use(self, given);
    /* The ranks that NCCL did not refuse keep a thread inside it. */
    if (!in_creation || undoes_another(given->call) || log_says("ncclCommInitRank failed")) {
        rank_disconnect(self);
        rank_kill(self, self->number);
    }
}

/* Whether a communicator's life has that many such calls. */
static bool fail_once(const scenario *given, int victim, const char *name, int nth)
{
    scenario variant = *given;
    char setting[128];

    snprintf(setting, sizeof setting, "CUDASIM_FAIL=%s@%d", name, nth);
    variant.own[victim] = setting;
    variant.call = name;
    scenario_run(&variant);
    return log_says(REACHED);
}

/* These only word an error, or are asked at no fixed point: test_nccl.c has that one. */
static bool is_swept(const char *name)
{
    return !strstr(name, "Error");
}

/* The quick sweep takes one victim, and of each kind of call the 1st, 4th, 16th and so on. */
static void sweep_over(const scenario *given, const char *const *names, int count)
{
    int failures = 0;

    for (int i = 0; i < count; i++)
        for (int victim = !given->is_long; victim < 2 && is_swept(names[i]); victim++)
            for (int nth = 1; fail_once(given, victim, names[i], nth); failures++)
                nth += given->is_long ? 1 : 3 * nth;
    print_message("%d calls were failed\n", failures);
    assert_true(failures > 0);
}

static void sweep(const scenario *given)
{
#define DRIVER_NAME(name, version) "cu" #name,
    static const char *const names[] = {OH_CUDA_FUNCTIONS(DRIVER_NAME)};

    sweep_over(given, names, LENGTH(names));
}

static void sweep_nccl(const scenario *given)
{
#define NCCL_NAME(result, name, ...) "nccl" #name,
    static const char *const names[] = {OH_NCCL_FUNCTIONS(NCCL_NAME)};

    sweep_over(given, names, LENGTH(names));
}

#define NO_NCCL "ONEHOP_FALLBACK=never "
#define LONG(sweeper) .vary = (sweeper), .is_long = true

const scenario sweep_scenarios[] = {
    {"any call may fail on the way to multicast", live_or_fail_alike, 3, NO_NCCL, .vary = sweep},
    {"any call of NCCL's may fail", live_or_fail_alike, 2, SMALL_LIMITS, .vary = sweep_nccl},
    {"any call may fail on the way to multicast", live_or_fail_alike, 3, NO_NCCL, LONG(sweep)},
    {"any call may fail on the way to fabric handles", live_or_fail_alike, 3,
     NO_NCCL "CUDASIM_MACHINE=nvl16", .hosts = 3, LONG(sweep)},
    {"any call may fail on the way to cudaIpc", live_or_fail_alike, 2,
     NO_NCCL "ONEHOP_SHARING=ipc,host", LONG(sweep)},
    {"any call may fail on the way to host memory", live_or_fail_alike, 2,
     NO_NCCL "CUDASIM_MACHINE=pcie-nop2p", LONG(sweep)},
    {"any call may fail on the way to NCCL", live_or_fail_alike, 2, SMALL_LIMITS, LONG(sweep)},
    {"any call may fail on the way to NCCL alone", live_or_fail_alike, 2, TWO_SERVERS, .hosts = 2,
     LONG(sweep)},
    {"any call of NCCL's may fail", live_or_fail_alike, 2, SMALL_LIMITS, LONG(sweep_nccl)},
    {"any call of NCCL's may fail where it alone serves", live_or_fail_alike, 2, TWO_SERVERS,
     .hosts = 2, LONG(sweep_nccl)},
    {0},
};
