/* Who gets into a communicator, and what everyone is told when the ranks do not add up. */
#include "test/unit/bootstrap_ranks.h"

#include "base/deadline.h"
#include "base/descriptors.h"
#include "team/bootstrap.h"

static void assert_all_fail(int count, onehop_status status, const char *one, const char *other)
{
    for (int i = 0; i < count; i++) {
        assert_contains(ranks[i].error, one);
        assert_contains(ranks[i].error, other);
        assert_int_equal(ranks[i].status, status);
        assert_null(ranks[i].team);
    }
}

static void assert_mismatch(int count, const char *one, const char *other)
{
    run_ranks(count, join_rank);
    assert_all_fail(count, ONEHOP_ERR_MISMATCH, one, other);
}

static void ranks_that_disagree_all_see_both_sides(void **state)
{
    (void)state;
    for (int hosts = 1; hosts <= 2; hosts++) {
        plan_ranks(3, hosts);
        ranks[2].terms = "another back end";
        assert_mismatch(3, "has the test back end", "rank 2 has another back end");

        plan_ranks(3, hosts);
        ranks[0].settings.algorithm = OH_ALGORITHM_TWO_SHOT;
        assert_mismatch(3, "rank 0 has ONEHOP_ALGORITHM=two-shot", "has ONEHOP_ALGORITHM=auto");

        plan_ranks(3, hosts);
        ranks[1].settings.max_buffer_bytes = 1 << 20;
        assert_mismatch(3, "rank 1 has ONEHOP_MAX_BUFFER_BYTES=1048576", "BYTES=0");

        plan_ranks(3, hosts);
        ranks[0].world_size = 2;
        assert_mismatch(3, "rank 0 has a world size of 2", "has a world size of 3");
    }
}

static void the_same_rank_twice_fails_all_even_with_no_rank_0(void **state)
{
    (void)state;
    plan_ranks(3, 1);
    ranks[0].rank = 2;
    assert_mismatch(3, "rank 2 joined twice", "");
}

static void rank_0_twice_on_one_tcp_port_fails_all(void **state)
{
    (void)state;
    plan_ranks(3, 3);
    ranks[2].rank = 0;
    assert_mismatch(3, "rank 0 joined twice", "");
}

static oh_bootstrap *prepare_bootstrap(const test_rank *self)
{
    static _Thread_local oh_join join;
    oh_bootstrap *boot = malloc(sizeof *boot);

    join = (oh_join){self->rank, self->world_size, self->address, &self->settings,
                     .terms = self->terms};
    if (!boot || oh_bootstrap_prepare(boot, &join))
        abort();
    boot->deadline = oh_deadline(self->settings.timeout_ms);
    return boot;
}

static void join_as_a_later_version(test_rank *self)
{
    oh_bootstrap *boot = prepare_bootstrap(self);

    snprintf(boot->info.terms[0], OH_TERM_BYTES, "version 99.0.0");
    self->status = oh_bootstrap_run(boot);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
    free(boot);
}

static void different_versions_are_both_shown(void **state)
{
    char ours[64];

    (void)state;
    plan_ranks(2, 1);
    start_rank(&ranks[0], join_rank);
    start_rank(&ranks[1], join_as_a_later_version);
    finish_ranks(2);
    snprintf(ours, sizeof ours, "rank 0 has version %d.%d.", ONEHOP_VERSION_MAJOR,
             ONEHOP_VERSION_MINOR);
    assert_all_fail(2, ONEHOP_ERR_MISMATCH, ours, "rank 1 has version 99.0.0");
}

/* Only one rank has a short timeout, and it starts last, so the other is there to hear of it. */
static void assert_missing(int hosts, const int present[2], int impatient, const char *names)
{
    plan_ranks(4, hosts);
    ranks[0].rank = present[0];
    ranks[1].rank = present[1];
    ranks[impatient].settings.timeout_ms = 600;
    start_rank(&ranks[!impatient], join_rank);
    usleep(20000);
    start_rank(&ranks[impatient], join_rank);
    finish_ranks(2);
    assert_all_fail(2, ONEHOP_ERR_TIMEOUT, names, "0.6 s");
}

static void missing_ranks_are_named_on_every_rank_that_came(void **state)
{
    (void)state;
    assert_missing(1, (int[]){1, 3}, 1, "rank 0, rank 2 did not join");
    assert_missing(2, (int[]){0, 2}, 0, "rank 1, rank 3 did not join");
}

static void a_limit_on_joining_holds_where_calls_have_none(void **state)
{
    (void)state;
    plan_ranks(2, 1);
    ranks[0].settings.timeout_ms = ONEHOP_FOREVER;
    ranks[0].join_timeout_ms = 50;
    join_rank(&ranks[0]);
    assert_int_equal(ranks[0].status, ONEHOP_ERR_TIMEOUT);
    assert_non_null(strstr(ranks[0].error, "rank 1"));
}

static int connect_patiently(const oh_endpoint *endpoint)
{
    int fd = -1;

    for (int i = 0; i < 30000 && (fd = oh_connect(endpoint, oh_deadline(1000))) < 0; i++)
        usleep(1000);
    assert_true(fd >= 0);
    return fd;
}

static int stop_at_tenth_look(void *looks)
{
    return ++*(int *)looks >= 10;
}

static void join_until_interrupted(test_rank *self)
{
    int looks = 0;
    const oh_join join = {self->rank,  self->world_size, self->address,      &self->settings,
                          self->terms, ONEHOP_FOREVER,   stop_at_tenth_look, &looks};

    self->status = oh_team_join(&join, &self->team);
    snprintf(self->error, sizeof self->error, "%s", onehop_last_error());
}

static void the_wait_hook_ends_every_wait_of_joining(void **state)
{
    (void)state;
    for (int rank = 1; rank >= 0; rank--) {
        plan_ranks(2, 2);
        ranks[0].rank = rank; /* alone: rank 1 finds no root, and rank 0 no peer */
        join_until_interrupted(&ranks[0]);
        assert_all_fail(1, ONEHOP_ERR_ABORTED, "was interrupted", "");
        oh_bootstrap *boot = prepare_bootstrap(&ranks[0]);
        oh_port_release(oh_endpoint_port(&boot->address.endpoints[0]));
        free(boot);
    }
    plan_ranks(3, 1);
    oh_bootstrap *boot = prepare_bootstrap(&ranks[0]);
    start_rank(&ranks[0], join_rank);
    int fd = connect_patiently(&boot->address.local);
    start_rank(&ranks[1], join_until_interrupted);
    finish_ranks(2);
    oh_socket_close(&fd);
    free(boot);
    assert_all_fail(2, ONEHOP_ERR_ABORTED, "rank 1 was interrupted", "");
}

static void a_missing_rank_0_is_named_over_tcp_and_the_secret_is_not(void **state)
{
    (void)state;
    plan_ranks(2, 2);
    ranks[1].settings.timeout_ms = 50;
    join_rank(&ranks[1]);
    assert_int_equal(ranks[1].status, ONEHOP_ERR_TIMEOUT);
    assert_contains(ranks[1].error, "rank 0 did not join at 127.0.0.1:");
    ranks[1].address[strlen("onehop://") + 8] = '\0';
    assert_null(strstr(ranks[1].error, ranks[1].address + strlen("onehop://")));
    ranks[0].world_size = 1; /* which gives the port back */
    join_rank(&ranks[0]);
}

static void join_many_times(test_rank *self)
{
    for (int round = 0; round < 100 && !self->broken[0]; round++) {
        int all[3];

        join_rank(self);
        EXPECT(self, self->status == ONEHOP_OK);
        if (self->status)
            return;
        int mine = (int)(self - ranks) / 3 * 1000 + round;
        EXPECT(self, !oh_team_all_gather(self->team, &mine, all, sizeof mine));
        EXPECT(self, all[0] == mine && all[1] == mine && all[2] == mine);
        leave_rank(self);
    }
}

static void groups_at_their_own_names_make_communicators_one_after_another(void **state)
{
    (void)state;
    plan_ranks(6, 1);
    for (int i = 0; i < 6; i++) {
        ranks[i].rank = i % 3;
        ranks[i].world_size = 3;
        /* As typed: the spaces are no part of the name. */
        snprintf(ranks[i].address, ONEHOP_ADDRESS_BYTES, "%*stest-%d-%d\r\n", i, "", getpid(),
                 i / 3);
    }
    run_ranks(6, join_many_times);
}

/* All that a stranger may get is a challenge and a refusal. */
static void assert_refused(oh_link *stranger)
{
    for (oh_message *message; (message = oh_link_await(stranger, oh_deadline(30000)));) {
        assert_true(message->header.kind == OH_CHALLENGE || message->header.kind == OH_REFUSAL);
        assert_int_equal(message->fd, -1);
        oh_message_free(message);
    }
    assert_true(stranger->ended);
    oh_link_close(stranger);
}

static void send_strangers(const oh_bootstrap *boot, oh_link *strangers, int count)
{
    const oh_message_header huge = {OH_HELLO, UINT32_MAX};
    const oh_message_header unfinished = {OH_HELLO, sizeof(oh_hello)};
    oh_hello unsigned_hello = {.info = boot->info};
    oh_hello replayed = unsigned_hello;

    replayed.proof = oh_hello_proof(&boot->address.key, &replayed);
    for (int i = 0; i < count; i++) {
        int fd =
            connect_patiently(boot->address.tcp ? boot->address.endpoints : &boot->address.local);

        strangers[i] = oh_link_on(fd);
        if (i == 0)
            assert_true(write(fd, "GET / HTTP/1.1\r\n\r\n", 18) > 0);
        else if (i == 1 || i == 2)
            assert_true(write(fd, i == 1 ? &huge : &unfinished, sizeof huge) > 0);
        else if (i == 3 || i == 4)
            oh_link_send(&strangers[i], OH_HELLO, i == 3 ? &unsigned_hello : &replayed,
                         sizeof replayed, -1);
        if (i < 5 && i != 2)
            assert_refused(&strangers[i]);
    }
}

static void strangers_are_refused_and_the_job_starts_anyway(void **state)
{
    enum { COUNT = OH_LISTENER_PENDING + 20 };
    oh_link strangers[COUNT];

    (void)state;
    for (int hosts = 1; hosts <= 2; hosts++) {
        plan_ranks(2, hosts);
        oh_bootstrap *boot = prepare_bootstrap(&ranks[1]);
        start_rank(&ranks[0], join_rank);
        send_strangers(boot, strangers, COUNT);
        free(boot);
        start_rank(&ranks[1], join_rank);
        finish_ranks(2);
        for (int i = 0; i < COUNT; i++)
            assert_refused(&strangers[i]);
        assert_int_equal(ranks[0].status | ranks[1].status, ONEHOP_OK);
        run_ranks(2, leave_rank);
    }
}

static void a_listener_without_the_secret_is_not_believed(void **state)
{
    const oh_welcome welcome = {0};

    (void)state;
    plan_ranks(2, 2);
    ranks[0].rank = 1;
    ranks[0].settings.timeout_ms = 300;
    oh_bootstrap *boot = prepare_bootstrap(&ranks[0]);
    int listener = oh_listen(&boot->address.endpoints[0]);
    oh_port_release(oh_endpoint_port(&boot->address.endpoints[0]));
    free(boot);

    start_rank(&ranks[0], join_rank);
    oh_poll(&(struct pollfd){listener, POLLIN, 0}, 1, oh_deadline(30000));
    oh_link link = oh_link_on(oh_accept(listener));
    oh_link_send(&link, OH_CHALLENGE, &welcome.proof, sizeof welcome.proof, -1);
    oh_link_send(&link, OH_WELCOME, &welcome, sizeof welcome, -1);
    finish_ranks(1);
    oh_link_close(&link);
    oh_socket_close(&listener);
    assert_all_fail(1, ONEHOP_ERR_TIMEOUT, "does not answer as a rank of this job", "");
}

static void a_stranger_cannot_take_a_peers_place_in_the_mesh(void **state)
{
    (void)state;
    plan_ranks(2, 1);
    oh_bootstrap *boot = prepare_bootstrap(&ranks[0]);
    boot->links[1] = oh_link_on(-1);
    boot->timeout_ms = 100;
    assert_int_equal(oh_mesh_listen(boot, NULL), ONEHOP_OK);
    oh_endpoint listener = oh_endpoint_local(&boot->info.contact.local);
    oh_link stranger = oh_link_on(connect_patiently(&listener));
    oh_link_send(&stranger, OH_PEER_HELLO, &(oh_peer_hello){.rank = 1}, sizeof(oh_peer_hello), -1);

    assert_int_equal(oh_mesh_connect(boot, &(struct pollfd){-1, 0, 0}, 1), ONEHOP_ERR_TIMEOUT);
    assert_contains(onehop_last_error(), "rank 1 came, but did not finish");
    oh_listener_close(&boot->listener);
    free(boot);
    assert_refused(&stranger);
}

static void a_bad_address_is_refused_with_its_cause(void **state)
{
    static const char *const cases[][2] = {
        {"", "no address to meet at"},
        {"localhost:4000", "ONEHOP_TOKEN"},
        {"localhost:", "port from 1 to 65535"},
        {"localhost:0", "port from 1 to 65535"},
        {"localhost:65536", "port from 1 to 65535"},
        {":4000", "must be host:port"},
        {"::1:4000", "[host]:port for IPv6"},
        {"tcp://localhost:4000", "must be host:port"},
        {"onehop://0123abcd", "cut short"},
        {"'onehop://0123abcd'", "stray characters"},
    };

    (void)state;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        plan_ranks(2, 1);
        snprintf(ranks[0].address, ONEHOP_ADDRESS_BYTES, "%s", cases[i][0]);
        join_rank(&ranks[0]);
        assert_all_fail(1, ONEHOP_ERR_ARGUMENT, cases[i][1], "");
    }
    assert_int_equal(onehop_make_address(NULL), ONEHOP_ERR_ARGUMENT);
}

static void interfaces_are_chosen_as_nccl_chooses_them(void **state)
{
    char address[ONEHOP_ADDRESS_BYTES];

    (void)state;
    assert_true(oh_interface_matches("eth", "eth10"));
    assert_true(oh_interface_matches("ib, eth1", "eth10"));
    assert_false(oh_interface_matches("eth", "veth0"));
    assert_true(oh_interface_matches("=eth0,eth1", "eth1"));
    assert_false(oh_interface_matches("=eth0,eth1", "eth10"));
    assert_false(oh_interface_matches("^docker,lo", "docker0"));
    assert_true(oh_interface_matches("^docker,lo", "eth0"));
    assert_true(oh_interface_matches("^=docker0", "docker01"));
    assert_false(oh_interface_matches("^=docker0", "docker0"));

    setenv("NCCL_SOCKET_IFNAME", "nosuch", 1);
    setenv("RANK", "0", 1);
    setenv("WORLD_SIZE", "4", 1);
    setenv("LOCAL_WORLD_SIZE", "2", 1);
    assert_int_equal(onehop_make_address(address), ONEHOP_ERR_ARGUMENT);
    assert_contains(onehop_last_error(), "NCCL_SOCKET_IFNAME is \"nosuch\"");
}

static void assert_hex(oh_digest digest, const char *expected)
{
    char text[2 * sizeof digest + 1];

    for (size_t i = 0; i < sizeof digest; i++)
        snprintf(text + 2 * i, 3, "%02x", digest.bytes[i]);
    assert_string_equal(text, expected);
}

/* The expected values are Python's hashlib and hmac. */
static void the_digests_are_sha256_and_its_hmac(void **state)
{
    uint8_t data[200];

    (void)state;
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = i;
    assert_hex(oh_hash(data, 0),
               "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    assert_hex(oh_hash(data, 55),
               "463eb28e72f82e0a96c0a4cc53690c571281131f672aa229e0d45ae59b598b59");
    assert_hex(oh_hash(data, 56),
               "da2ae4d6b36748f2a318f23e7ab1dfdf45acdc9d049bd80e59de82a60895f562");
    assert_hex(oh_hash(data, 64),
               "fdeab9acf3710362bd2658cdc9a29e8f9c757fcf9811603a8c447cd1d9151108");
    assert_hex(oh_hash(data, 200),
               "1901da1c9f699b48f6b2636e65cbf73abf99d0441ef67f5c540a42f7051dec6f");
    oh_digest key = oh_hash(data, 1);
    assert_hex(oh_sign(&key, "why", data, 200),
               "a2742bd6b8fc0dadaac32835de7e813d5114b9635ebf73bc0867a80b0921a59b");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RANKS_TEST(ranks_that_disagree_all_see_both_sides),
        RANKS_TEST(the_same_rank_twice_fails_all_even_with_no_rank_0),
        RANKS_TEST(rank_0_twice_on_one_tcp_port_fails_all),
        RANKS_TEST(different_versions_are_both_shown),
        RANKS_TEST(missing_ranks_are_named_on_every_rank_that_came),
        RANKS_TEST(a_limit_on_joining_holds_where_calls_have_none),
        RANKS_TEST(the_wait_hook_ends_every_wait_of_joining),
        RANKS_TEST(a_missing_rank_0_is_named_over_tcp_and_the_secret_is_not),
        RANKS_TEST(groups_at_their_own_names_make_communicators_one_after_another),
        RANKS_TEST(strangers_are_refused_and_the_job_starts_anyway),
        RANKS_TEST(a_listener_without_the_secret_is_not_believed),
        RANKS_TEST(a_stranger_cannot_take_a_peers_place_in_the_mesh),
        RANKS_TEST(a_bad_address_is_refused_with_its_cause),
        RANKS_TEST(interfaces_are_chosen_as_nccl_chooses_them),
        cmocka_unit_test(the_digests_are_sha256_and_its_hmac),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
