#include "base/nccl_settings.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/* ncclEnv_v2_t. Version 1 differs only in that `start` takes no logger. */
typedef struct {
    const char *name;
    int (*start)(uint8_t major, uint8_t minor, uint8_t patch, const char *suffix,
                 void (*logger)(void));
    int (*finish)(void);
    const char *(*get)(const char *name);
} env_plugin;

static const env_plugin *plugin;

/* The first line that sets a name counts, as NCCL never overwrites a variable. */
static bool find_in_file(const char *path, const char *name, oh_nccl_value *value)
{
    FILE *file = fopen(path, "re");
    const size_t length = strlen(name);
    bool found = false;
    char line[4096];

    while (file && !found && fgets(line, sizeof line, file))
        found = !strncmp(line, name, length) && line[length] == '=';
    if (found)
        snprintf(value->text, sizeof value->text, "%.*s", (int)strcspn(line + length + 1, "\r\n"),
                 line + length + 1);
    if (file)
        fclose(file);
    return found;
}

static bool keep(const char *text, oh_nccl_value *value)
{
    if (text)
        snprintf(value->text, sizeof value->text, "%s", text);
    return text;
}

static bool find_in_environment_or_files(const char *name, oh_nccl_value *value)
{
    const char *chosen = getenv("NCCL_CONF_FILE");
    const char *home = getenv("HOME");
    char path[PATH_MAX] = "";

    if (chosen && *chosen)
        snprintf(path, sizeof path, "%s", chosen);
    else if (home)
        snprintf(path, sizeof path, "%s/.nccl.conf", home);
    return keep(getenv(name), value) || find_in_file(path, name, value) ||
           find_in_file("/etc/nccl.conf", name, value);
}

static void log_nothing(void) {}

/* A plug-in that is loaded already has been started by NCCL, and must not be started again. */
static bool open_plugin(const char *file)
{
    void *loaded = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
    void *library = loaded ? loaded : dlopen(file, RTLD_NOW);

    if (!library)
        return false;
    const env_plugin *found = dlsym(library, "ncclEnvPlugin_v2");
    found = found ? found : dlsym(library, "ncclEnvPlugin_v1");
    if (found && (loaded || !found->start(2, 30, 0, "", log_nothing)))
        plugin = found;
    return true;
}

static void find_plugin(void)
{
    oh_nccl_value name = {""};
    char file[sizeof name + sizeof "libnccl-env-.so"];

    find_in_environment_or_files("NCCL_ENV_PLUGIN", &name);
    snprintf(file, sizeof file, "libnccl-env%s%s.so", *name.text ? "-" : "", name.text);
    if (strcasecmp(name.text, "none") != 0 && !(*name.text && open_plugin(name.text)))
        open_plugin(file);
}

/* NCCL copies its files into the environment, where a plug-in may look, so the files come next. */
const char *oh_nccl_setting(const char *name, oh_nccl_value *value)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, find_plugin);
    const bool found =
        (plugin && keep(plugin->get(name), value)) || find_in_environment_or_files(name, value);
    return found && oh_trim(value->text).length ? value->text : NULL;
}

int64_t oh_nccl_number(const char *name, int64_t unset)
{
    oh_nccl_value value;

    if (!oh_nccl_setting(name, &value))
        return unset;
    errno = 0;
    const int64_t number = strtoll(value.text, NULL, 0);
    return errno ? unset : number;
}

bool oh_nccl_is_pinned(void)
{
    const char *invariant = getenv("VLLM_BATCH_INVARIANT");
    oh_nccl_value value;

    return oh_nccl_setting("NCCL_ALGO", &value) || oh_nccl_setting("NCCL_PROTO", &value) ||
           (invariant && strtol(invariant, NULL, 10) == 1);
}
