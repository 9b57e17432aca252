/* Ranks first tell each other their sizes. If those differ, the parts are padded to the largest, a
 * round at a time. */
#include "adapter/torch/all_to_all.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

#define ROUND_BYTES ((size_t)128 << 10) /* of each part */

typedef struct {
    size_t to_us, least, most;
} sizes;

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static size_t in_round(size_t part, size_t done, size_t round)
{
    return smaller(part - smaller(part, done), round);
}

static onehop_status run_padded(oh_handle *handle, const char *send, const size_t *sent, char *recv,
                                const size_t *received, size_t most)
{
    const size_t ranks = handle->world_size, round = smaller(most, ROUND_BYTES);
    char *out = calloc(2 * ranks, round);
    onehop_status status = ONEHOP_OK;

    if (!out) {
        oh_handle_abort(handle);
        return oh_torch_fail(ONEHOP_ERR_SYSTEM, "%s: no memory for an all-to-all", handle->label);
    }
    char *in = out + ranks * round;
    for (size_t done = 0; done < most && !status; done += round) {
        for (size_t peer = 0, start = done; peer < ranks; start += sent[peer++])
            if (sent[peer] > done)
                memcpy(out + peer * round, send + start, in_round(sent[peer], done, round));
        handle->uncounted += done > 0;
        status = OH_HANDLE_CALL(handle, onehop_all_to_all, out, in, round, ONEHOP_U8);
        for (size_t peer = 0, start = done; peer < ranks && !status; start += received[peer++])
            if (received[peer] > done)
                memcpy(recv + start, in + peer * round, in_round(received[peer], done, round));
    }
    free(out);
    return status;
}

onehop_status oh_all_to_all_v(oh_handle *handle, const void *send, const size_t *sent, void *recv,
                              const size_t *received)
{
    sizes ours[ONEHOP_MAX_RANKS], theirs[ONEHOP_MAX_RANKS];
    size_t least = SIZE_MAX, most = 0;

    for (int peer = 0; peer < handle->world_size; peer++) {
        least = smaller(least, sent[peer]);
        most = sent[peer] > most ? sent[peer] : most;
    }
    for (int peer = 0; peer < handle->world_size; peer++)
        ours[peer] = (sizes){sent[peer], least, most};
    OH_TRY(OH_HANDLE_CALL(handle, onehop_all_to_all, ours, theirs, sizeof *ours, ONEHOP_U8));
    for (int peer = 0; peer < handle->world_size; peer++) {
        if (theirs[peer].to_us != received[peer]) {
            oh_handle_abort(handle);
            return oh_torch_fail(
                ONEHOP_ERR_MISMATCH,
                "%s: in an all-to-all, rank %d sends %zu bytes to rank %d, which expects %zu",
                handle->label, peer, theirs[peer].to_us, handle->rank, received[peer]);
        }
        least = smaller(least, theirs[peer].least);
        most = theirs[peer].most > most ? theirs[peer].most : most;
    }
    if (!most)
        return ONEHOP_OK;
    handle->uncounted++;
    return least == most ? OH_HANDLE_CALL(handle, onehop_all_to_all, send, recv, most, ONEHOP_U8)
                         : run_padded(handle, send, sent, recv, received, most);
}
