/* The environment, a variable to a line: settings, launchers' variables and addresses. A '$' stands
 * for a secret in ONEHOP_TOKEN, and for the start of a made address in ONEHOP_ADDRESS. */
#include <string.h>
#include <unistd.h>

#include "team/address.h"
#include "team/launcher.h"
#include "test/fuzz/fuzz.h"
#include "test/fuzz/network.h"

#define MOST_VARIABLES 32

static char secret[OH_HEX_BYTES];

static char *expand(const char *line)
{
    bool is_address = !strncmp(line, "ONEHOP_ADDRESS=", 15);
    bool is_secret = is_address || !strncmp(line, "ONEHOP_TOKEN=", 13);
    char *whole = NULL;
    size_t bytes = 0;
    FILE *out = open_memstream(&whole, &bytes);

    REQUIRE(out);
    for (; *line; line++)
        if (*line == '$' && is_secret)
            fprintf(out, "%s%s", is_address ? "onehop://" : "", secret);
        else
            fputc(*line, out);
    fclose(out);
    return whole;
}

/* The fuzzer learns what strstr looks for, and would type the secret out. */
static bool shows_secret(const char *text)
{
    for (; *text; text++) {
        int length = 0;
        int difference = 0;
        for (; length < 12 && text[length]; length++)
            difference |= text[length] ^ secret[length];
        if (length == 12 && !difference)
            return true;
    }
    return false;
}

static bool is_accepted(onehop_status status)
{
    REQUIRE(!status || (status == ONEHOP_ERR_ARGUMENT && *onehop_last_error()));
    REQUIRE(!status || !shows_secret(onehop_last_error()));
    return !status;
}

static void read_environment(void)
{
    char terms[OH_AGREED_SETTINGS][OH_TERM_BYTES];
    oh_settings settings;
    oh_launcher launcher;
    oh_address address;

    if (!is_accepted(oh_settings_read(&settings)))
        return;
    REQUIRE(settings.timeout_ms > 0 || settings.timeout_ms == ONEHOP_FOREVER);
    REQUIRE(settings.sharing && settings.fallback != ONEHOP_FALLBACK_DEFAULT);
    oh_settings_agreed(&settings, terms);
    if (is_accepted(oh_launcher_detect(&launcher)))
        REQUIRE(launcher.rank >= 0 && launcher.rank < launcher.world_size);

    if (is_accepted(oh_address_find(&(oh_join){0, 2, NULL, &settings, .terms = ""}, &address))) {
        REQUIRE(address.local.any.sa_family == AF_UNIX && address.tcp == (address.count > 0));
        REQUIRE(!shows_secret(address.label));
        REQUIRE(!address.tcp || *settings.token || strcasestr(settings.address, "onehop://"));
    }
    REQUIRE(!shows_secret(fake.looked_up));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    char *text = strndup((const char *)data, bytes);
    char *variables[MOST_VARIABLES + 1] = {0};
    char **before = environ;
    oh_digest digest = oh_hash("", 0);
    int count = 0;

    oh_digest_hex(&digest, secret);
    for (char *rest = text; rest && count < MOST_VARIABLES;)
        variables[count++] = expand(strsep(&rest, "\n"));
    environ = variables;
    read_environment();
    environ = before;
    while (count)
        free(variables[--count]);
    free(text);
    network_reset();
    return 0;
}
