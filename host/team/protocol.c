#include "team/protocol.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/descriptors.h"

static uint64_t short_hash(const void *data, size_t bytes)
{
    return oh_digest_number(oh_hash(data, bytes));
}

/* A host is where abstract names reach: one network namespace of one running kernel. A sandbox may
 * hide both from all its ranks; a shortage would hide them from one, and set it on a host apart. */
static onehop_status identify_host(const char *host_id, uint64_t *identity)
{
    char kernel[80] = "";
    char text[256];
    struct stat network = {0};
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    int error = fd < 0 || read(fd, kernel, sizeof kernel - 1) < 0 ? errno : 0;

    if (fd >= 0)
        close(fd);
    if (!*kernel)
        gethostname(kernel, sizeof kernel - 1);
    if (stat("/proc/thread-self/ns/net", &network) && !oh_is_shortage(error))
        error = errno;
    snprintf(text, sizeof text, "%s %llu %s", kernel, (unsigned long long)network.st_ino, host_id);
    *identity = short_hash(text, strlen(text));
    errno = error;
    return oh_is_shortage(error) ? oh_fail_system("read /proc to find which host this is (open)")
                                 : ONEHOP_OK;
}

/* Containers repeat process ids, and a fork repeats the random bytes that exec provides. */
static uint64_t process_identity(void)
{
    return short_hash((const void *)getauxval(AT_RANDOM), 16) + getpid();
}

onehop_status oh_rank_info_fill(oh_rank_info *info, const oh_join *join, bool tcp)
{
    const char *host_id = join->settings->host_id;

    _Static_assert(3 + OH_AGREED_SETTINGS <= OH_TERMS, "the terms must fit");

    memset(info, 0, sizeof *info);
    info->rank = join->rank;
    info->world_size = join->world_size;
    snprintf(info->terms[0], OH_TERM_BYTES, "version %d.%d.%d", ONEHOP_VERSION_MAJOR,
             ONEHOP_VERSION_MINOR, ONEHOP_VERSION_PATCH);
    snprintf(info->terms[1], OH_TERM_BYTES, "a world size of %d", join->world_size);
    snprintf(info->terms[2], OH_TERM_BYTES, "%s", join->terms ? join->terms : "");
    oh_settings_agreed(join->settings, &info->terms[3]);
    info->contact.process = process_identity();
    info->contact.host = short_hash(host_id, strlen(host_id));
    return tcp ? identify_host(host_id, &info->contact.host) : ONEHOP_OK;
}

bool oh_may_be_same_job(const oh_job *one, const oh_job *other)
{
    if (one->id && other->id)
        return one->id == other->id;
    return !one->parents[0] || !other->parents[0] || one->parents[0] == other->parents[0] ||
           (one->parents[1] && one->parents[1] == other->parents[1]);
}

onehop_status oh_rank_info_compare(const oh_rank_info *one, const oh_rank_info *other)
{
    const oh_rank_info *low = one->rank <= other->rank ? one : other;
    const oh_rank_info *high = low == one ? other : one;

    for (int i = 0; i < OH_TERMS; i++)
        if (strncmp(low->terms[i], high->terms[i], OH_TERM_BYTES))
            return oh_fail(ONEHOP_ERR_MISMATCH, "rank %d has %.*s, but rank %d has %.*s", low->rank,
                           OH_TERM_BYTES, low->terms[i], high->rank, OH_TERM_BYTES, high->terms[i]);
    if (one->rank == other->rank)
        return oh_fail(ONEHOP_ERR_MISMATCH,
                       "rank %d joined twice; each rank needs its own number, and communicators "
                       "that are made at the same time need their own addresses",
                       one->rank);
    return ONEHOP_OK;
}

oh_outcome oh_outcome_of(onehop_status status, int culprit)
{
    oh_outcome outcome = {.status = status, .culprit = culprit};

    if (status)
        snprintf(outcome.text, sizeof outcome.text, "%s", onehop_last_error());
    return outcome;
}

onehop_status oh_outcome_status(const oh_outcome *outcome)
{
    if (outcome->status)
        oh_set_error("%s", outcome->text);
    return (onehop_status)outcome->status;
}

void oh_outcome_sanitize(oh_outcome *outcome)
{
    outcome->text[sizeof outcome->text - 1] = '\0';
    if (outcome->status > ONEHOP_ERR_ABORTED)
        outcome->status = ONEHOP_ERR_SYSTEM;
    if (outcome->culprit < 0 || outcome->culprit >= ONEHOP_MAX_RANKS)
        outcome->culprit = -1;
}

bool oh_outcome_read(const oh_message *message, oh_outcome *outcome)
{
    if (!oh_message_read(message, OH_OUTCOME, outcome, sizeof *outcome))
        return false;
    oh_outcome_sanitize(outcome);
    return true;
}
