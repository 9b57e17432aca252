/* Fails each driver call of creation on one rank, one at a time. All ranks must get a working
 * communicator in one mode, or one error that names the rank and the call. */
#include <stdio.h>
#include <string.h>

#include "test/faults/scenario.h"

#define INJECTED "CUDASIM_FAIL asks for it"
#define REACHED "creation reached the failing call"

static void check_same_on_all(const rank *self, const char *text)
{
    uint64_t digest = 0;

    for (const char *letter = text; *letter; letter++)
        digest = scramble(digest + *letter);
    if (rank_share(self, 0, digest) != digest)
        rank_fail(self, "rank 0 did not get \"%s\"", text);
}

static void connect_or_fail_alike(rank *self, const scenario *given)
{
    onehop_config config = bare_config(self, self->number);
    onehop_status status = rank_try_connect(self, &config);
    char text[600];

    if (!log_says(INJECTED)) {
        CHECK_OK(self, status);
        /* Whatever came next would meet the failure. */
        rank_kill(self, self->number);
    }
    fprintf(stderr, "%s\n", REACHED);
    if (status) {
        CHECK_STATUS(self, status, status, given->own[0] ? "rank 0" : "rank 1", given->call);
        snprintf(text, sizeof text, "%d %s", status, onehop_last_error());
        check_same_on_all(self, text);
        return;
    }
    snprintf(text, sizeof text, "sharing %d, multicast %d", rank_info(self).sharing,
             rank_info(self).multicast);
    check_same_on_all(self, text);
    device_open(self, self->number);
    check_calls(self);
}

/* Whether creation makes that many such calls. */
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

/* Nothing can be done about a failure of a call that undoes another, or that words an error. */
static bool is_swept(const char *name)
{
    static const char *const spared[] = {"Free",   "Release",  "Destroy",    "Unload",
                                         "Unmap",  "Unbind",   "Unregister", "Close",
                                         "CtxPop", "GetError", "Exchange"};

    for (int i = 0; i < LENGTH(spared); i++)
        if (strstr(name, spared[i]))
            return false;
    return true;
}

/* The quick sweep takes one victim, and of each kind of call the 1st, 2nd, 4th, 8th and so on. */
static void sweep(const scenario *given)
{
#define NAME(name, version) "cu" #name,
    static const char *const names[] = {OH_CUDA_FUNCTIONS(NAME)};
    int failures = 0;

    for (int i = 0; i < LENGTH(names); i++)
        for (int victim = !given->is_long; victim < 2 && is_swept(names[i]); victim++)
            for (int nth = 1; fail_once(given, victim, names[i], nth); failures++)
                nth += given->is_long ? 1 : nth;
    print_message("%d calls were failed\n", failures);
    assert_true(failures > 0);
}

const scenario sweep_scenarios[] = {
    {"any call may fail on the way to multicast", connect_or_fail_alike, 3, .vary = sweep},
    {"any call may fail on the way to multicast", connect_or_fail_alike, 3, .vary = sweep,
     .is_long = true},
    {"any call may fail on the way to fabric handles", connect_or_fail_alike, 3,
     "CUDASIM_MACHINE=nvl16", .hosts = 3, .vary = sweep, .is_long = true},
    {"any call may fail on the way to cudaIpc", connect_or_fail_alike, 3, "ONEHOP_SHARING=ipc,host",
     .vary = sweep, .is_long = true},
    {"any call may fail on the way to host memory", connect_or_fail_alike, 3,
     "CUDASIM_MACHINE=pcie-nop2p", .vary = sweep, .is_long = true},
    {0},
};
