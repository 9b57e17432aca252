#include "team/address.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/descriptors.h"
#include "base/error.h"
#include "base/text.h"
#include "team/launcher.h"

/* A made address is SCHEME, a secret in hexadecimal and, unless it is local, "@host:port". */
#define SCHEME "onehop://"

onehop_status onehop_make_local_address(char address[ONEHOP_ADDRESS_BYTES])
{
    oh_digest secret;
    char hex[OH_HEX_BYTES];

    if (!address)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the place for the address is null");
    OH_TRY(oh_random(&secret));
    oh_digest_hex(&secret, hex);
    snprintf(address, ONEHOP_ADDRESS_BYTES, SCHEME "%s", hex);
    return ONEHOP_OK;
}

static bool spans_hosts(const oh_launcher *launcher)
{
    return launcher->local_size > 0 && launcher->local_size < launcher->world_size;
}

static bool is_job_across_hosts(void)
{
    oh_launcher launcher;

    return !oh_launcher_detect(&launcher) && spans_hosts(&launcher);
}

onehop_status onehop_make_address(char address[ONEHOP_ADDRESS_BYTES])
{
    oh_settings settings;
    oh_endpoint endpoint;

    if (!address)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the place for the address is null");
    OH_TRY(oh_settings_read(&settings));
    onehop_status status = oh_interface_choose(settings.interface, &endpoint);
    if (status == ONEHOP_ERR_SYSTEM || (status && is_job_across_hosts()))
        return status;
    if (status)
        oh_log(OH_LOG_INFO, -1, "%s, so the address reaches only this host", onehop_last_error());
    OH_TRY(onehop_make_local_address(address));
    if (endpoint.any.sa_family == AF_UNSPEC)
        return ONEHOP_OK;

    int fd = oh_bind(&endpoint);
    if (fd >= 0)
        endpoint = oh_endpoint_of(fd);
    if (fd < 0 || endpoint.any.sa_family == AF_UNSPEC) {
        oh_socket_close(&fd);
        address[0] = '\0';
        return oh_fail_socket("reserve a TCP port");
    }
    oh_port_hold(fd, oh_endpoint_port(&endpoint));
    char *end = strchr(address, '\0');
    *end = '@';
    oh_endpoint_text(&endpoint, end + 1);
    return ONEHOP_OK;
}

/* The name shows nothing of the key, and no two users share one. */
static void set_local(oh_address *address, const char *purpose)
{
    uid_t user = geteuid();
    oh_digest name = oh_sign(&address->key, purpose, &user, sizeof user);

    address->local = oh_endpoint_local(&name);
}

static void set_named(oh_address *address, const char *kind, const char *name, const char *token)
{
    oh_digest secret = oh_hash(token, strlen(token));

    address->key = oh_sign(&secret, kind, name, strlen(name));
    set_local(address, "socket");
}

static onehop_status resolve(oh_address *address, const char *host, int port)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
    struct addrinfo *found;

    int error = getaddrinfo(host, NULL, &hints, &found);
    if (error == EAI_NONAME) {
        hints.ai_flags = 0;
        error = getaddrinfo(host, NULL, &hints, &found);
        address->is_host_name = strcasecmp(host, "localhost") != 0;
    }
    if (error)
        return oh_fail(error == EAI_MEMORY ? ONEHOP_ERR_SYSTEM : ONEHOP_ERR_ARGUMENT,
                       "the address's host \"%s\" cannot be resolved: %s", host,
                       gai_strerror(error));
    for (struct addrinfo *one = found; one && address->count < OH_ADDRESS_ENDPOINTS;
         one = one->ai_next) {
        address->endpoints[address->count] = oh_endpoint_from(one->ai_addr);
        oh_endpoint_set_port(&address->endpoints[address->count++], port);
    }
    freeaddrinfo(found);
    address->tcp = true;
    return ONEHOP_OK;
}

/* Cuts up `text`, which is "host:port" or "[host]:port". An empty secret is refused. */
static onehop_status set_tcp(oh_address *address, char *text, const char *secret,
                             size_t secret_bytes)
{
    char *colon = strrchr(text, ':');
    uint64_t port;

    snprintf(address->label, sizeof address->label, "%s", text);
    if (!colon || colon == text || !oh_parse_whole(oh_trim(colon + 1), UINT16_MAX, &port) || !port)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the address \"%s\" must be host:port, with a port from 1 to 65535", text);
    *colon = '\0';
    if (*text == '[' && colon[-1] == ']') {
        colon[-1] = '\0';
        text++;
    } else if (strpbrk(text, ":/")) {
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the address \"%s\" must be host:port, or [host]:port for IPv6",
                       address->label);
    }
    if (!secret_bytes)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the address %s is a TCP port, which needs a secret: set ONEHOP_TOKEN to "
                       "the same value on every rank, or use onehop_make_address",
                       address->label);
    address->key = oh_hash(secret, secret_bytes);
    return resolve(address, text, (int)port);
}

/* What is left of a made address may hold its secret, which must reach neither a message nor a
 * name server. */
static bool is_part_of_made(const char *text)
{
    return strcasestr(text, "onehop:/") || strchr(text, '@');
}

static onehop_status fail_damaged(void)
{
    return oh_fail(ONEHOP_ERR_ARGUMENT,
                   "the address is cut short or changed: pass the whole string "
                   "from onehop_make_address");
}

static onehop_status set_made(oh_address *address, char *secret)
{
    size_t digits = strspn(secret, "0123456789abcdef");

    if (digits != OH_HEX_BYTES - 1 || (secret[digits] && secret[digits] != '@') ||
        (secret[digits] && is_part_of_made(secret + digits + 1)))
        return fail_damaged();
    if (secret[digits])
        return set_tcp(address, secret + digits + 1, secret, digits);
    snprintf(address->label, sizeof address->label, "a made address on this host");
    address->cure = "; it has no port, so it reaches only the host that made it (if that is not "
                    "meant, see NCCL_SOCKET_IFNAME there)";
    address->key = oh_hash(secret, digits);
    set_local(address, "socket");
    return ONEHOP_OK;
}

static bool is_whole_job(const oh_join *join, const oh_launcher *launcher)
{
    return join->world_size == launcher->world_size;
}

static onehop_status set_from_launcher(oh_address *address, const oh_join *join,
                                       const oh_launcher *launcher)
{
    if (!launcher->name)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "%d ranks have no address to meet at: start them with a launcher such as "
                       "onehop-run, or set ONEHOP_ADDRESS or the config's address",
                       join->world_size);
    if (spans_hosts(launcher) && is_whole_job(join, launcher))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "%s put %d of the %d ranks on this host; across hosts, set "
                       "ONEHOP_ADDRESS=host:port and ONEHOP_TOKEN, or use onehop_make_address",
                       launcher->name, launcher->local_size, launcher->world_size);
    if (launcher->is_orphan)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the script that started this rank has ended, so its job cannot be told "
                       "from another: have it wait for its ranks, or give them all the same "
                       "ONEHOP_ADDRESS, such as a name");
    address->job = (oh_job){0, {launcher->parents[0], launcher->parents[1]}};
    if (launcher->parents[0])
        address->cure = "; these ranks count as one job only if one process starts them all, so "
                        "from subshells, separate shells or containers give all the same "
                        "ONEHOP_ADDRESS, such as a name";
    snprintf(address->label, sizeof address->label, "this %s job's socket", launcher->name);
    set_named(address, "job", launcher->job, join->settings->token);
    return ONEHOP_OK;
}

static onehop_status set_bare(oh_address *address, const char *name, const oh_join *join,
                              const oh_launcher *launcher)
{
    if (spans_hosts(launcher) && is_whole_job(join, launcher))
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "the address \"%s\" has no port, so it reaches only this host, where %s put "
                       "%d of the %d ranks: add :port to rank 0's host, and set ONEHOP_TOKEN",
                       name, launcher->name, launcher->local_size, launcher->world_size);
    address->cure = "; across hosts, add :port to the address";
    snprintf(address->label, sizeof address->label, "\"%s\" on this host", name);
    set_named(address, "name", name, join->settings->token);
    return ONEHOP_OK;
}

static onehop_status set_given(oh_address *address, oh_span given, const oh_join *join,
                               const oh_launcher *launcher)
{
    const char *token = join->settings->token;
    char text[ONEHOP_ADDRESS_BYTES];

    if (given.length >= ONEHOP_ADDRESS_BYTES)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the address is too long; the limit is %d characters",
                       ONEHOP_ADDRESS_BYTES - 1);
    snprintf(text, sizeof text, "%.*s", given.length, given.start);

    char *made = strcasestr(text, SCHEME);
    if (made && made != text)
        return oh_fail(ONEHOP_ERR_ARGUMENT, "the address has stray characters before " SCHEME);
    if (made)
        return set_made(address, text + strlen(SCHEME));
    if (is_part_of_made(text))
        return fail_damaged();
    if (!strchr(text, ':')) {
        if (join->world_size <= launcher->world_size)
            address->job.id = launcher->id;
        return set_bare(address, text, join, launcher);
    }
    /* Ranks that number themselves may mean to join two jobs together. */
    if (is_whole_job(join, launcher) && join->rank == launcher->rank)
        address->job.id = launcher->id;
    return set_tcp(address, text, token, strlen(token));
}

onehop_status oh_address_find(const oh_join *join, oh_address *address)
{
    oh_span own = oh_trim(join->address ? join->address : "");
    oh_span given = own.length ? own : oh_trim(join->settings->address);
    oh_launcher launcher;

    *address = (oh_address){.cure = ""};
    if (!given.length && join->world_size == 1)
        return ONEHOP_OK;
    onehop_status status = oh_launcher_detect(&launcher);
    if (status && !given.length)
        return status;
    /* With an address, the launcher serves only to catch mistakes. */
    if (status)
        launcher = (oh_launcher){.world_size = 1};

    /* The job's address is every sub-group's, so their ranks would pair up as they came. */
    if (!own.length && join->world_size > 1 && join->world_size < launcher.world_size)
        return oh_fail(ONEHOP_ERR_ARGUMENT,
                       "a sub-group (%d of the %d ranks that %s started) needs its own address: "
                       "set the config's address to one that no other group uses",
                       join->world_size, launcher.world_size, launcher.name);
    OH_TRY(given.length ? set_given(address, given, join, &launcher)
                        : set_from_launcher(address, join, &launcher));
    if (address->tcp) {
        char purpose[sizeof address->label + sizeof join->settings->host_id + 8];

        snprintf(purpose, sizeof purpose, "port %s %s", address->label, join->settings->host_id);
        set_local(address, purpose);
    }
    return ONEHOP_OK;
}
