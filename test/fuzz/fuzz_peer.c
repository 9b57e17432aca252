/* A rank that has joined, and a peer that sends what the input says and then dies.
 *
 * 'R' sends a record of an outcome's size and 'V' an outcome, each of which starts with the next
 * eight bytes. 'D' sends an empty record, 'A' an arrival and 'G' a goodbye. Any other byte, and any
 * after a backslash, is sent as it is. */
#include <string.h>
#include <sys/socket.h>

#include "base/deadline.h"
#include "team/endpoint.h"
#include "team/state.h"
#include "test/fuzz/fuzz.h"
#include "test/fuzz/network.h"

static void say(connection *peer, const void *data, size_t bytes)
{
    if (peer->bytes + bytes > sizeof peer->said)
        return;
    memcpy(peer->said + peer->bytes, data, bytes);
    peer->bytes += bytes;
}

static void follow(connection *peer, const uint8_t *at, const uint8_t *end)
{
    while (at < end) {
        uint8_t letter = *at++;
        oh_outcome outcome;

        if ((letter == 'R' || letter == 'V') && end - at >= 8) {
            memset(&outcome, '%', sizeof outcome);
            memcpy(&outcome, at, 8);
            at += 8;
            say(peer, &(oh_message_header){letter == 'R' ? OH_RECORD : OH_OUTCOME, sizeof outcome},
                8);
            say(peer, &outcome, sizeof outcome);
        } else if (letter == 'D' || letter == 'A' || letter == 'G') {
            uint32_t kind = letter == 'D' ? OH_RECORD : letter == 'A' ? OH_ARRIVAL : OH_GOODBYE;
            say(peer, &(oh_message_header){kind, 0}, 8);
        } else {
            say(peer, letter == '\\' && at < end ? at++ : &letter, 1);
        }
    }
}

/* Rank 0 of 2, as oh_team_join leaves it. */
static oh_team *join(void)
{
    oh_team *self = calloc(1, sizeof *self + 2 * sizeof(oh_peer));
    int fd = oh_connect(&(oh_endpoint){.local = {AF_UNIX}}, 0);

    REQUIRE(self && fd >= 0);
    self->world_size = 2;
    self->health.timeout_ms = ONEHOP_FOREVER;
    self->peers[0].link = oh_link_on(-1);
    self->peers[1] = (oh_peer){.link = oh_link_on(fd), .same_host = true};
    pthread_mutex_init(&self->lock, NULL);
    oh_cond_init(&self->changed);
    REQUIRE(!oh_watch_start(self));
    return self;
}

static bool is_status(onehop_status status)
{
    return (unsigned)status <= ONEHOP_ERR_ABORTED;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    connection *peer = &fake.connections[fake.count++];
    onehop_status agreed;
    int fds[2];
    int culprit;

    oh_log_set_level(OH_LOG_OFF);
    peer->bytes = 0;
    peer->hangs_up = true;
    follow(peer, data, data + bytes);

    oh_team *self = join();
    REQUIRE(is_status(oh_team_agree(self, ONEHOP_OK, &agreed)) && is_status(agreed));
    REQUIRE(is_status(oh_team_all_gather_fds(self, -1, fds)) && fds[1] < 0);
    while (!oh_team_arrive(self) && !oh_team_wait(self))
        continue;
    onehop_status status = oh_team_status(self, &culprit);
    REQUIRE(status && is_status(status) && culprit >= -1 && culprit < ONEHOP_MAX_RANKS);
    oh_team_close(self);
    network_reset();
    return 0;
}
