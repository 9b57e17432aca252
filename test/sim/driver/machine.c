#include "machine.h"

#include "base.h"

#include <ctype.h>
#include <dlfcn.h>
#include <errno.h>
#include <jansson.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct machine machine;

static char *trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (size_t end = strlen(text); end && isspace((unsigned char)text[end - 1]); end--)
        text[end - 1] = 0;
    return text;
}

/* The trimmed value, empty if unset. It lasts until the next call. */
static char *setting(const char *variable)
{
    static char value[2 * PATH_MAX];
    const char *text = getenv(variable);
    snprintf(value, sizeof value, "%s", text ? text : "");
    return trim(value);
}

bool for_each_item(const char *variable, bool (*take)(char *item))
{
    char *rest = setting(variable);
    for (char *item; (item = strsep(&rest, ","));) {
        item = trim(item);
        if (*item && !take(item))
            return false;
    }
    return true;
}

static bool parse_number(const char *text, uint64_t low, uint64_t high, uint64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoull(text, &end, strncasecmp(text, "0x", 2) ? 10 : 16);
    return isdigit((unsigned char)*text) && !*end && !errno && *value >= low && *value <= high;
}

/* Leaves `value` alone if the variable is unset. */
static bool read_number(const char *variable, uint64_t low, uint64_t high, uint64_t *value)
{
    const char *text = setting(variable);
    if (!*text || parse_number(text, low, high, value))
        return true;
    say("%s is \"%s\", not a number from %ju to %ju", variable, text, low, high);
    return false;
}

/* The position of `word` among choices that end with NULL, or -1 with a message. */
static int choose(const char *what, const char *word, const char *const *choices)
{
    char list[128] = "";
    for (int i = 0; choices[i]; i++) {
        if (!strcasecmp(word, choices[i]))
            return i;
        size_t length = strlen(list);
        snprintf(list + length, sizeof list - length, "%s%s",
                 !i               ? ""
                 : choices[i + 1] ? ", "
                                  : " or ",
                 choices[i]);
    }
    say("%s is \"%s\", not %s", what, word, list);
    return -1;
}

static void find_file(char *name, char path[PATH_MAX])
{
    Dl_info library;
    const char *slash = dladdr(&machine, &library) ? strrchr(library.dli_fname, '/') : NULL;
    if (strpbrk(name, "/.") || !slash) {
        snprintf(path, PATH_MAX, "%s", name);
        return;
    }
    for (char *letter = name; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    snprintf(path, PATH_MAX, "%.*s/machines/%s.json", (int)(slash - library.dli_fname),
             library.dli_fname, *name ? name : "h100x8");
}

/* Takes its keys out of `root`. Multicast needs switches, so it brings their links by default. */
static bool unpack_links(json_t *root, json_error_t *error)
{
    const struct {
        const char *key;
        int *value, fallback, least, most;
    } keys[] = {
        {"nvlinks", &machine.nvlinks, json_is_true(json_object_get(root, "multicast")) ? 18 : 0, 0,
         MAX_NVLINKS},
        {"nvlink_group", &machine.nvlink_group, 0, 2, MAX_GPUS},
        {"gpus_per_pcie_switch", &machine.gpus_per_pcie_switch, 1, 1, MAX_GPUS},
        {"gpus_per_host_bridge", &machine.gpus_per_host_bridge, MAX_GPUS, 1, MAX_GPUS},
        {"gpus_per_socket", &machine.gpus_per_socket, MAX_GPUS, 1, MAX_GPUS},
    };
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        json_t *given = json_object_get(root, keys[i].key);
        json_int_t value = json_integer_value(given);
        if (given && (!json_is_integer(given) || value < keys[i].least || value > keys[i].most)) {
            snprintf(error->text, sizeof error->text, "%s is not a number from %d to %d",
                     keys[i].key, keys[i].least, keys[i].most);
            return false;
        }
        *keys[i].value = given ? (int)value : keys[i].fallback;
        json_object_del(root, keys[i].key);
    }
    return true;
}

static bool unpack(json_t *root, json_error_t *error)
{
    const char *name = "";
    const char *fabric = "none";
    int mebibytes = 0;
    int peer_access = 0;
    int multicast = 0;
    int virtual_memory = 1;
    int mig = 0;
    machine.hosts = 1;
    machine.hosts_per_clique = MAX_GPUS;
    if (json_unpack_ex(
            root, error, JSON_STRICT, "{s:s s:i s:i s:i s:i s?i s?i s?b s?b s?b s?s s?b}", "name",
            &name, "architecture", &machine.architecture, "sms", &machine.sms, "memory_mib",
            &mebibytes, "gpus_per_host", &machine.gpus_per_host, "hosts", &machine.hosts,
            "hosts_per_clique", &machine.hosts_per_clique, "peer_access", &peer_access, "multicast",
            &multicast, "virtual_memory", &virtual_memory, "fabric", &fabric, "mig", &mig))
        return false;
    snprintf(machine.name, sizeof machine.name, "NVIDIA %s (simulated)", name);
    machine.memory_bytes = (uint64_t)mebibytes << 20;
    machine.peer_access = peer_access;
    machine.multicast = multicast;
    machine.mig = mig;
    machine.virtual_memory = virtual_memory;
    int choice =
        choose("fabric", fabric, (const char *[]){"none", "advertised", "imex", "no-imex", NULL});
    machine.fabric = (enum fabric)choice;
    snprintf(error->text, sizeof error->text,
             "a value is out of range (counts start at 1, architectures at 75; at most %d GPUs)",
             MAX_GPUS);
    return choice >= 0 && machine.architecture >= 75 && machine.sms > 0 && mebibytes > 0 &&
           machine.hosts > 0 && machine.hosts_per_clique > 0 && machine.gpus_per_host > 0 &&
           machine.gpus_per_host <= MAX_GPUS / machine.hosts;
}

static bool read_file(void)
{
    char path[PATH_MAX];
    find_file(setting("CUDASIM_MACHINE"), path);
    json_error_t error;
    json_t *root = json_load_file(path, JSON_REJECT_DUPLICATES, &error);
    bool good = root && unpack_links(root, &error) && unpack(root, &error);
    if (!good)
        say("CUDASIM_MACHINE: %s: %s", path, error.text);
    json_decref(root);
    return good;
}

static bool take_broken_link(char *item)
{
    if (!strcasecmp(item, "multicast")) {
        machine.broken_multicast = true;
        return true;
    }
    uint64_t last = (uint64_t)machine.hosts * machine.gpus_per_host - 1;
    uint64_t ends[2];
    char *second = item;
    strsep(&second, "-");
    if (!second || !parse_number(trim(item), 0, last, &ends[0]) ||
        !parse_number(trim(second), 0, last, &ends[1]) || ends[0] == ends[1]) {
        say("CUDASIM_BROKEN_LINK takes \"multicast\" or two GPUs from 0 to %ju, as in 1-2", last);
        return false;
    }
    machine.broken[ends[0]][ends[1]] = machine.broken[ends[1]][ends[0]] = true;
    return true;
}

static bool take_nvlink_down(char *item)
{
    uint64_t last = (uint64_t)machine.hosts * machine.gpus_per_host - 1;
    uint64_t gpu;
    if (!parse_number(item, 0, last, &gpu)) {
        say("CUDASIM_NVLINKS_DOWN takes GPUs from 0 to %ju", last);
        return false;
    }
    machine.nvlinks_down[gpu]++;
    return true;
}

/* The one GPU of this host that an entry of CUDA_VISIBLE_DEVICES names, or -1. */
static int find_gpu(const char *entry)
{
    int first = machine.host * machine.gpus_per_host;
    uint64_t position;
    if (parse_number(entry, 0, machine.gpus_per_host - 1, &position))
        return first + (int)position;
    int found = -1;
    for (int gpu = first; gpu < first + machine.gpus_per_host; gpu++) {
        char text[UUID_TEXT_BYTES];
        machine_uuid_text(gpu, text);
        if (strncasecmp(text, entry, strlen(entry)))
            continue;
        if (found >= 0)
            return -1;
        found = gpu;
    }
    return found;
}

static bool take_visible_device(char *entry)
{
    int gpu = find_gpu(entry);
    for (int device = 0; device < machine.device_count; device++)
        if (machine.gpu_of[device] == gpu) {
            machine.device_count = 0; /* a repeated entry hides every device */
            return false;
        }
    if (gpu >= 0)
        machine.gpu_of[machine.device_count++] = gpu;
    return gpu >= 0;
}

bool machine_load(void)
{
    machine = (struct machine){.seed = 1};
    if (!read_file())
        return false;
    uint64_t host = 0;
    uint64_t sms = machine.sms;
    uint64_t log = 0;
    uint64_t nvml = 1;
    uint64_t cuda_version = 0;
    if (!read_number("CUDASIM_HOST", 0, machine.hosts - 1, &host) ||
        !read_number("CUDASIM_SMS", 1, sms, &sms) || !read_number("CUDASIM_LOG", 0, 1, &log) ||
        !read_number("CUDASIM_SEED", 0, UINT64_MAX, &machine.seed) ||
        !read_number("CUDASIM_CUDA_VERSION", 1000, 99990, &cuda_version) ||
        !read_number("CUDASIM_NVML", 0, 1, &nvml) ||
        !for_each_item("CUDASIM_NVLINKS_DOWN", take_nvlink_down) ||
        !for_each_item("CUDASIM_BROKEN_LINK", take_broken_link))
        return false;
    machine.host = (int)host;
    machine.sms = (int)sms;
    machine.log = log;
    machine.nvml = nvml;
    machine.cuda_version = (int)cuda_version;

    const char *word = setting("CUDASIM_LEAKS");
    int leaks =
        *word ? choose("CUDASIM_LEAKS", word, (const char *[]){"off", "report", "fail", NULL}) : 0;
    if (leaks < 0)
        return false;
    machine.leaks = (enum leaks)leaks;

    if (getenv("CUDA_VISIBLE_DEVICES"))
        for_each_item("CUDA_VISIBLE_DEVICES", take_visible_device);
    else
        for (int i = 0; i < machine.gpus_per_host; i++)
            machine.gpu_of[machine.device_count++] = machine.host * machine.gpus_per_host + i;
    return true;
}

void machine_uuid(int gpu, unsigned char uuid[UUID_BYTES])
{
    static const unsigned char common[UUID_BYTES] = {0x51, 0xd0, [6] = 0x40, [8] = 0x80};
    memcpy(uuid, common, UUID_BYTES);
    uuid[3] = uuid[UUID_BYTES - 1] = (unsigned char)gpu;
}

void machine_uuid_text(int gpu, char text[UUID_TEXT_BYTES])
{
    unsigned char uuid[UUID_BYTES];
    machine_uuid(gpu, uuid);
    text = stpcpy(text, "GPU");
    for (int i = 0; i < UUID_BYTES; i++)
        text += sprintf(text, i <= 10 && i % 2 == 0 && i != 2 ? "-%02x" : "%02x", uuid[i]);
}

static int machine_host_of(int gpu)
{
    return gpu / machine.gpus_per_host;
}

int machine_clique_of_host(int host)
{
    return host / machine.hosts_per_clique;
}

bool machine_reaches(int gpu, int owner)
{
    int here = machine_host_of(gpu);
    int there = machine_host_of(owner);
    if (here == there)
        return gpu == owner || machine.peer_access;
    return machine.fabric == FABRIC_IMEX &&
           machine_clique_of_host(here) == machine_clique_of_host(there);
}
