#include "tools/run/preload.h"

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/settings.h"
#include "tools/run/spawn.h"

#define HIGH_DESCRIPTOR 63
#define SEPARATORS ": " /* of LD_PRELOAD, which has no way to escape them */

/* The build tree and an installation both have bin and lib side by side. */
static void find_library(char path[PATH_MAX])
{
    char *prefix = realpath("/proc/self/exe", NULL);

    if (!prefix)
        err(CANNOT_START, "cannot tell where this program is");
    for (char *slash, up = 0; up < 2 && (slash = strrchr(prefix, '/')); up++)
        *slash = '\0';
    snprintf(path, PATH_MAX, "%s/lib/libonehop-nccl.so", prefix);
    if (access(path, R_OK))
        err(CANNOT_START, "--nccl needs %s, which is built only with nvcc", path);
    free(prefix);
}

/* A path with a space goes into LD_PRELOAD as a bare name, which the loader then searches for. */
static const char *preloadable(const char *path)
{
    const char *name = strrchr(path, '/') + 1;
    const char *old = oh_environment("LD_LIBRARY_PATH");
    char *list;

    if (!strpbrk(path, SEPARATORS))
        return path;
    if (strpbrk(path, ":;"))
        errx(CANNOT_START, "the loader cannot take a path with a colon or a semicolon: %s", path);
    if (asprintf(&list, "%s%s%.*s", old ?: "", old ? ":" : "", (int)(name - 1 - path), path) < 0 ||
        setenv("LD_LIBRARY_PATH", list, 1))
        err(CANNOT_START, "cannot set LD_LIBRARY_PATH");
    free(list);
    return name;
}

/* A preloaded NCCL must come after us. Anything else keeps its place: a sanitizer must be first. */
static void add_to_preload(const char *path)
{
    const char *old = oh_environment("LD_PRELOAD");
    char *list;

    old = old ? old : "";
    const char *rest = strstr(old, "nccl");
    while (rest && rest > old && !strchr(SEPARATORS, rest[-1]))
        rest--;
    int made = rest ? asprintf(&list, "%.*s%s:%s", (int)(rest - old), old, path, rest)
                    : asprintf(&list, "%s%s%s", old, *old ? ":" : "", path);
    if (made < 0 || setenv("LD_PRELOAD", list, 1))
        err(CANNOT_START, "cannot set LD_PRELOAD");
    free(list);
}

/* The drop-in says at this process's exit if the job has met no NCCL: see its unused.c. The socket
 * outlives exec, at a number that shells leave alone. Within such a job, its own launcher speaks.
 */
static void listen_for_use(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t length = sizeof address;
    char text[64];

    if (oh_environment("ONEHOP_DROP_IN"))
        return;
    const int made = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const int kept = fcntl(made, F_DUPFD, HIGH_DESCRIPTOR);
    close(made);
    /* Binding to no name has the kernel choose an abstract one. */
    if (kept < 0 || bind(kept, (struct sockaddr *)&address, sizeof address.sun_family) ||
        getsockname(kept, (struct sockaddr *)&address, &length))
        return;
    snprintf(text, sizeof text, "%d %d %.16s", (int)getpid(), kept, address.sun_path + 1);
    setenv("ONEHOP_DROP_IN", text, 1);
}

void oh_preload_drop_in(void)
{
    char path[PATH_MAX];

    find_library(path);
    add_to_preload(preloadable(path));
    listen_for_use();
    /* So that this process speaks too, if it stays to watch the ranks. */
    if (!dlopen(path, RTLD_LAZY))
        errx(CANNOT_START, "cannot load the drop-in: %s", dlerror());
}
