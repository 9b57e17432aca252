#include "entry.h"

#include "test/sim/cudasim.h"
#include "test/sim/driver/base.h"
#include "test/sim/driver/machine.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct failure {
    const struct call *call;
    ncclResult_t code;
    long nth; /* 0 for every call */
};

/* Programs match these texts, so they are NCCL's. */
static const struct {
    const char *name, *text;
} results[] = {
    {"ncclSuccess", "no error"},
    {"ncclUnhandledCudaError", "unhandled cuda error (run with NCCL_DEBUG=INFO for details)"},
    {"ncclSystemError", "unhandled system error (run with NCCL_DEBUG=INFO for details)"},
    {"ncclInternalError", "internal error - please report this issue to the NCCL developers"},
    {"ncclInvalidArgument", "invalid argument (run with NCCL_DEBUG=WARN for details)"},
    {"ncclInvalidUsage", "invalid usage (run with NCCL_DEBUG=WARN for details)"},
    {"ncclRemoteError", "remote process exited or there was a network error"},
    {"ncclInProgress", "NCCL operation in progress"},
};

extern struct call __start_calls[], __stop_calls[];

atomic_long live[HELD_KINDS];

static struct failure *failures;
static size_t failure_count;
static long version = NCCL_VERSION_CODE;
static bool configured;
static _Thread_local int depth;

static pthread_mutex_t last_error_lock = PTHREAD_MUTEX_INITIALIZER;
static char last_error[512]; /* one for the process, as in NCCL */

static bool is_on(const char *variable)
{
    const char *value = getenv(variable);
    return value && !strcmp(value, "1");
}

void warn(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    pthread_mutex_lock(&last_error_lock);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    if (is_on("CUDASIM_LOG") || getenv("NCCL_DEBUG"))
        say("NCCL: %s", last_error);
    pthread_mutex_unlock(&last_error_lock);
    va_end(arguments);
}

ncclResult_t from_cuda(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return ncclSuccess;
    const char *name = "an unknown error";
    cuGetErrorName(result, &name);
    warn("%.*s failed with %s", (int)strcspn(call, "("), call, name);
    return ncclUnhandledCudaError;
}

static struct call *call_named(const char *name)
{
    for (struct call *call = __start_calls; call < __stop_calls; call++)
        if (!strcasecmp(call->name, name))
            return call;
    return NULL;
}

static ncclResult_t error_named(const char *name)
{
    for (int code = ncclSuccess + 1; code < ncclInProgress; code++)
        if (!strcasecmp(results[code].name, name))
            return code;
    return ncclSuccess;
}

static bool take_failure(char *item)
{
    if (strncasecmp(item, "nccl", 4))
        return true; /* the driver reads it */
    char *nth = item;
    strsep(&nth, "@");
    char *error = item;
    strsep(&error, ":");
    char *end = "";
    struct failure failure = {call_named(item), error ? error_named(error) : ncclSystemError,
                              nth ? strtol(nth, &end, 10) : 0};
    if (!failure.call)
        say("CUDASIM_FAIL: \"%s\" is not an NCCL call that can fail", item);
    else if (failure.code == ncclSuccess)
        say("CUDASIM_FAIL: \"%s\" is not an error's name, such as ncclSystemError", error);
    else if (nth && (*end || failure.nth < 1))
        say("CUDASIM_FAIL: \"@%s\" is not a call's number, counted from 1", nth);
    else {
        failures = grow(failures, failure_count, sizeof *failures);
        failures[failure_count++] = failure;
        return true;
    }
    return false;
}

static bool take_version(char *item)
{
    char *end;
    version = strtol(item, &end, 10);
    if (!*end && version > 0 && version <= INT_MAX)
        return true;
    say("CUDASIM_NCCL_VERSION: \"%s\" is not a version's code, such as 21805", item);
    return false;
}

static void configure(void)
{
    configured = for_each_item("CUDASIM_FAIL", take_failure) &&
                 for_each_item("CUDASIM_NCCL_VERSION", take_version);
}

ncclResult_t planned_failure(struct call *call)
{
    long nth = ++call->count;
    for (const struct failure *each = failures; each < failures + failure_count; each++)
        if (each->call == call && (!each->nth || each->nth == nth)) {
            warn("%s: CUDASIM_FAIL asks for it", call->name);
            return each->code;
        }
    return ncclSuccess;
}

ncclResult_t enter(struct call *call)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (depth++)
        return ncclSuccess;
    pthread_once(&once, configure);
    REQUIRE(configured, InvalidArgument, "a CUDASIM_ setting is wrong");
    return planned_failure(call);
}

void leave(const ncclResult_t *entered)
{
    (void)entered;
    depth--;
}

void enter_own_thread(void)
{
    depth = 1;
}

ncclResult_t ncclGetVersion(int *code)
{
    ENTER();
    REQUIRE(code, InvalidArgument, "the version's pointer is NULL");
    *code = (int)version;
    return ncclSuccess;
}
ALIAS(ncclGetVersion);

const char *ncclGetErrorString(ncclResult_t result)
{
    return (size_t)result < COUNT(results) ? results[result].text : "unknown result code";
}
ALIAS(ncclGetErrorString);

const char *ncclGetLastError(ncclComm_t comm)
{
    (void)comm;
    return last_error;
}
ALIAS(ncclGetLastError);

long cudasim_nccl_calls(const char *function)
{
    const struct call *named = function ? call_named(function) : NULL;
    if (function)
        return named ? named->count : -1;
    long sum = 0;
    for (const struct call *call = __start_calls; call < __stop_calls; call++)
        sum += call->is_function ? call->count : 0;
    return sum;
}

long cudasim_nccl_live(const char *kind)
{
    static const char *const names[HELD_KINDS] = {"communicators", "allocations", "registrations",
                                                  "operators"};
    long sum = 0;
    for (int i = 0; i < HELD_KINDS; i++) {
        if (kind && !strcmp(kind, names[i]))
            return live[i];
        sum += live[i];
    }
    return kind ? -1 : sum;
}

__attribute__((destructor)) static void report_counts(void)
{
    if (!is_on("CUDASIM_NCCL_COUNTS") || !cudasim_nccl_calls(NULL))
        return;
    for (const struct call *call = __start_calls; call < __stop_calls; call++)
        if (call->is_function && call->count)
            say("NCCL count: %s %ld", call->name, call->count);
    say("NCCL count: communicators %ld", live[COMMUNICATORS]);
}
