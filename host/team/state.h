/* A joined rank. The watch thread alone reads the links, and files what arrives. */
#ifndef OH_TEAM_STATE_H
#define OH_TEAM_STATE_H

#include <pthread.h>

#include "team/protocol.h"
#include "team/team.h"

typedef struct {
    oh_link link;
    oh_queue records;
    uint64_t arrivals;
    bool same_host, same_process;
    bool has_failed; /* it has relayed an error, after which it sends nothing */
} oh_peer;

struct oh_team {
    oh_health health;
    int rank, world_size;
    pthread_t thread;
    int wake; /* an eventfd that interrupts the watch thread's poll */

    pthread_mutex_t lock; /* guards all below; never held while a hook runs */
    pthread_cond_t changed;
    oh_outcome first_error;
    bool error_is_ours; /* not relayed */
    bool said_goodbye, stopping;
    uint64_t waits;
    void (*hook)(void *);
    void *hook_context;
    int hook_period_ms, hooks_running;
    oh_peer peers[]; /* the rank's own has no link */
};

/* With the lock held. Queues a message for every peer; the descriptor goes to those on this host.
 * False, with errno, if memory or descriptors ran out. */
bool oh_broadcast(oh_team *self, uint32_t kind, const void *body, size_t bytes, int fd);

/* These take the lock. */
void oh_run_hook(oh_team *self);
void oh_record_error(oh_team *self, const oh_outcome *error, bool ours);

onehop_status oh_watch_start(oh_team *self);
void oh_watch_wake(oh_team *self);
void oh_watch_stop(oh_team *self);

#endif
