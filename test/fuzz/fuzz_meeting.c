/* One rank's whole meeting, as the chair or as a guest, with whoever the input describes.
 *
 * The first byte gives the role, rank and world size. Then 'C' starts a connection and 'X' hangs it
 * up. 'H', 'W', 'R', 'V' and 'K' send a well-formed hello, greeting and welcome, roster, verdict or
 * knock, for the rank in the next byte. Each 'p' after that changes a byte of it before it is
 * signed. Any other byte, and any after a backslash, is sent as it is. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "team/meeting.h"
#include "test/fuzz/fuzz.h"
#include "test/fuzz/network.h"

typedef struct {
    const uint8_t *at, *end;
    bool has_secret; /* something has been signed */
} script;

static oh_settings settings = {.timeout_ms = 40};
static oh_meeting meeting;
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
    say(&(oh_header){kind, (uint32_t)bytes}, sizeof(oh_header));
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
    oh_hello hello = {
        .challenge = not_random, .counter_challenge = not_random, .card = meeting.card};

    hello.card.rank = rank;
    hello.card.contact.local = not_random;
    return hello;
}

static void say_hello(script *input, int rank)
{
    oh_hello hello = hello_of(rank);

    patch(input, &hello, sizeof hello);
    hello.proof = oh_hello_proof(&meeting.place.key, &hello);
    say_message(OH_HELLO, &hello, sizeof hello);
}

static void say_welcome(script *input, int rank)
{
    oh_hello hello = hello_of(meeting.card.rank);

    hello.proof = oh_hello_proof(&meeting.place.key, &hello);
    oh_welcome welcome = {oh_welcome_proof(&meeting.place.key, &hello), rank};
    patch(input, &welcome, sizeof welcome);
    say_message(OH_GREETING, &not_random, sizeof not_random);
    say_message(OH_WELCOME, &welcome, sizeof welcome);
}

static void say_roster(script *input, int rank)
{
    oh_roster roster = {.session = not_random};

    for (int peer = 0; peer < meeting.card.world_size; peer++)
        roster.contacts[peer] = hello_of(peer).card.contact;
    patch(input, &roster.contacts[(unsigned)rank % 4], sizeof(oh_contact));
    say_message(OH_ROSTER, &roster, sizeof roster);
}

static void say_verdict(script *input, int status)
{
    oh_verdict verdict = {.status = status};

    memset(verdict.text, '%', sizeof verdict.text);
    patch(input, &verdict, sizeof verdict);
    say_message(OH_VERDICT, &verdict, sizeof verdict);
}

static void say_knock(script *input, int rank)
{
    struct {
        oh_digest session;
        int32_t from, to;
    } claim = {not_random, rank, meeting.card.rank};

    patch(input, &claim, sizeof claim);
    oh_knock knock = {oh_sign(&meeting.place.key, "knock", &claim, sizeof claim), claim.from};
    say_message(OH_KNOCK, &knock, sizeof knock);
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
    static void (*const steps[])(script *, int) = {say_hello, say_welcome, say_knock, say_roster,
                                                   say_verdict};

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

/* A chair gives a stranger a challenge and a refusal; a guest gives it a hello. */
static void check_what_strangers_heard(bool is_guest)
{
    for (int i = 0; i < fake.used; i++) {
        oh_link link = oh_link_on(fake.connections[i].far_end);

        for (oh_message *message; (message = oh_link_receive(&link, OH_LONGEST_MESSAGE));
             oh_message_free(message)) {
            uint32_t kind = message->header.kind;
            REQUIRE(kind == OH_GREETING || kind == OH_REFUSAL || (is_guest && kind == OH_HELLO));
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

static onehop_status meet(const uint8_t *data, size_t bytes)
{
    script input = {data, data + bytes, false};
    const int role = take(&input);
    const int world_size = 2 + (role >> 3 & 1) + (role >> 6 & 1);
    const oh_join join = {(role >> 1 & 3) % world_size, world_size, "fuzz", &settings, "a test", 0};
    const int free_descriptors = count_free_descriptors();

    meeting = (oh_meeting){.settings = &settings};
    REQUIRE(!oh_card_fill(&meeting.card, &join) && !oh_place_find(&join, &meeting.place));
    fake.address_is_taken = role & 1;
    follow(&input);

    onehop_status status = oh_meet(&meeting);
    REQUIRE((unsigned)status <= ONEHOP_ERR_ABORTED);
    if (!input.has_secret) {
        REQUIRE(status);
        check_what_strangers_heard(role & 1);
    }
    for (int peer = 0; !status && peer < world_size; peer++)
        oh_link_close(&meeting.links[peer]);
    network_reset();
    REQUIRE(count_free_descriptors() == free_descriptors);
    return status;
}

/* Unless the scripts can take a rank all the way in, the fuzzing would stop at the door. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static const uint8_t as_chair[] = "0H1V0CK1", as_guest[] = "3W0R0V0C";

    (void)argc, (void)argv;
    clearenv();
    oh_log_set_level(OH_LOG_OFF);
    memset(&not_random, RANDOM_BYTE, sizeof not_random);
    fake.skips_waits = true;
    REQUIRE(meet(as_chair, sizeof as_chair - 1) == ONEHOP_OK);
    REQUIRE(meet(as_guest, sizeof as_guest - 1) == ONEHOP_OK);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    meet(data, bytes);
    return 0;
}
