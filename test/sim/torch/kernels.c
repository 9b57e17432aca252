/* The kernels that cudasim_torch.py launches in place of PyTorch's own. */
#include "test/sim/driver/base.h"
#include "test/sim/driver/native.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

struct span {
    uint64_t address, bytes;
    uint64_t offset; /* in the scratch memory */
    uint64_t written;
};

/* Followed by the request, which goes to the start of the scratch memory. */
struct operator_parameters {
    int64_t socket; /* to the process that computes */
    char *scratch;  /* shared with that process */
    uint64_t span_count, request_bytes;
    struct span spans[];
};

CUresult cudasim_torch_launch(const void *parameters, size_t bytes, CUstream stream);
CUresult cudasim_torch_sleep(int64_t nanoseconds, CUstream stream);

static bool compute(int socket)
{
    char succeeded = 0;
    send(socket, &succeeded, 1, MSG_NOSIGNAL);
    while (recv(socket, &succeeded, 1, 0) < 0 && errno == EINTR) {
    }
    return succeeded;
}

/* It holds the driver's lock throughout, so no other kernel sees it half done. */
static enum native_state run_operator(void *parameters, struct context *context)
{
    const struct operator_parameters *call = parameters;
    const struct span *end = call->spans + call->span_count;
    memcpy(call->scratch, end, call->request_bytes);
    for (const struct span *span = call->spans; span < end; span++)
        if (!cudasim_native_load(context, call->scratch + span->offset, span->address, span->bytes,
                                 1))
            return NATIVE_DONE;
    if (!compute((int)call->socket)) {
        cudasim_native_fault(context, "an operator of PyTorch's failed");
        return NATIVE_DONE;
    }
    for (const struct span *span = call->spans; span < end; span++)
        if (span->written)
            cudasim_native_store(context, span->address, call->scratch + span->offset, span->bytes,
                                 1);
    return NATIVE_DONE;
}

CUresult cudasim_torch_launch(const void *parameters, size_t bytes, CUstream stream)
{
    static const struct native_kernel kernel = {.advance = run_operator};
    return cudasim_native_launch(&kernel, parameters, bytes, stream);
}

struct sleep_parameters {
    int64_t nanoseconds, start;
};

static enum native_state run_sleep(void *parameters, struct context *context)
{
    (void)context;
    struct sleep_parameters *sleep = parameters;
    if (!sleep->start)
        sleep->start = now();
    return now() - sleep->start < sleep->nanoseconds ? NATIVE_WAITING : NATIVE_DONE;
}

CUresult cudasim_torch_sleep(int64_t nanoseconds, CUstream stream)
{
    static const struct native_kernel kernel = {.advance = run_sleep};
    struct sleep_parameters sleep = {.nanoseconds = nanoseconds};
    return cudasim_native_launch(&kernel, &sleep, sizeof sleep, stream);
}
