/* One rank's whole bootstrap, as the root or as a peer, with whoever the input describes.
 *
 * The first byte gives the role, rank and world size. Then 'C' starts a connection and 'X' hangs it
 * up. 'H', 'W', 'R', 'V' and 'K' send a well-formed hello, challenge and welcome, list of contacts,
 * outcome or peer's hello, for the rank in the next byte. Each 'p' after that changes a byte of it
 * before it is signed. Any other byte, and any after a backslash, is sent as it is. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "team/bootstrap.h"
#include "test/fuzz/fuzz.h"
#include "test/fuzz/network.h"

typedef struct {
    const uint8_t *at, *end;
    bool has_secret; /* something has been signed */
} script;

static oh_settings settings = {.timeout_ms = 40};
static oh_bootstrap boot;
static oh_digest not_random;

static uint8_t take(script *input)
{
    return input->at < input->end ? *input->at++ : 0;
}

static void say(const void *data, size_t bytes)
{
    connection *open = &fake.connections[fake.count - 1];

    if (open->bytes + bytes > sizeof open->said)
        return;
    memcpy(open->said + open->bytes, data, bytes);
    open->bytes += bytes;
}

static void say_message(uint32_t kind, const void *body, size_t bytes)
{
    say(&(oh_message_header){kind, (uint32_t)bytes}, sizeof(oh_message_header));
    say(body, bytes);
}

static void patch(script *input, void *body, size_t bytes)
{
    while (input->at < input->end && *input->at == 'p') {
        take(input);
        size_t offset = take(input);
        offset |= take(input) << 8;
        ((uint8_t *)body)[offset % bytes] = take(input);
    }
}

static oh_hello hello_of(int rank)
{
    oh_hello hello = {.challenge = not_random, .counter_challenge = not_random, .info = boot.info};

    hello.info.rank = rank;
    hello.info.contact.local = not_random;
    return hello;
}

static void say_hello(script *input, int rank)
{
    oh_hello hello = hello_of(rank);

    patch(input, &hello, sizeof hello);
    hello.proof = oh_hello_proof(&boot.address.key, &hello);
    say_message(OH_HELLO, &hello, sizeof hello);
}

static void say_welcome(script *input, int rank)
{
    oh_hello hello = hello_of(boot.info.rank);

    hello.proof = oh_hello_proof(&boot.address.key, &hello);
    oh_welcome welcome = {oh_welcome_proof(&boot.address.key, &hello), rank};
    patch(input, &welcome, sizeof welcome);
    say_message(OH_CHALLENGE, &not_random, sizeof not_random);
    say_message(OH_WELCOME, &welcome, sizeof welcome);
}

static void say_contacts(script *input, int rank)
{
    oh_contacts contacts = {.session = not_random};

    for (int peer = 0; peer < boot.info.world_size; peer++)
        contacts.of[peer] = hello_of(peer).info.contact;
    patch(input, &contacts.of[(unsigned)rank % 4], sizeof(oh_contact));
    say_message(OH_CONTACTS, &contacts, sizeof contacts);
}

static void say_outcome(script *input, int status)
{
    oh_outcome outcome = {.status = status};

    memset(outcome.text, '%', sizeof outcome.text);
    patch(input, &outcome, sizeof outcome);
    say_message(OH_OUTCOME, &outcome, sizeof outcome);
}

static void say_peer_hello(script *input, int rank)
{
    struct {
        oh_digest session;
        int32_t from, to;
    } claim = {not_random, rank, boot.info.rank};

    patch(input, &claim, sizeof claim);
    oh_peer_hello peer_hello = {oh_sign(&boot.address.key, "peer hello", &claim, sizeof claim),
                                claim.from};
    say_message(OH_PEER_HELLO, &peer_hello, sizeof peer_hello);
}

static void start_connection(void)
{
    if (fake.count == MOST_CONNECTIONS)
        return;
    connection *next = &fake.connections[fake.count++];
    next->bytes = 0;
    next->hangs_up = false;
    next->far_end = -1;
}

static void follow(script *input)
{
    static const char letters[] = "HWKRV";
    static void (*const steps[])(script *, int) = {say_hello, say_welcome, say_peer_hello,
                                                   say_contacts, say_outcome};

    start_connection();
    while (input->at < input->end) {
        uint8_t letter = take(input);
        const char *step = letter ? strchr(letters, letter) : NULL;

        if (step) {
            steps[step - letters](input, take(input) - '0');
            input->has_secret |= step - letters < 3;
        } else if (letter == 'C') {
            start_connection();
        } else if (letter == 'X') {
            fake.connections[fake.count - 1].hangs_up = true;
        } else {
            say(&(uint8_t){letter == '\\' ? take(input) : letter}, 1);
        }
    }
}

/* A root gives a stranger a challenge and a refusal; a peer gives it a hello. */
static void check_what_strangers_heard(bool is_peer)
{
    for (int i = 0; i < fake.used; i++) {
        oh_link link = oh_link_on(fake.connections[i].far_end);

        for (oh_message *message; (message = oh_link_receive(&link, OH_LONGEST_MESSAGE));
             oh_message_free(message)) {
            uint32_t kind = message->header.kind;
            REQUIRE(kind == OH_CHALLENGE || kind == OH_REFUSAL || (is_peer && kind == OH_HELLO));
            REQUIRE(message->fd < 0);
        }
        oh_message_free(link.arriving);
    }
}

static int count_free_descriptors(void)
{
    int count = 0;

    for (int fd = 0; fd < 24; fd++)
        count += fcntl(fd, F_GETFD) < 0;
    return count;
}

static onehop_status run_bootstrap(const uint8_t *data, size_t bytes)
{
    script input = {data, data + bytes, false};
    const int role = take(&input);
    const int world_size = 2 + (role >> 3 & 1) + (role >> 6 & 1);
    const oh_join join = {(role >> 1 & 3) % world_size, world_size, "fuzz", &settings,
                          .terms = "a test"};
    const int free_descriptors = count_free_descriptors();

    REQUIRE(!oh_bootstrap_prepare(&boot, &join));
    fake.address_is_taken = role & 1;
    follow(&input);

    onehop_status status = oh_bootstrap_run(&boot);
    REQUIRE((unsigned)status <= ONEHOP_ERR_ABORTED);
    if (!input.has_secret) {
        REQUIRE(status);
        check_what_strangers_heard(role & 1);
    }
    for (int peer = 0; !status && peer < world_size; peer++)
        oh_link_close(&boot.links[peer]);
    network_reset();
    REQUIRE(count_free_descriptors() == free_descriptors);
    return status;
}

/* Unless the scripts can take a rank all the way in, the fuzzing would stop at the first proof. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static const uint8_t as_root[] = "0H1V0CK1", as_peer[] = "3W0R0V0C";

    (void)argc, (void)argv;
    clearenv();
    oh_log_set_level(OH_LOG_OFF);
    memset(&not_random, RANDOM_BYTE, sizeof not_random);
    fake.skips_waits = true;
    REQUIRE(run_bootstrap(as_root, sizeof as_root - 1) == ONEHOP_OK);
    REQUIRE(run_bootstrap(as_peer, sizeof as_peer - 1) == ONEHOP_OK);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    run_bootstrap(data, bytes);
    return 0;
}
